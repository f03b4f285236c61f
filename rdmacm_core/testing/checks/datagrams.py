"""UD queue pairs: finding a service by SIDR, datagrams, and multicast."""

import errno

import pytest

import rdmacm_core as rdma
from rdmacm_core import Address, ConnParam, EventType, PortSpace
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import Side, pattern, same
from rdmacm_core.verbs import GRH_SIZE, Destination


def _request(rig: Rig, private_data: bytes = b"") -> tuple[Side, Side, rdma.Event]:
    listener = rig.listening(port_space=PortSpace.UDP)
    client = rig.ready(listener.address, port_space=PortSpace.UDP)
    client.id.connect(private_data)
    server, request = listener.take_request()
    return client, server.create_qp(), request


def _destination(rig: Rig, sender: Side, param: ConnParam) -> Destination:
    assert param.ah_attr is not None, "the event has no ah_attr"
    return Destination(rig.own(sender.pd.create_ah(param.ah_attr)), param.qp_num, param.qkey)


def _pair(rig: Rig) -> tuple[Side, Side, Destination]:
    client, server, _ = _request(rig)
    server.id.accept()
    return client, server, _destination(rig, client, client.expect(EventType.ESTABLISHED).param)


def _join(rig: Rig, send_only: bool = False) -> tuple[Side, Destination]:
    member = rig.bound(port_space=PortSpace.UDP).create_qp()
    group = Address(rig.target.multicast_group)
    member.id.join_multicast(group, send_only=send_only)
    event = member.expect(EventType.MULTICAST_JOIN)
    assert (event.group, event.param.qp_num) == (group, 0xFFFFFF)
    return member, _destination(rig, member, event.param)


class DatagramChecks:
    @needs("datagrams")
    def test_service_lookup_carries_private_data_and_the_qp_number(self, rig: Rig) -> None:
        question = pattern(rig.capabilities.max_datagram_connect_data)
        answer = pattern(rig.capabilities.max_datagram_reply_data, 1)
        client, server, request = _request(rig, question)
        assert request.private_data == question
        with pytest.raises(rdma.InvalidArgument):
            server.id.accept(answer + b"!")
        server.id.accept(answer)
        reply = client.expect(EventType.ESTABLISHED).param
        assert (reply.private_data, reply.qp_num) == (answer, server.qp.qp_num)
        server.expect_no_event()

    @needs("datagrams")
    def test_rejected_service_lookup_is_unreachable_with_the_reason(self, rig: Rig) -> None:
        client, server, _ = _request(rig)
        server.id.reject(b"busy")
        event = client.expect(EventType.UNREACHABLE)
        assert event.private_data.startswith(b"busy")
        assert not event.refused

    @needs("datagrams")
    def test_service_lookup_with_nobody_listening_is_refused(self, rig: Rig) -> None:
        client = rig.ready(rig.vacant_address(PortSpace.UDP), port_space=PortSpace.UDP)
        client.id.connect()
        assert client.expect(EventType.UNREACHABLE).refused

    @needs("datagrams")
    def test_datagram_follows_a_routing_header_and_can_be_answered(self, rig: Rig) -> None:
        client, server, destination = _pair(rig)
        landing, echo = server.receive(GRH_SIZE + 200), client.receive(GRH_SIZE + 4)
        client.send(pattern(200), destination=destination)
        client.successes()
        (received,) = server.successes()
        assert (received.byte_len, received.src_qp) == (GRH_SIZE + 200, client.qp.qp_num)
        assert same(landing.view[GRH_SIZE:], pattern(200))
        way_back = rig.own(server.pd.create_reply_ah(received, landing.view))
        server.send(b"echo", destination=Destination(way_back, received.src_qp, destination.qkey))
        client.successes()
        assert same(echo.view[GRH_SIZE:], b"echo")

    @needs("datagrams")
    def test_datagram_with_the_wrong_qkey_is_dropped(self, rig: Rig) -> None:
        client, server, destination = _pair(rig)
        landing = server.receive(GRH_SIZE + 5)
        client.send(b"wrong", destination=destination._replace(qkey=destination.qkey ^ 1))
        client.send(b"right", destination=destination)
        client.successes(2)
        server.successes()
        assert same(landing.view[GRH_SIZE:], b"right")

    @needs("multicast")
    def test_multicast_reaches_each_full_member_and_no_other(self, rig: Rig) -> None:
        members = [_join(rig)[0] for _ in range(2)]
        sender, group = _join(rig, send_only=True)
        landings = [member.receive(GRH_SIZE + 3) for member in members]
        sender.receive()
        sender.send(b"all", destination=group, wr_id=1)
        for member, landing in zip(members, landings, strict=True):
            member.successes()
            assert same(landing.view[GRH_SIZE:], b"all")
        assert sender.successes()[0].wr_id == 1
        sender.expect_no_completion()

    @needs("multicast")
    def test_member_that_left_the_group_receives_no_more(self, rig: Rig) -> None:
        (leaver, _), (stayer, _), (sender, group) = _join(rig), _join(rig), _join(rig, True)
        leaver.receive()
        stayer.receive()
        leaver.id.leave_multicast(Address(rig.target.multicast_group))
        sender.send(b"all", destination=group)
        stayer.successes()
        leaver.expect_no_completion()
        with pytest.raises(rdma.RdmaOSError) as caught:
            leaver.id.leave_multicast(Address(rig.target.multicast_group))
        assert caught.value.errno == errno.EADDRNOTAVAIL
