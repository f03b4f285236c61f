"""Connections with rails on the soft backends, through their public calls."""

import asyncio
import errno
import gc
import os
import random
import select
import subprocess
import sys

import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.endpoint.listening import admission
from rdmacm_core.testing.processes import eventually
from tests.endpoint.conftest import PATIENCE
from tests.rails.conftest import await_rails, break_all, break_rail, rails_up, urls
from tests.rails.traffic import Traffic

MIB = 1 << 20


def offer(conn, buffer, access="rw"):
    return rdma.RemoteRegion.from_bytes(conn.export(conn.register(buffer, access)).to_bytes())


def readable(conn, timeout=0):
    return bool(select.select([conn], [], [], timeout)[0])


# Agreeing and joining


@pytest.mark.parametrize(("ours", "theirs"), [(1, 1), (2, 1), (1, 2)])
def test_unless_both_ends_ask_the_connection_is_an_ordinary_one(ends, ours, theirs):
    client, server = ends.pair({"rails": ours}, rails=theirs)
    assert type(client) is type(server) is rdma.Connection
    client.send(b"12345")
    assert server.recv(PATIENCE) == b"12345"
    (rail,) = client.rails
    assert (rail.up, rail.bytes_sent, rail.peer_address) == (True, 5, client.peer_address)
    client.close()
    assert not client.rails[0].up


def test_the_application_sees_one_request_and_one_connection(joined):
    listener, client, server = joined(("iwarp", "roce", "ib"), max_connections=1)
    assert isinstance(client, rdma.Connection) and isinstance(server, rdma.Connection)
    assert {rail.transport for rail in server.rails} == {"iwarp", "roce", "ib"}
    break_rail(server)
    await_rails(3, client, server)
    assert (listener.stats.accepted, listener.stats.open) == (1, 1)
    with pytest.raises(rdma.Timeout):
        listener.get_request(0)
    client.close()
    assert eventually(lambda: not listener.stats.open, PATIENCE)


@pytest.mark.parametrize(("ours", "theirs"), [(2, 3), (3, 2)])
def test_the_smaller_setting_holds(joined, ours, theirs):
    _, client, server = joined(("iwarp",) * 3, {"rails": ours}, rails=theirs)
    for _ in range(20):
        client.ping(PATIENCE)
    assert len(client.rails) == len(server.rails) == 2


@pytest.mark.parametrize("settings", [{"rails": 2}, {"reconnect": True}])
def test_raw_framing_cannot_rejoin(settings):
    with pytest.raises(rdma.ConfigError, match="raw"):
        rdma.EndpointConfig(framing="raw", **settings)


def test_a_joining_rail_must_pass_allow(ends, caplog):
    addresses = ["iwarp://127.0.0.1:0", "iwarp://[::1]:0"]
    listener = ends.listen(rdma.EndpointConfig(address=addresses, rails=2, allow="127.0.0.0/8"))
    client, server = ends.join(listener, rdma.EndpointConfig(address=listener.addresses, rails=2))
    assert eventually(lambda: "not allowed" in caplog.text, PATIENCE)
    assert len(client.rails) == len(server.rails) == 1


# Messages


def test_messages_of_every_shape_arrive_whole_and_in_order(joined):
    _, client, server = joined()
    data = random.randbytes(5 * MIB)
    region = client.register(bytearray(data))
    sent = [b"", b"x", data, [data[:7], np.frombuffer(data, "u1")[7:]], region, bytearray(data)]
    for message in sent:
        client.send(message, PATIENCE)
    assert [server.recv(PATIENCE) for _ in range(4)] == [b"", b"x", data, data]
    with pytest.raises(rdma.BufferTooSmall) as raised:
        server.recv_into(bytearray(10), PATIENCE)
    assert raised.value.size == len(data)
    head, tail = bytearray(3), bytearray(len(data))
    assert server.recv_into([head, bytearray(), server.register(tail)], PATIENCE) == len(data)
    assert head + tail[:-3] == data == server.recv(PATIENCE)
    assert all(rail.bytes_sent for rail in client.rails)
    assert sum(rail.bytes_received for rail in server.rails) == client.stats.bytes_sent


