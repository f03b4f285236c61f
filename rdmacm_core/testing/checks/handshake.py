"""Private data, refusals, read depths, the backlog, and queue pairs that no id owns."""

import errno
from typing import Any

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventType
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import Side, pattern
from rdmacm_core.verbs import QpInit, QpState

_SIZES = pytest.mark.parametrize("share", [0, 0.3, 1], ids=["empty", "short", "at_the_limit"])


def _create_external_qp(rig: Rig, side: Side) -> None:
    side.allocate()
    side.qp = rig.own(side.pd.create_qp(QpInit(side.cq, side.cq)))


def _make_ready(side: Side) -> None:
    for state in QpState.INIT, QpState.RTR, QpState.RTS:
        side.qp.modify(side.id.init_qp_attr(state))


def _respond_with_external_qps(rig: Rig) -> tuple[Side, Side]:
    listener = rig.listening()
    client = rig.side().resolve(listener.address)
    _create_external_qp(rig, client)
    client.id.connect(qp_num=client.qp.qp_num)
    server, request = listener.take_request()
    assert request.param.qp_num in (client.qp.qp_num, 0)  # iWARP carries no QP number.
    _create_external_qp(rig, server)
    _make_ready(server)
    server.id.accept(b"reply", qp_num=server.qp.qp_num)
    assert client.expect(EventType.CONNECT_RESPONSE).private_data.startswith(b"reply")
    return client, server


