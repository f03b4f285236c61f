"""`rdma://` takes shared memory by itself, and a program need not know."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing import Faults

PATIENCE = 20


@contextmanager
def pair(listen="rdma://127.0.0.1:0", connect="rdma://127.0.0.1:{}", delay=0, **settings):
    with ExitStack() as stack:
        listener = stack.enter_context(rdma.listen(listen, **settings))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        connecting = pool.submit(rdma.connect, connect.format(listener.port), **settings)
        time.sleep(delay)
        stack.callback((server := listener.accept(PATIENCE)).abort)
        stack.callback((client := connecting.result()).abort)
        yield client, server


@pytest.mark.parametrize(
    ("listen", "connect"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("*", "127.0.0.9"),
        ("[::]", "127.0.0.1"),
        ("[::]", "[::1]"),
        ("localhost", "localhost"),
    ],
)
def test_two_ends_of_one_host_take_it_and_see_ip_addresses(listen, connect):
    with pair(f"rdma://{listen}:0", f"rdma://{connect}:{{}}") as (client, server):
        assert client.transport == server.transport == "shm"
        assert client.local_address == server.peer_address
        assert client.peer_address == server.local_address
        assert server.peer_address.is_loopback and server.peer_address.port


def test_it_is_taken_though_the_listener_is_slow_to_accept():
    with pair(delay=0.1, connect_stagger=0.001) as (client, _):
        assert client.transport == "shm"


@pytest.mark.parametrize(
    "ends",
    [
        {"listen": "iwarp://127.0.0.1:0"},
        {"connect": "iwarp://127.0.0.1:{}"},
        {"transports": ["iwarp"]},
    ],
)
def test_either_end_can_keep_to_soft_iwarp_without_a_warning(ends, caplog):
    with pair(**ends) as (client, server):
        assert client.transport == server.transport == "iwarp"
        assert not caplog.records


def test_a_listener_gives_out_only_addresses_that_other_hosts_can_use():
    with rdma.listen("rdma://127.0.0.1:0") as listener:
        assert [address.transport for address in listener.addresses] == ["iwarp"]


def test_a_bare_id_stays_reachable_from_other_hosts():
    with rdma.CmId() as cm_id:
        cm_id.bind_addr("127.0.0.1:0")
        assert cm_id.transport == "iwarp"


def test_allow_holds():
    with rdma.listen("rdma://127.0.0.1:0", allow=["127.0.0.2"]) as listener:
        url = f"shm://127.0.0.1:{listener.port}"
        with pytest.raises(rdma.Refused, match="not allowed"):
            rdma.connect(url)
        with ThreadPoolExecutor(1) as pool:
            accepting = pool.submit(listener.accept, PATIENCE)
            with rdma.connect(url, source="127.0.0.2"), accepting.result() as server:
                assert server.peer_address.host == "127.0.0.2"


def test_faults_of_soft_iwarp_still_reach_a_program_that_says_rdma():
    with Faults("iwarp") as faults, pair() as (client, _):
        faults.cut()
        with pytest.raises(rdma.ConnectionClosed):
            client.recv(PATIENCE)
    with pair() as (client, _):
        assert client.transport == "shm"


def test_it_can_have_faults_of_its_own():
    with Faults("shm") as faults:
        with pair() as (client, _):
            faults.cut()
            with pytest.raises(rdma.ConnectionClosed):
                client.recv(PATIENCE)
        faults.refuse()
        with pair() as (client, _):
            assert client.transport == "iwarp"


def test_a_trace_still_has_the_packets(tmp_path, monkeypatch):
    monkeypatch.setenv("RDMACM_TRACE", str(trace := tmp_path / "trace.pcapng"))
    with pair() as (client, server):
        client.send(b"to be found in the trace")
        server.recv(PATIENCE)
    assert b"to be found in the trace" in trace.read_bytes()
    with pair("shm://127.0.0.1:0", "shm://127.0.0.1:{}") as (client, _):
        assert client.transport == "shm"
