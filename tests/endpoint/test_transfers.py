"""What a transfer refuses, and how much it takes. The conformance suite has what it does."""

import asyncio
import gc
import os
import signal
import weakref
from contextlib import nullcontext

import numpy
import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.testing.processes import eventually
from tests.endpoint.scripted import PATIENCE


def stop(process):
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


@pytest.fixture
def layers(ends):
    client, server = ends.pair(max_message_size=1000)
    sinks = [bytearray(100), bytearray(50)]
    remotes = [server.export(server.register(b"x" * 80, "r")) for _ in sinks]
    return client, [client.register(sink) for sink in sinks], remotes, sinks


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        (
            [(0, 0, 1), (40, 0, 11)],
            "span 1 ends at byte 51 of a local region of 50 bytes, in pair 1",
        ),
        ([(0, 0, 0, 1), (0, 0, 79, 2)], "span 1 ends at byte 81 of a remote region .* in pair 0"),
        ([(0, 0, 0, 1), (2, 0, 0, 1)], "span 1 names pair 2, and there are 2"),
        (numpy.array([(0, 0, 0, 1), (-1, 0, 0, 1)]), "span 1 names pair -1"),
        ([(0, 0, 0, 1), (1, 0, 0, -1)], "span 1 has a negative"),
        ([(0, 0, 1), (0, 0, 0, 1)], "span 1: each needs three numbers, or each four"),
        ([(0, 0, 1), (0, 0, "1")], "span 1: 'str'"),
        ([(0, 0, 1), (0, 0, 1 << 64)], "span 1: "),
        (None, "in pair 0 local has 100 bytes while remote has 80"),
    ],
)
def test_a_bad_span_or_pair_is_named_and_nothing_moves(layers, spans, cause):
    client, local, remote, sinks = layers
    with pytest.raises(rdma.InvalidArgument, match=cause):
        client.start_read(local, remote, spans, notify=b"never")
    client.flush(PATIENCE)
    assert not any(sinks[0] + sinks[1]) and not client.stats.messages_sent


def test_lists_that_do_not_pair_up(layers):
    client, local, remote, _ = layers
    with pytest.raises(rdma.InvalidArgument, match=r"2 local regions with 1 remote .* pair 1"):
        client.start_read(local, remote[:1], [(0, 0, 1)])
    with pytest.raises(TypeError, match="in pair 1, not bytes"):
        client.start_read(local, [remote[0], remote[1].to_bytes()], [(0, 0, 1)])
    local[1].close()
    with pytest.raises(rdma.InvalidState, match="pair 1: the region is closed"):
        client.start_read(local, remote, [(0, 0, 1)])


def test_a_notice_that_the_peer_would_not_take_is_refused_at_the_start(layers):
    client, local, remote, sinks = layers
    with pytest.raises(rdma.InvalidArgument, match="max_message_size"):
        client.start_read(local, remote, [(0, 0, 1)], notify=bytes(1001))
    client.flush(PATIENCE)
    assert not any(sinks[0])


def test_a_transfer_of_nothing_is_done_and_notifies(ends):
    client, server = ends.pair()
    assert client.start_write([], [], notify=b"nothing").done()
    assert server.recv(PATIENCE) == b"nothing"


def test_spans_are_taken_as_they_were_at_the_start(ends):
    client, server = ends.pair()
    count = 200_000
    source, sink = numpy.arange(count), numpy.zeros(count, int)
    offsets = 8 * numpy.arange(count)
    spans = numpy.stack([offsets, offsets[::-1], numpy.full(count, 8)], axis=1)
    remote = server.export(server.register(source, "r"))
    transfer = client.start_read(client.register(sink), remote, spans)
    spans[:] = 1 << 40
    transfer.wait(PATIENCE)
    assert (sink == source[::-1]).all() and client.stats.bytes_read == 8 * count


def test_five_thousand_open_transfers_end_and_notify_in_order(ends):
    client, server = ends.pair()
    local = client.register(bytes(4096))
    remote = server.export(server.register(bytearray(4096), "w"))
    notices = [b"%d" % number for number in range(5000)]
    transfers = [client.start_write(local, remote, notify=notice) for notice in notices]
    assert [server.recv(PATIENCE) for _ in notices] == notices
    assert client.finished() == transfers