def test_a_message_above_the_peers_limit_is_refused_and_one_at_it_passes(joined):
    _, client, server = joined(max_message_size=5000)
    with pytest.raises(rdma.InvalidArgument, match="5000"):
        client.send(bytes(5001))
    client.send(bytes(5000))
    assert len(server.recv(PATIENCE)) == 5000


def test_poll_and_fileno_tell_of_messages_transfers_and_the_end(joined):
    _, client, server = joined()
    assert not server.poll() and not readable(server)
    client.send(b"1")
    assert server.poll(PATIENCE) and readable(server)
    server.recv()
    assert not readable(server)
    transfer = server.start_read(server.register(bytearray(9)), offer(client, bytearray(9)))
    assert readable(server, PATIENCE) and server.finished() == [transfer]
    assert not readable(server) and not server.finished()
    client.close()
    assert readable(server, PATIENCE) and server.poll() and client.fileno() == -1


# Transfers


@pytest.mark.parametrize("columns", [None, 3, 4])
@pytest.mark.parametrize("call", ["read", "write"])
def test_spans_are_cut_over_the_rails_and_land_where_they_should(joined, call, columns):
    _, client, server = joined()
    rng = np.random.default_rng(1)
    sources, sinks = rng.integers(1, 256, (3, MIB), "u1"), np.zeros((3, MIB), "u1")
    ours, theirs = (sources, sinks) if call == "write" else (sinks, sources)
    blocks = rng.permutation(16)[:12] << 16
    spans = [(rng.integers(3), a, a, rng.choice([0, 7, 65_000])) for a in blocks]
    spans = [(i, a + 3, b + 3, n) for i, a, b, n in spans]
    expected = np.zeros_like(sinks) if columns else sources
    for index, at, _, length in spans if columns else ():
        layers = index if columns == 4 else slice(None)
        expected[layers, at : at + length] = sources[layers, at : at + length]
    local, remote = [client.register(row) for row in ours], [offer(server, row) for row in theirs]
    table = columns and np.array(spans)[:, -columns:]
    transfer = getattr(client, f"start_{call}")(local, remote, table, notify=b"done")
    assert server.recv(PATIENCE) == b"done"
    assert np.array_equal(sinks, expected)
    transfer.wait(0)


@pytest.mark.parametrize(
    ("spans", "fault"),
    [
        ([(0, 0, 1), (0, 5, 6), (0, 9, 9)], "span 1 ends at byte 11 of a remote region"),
        ([(0, 0, 0, 1), (1, 0, 0, 1)], "span 1 names pair 1"),
        ([(-1, 0, 1)], "span 0 has a negative"),
    ],
)
def test_a_bad_span_is_named_before_any_byte_moves(joined, spans, fault):
    _, client, server = joined()
    target = bytearray(10)
    with pytest.raises(rdma.InvalidArgument, match=fault):
        client.write_many(client.register(b"x" * 10), offer(server, target), spans)
    client.flush(PATIENCE)
    assert target == bytes(10)


def test_what_the_peer_does_not_allow_fails_the_transfer_and_not_the_connection(joined):
    _, client, server = joined()
    local, token = client.register(bytearray(8)), offer(server, bytearray(8), "r")
    region = server.register(bytearray(8), "rw")
    closed = server.export(region)
    client.write(local, closed, PATIENCE)
    region.close()
    beyond = rdma.RemoteRegion(token.address + 4, token.rkey, 8)
    for call, remote in (client.write, token), (client.read, beyond), (client.write, closed):
        with pytest.raises(rdma.InvalidArgument) as raised:
            call(local, remote, PATIENCE)
        assert raised.value.errno == errno.EACCES
    client.read(local, token, PATIENCE)


