"""Soft RoCE's own business: addresses, port 4791, settings, traces and diagnosis."""

import errno
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import rdmacm_core as rdma
from rdmacm_core import CmId
from rdmacm_core.transport import Address
from rdmacm_roce import RoceConfig
from rdmacm_roce.soft import SoftRoce
from tests.ib.engine.rig import WAIT, eventually, loopback_host, noise

SOFT = {"transports": ["roce"], "backend": "soft"}
MIB = 1 << 20


@pytest.fixture
def own():
    with ExitStack() as stack:
        yield stack.enter_context


def bound_id(own, host, **settings):
    cm_id = own(CmId(**SOFT, settings={"roce": settings}))
    cm_id.bind_addr((host, 0))
    return cm_id


def occupy(own, host):
    own(socket.socket(socket.AF_INET, socket.SOCK_DGRAM)).bind((host, 4791))


def listen(own, host=None, **settings):
    return own(rdma.listen(f"roce://{host or loopback_host()}:0?backend=soft", roce=settings))


def connect(own, listener, source=None, **settings):
    with ThreadPoolExecutor() as pool:
        server = pool.submit(listener.accept, timeout=WAIT)
        url = f"{listener.addresses[0]}?backend=soft"
        client = rdma.connect(url, timeout=WAIT, source=source, roce=settings)
        return own(client), own(server.result())


def exchange(sender, receiver, data):
    with ThreadPoolExecutor() as pool:
        arriving = pool.submit(receiver.recv, timeout=3 * WAIT)
        sender.send(data, timeout=3 * WAIT)
        assert arriving.result() == data


def test_ids_on_one_address_share_an_adapter_which_then_frees_the_port(own):
    host = loopback_host()
    with ExitStack() as stack:
        first, second = (bound_id(stack.enter_context, host) for _ in range(2))
        client = stack.enter_context(CmId(**SOFT))
        client.resolve_addr((host, 7471))
        adapter = first.device
        assert adapter is second.device is client.device
    eventually(lambda: not adapter.is_open)
    occupy(own, host)


def test_a_client_in_another_process_takes_an_address_of_its_own(own):
    listener = listen(own)
    script = "import sys, rdmacm_core as r\nwith r.connect(sys.argv[1]) as c: c.send(b'hello')"
    url = f"{listener.addresses[0]}?backend=soft"
    client = own(subprocess.Popen([sys.executable, "-c", script, url]))
    with listener.accept(timeout=WAIT) as conn:
        assert conn.recv(timeout=WAIT) == b"hello"
        assert conn.peer_address.is_loopback
        assert conn.peer_address.host not in ("127.0.0.1", conn.local_address.host)
    assert client.wait(WAIT) == 0


def test_ipv6_loopback_serves_both_ends_of_one_process(own):
    client, server = connect(own, listen(own, "[::1]"))
    exchange(client, server, noise(100_000))
    assert server.peer_address.host == "::1"


def test_an_address_with_no_adapter_refuses_at_once():
    with pytest.raises(rdma.Refused):
        rdma.connect(f"roce://{loopback_host()}:7471?backend=soft", timeout=WAIT)


def test_a_taken_port_names_its_likely_owner_and_the_ways_out(own):
    host = loopback_host()
    occupy(own, host)
    with pytest.raises(OSError, match=r"4791.*taken, probably by .*; use ") as caught:
        bound_id(own, host)
    assert caught.value.errno == errno.EADDRINUSE


def test_diagnosis_tells_a_taken_port_from_our_own(own, monkeypatch):
    ours, theirs = loopback_host(), loopback_host()
    transport = bound_id(own, ours).transport_id._transport
    occupy(own, theirs)
    monkeypatch.setattr(transport, "local_addresses", lambda _: [Address(ours), Address(theirs)])
    findings = {finding.check: finding for finding in transport.diagnose(RoceConfig())}
    port = findings["port 4791"]
    assert (port.level, theirs in port.message, ours in port.message) == ("warning", True, False)
    assert "4096 on lo" in findings["mtu"].message
    assert "KiB" in findings["socket buffers"].message


def test_each_interface_is_a_device_with_a_gid_table(own):
    (device,) = [each for each in SoftRoce().devices(RoceConfig()) if each.name == "roce-lo"]
    gid = device.ports[0].gids[0]
    assert (gid.gid, gid.type) == ("::ffff:127.0.0.1", "roce-v2")
    client = own(CmId(**SOFT, device="roce-lo"))
    client.resolve_addr((loopback_host(), 7471))
    assert client.device.name == "roce-lo"


