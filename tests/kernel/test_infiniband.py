"""Kernel InfiniBand on a made-up sysfs tree and a stand-in library. No IB adapter has run this."""

import socket
import sys
from contextlib import ExitStack

import pytest

from rdmacm_core import (
    CmId,
    ConfigError,
    EventChannel,
    EventType,
    InvalidArgument,
    Option,
    RdmaOSError,
    Refused,
)
from rdmacm_core.kernel._native import ffi
from rdmacm_core.verbs import QpState
from rdmacm_ib import IbConfig, PathRecord, gid_address

GID, PEER_GID = "fe80::2:c903:1:1", "fe80::2:c903:2:1"


def packed(gid):
    return socket.inet_pton(socket.AF_INET6, gid)


def new_id(channel=None, **settings):
    return CmId(channel, transports="ib", backend="kernel", settings={"ib": settings})


@pytest.fixture(autouse=True)
def _devices(host):
    host.add_ib("mlx4_0", GID, {0xFFFF: "192.0.2.10", 0x8001: "198.51.100.10", 0x0002: None})
    host.add_roce("mlx4_0", ["203.0.113.10"], number=2)
    host.add_iwarp("cxgb4_0", "2001:db8::10")


def connect(stack, address, data=b"", **settings):
    """Take a client and a child to ESTABLISHED, and return the client and the request."""
    channel = stack.enter_context(EventChannel())
    listener = stack.enter_context(new_id(channel, **settings))
    listener.bind_addr(address)
    listener.listen()
    client = stack.enter_context(new_id(channel, **settings))
    client.resolve_addr(gid_address(GID, listener.local_address.port))
    assert channel.get(5).type is EventType.ADDR_RESOLVED
    client.resolve_route()
    assert channel.get(5).type is EventType.ROUTE_RESOLVED
    client.create_qp()
    client.connect(data)
    request = channel.get(5)
    stack.enter_context(request.id).create_qp()
    request.id.accept()
    assert [channel.get(5).type for _ in range(2)] == [EventType.ESTABLISHED] * 2
    return client, request


@pytest.mark.parametrize(
    ("address", "transport", "device"),
    [
        ("192.0.2.10:0", "ib", "mlx4_0"),
        ("203.0.113.10:0", "roce", "mlx4_0"),
        ("[2001:db8::10]:0", "iwarp", "cxgb4_0"),
    ],
)
def test_each_port_goes_to_the_plugin_of_its_link_layer(address, transport, device):
    with CmId(backend="kernel") as cm_id:
        cm_id.bind_addr(address)
        assert (cm_id.transport, cm_id.device.name) == (transport, device)


def test_an_ethernet_port_of_the_same_adapter_is_not_claimed():
    with new_id() as cm_id, pytest.raises(RdmaOSError, match="mlx4_0, which is not InfiniBand"):
        cm_id.bind_addr("203.0.113.10:0")


def test_the_device_is_described(host):
    (device,) = host.backend("ib").devices(IbConfig())
    (port,) = device.ports
    assert (device.name, port.number, port.lid, port.mtu) == ("mlx4_0", 1, 42, 2048)
    assert [(entry.gid, entry.type) for entry in port.gids] == [(GID, "ib")]
    assert list(port.pkeys) == [0xFFFF, 0x8001, 0x0002]
    assert [address.host for address in port.addresses] == ["192.0.2.10", "198.51.100.10"]
    assert device.capabilities.max_read_depth == 16


def test_a_gid_address_becomes_a_sockaddr_ib(host):
    with new_id(pkey=0x8001) as cm_id:
        cm_id.bind_addr(f"ib://gid:[{GID}]:7471")
        assert cm_id.local_address == gid_address(GID, 7471)
        given = host.library.calls("rdma_bind_addr")[0]
    service_id = bytes.fromhex("0000000001061d2f")
    head = (27).to_bytes(2, sys.byteorder) + b"\x80\x01" + bytes(4)
    assert given[:48] == head + packed(GID) + service_id + b"\xff" * 8 + bytes(8)


