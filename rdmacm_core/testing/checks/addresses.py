"""Binding, options, IPv6, and the helpers that stand beside CmId."""

import errno
import os
import socket

import pytest

import rdmacm_core as rdma
from rdmacm_core import Address, EventType, Option
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.verbs import QpState


def _ip_address(rig: Rig) -> Address:
    address = rig.new_address()
    if address.opaque:
        pytest.skip("only for transports with IP addresses")
    return address


def ipv6_url(rig: Rig) -> str:
    if rig.target.ipv6_url is None:
        pytest.skip("the target has no ipv6_url")
    return rig.target.ipv6_url


class AddressChecks:
    def test_port_zero_becomes_a_free_port(self, rig: Rig) -> None:
        _ip_address(rig)
        ports = {rig.listening().address.port for _ in range(3)}
        assert len(ports) == 3
        assert 0 not in ports

    def test_address_in_use_cannot_be_bound_again(self, rig: Rig) -> None:
        listener = rig.listening()
        second = rig.side().id
        with pytest.raises(rdma.RdmaOSError) as caught:
            second.bind_addr(listener.address)
        # Linux counts a loopback address as a wildcard, which has the second errno.
        assert caught.value.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
        second.bind_addr(rig.new_address())
        rig.pair(listener)

    def test_address_is_free_again_once_its_listener_is_closed(self, rig: Rig) -> None:
        first = rig.listening()
        address = first.address
        first.id.close()
        second = rig.side()
        second.id.bind_addr(address)
        second.id.listen()
        rig.pair(second)

    def test_both_sides_agree_on_the_addresses(self, rig: Rig) -> None:
        listener = rig.listening()
        client, server = rig.pair(listener)
        assert client.id.peer_address == server.id.local_address == listener.address
        assert server.id.peer_address == client.id.local_address

    def test_wildcard_listener_serves_the_address(self, rig: Rig) -> None:
        address = _ip_address(rig)
        if address.is_loopback and address.host not in ("127.0.0.1", "::1"):
            pytest.skip("a wildcard need not cover the whole loopback network")
        listener = rig.side()
        listener.id.bind_addr(Address("::" if address.family == socket.AF_INET6 else "0.0.0.0"))
        listener.id.listen()
        client = rig.ready(address.with_port(listener.address.port))
        client.id.connect()
        _, server = rig.establish(client, listener.take_request()[0].create_qp())
        assert server.id.local_address == client.id.peer_address
        client.deliver(server)

    @needs("ipv6")
    def test_ipv6_connects_and_carries_data(self, rig: Rig) -> None:
        client, server = rig.pair(rig.listening(ipv6_url(rig)))
        assert client.address.family == server.address.family == socket.AF_INET6
        assert server.id.peer_address == client.address
        client.deliver(server)

    def test_reuseaddr_never_shares_a_listeners_address(self, rig: Rig) -> None:
        first, second = rig.side(), rig.side()
        for side in first, second:
            side.id.set_option(Option.REUSEADDR, True)
        first.id.bind_addr(rig.new_address())
        first.id.listen()
        with pytest.raises(rdma.RdmaOSError) as caught:
            second.id.bind_addr(first.address)
            second.id.listen()
        assert caught.value.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL)

    def test_connection_works_with_options_set(self, rig: Rig) -> None:
        listener = rig.listening()
        client = rig.side()
        client.id.set_option(Option.TOS, 32)
        if rig.capabilities.ack_timeout:
            client.id.set_option(Option.ACK_TIMEOUT, 18)
        client.resolve(listener.address).create_qp().id.connect()
        _, server = rig.establish(client, listener.take_request()[0].create_qp())
        client.deliver(server)

    @needs("ack_timeout", "external_qp")
    def test_ack_timeout_option_reaches_the_qp(self, rig: Rig) -> None:
        listener = rig.listening()
        client = rig.side()
        client.id.set_option(Option.ACK_TIMEOUT, 21)
        client.resolve(listener.address).create_qp().id.connect()
        rig.establish(client, listener.take_request()[0].create_qp())
        assert client.id.init_qp_attr(QpState.RTS).timeout == 21

    def test_option_out_of_range_raises(self, rig: Rig) -> None:
        with pytest.raises(rdma.InvalidArgument):
            rig.side().id.set_option(Option.TOS, 256)

    def test_get_devices_lists_the_device_of_an_id(self, rig: Rig) -> None:
        cm_id = rig.side().resolve(rig.listening().address).id
        assert cm_id.device is not None
        listed = rdma.get_devices(cm_id.transport, cm_id.backend)
        assert (cm_id.transport, cm_id.backend, cm_id.device.name) in [
            (device.transport, device.backend, device.name) for device in listed
        ]

    def test_resources_lists_an_id_until_it_is_closed(self, rig: Rig) -> None:
        client, _ = rig.pair()
        ends = client.id.local_address, client.id.peer_address

        def listed() -> list[rdma.Resource]:
            return [
                row for row in rdma.resources() if (row.local_address, row.peer_address) == ends
            ]

        (row,) = listed()
        assert client.id.device is not None
        assert (row.state, row.device) == (client.id.state, client.id.device.name)
        assert (row.qp_num, row.owner) == (client.qp.qp_num, os.getpid())
        client.id.close()
        assert listed() == []

    def test_create_ep_gives_ids_ready_to_listen_and_connect(self, rig: Rig) -> None:
        address = _ip_address(rig)
        options = rig.id_options()
        passive = rdma.getaddrinfo(address.host, 0, passive=True)[0]
        listener = rig.own(rdma.create_ep(passive, qp={}, **options))
        listener.listen()
        assert listener.local_address is not None
        serving = rig.start(lambda: rig.own(listener.get_request(rig.patience)).accept())
        active = rdma.getaddrinfo(address.host, listener.local_address.port)[0]
        client = rig.own(rdma.create_ep(active, qp={}, **options))
        client.connect(timeout=rig.patience)
        serving.result()
        assert client.event is not None and client.event.type is EventType.ESTABLISHED