def test_a_gid_that_cannot_be_used_fails_early(own):
    with pytest.raises(rdma.ConfigError, match="only RoCE v2"):
        bound_id(own, loopback_host(), gid_type="v1")
    with pytest.raises(OSError, match=r"candidates are 0 \(127\.0\.0\.1\)"):
        bound_id(own, loopback_host(), gid_index=40)


def test_silence_times_out_on_schedule_and_suggests_the_version(own):
    host = loopback_host()
    occupy(own, host)
    timers = {"cm_response_timeout": 10, "cm_retries": 2, "ack_timeout": 8}
    with pytest.raises(OSError, match=r"3 requests.*only v1"):
        rdma.connect(f"roce://{host}:7471?backend=soft", timeout=WAIT, roce=timers)


@pytest.mark.parametrize(("asked", "allowed"), [(4096, 1024), (1024, 4096)])
def test_unequal_mtus_settle_on_the_smaller(own, asked, allowed):
    source = loopback_host()
    adapter = bound_id(own, source).device
    client, server = connect(own, listen(own, mtu=allowed), source, mtu=asked)
    for size in (1023, 1024, 1025, MIB):
        before = adapter.counters()
        exchange(client, server, noise(size))
        exchange(server, client, noise(size))
    assert adapter.counters()["sent"] - before["sent"] >= 1024
    assert adapter.counters()["received"] - before["received"] >= 1024


def test_a_listener_says_that_it_turned_a_larger_mtu_away(own, caplog, monkeypatch):
    monkeypatch.setattr("rdmacm_core.runtime.throttle.BURST", 10**6)  # Other tests have used it up.
    source = loopback_host()
    connect(own, listen(own, mtu=1024), source)
    (warning,) = [each.getMessage() for each in caplog.records if each.name == "rdmacm.roce"]
    assert f"turned away {source}, which asked for a RoCE MTU of 4096 where ours is 1024" in warning


@pytest.mark.slow
def test_a_bad_network_loses_no_connection_and_no_byte(own):
    timers = {"cm_response_timeout": 11, "ack_timeout": 14}
    hosts = loopback_host(), loopback_host()
    adapters = [bound_id(own, host).device for host in hosts]
    for seed, adapter in enumerate(adapters):
        adapter.impair(loss=0.05, duplication=0.02, reordering=0.02, seed=seed)
    listener = listen(own, hosts[0], **timers)
    for number in range(200):
        with ExitStack() as stack:
            client, server = connect(stack.enter_context, listener, hosts[1], **timers)
            exchange(client, server, noise(64, number))
    client, server = connect(own, listen(own, hosts[0]), hosts[1], cm_response_timeout=11)
    exchange(client, server, noise(MIB) * 64)
    for adapter in adapters:
        counters = adapter.counters()
        assert 0.04 < counters["dropped_impaired"] / counters["received"] < 0.06


def test_wireshark_reads_a_trace(own, tmp_path, monkeypatch):
    if not shutil.which("tshark") and os.environ.get("CI") != "true":
        pytest.skip("tshark is not installed")
    trace = tmp_path / "trace.pcapng"
    monkeypatch.setenv("RDMACM_TRACE", str(trace))
    for host in (loopback_host(), "[::1]"):
        with ExitStack() as stack:
            client, server = connect(
                stack.enter_context, listen(stack.enter_context, host), tos=104
            )
            exchange(client, server, noise(200_001))
            client.flush()
    fields = ["_ws.malformed", "ip.dsfield", "ip.checksum.status", "_ws.col.Info"]
    command = ["tshark", "-r", trace, "-o", "ip.check_checksum:TRUE", "-T", "fields"]
    printed = subprocess.check_output([*command, *(f"-e{name}" for name in fields)], text=True)
    rows = [line.split("\t") for line in printed.splitlines()]
    assert not any(malformed for malformed, *_ in rows)
    assert {(tos, good) for _, tos, good, info in rows if tos and "RC " in info} == {("0x68", "1")}
    for step in (
        "ConnectRequest",
        "ConnectReply",
        "ReadyToUse",
        "Middle",
        "Read",
        "Acknowledge",
        "DisconnectRequest",
    ):
        assert sum(step in info for *_, info in rows) >= 2