def test_a_token_is_of_no_use_to_the_peer_of_another_connection(joined):
    _, _, server = joined()
    _, stranger, _ = joined()
    with pytest.raises(rdma.InvalidArgument):
        stranger.read(stranger.register(bytearray(8)), offer(server, bytearray(8)), PATIENCE)


def test_after_a_cancel_no_byte_moves_though_a_rail_fails_under_it(joined):
    _, client, server = joined()
    source, target = np.ones(32 * MIB, "u1"), np.zeros(32 * MIB, "u1")
    local, remote = client.register(source), offer(server, target)
    cancelled = 0
    for turn in range(6):
        await_rails(2, client, server)
        transfer = client.start_write([local] * 64, [remote] * 64, notify=b"never")
        assert eventually(lambda: target[0], PATIENCE)
        break_rail((client, server)[turn % 2], turn // 2)
        transfer.cancel(PATIENCE)
        target[:] = 0
        cancelled += transfer.cancelled
        client.ping(PATIENCE)
        assert not target.any()
    assert cancelled == 6 and not server.poll()


def test_closing_a_region_fails_its_transfer_and_no_other(joined):
    _, client, server = joined()
    remote = offer(server, bytearray(8 * MIB))
    doomed, spared = (client.register(bytearray(8 * MIB)) for _ in range(2))
    first, second = (
        client.start_read([doomed] * 999, [remote] * 999),
        client.start_read(spared, remote),
    )
    doomed.close()
    with pytest.raises(rdma.InvalidState):
        first.wait(PATIENCE)
    second.wait(PATIENCE)


# Failover and the end


@pytest.mark.parametrize("transports", [("iwarp", "iwarp"), ("roce", "ib")])
def test_traffic_and_old_tokens_outlive_every_rail(joined, transports):
    _, client, server = joined(transports, receive_limit="1MiB")
    ours, theirs = Traffic(client), Traffic(server)
    for turn in range(8):
        rounds = ours.rounds
        assert eventually(lambda then=rounds: ours.rounds > then or ours.errors, PATIENCE)
        for index in range(1 + (turn % 4 == 3)):
            break_rail((client, server)[turn % 2], index)
    for step in ours.stop, theirs.stop, ours.finish, theirs.finish:
        step()
    await_rails(2, client, server)


@pytest.fixture
def no_rejoining(monkeypatch):
    """Call it to have the listener turn every rail down, though it knows the connection."""
    return lambda: monkeypatch.setattr(admission, "SPARE_RAILS", -64)


def test_with_no_rail_left_it_ends_with_the_cause_of_each(joined, no_rejoining):
    _, client, _ = joined(client={"failover_timeout": 0.05})
    no_rejoining()
    break_all(client, "first cause", "second cause")
    with pytest.raises(rdma.ConnectionClosed, match="has had no rail for") as raised:
        client.recv(PATIENCE)
    assert "first cause" in str(raised.value) and "second cause" in str(raised.value)
    assert client.closed and not rails_up(client)


@pytest.mark.parametrize("how", ["close", "background", "drop", "exception", "abort"])
def test_the_peer_learns_how_it_ended_without_waiting_for_a_failover(ends, how):
    listener = ends.listen(rdma.EndpointConfig(address=urls("iwarp", "iwarp"), rails=2))
    accepted = ends.submit(listener.accept, PATIENCE)
    client = rdma.connect(rdma.EndpointConfig(address=listener.addresses, rails=2))
    server = ends.keep(accepted.result())
    client.send(bytes(3 * MIB))
    if how == "exception":
        with pytest.raises(KeyError), client:
            raise KeyError
    elif how == "drop":
        del client
    else:
        client.abort() if how == "abort" else client.close(0 if how == "background" else None)
    received = []
    with pytest.raises(rdma.ConnectionClosed, match=r"the peer (closed|aborted)") as raised:
        while True:
            received.append(len(server.recv(PATIENCE)))
    assert isinstance(raised.value, rdma.PeerClosed) == (how not in ("exception", "abort"))
    assert received == [3 * MIB] or how == "abort"


def test_close_raises_if_the_peer_cannot_have_what_was_sent(joined, no_rejoining):
    _, client, server = joined()
    no_rejoining()
    ends = client.register(bytearray(8)), offer(server, bytearray(8))
    break_all(client, "cut", "cut")
    client.start_write(*ends)
    with pytest.raises(rdma.Timeout, match="had not confirmed"):
        client.close(0.05)


def test_no_descriptor_outlives_the_connection(joined):
    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    listener, client, server = joined()
    client.fileno()
    listener.close(), client.close(), server.close()
    assert eventually(lambda: descriptors() <= before, PATIENCE)


def test_a_program_that_exits_without_closing_loses_nothing_and_may_fork(ends):
    listener = ends.listen(rdma.EndpointConfig(address=urls("iwarp", "iwarp"), rails=2))
    program = f"""if True:
        import os, rdmacm_core as rdma
        conn = rdma.connect(address={[str(address) for address in listener.addresses]}, rails=2)
        if not os.fork():
            try:
                conn.send(b"from the child")
            except rdma.InvalidState:
                conn.close()
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
        for _ in range(20):
            conn.send(bytes(1_000_000))
    """
    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", program]) as process:
        server = ends.keep(listener.accept(PATIENCE))
        assert [len(server.recv(PATIENCE)) for _ in range(20)] == [1_000_000] * 20
        with pytest.raises(rdma.PeerClosed):
            server.recv(PATIENCE)
    assert process.returncode == 0


def test_under_asyncio():
    async def main():
        config = rdma.EndpointConfig(address=urls("iwarp", "iwarp"), rails=2)
        async with aio.listen(config) as listener:
            connecting = aio.connect(config.replace(address=listener.addresses))
            client, server = await asyncio.gather(connecting, listener.accept())
            async with client, server:
                assert isinstance(client, aio.Connection) and await client.ping(PATIENCE) > 0
                receivers = [asyncio.create_task(server.recv()) for _ in range(50)]
                await asyncio.sleep(0.01)
                receivers.pop(0).cancel()
                await asyncio.gather(*(client.send(bytes([n]) * 70_000) for n in range(49)))
                assert sorted(m[0] for m in await asyncio.gather(*receivers)) == list(range(49))

                source, sink = random.randbytes(8 * MIB), bytearray(8 * MIB)
                local, remote = client.register(sink), offer(server, source, "r")
                reading = asyncio.create_task(client.read([local] * 999, [remote] * 999))
                await asyncio.sleep(0.01)
                break_rail(client, 1)
                reading.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await reading
                transfer = client.start_read(local, remote, notify=b"read")
                assert isinstance(transfer, aio.Transfer)
                await transfer
                assert sink == source and await server.recv(PATIENCE) == b"read"

    asyncio.run(asyncio.wait_for(main(), 2 * PATIENCE))


@pytest.mark.parametrize("settings", [{"rails": 2}, {"reconnect": True}], ids=str)
def test_a_stream_loses_no_byte_to_rails_that_break(settings):
    data, settings = random.Random(1).randbytes(8 * MIB), settings | {"retry_backoff": 0.01}

    async def echo(reader, writer):
        while chunk := await reader.read(MIB):
            writer.write(chunk)
            await writer.drain()
        writer.close()

    async def feed(writer):
        for turn, start in enumerate(range(0, len(data), MIB)):
            writer.write(data[start : start + MIB])
            break_rail(writer.get_extra_info("connection"), turn)
            await writer.drain()
        writer.write_eof()

    async def main():
        addresses = urls(*["iwarp"] * settings.get("rails", 1))
        async with await aio.start_server(echo, address=addresses, **settings) as server:
            reader, writer = await aio.open_connection(address=server.addresses, **settings)
            echoed, _ = await asyncio.gather(reader.read(), feed(writer))
            writer.close()
            await writer.wait_closed()
            return echoed

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE)) == data
