"""An adapter's send queue follows its port's rate and the limit on locked memory."""

from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.side import pattern, same
from tests.kernel.fakes import on

BLOCK, BLOCKS, MIB = 4096, 1000, 1 << 20


@pytest.fixture
def set_rate(host, request):
    port = host.port(request.node.callspec.params["adapter"])
    return lambda text: host.write(port / "rate", text)


def bytes_in_flight(host, adapter):
    """Of a transfer of small blocks, before the first has completed."""
    client, server = adapter.connections()
    data = pattern(BLOCK * BLOCKS)
    remote = server.export(server.register(landing := bytearray(len(data)), "w"))
    local = client.register(data)
    client.write(local[:1], remote[:1])
    client.flush()
    spans = [(at, at, BLOCK) for at in reversed(range(0, len(data), BLOCK))]
    with host.library.paused(), host.library.counting() as grown:
        transfer = client.start_write(local, remote, spans)
    transfer.wait(adapter.patience)
    assert same(landing, data)
    return grown.writes * BLOCK


@on("mlx5-ib", "irdma")
@pytest.mark.parametrize("gigabits", [100, 400, 800])
def test_two_round_trips_of_small_blocks_are_in_flight(host, adapter, set_rate, gigabits):
    set_rate(f"{gigabits} Gb/sec (4X NDR)")
    host.limit_locked_memory(1 << 30)
    round_trip = gigabits * 1e9 / 8 * 10e-6
    assert 2 * round_trip <= bytes_in_flight(host, adapter) <= 4 * round_trip


@on("mlx5-ib")
@pytest.mark.parametrize("rate", ["2.5 Gb/sec (1X SDR)", "", "unknown"])
def test_a_slow_or_unknown_port_gets_a_shallow_queue(host, adapter, set_rate, rate):
    set_rate(rate)
    assert 0 < bytes_in_flight(host, adapter) < 60 * BLOCK


@on("mlx5-ib", "bnxt_re")
@pytest.mark.parametrize("limit", [8 * MIB, 16 * MIB, 64 * MIB])
def test_100_connections_on_the_fastest_port_fit_the_limit(host, adapter, set_rate, limit):
    set_rate("800 Gb/sec (4X XDR)")
    host.limit_locked_memory(limit)
    with host.library.counting() as grown:
        adapter.connections()
    assert 50 * grown.pinned_bytes <= limit


@on("mlx5-roce")
def test_thread_that_keeps_the_queue_full_leaves_turns_for_others(host, adapter):
    host.library.settings.keeps_up = True
    client, server = adapter.connections()
    size = 64 << 10
    remote = server.export(server.register(landing := bytearray(size), "w"))
    spans = array("q", [0, 0, size]) * 400_000
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(client.write_many, client.register(b"x" * size), remote, spans)
        assert adapter.eventually(lambda: landing[0])
        for _ in range(150):
            client.send(b"")
        client.abort()
        assert isinstance(writing.exception(), rdma.ConnectionClosed), "it had to finish first"