class HandshakeChecks:
    @_SIZES
    def test_connect_private_data_arrives_whole(self, rig: Rig, share: float) -> None:
        limit = rig.capabilities.max_connect_data
        data = pattern(int(limit * share))
        listener = rig.listening()
        rig.ready(listener.address).id.connect(data)
        assert listener.take_request()[1].private_data == rig.as_received(data, limit)

    @_SIZES
    def test_accept_private_data_arrives_whole(self, rig: Rig, share: float) -> None:
        limit = rig.capabilities.max_accept_data
        data = pattern(int(limit * share))
        client, server = rig.requested()
        server.id.accept(data)
        assert client.expect(EventType.ESTABLISHED).private_data == rig.as_received(data, limit)

    @_SIZES
    def test_reject_private_data_arrives_whole(self, rig: Rig, share: float) -> None:
        limit = rig.capabilities.max_reject_data
        data = pattern(int(limit * share))
        client, server = rig.requested()
        server.id.reject(data)
        assert client.expect(EventType.REJECTED).private_data == rig.as_received(data, limit)

    def test_zeros_around_private_data_are_not_stripped(self, rig: Rig) -> None:
        data = b"\0\0x\0\0"[: rig.capabilities.max_connect_data]
        listener = rig.listening()
        rig.ready(listener.address).id.connect(data)
        expected = rig.as_received(data, rig.capabilities.max_connect_data)
        assert listener.take_request()[1].private_data == expected

    def test_too_much_connect_private_data_raises_and_sends_nothing(self, rig: Rig) -> None:
        limit = rig.capabilities.max_connect_data
        listener = rig.listening()
        client = rig.ready(listener.address)
        with pytest.raises(rdma.InvalidArgument, match=str(limit)) as caught:
            client.id.connect(pattern(limit + 1))
        assert caught.value.errno == errno.EINVAL
        listener.expect_no_event()
        client.id.connect()
        listener.take_request()

    def test_too_much_reply_private_data_raises_and_sends_nothing(self, rig: Rig) -> None:
        client, server = rig.requested()
        with pytest.raises(rdma.InvalidArgument):
            server.id.accept(pattern(rig.capabilities.max_accept_data + 1))
        with pytest.raises(rdma.InvalidArgument):
            server.id.reject(pattern(rig.capabilities.max_reject_data + 1))
        client.expect_no_event()
        rig.establish(client, server)

    def test_reject_is_not_reported_as_nobody_listening(self, rig: Rig) -> None:
        listener = rig.listening()
        client, server = rig.requested(listener)
        server.id.reject(b"busy")
        event = client.expect(EventType.REJECTED)
        assert event.status != 0
        assert not event.refused
        server.expect_no_event()
        rig.pair(listener)

    def test_nobody_listening_is_reported_as_refused(self, rig: Rig) -> None:
        client = rig.ready(rig.vacant_address())
        client.id.connect()
        event = client.expect(EventType.REJECTED)
        assert event.refused
        assert event.status != 0

    @needs("read", "reports_read_depths")
    def test_read_depths_reach_the_peer_from_its_own_viewpoint(self, rig: Rig) -> None:
        deep = min(rig.capabilities.max_read_depth, 4)
        listener = rig.listening()
        client = rig.ready(listener.address)
        client.id.connect(initiator_depth=deep, responder_resources=1)
        server, request = listener.take_request()
        assert (request.param.responder_resources, request.param.initiator_depth) == (deep, 1)
        server.create_qp().id.accept()
        reply = client.expect(EventType.ESTABLISHED).param
        assert (reply.initiator_depth, reply.responder_resources) == (deep, 1)

    def test_zero_read_depths_still_connect(self, rig: Rig) -> None:
        client, server = rig.pair(initiator_depth=0, responder_resources=0)
        client.deliver(server)

    @pytest.mark.parametrize("depth", ["initiator_depth", "responder_resources"])
    def test_read_depth_above_the_limit_raises(self, rig: Rig, depth: str) -> None:
        listener = rig.listening()
        client = rig.ready(listener.address)
        # As in librdmacm, 255 may stand for "as many as the device can do".
        limit = rig.capabilities.max_read_depth
        too_deep: dict[str, Any] = {depth: limit + 1 if limit < 254 else 256}
        with pytest.raises(rdma.InvalidArgument):
            client.id.connect(**too_deep)
        client.id.connect()
        listener.take_request()

    def test_requests_that_arrive_together_are_all_served(self, rig: Rig) -> None:
        listener = rig.listening()
        clients = [rig.ready(listener.address) for _ in range(8)]
        for number, client in enumerate(clients, 1):
            client.id.connect(bytes([number]))
        for _ in clients:
            server, request = listener.take_request()
            server.create_qp().id.accept(request.private_data[:1])
        for number, client in enumerate(clients, 1):
            assert client.expect(EventType.ESTABLISHED).private_data[0] == number

    def test_full_backlog_holds_requests_back_and_the_listener_recovers(self, rig: Rig) -> None:
        allowed = rig.target.overflow_backlog
        if not (rig.backend == "soft" if allowed is None else allowed):
            pytest.skip("the target does not allow overflow_backlog")
        listener = rig.listening(backlog=1)
        clients = [rig.ready(listener.address) for _ in range(4)]
        for client in clients:
            client.id.connect()
        for _ in range(4):
            rig.pause()
        # The surplus is refused, or dropped for its sender to repeat. Neither may be queued.
        channel = listener.inbox.channel
        rig.own(channel.get(rig.patience).id)
        queued = 1
        while event := listener.next_event(0):
            rig.own(event.id)
            queued += 1
        assert queued < len(clients), "a backlog of 1 queued every request"
        for client in clients:
            client.id.close()
        rig.pause()
        while event := listener.next_event(rig.quiet):
            rig.own(event.id)
        rig.pair(listener)

    @needs("external_qp")
    def test_external_qps_carry_data_once_established(self, rig: Rig) -> None:
        client, server = _respond_with_external_qps(rig)
        _make_ready(client)
        client.id.establish()
        server.expect(EventType.ESTABLISHED)
        client.deliver(server)
        server.deliver(client)
        client.expect_no_event()

    @needs("external_qp")
    def test_disconnect_reaches_both_ids_of_external_qps(self, rig: Rig) -> None:
        client, server = _respond_with_external_qps(rig)
        _make_ready(client)
        client.id.establish()
        server.expect(EventType.ESTABLISHED)
        client.id.disconnect()
        server.expect(EventType.DISCONNECTED)
        server.id.disconnect()
        client.expect(EventType.DISCONNECTED)

    @needs("external_qp", "two_step_disconnect")  # MPA has no third message to reject with.
    def test_connect_response_can_be_rejected(self, rig: Rig) -> None:
        client, server = _respond_with_external_qps(rig)
        client.id.reject(b"no thanks")
        assert server.expect(EventType.REJECTED).private_data.startswith(b"no thanks")

    @needs("external_qp", "ece")
    def test_ece_reaches_the_peer_in_both_directions(self, rig: Rig) -> None:
        offered, agreed = rdma.Ece(0x0002C9, 0x8000_0103), rdma.Ece(0x0002C9, 0x0102)
        listener = rig.listening()
        client = rig.side().resolve(listener.address)
        _create_external_qp(rig, client)
        client.id.connect(qp_num=client.qp.qp_num, ece=offered)
        server, request = listener.take_request()
        assert request.param.ece == offered
        _create_external_qp(rig, server)
        _make_ready(server)
        server.id.accept(qp_num=server.qp.qp_num, ece=agreed)
        assert client.expect(EventType.CONNECT_RESPONSE).param.ece == agreed

    @needs("external_qp")
    def test_ece_that_cannot_be_sent_raises_and_changes_nothing(self, rig: Rig) -> None:
        client = rig.side().resolve(rig.listening().address)
        _create_external_qp(rig, client)
        for ece in rdma.Ece(0), rdma.Ece(1 << 24), rdma.Ece(1, 1 << 32):
            with pytest.raises(rdma.InvalidArgument):
                client.id.connect(qp_num=client.qp.qp_num, ece=ece)
        if not rig.capabilities.ece:
            with pytest.raises(rdma.Unsupported):
                client.id.connect(qp_num=client.qp.qp_num, ece=rdma.Ece(1))
        assert client.id.state is rdma.State.ROUTE_RESOLVED