def test_closing_a_domain_stops_the_transfers_of_all_its_connections(ends):
    domain, listener = rdma.Domain(), ends.listen()
    local, transfers = domain.register(sink := bytearray(1 << 20)), []
    for _ in range(2):
        client, server = ends.join(listener, domain=domain)
        remote = server.export(server.register(bytes(1 << 20), "r"))
        transfers.append(client.start_read(local, remote, [(0, 0, 1 << 20)] * 100_000))
    domain.close()
    sink.clear()
    for transfer in transfers:
        with pytest.raises(rdma.InvalidState, match="region was closed"):
            transfer.wait(0)
    assert client.ping(PATIENCE) > 0


def test_closing_a_domain_waits_one_linger_for_all_its_stopped_peers(ends, python):
    domain, linger = rdma.Domain(), 0.5
    program = """
        listener = rdma.listen("iwarp://127.0.0.1:0")
        print(listener.addresses[0], flush=True)
        conns = []
        while True:
            conns.append(conn := listener.accept())
            conn.send(conn.export(conn.register(bytearray(100), "r")).to_bytes())
    """
    process = python(program)
    address, local = process.stdout.readline().strip(), domain.register(bytearray(100))
    conns = [ends.keep(rdma.connect(address, domain=domain, linger=linger)) for _ in range(20)]
    remotes = {conn: rdma.RemoteRegion.from_bytes(conn.recv(PATIENCE)) for conn in conns}
    for conn, remote in remotes.items():
        conn.read(local, remote, PATIENCE)
    stop(process)
    transfers = [conn.start_read(local, remote) for conn, remote in remotes.items()]
    ends.submit(domain.close).result(10 * linger)
    assert all(conn.closed for conn in conns) and all(each.done() for each in transfers)


@pytest.mark.parametrize("way", ["read", "write"])
def test_cancel_ends_the_connection_if_the_peer_does_not_answer(client, way):
    process, conn = client("""
        conn.send(conn.export(conn.register(bytearray(100), "rw")).to_bytes())
        input()
    """)
    remote = rdma.RemoteRegion.from_bytes(conn.recv(PATIENCE))
    conn.read(local := conn.register(bytearray(100)), remote, PATIENCE)
    stop(process)
    transfer = getattr(conn, f"start_{way}")(local, remote)
    with pytest.raises(rdma.Timeout, match="did not confirm"):
        transfer.cancel(0.05)
    assert conn.closed and transfer.done()


def test_two_tasks_await_one_transfer_and_one_gives_up():
    async def main():
        async with aio.listen("iwarp://127.0.0.1:0") as listener:
            client, server = await asyncio.gather(
                aio.connect(listener.addresses[0]), listener.accept()
            )
        async with client, server:
            remote = server.export(server.register(b"x" * (1 << 20), "r"))
            local = client.register(sink := bytearray(1 << 20))
            transfer = client.start_read(local, remote, [(0, 0, 1 << 20)] * 200)
            patient, impatient = (asyncio.ensure_future(transfer) for _ in range(2))
            await asyncio.sleep(0)
            impatient.cancel()
            await patient
            assert sink == b"x" * (1 << 20) and not transfer.cancelled

    asyncio.run(main())


@pytest.fixture
def stale(ends):
    """A client, a region of its own, and a token that its peer has revoked."""
    client, server = ends.pair()
    server.revoke(token := server.export(server.register(bytearray(8), "rw")))
    return client, client.register(bytearray(8)), token


@pytest.mark.parametrize("way", ["read", "write"])
@pytest.mark.parametrize("dropped", ["at once", "when done"])
def test_close_raises_the_refusal_of_a_transfer_that_nobody_waited_for(stale, way, dropped):
    client, local, token = stale
    transfer = getattr(client, f"start_{way}")(local, token)
    assert dropped == "at once" or eventually(transfer.done, PATIENCE)
    del transfer
    with pytest.raises(rdma.InvalidArgument, match=f"a {way} on .*nobody waited.*no export"):
        client.close()
    client.close()


def test_refusal_that_nobody_waited_for_is_logged_while_the_connection_lives(stale, caplog):
    client, local, token = stale
    client.start_write(local, token)
    assert eventually(lambda: "nobody waited" in caplog.text, PATIENCE)
    client.flush(PATIENCE)


@pytest.mark.parametrize("call", ["wait", "stop", "cancel"])
def test_close_does_not_raise_a_refusal_that_was_seen_or_waived(stale, call, caplog):
    client, local, token = stale
    transfer = client.start_write(local, token)
    assert eventually(transfer.done, PATIENCE)
    with pytest.raises(rdma.InvalidArgument) if call == "wait" else nullcontext():
        getattr(transfer, call)()
    gone = weakref.ref(transfer)
    del transfer
    gc.collect()
    client.close()
    assert gone() is None and "nobody waited" not in caplog.text
