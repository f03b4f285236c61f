"""Several devices at once, the choice between them, and the settings of each."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import rdmacm_core as rdma
from rdmacm_core import CmId, EventChannel, EventType, aio
from rdmacm_core.transport import interface_addresses
from rdmacm_core.verbs import Opcode, QpInit, QpState, RecvRequest, SendRequest, WcStatus
from tests.endpoint import proving
from tests.endpoint.scripted import COMMIT, frame
from tests.lab.guest.support import PATIENCE, assert_carries, connect_to
from tests.lab.harness import IWARP, ROCE

NO_DEVICE = "203.0.113.2"
SECRET = b"what both ends know, and nobody else"


def fabric_of(connection):
    return connection.transport, connection.backend, connection.device


def test_one_listener_from_one_config_file_serves_both_devices(own, tmp_path):
    (tmp_path / "endpoints.toml").write_text(f"""
        [endpoints.storage]
        address = ["{ROCE.guest}:7130", "{IWARP.guest}:7130"]
        transports = ["roce", "iwarp"]
        backend = "kernel"

        [endpoints.storage.roce]
        gid_type = "v2"
        tos = 106
    """)
    config = rdma.load_config(tmp_path / "endpoints.toml")["storage"]
    listener = own(rdma.listen(config))
    pairs = {
        link: [own(end) for end in connect_to(listener, f"rdma://{link.guest}:7130")]
        for link in (ROCE, IWARP)
    }
    for link, (client, server) in pairs.items():
        assert fabric_of(client) == fabric_of(server) == (link.transport, "kernel", link.device)
        assert_carries(client, server)
    assert_carries(*map(own, connect_to(listener, config)))


def test_a_wildcard_listener_serves_each_device_and_soft_iwarp_on_one_port(own):
    listener = own(rdma.listen("rdma://0.0.0.0:0"))
    for scheme, host, expected in [
        ("rdma", ROCE.guest, ("roce", "kernel")),
        ("rdma", IWARP.guest, ("iwarp", "kernel")),
        ("iwarp", NO_DEVICE, ("iwarp", "soft")),
        ("iwarp", "127.0.0.1", ("iwarp", "soft")),
    ]:
        client, server = map(own, connect_to(listener, f"{scheme}://{host}:{listener.port}"))
        assert (fabric_of(server)[:2], server.local_address.host) == (expected, host)
        assert_carries(client, server)


@pytest.mark.parametrize("secret", [None, SECRET])
@pytest.mark.parametrize(("transports", "link"), [(None, ROCE), (["iwarp"], IWARP)])
def test_an_address_with_no_device_leads_to_one(own, transports, link, secret):
    settings = {"transports": transports, "secret": secret}
    listener = own(rdma.listen("rdma://0.0.0.0:0", private_data=b"answer", **settings))
    url = f"rdma://{NO_DEVICE}:{listener.port}"
    client, server = map(own, connect_to(listener, url, **settings))
    assert fabric_of(client) == fabric_of(server) == (link.transport, "kernel", link.device)
    assert (client.private_data, listener.stats.accepted) == (b"answer", 1)
    assert_carries(client, server)
    copy, region = bytearray(4), server.register(b"read", "r")
    client.read(client.register(copy), server.export(region), PATIENCE)
    assert copy == b"read"


@pytest.mark.parametrize("shared", [False, True], ids=["own_pd", "domain"])
def test_only_the_secret_gets_a_connection(link, own, shared):
    settings = {"secret": SECRET, "domain": own(rdma.Domain()) if shared else None}
    listener = own(rdma.listen(f"{link.transport}://{link.guest}:0", **settings))
    address = listener.addresses[0]
    for secret, cause in (None, "the client none"), (SECRET[::-1], "different secrets"):
        with pytest.raises(rdma.Unauthorized, match=cause):
            rdma.connect(address, secret=secret, timeout=PATIENCE)
    assert_carries(*map(own, connect_to(listener, address, **settings)))
    assert (listener.stats.unauthorized, listener.stats.accepted) == (2, 1)


def test_a_recorded_handshake_gets_no_connection(link, own):
    listener = own(rdma.listen(f"{link.transport}://{link.guest}:0", secret=SECRET))
    asked = proving.request(SECRET)
    dial = partial(rdma.connect, listener.addresses[0], framing="raw", timeout=PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        accepting = pool.submit(lambda: listener.get_request(PATIENCE).accept())
        peer = dial(private_data=asked)
        reflected = proving.Opened(SECRET, asked, peer.private_data).proof
        peer.send(frame(COMMIT, reflected))
        assert isinstance(accepting.exception(), rdma.Unauthorized)
        peer.abort()
    for again in asked, asked[:-1] + bytes([asked[-1] ^ 1]), asked[:-8] + bytes(8):
        with pytest.raises(rdma.Rejected) as caught:
            dial(private_data=again)
        assert caught.value.private_data[3] == proving.UNAUTHORIZED


def test_a_link_local_address_keeps_its_zone(own):
    (address,) = (a for a in interface_addresses()[ROCE.guest_interface] if a.is_link_local)
    listener = own(rdma.listen(f"roce://[{address.host}]:0?backend=kernel"))
    client, server = map(own, connect_to(listener, str(listener.addresses[0])))
    assert client.peer_address.host == server.peer_address.host == address.host
    assert address.host.endswith("%eth0")
    assert_carries(client, server)


def test_source_and_device_pick_the_adapter(link, own):
    for choice, source in ({"device": link.device}, None), ({}, (link.guest, 0)):
        cm_id = own(CmId(**choice))
        cm_id.resolve_addr((link.guest, 7131), source=source)
        assert (cm_id.device.name, cm_id.local_address.host) == (link.device, link.guest)


def test_a_device_that_cannot_reach_the_peer_is_named_beside_the_route(own):
    with pytest.raises(OSError, match=r"rxe0.*through eth1"):
        own(CmId(device="rxe0")).resolve_addr(("198.51.100.9", 7131), timeout=0.3)


def test_a_gid_that_linux_would_not_use_is_refused_with_the_table(own):
    cm_id = own(CmId(transports="roce", settings={"roce": {"gid_type": "v1"}}))
    with pytest.raises(rdma.ConfigError, match=r"::ffff:192.0.2.2, roce-v2"):
        cm_id.resolve_addr((ROCE.guest, 7131))


def test_a_silent_peer_times_out_on_schedule_and_our_version_is_given():
    start = time.monotonic()
    with pytest.raises(rdma.Timeout, match="we speak RoCE v2"):
        rdma.connect(f"roce://{ROCE.host}:7131?backend=kernel", timeout=3)
    assert time.monotonic() - start < PATIENCE, "Linux gives up by itself after 74 s"


def test_the_ipv6_wildcard_builds_on_the_device_of_each_request(link, own):
    listener = own(rdma.listen("rdma://[::]:0?backend=kernel"))
    client, server = map(own, connect_to(listener, f"rdma://[{link.guest6}]:{listener.port}"))
    assert server.device == link.device
    assert_carries(client, server)


def test_a_port_that_a_tcp_socket_has_is_in_use_on_siw(own):
    taken = own(socket.create_server((IWARP.guest, 0)))
    with pytest.raises(OSError, match="in use"):
        rdma.listen(f"iwarp://{IWARP.guest}:{taken.getsockname()[1]}")


class TestRoceSettings:
    def request(self, own, client_settings, server_settings):
        channel = own(EventChannel())
        listener = own(CmId(channel, transports="roce", settings={"roce": server_settings}))
        listener.bind_addr((ROCE.guest, 0))
        listener.listen()
        client = own(CmId(transports="roce", settings={"roce": client_settings}))
        client.resolve_addr(listener.local_address)
        client.resolve_route()
        client.create_qp()
        client.migrate(channel)
        client.connect()
        return client, channel.get(PATIENCE)

    def pair(self, own, client_settings, server_settings):
        client, request = self.request(own, client_settings, server_settings)
        own(request.id).create_qp()
        request.id.accept()
        assert {client.channel.get(PATIENCE).type for _ in range(2)} == {EventType.ESTABLISHED}
        return client, request.id

    def test_they_reach_the_queue_pairs(self, own):
        settings = {"mtu": 512, "tos": 104, "ack_timeout": 15, "min_rnr_timer": 3}
        for end in self.pair(own, settings, {"ack_timeout": 15, "min_rnr_timer": 3}):
            ready = end.init_qp_attr(QpState.RTR)
            assert (128 << ready.path_mtu, ready.ah_attr.traffic_class) == (512, 104)
            assert (ready.min_rnr_timer, end.init_qp_attr(QpState.RTS).timeout) == (3, 15)

    def test_a_smaller_mtu_carries_every_size(self, own):
        listener = own(rdma.listen(f"roce://{ROCE.guest}:0"))
        ends = connect_to(listener, f"{listener.addresses[0]}?roce.mtu=256")
        client, server = map(own, ends)
        for size in 255, 256, 257, 70000:
            assert_carries(client, server, bytes([size % 251]) * size)

    def test_a_request_for_a_larger_mtu_than_ours_is_rejected(self, own, caplog):
        _, event = self.request(own, {}, {"mtu": 256})
        assert event.type is EventType.REJECTED
        assert "set roce.mtu=256" in caplog.text

    def test_a_sender_that_is_ahead_of_the_receives_does_not_stall(self, own):
        client, server = self.pair(own, {}, {})
        outbox, inbox = (own(end.pd.register(bytearray(8))) for end in (client, server))
        client.qp.post_send(*[SendRequest(Opcode.SEND, [outbox[:]])] * 20)
        start = time.monotonic()
        for _ in range(20):
            time.sleep(0.01)  # The next message has met an empty queue by now.
            server.qp.post_recv(RecvRequest([inbox[:]]))
            assert server.recv_cq.poll(1, PATIENCE)[0].status is WcStatus.SUCCESS
        assert time.monotonic() - start < 20 * 0.655 / 2, "the kernel's own RNR timer is in use"


@pytest.mark.parametrize("shared", [True, False], ids=["same_cq", "another_cq"])
def test_an_old_flush_does_not_fail_the_queue_pair_that_got_its_number(own, shared):
    cm_id = own(CmId(backend="kernel"))
    cm_id.bind_addr((IWARP.guest, 0))
    cq = own(cm_id.device.create_cq())
    with cm_id.create_qp(send_cq=cq, recv_cq=cq) as old:
        old.post_recv(RecvRequest([own(cm_id.pd.register(bytearray(8)))[:]]))
        old.set_error()
    new_cq = cq if shared else own(cm_id.device.create_cq())
    new = own(cm_id.pd.create_qp(QpInit(new_cq, new_cq)))
    assert [(wc.qp_num, wc.status) for wc in cq.poll()] == [(new.qp_num, WcStatus.WR_FLUSH_ERR)]
    assert new.state is not QpState.ERR


def test_abandoning_a_connect_on_siw_does_not_wait_for_the_peer(own):
    silent = own(socket.create_server((IWARP.guest, 0)))
    cm_id = own(CmId(backend="kernel"))
    cm_id.resolve_addr(silent.getsockname())
    cm_id.resolve_route()
    cm_id.create_qp()
    start = time.monotonic()
    with pytest.raises(rdma.Timeout):
        cm_id.connect(timeout=0.3)
    cm_id.close()
    assert time.monotonic() - start < 5, "siw gives up by itself after 10 s"
    silent.accept()[0].close()


def during_a_long_read(link, meanwhile):
    source, sink = b"x" * (16 << 20), bytearray(16 << 20)

    async def check():
        async with await aio.listen(f"{link.transport}://{link.guest}:0") as listener:
            connecting = aio.connect(str(listener.addresses[0]), timeout=PATIENCE)
            client, server = await asyncio.gather(connecting, listener.accept())
        async with client, server:
            remote = server.export(server.register(source, "r"))
            reading = asyncio.create_task(client.read(client.register(sink), remote))
            await asyncio.sleep(0)
            await meanwhile(client)
            await reading
            assert sink[-1:] == b"x"

    asyncio.run(asyncio.wait_for(check(), 2 * PATIENCE))


def test_a_read_is_not_taken_for_done_when_later_sends_complete(link):
    """siw completes a SEND as soon as it is out, ahead of a READ that was posted before it."""

    async def send_some(client):
        for _ in range(20):  # One in 15 is signalled.
            await client.send(b"")

    during_a_long_read(link, send_some)


def test_a_flush_survives_finding_the_peer_busy(link):
    """An empty READ would not: siw answers it with the data of whatever it was sending."""
    during_a_long_read(link, aio.Connection.flush)