def test_port_zero_is_left_out_of_the_service_id_mask(host):
    with new_id() as cm_id:
        cm_id.bind_addr(gid_address(GID))
        assert cm_id.local_address.port > 0
        assert host.library.calls("rdma_bind_addr")[0][32:40] == b"\xff" * 6 + bytes(2)


@pytest.mark.parametrize("listen_on", [GID, "::"])
def test_connecting_by_gid_keeps_private_data_from_being_read_as_an_ip_header(host, listen_on):
    with ExitStack() as stack:
        client, request = connect(stack, gid_address(listen_on), b"\x01\x40data")
        assert request.private_data == b"\x01\x40data".ljust(56, b"\0")
        assert request.id.peer_address == client.local_address
        assert request.id.device is client.device
        assert host.library.calls("rdma_connect") == [bytes(36) + b"\x01\x40data"]


def test_timers_from_the_settings_reach_both_queue_pairs(host):
    with ExitStack() as stack:
        connect(stack, gid_address(GID), ack_timeout=14, min_rnr_timer=5, tos=3)
        changes = [
            ffi.from_buffer("struct ibv_qp_attr *", data)
            for data in host.library.calls("ibv_modify_qp")
        ]
        assert [c.min_rnr_timer for c in changes if c.qp_state == QpState.RTR] == [5, 5]
        assert [c.timeout for c in changes if c.qp_state == QpState.RTS] == [14, 14]
        assert set(host.library.numbers("rdma_set_option")) == {(0, 3), (3, 14)}


def test_a_path_from_the_user_replaces_route_resolution(host):
    path = PathRecord(packed(PEER_GID), packed(GID), dlid=7, slid=42, sl=3, mtu=4)
    with new_id() as cm_id:
        cm_id.resolve_addr(gid_address(PEER_GID, 7471))
        with pytest.raises(InvalidArgument, match="PathRecord"):
            cm_id.set_option(Option.IB_PATH, b"not a record")
        cm_id.set_option(Option.IB_PATH, path)
        assert cm_id.event.type is EventType.ROUTE_RESOLVED
        assert host.library.calls("rdma_set_path") == [
            (0x2B).to_bytes(4, sys.byteorder) + bytes(4) + path.to_bytes()
        ]
        cm_id.create_qp()
        with pytest.raises(Refused, match="REJ reason 8"):
            cm_id.connect(timeout=5)


def test_a_pkey_picks_the_interface_of_its_partition():
    with new_id(pkey=0x0001) as cm_id:
        cm_id.resolve_addr("192.0.2.20:7471")
        assert cm_id.local_address.host == "198.51.100.10"


@pytest.mark.parametrize(
    ("address", "pkey", "offered"),
    [("192.0.2.10:0", 0x8001, "0x8001 on .*198.51.100.10"), (f"gid:[{GID}]", 0x8003, "0x0002")],
)
def test_a_pkey_that_cannot_be_used_lists_those_that_can(address, pkey, offered):
    with new_id(pkey=pkey) as cm_id, pytest.raises(ConfigError, match=f"ib.pkey.*{offered}"):
        cm_id.bind_addr(address)


def test_a_gid_is_reached_from_the_port_on_its_subnet(host):
    host.add_ib("mlx5_0", "fec0:0:0:7::1", {0xFFFF: None})
    host.add_ib("mlx3_0", "fec0:0:0:7::2", {0xFFFF: None}, state="2: INIT")
    with new_id() as cm_id:
        cm_id.resolve_addr(gid_address("fec0:0:0:7::9", 7471))
        assert cm_id.device.name == "mlx5_0"


def test_a_gid_and_an_ip_address_do_not_mix():
    with new_id() as cm_id, pytest.raises(InvalidArgument, match="both"):
        cm_id.resolve_addr(gid_address(PEER_GID, 7471), source="192.0.2.10:0")
