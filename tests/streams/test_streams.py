"""Streams, transports and servers behave as asyncio's own do."""

import asyncio
import random
import ssl
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trustme

import rdmacm_core as rdma
from rdmacm_core import aio
from tests.streams.ends import DATA, URL, Recorder, facing_a_connection, pair
from tests.support.targets import SOFT_TARGETS


async def test_bytes_arrive_in_order_and_close_ends_them(loop, contexts):
    async with pair(contexts) as (_, writer, reader, server_writer):
        sizes, sent = random.Random(1), 0
        while sent < len(DATA):
            size = int(2 ** sizes.uniform(0, 21))
            writer.write(piece := bytearray(DATA[sent : sent + size]))
            piece[:] = bytes(len(piece))  # It is ours again at once.
            sent += size
        writer.writelines([b"the ", memoryview(b"end")])
        writer.close()
        assert await reader.read() == DATA + b"the end"
        server_writer.close()
        await asyncio.gather(writer.wait_closed(), server_writer.wait_closed())


@pytest.mark.parametrize("transport", SOFT_TARGETS)
async def test_write_eof_leaves_the_other_direction_open(loop, transport):
    async with pair(url=SOFT_TARGETS[transport].url) as (reader, writer, theirs, their_writer):
        writer.write(DATA)
        assert writer.can_write_eof()
        writer.write_eof()
        with pytest.raises(RuntimeError):
            writer.write(b"late")
        their_writer.write((await theirs.read())[::-1])
        their_writer.close()
        assert await reader.read() == DATA[::-1]


async def test_extra_info(loop, contexts):
    async with pair(contexts) as (_, client, _, server):
        assert client.get_extra_info("peername") == server.get_extra_info("sockname")
        assert client.get_extra_info("sockname") == server.get_extra_info("peername")
        assert isinstance(client.get_extra_info("connection"), aio.Connection)
        assert client.get_extra_info("socket", "none") == "none"
        assert bool(client.get_extra_info("peercert")) == bool(contexts.client)


async def test_a_slow_reader_holds_the_writer_back(loop, contexts):
    async with pair(contexts) as (_, writer, reader, _):
        written, chunk = 0, DATA[: 1 << 16]
        with suppress(TimeoutError):
            while written < 64 << 20:
                writer.write(chunk)
                written += len(chunk)
                await asyncio.wait_for(writer.drain(), 0.1)
        # The default receive_limit, and a few messages in the hands of either side.
        assert written < 12 << 20
        assert await reader.readexactly(written) == chunk * (written >> 16)
        await writer.drain()


@pytest.mark.parametrize("peer_reads", [True, False])
def test_a_loop_that_shuts_down_still_sends_what_a_closed_stream_holds(loop, peer_reads):
    async def write_and_leave(address):
        _, writer = await aio.open_connection(address, linger=60 if peer_reads else 0.05)
        writer.write(DATA)
        writer.close()

    def client(address):
        with asyncio.Runner(loop_factory=type(loop)) as runner:
            runner.run(write_and_leave(address))

    with ThreadPoolExecutor(1) as pool, rdma.listen(URL, receive_limit="64KiB") as listener:
        leaving = pool.submit(client, listener.addresses[0])
        with listener.accept(60) as conn:
            if peer_reads:
                assert b"".join(iter(lambda: conn.recv(60), b"")) == DATA
            leaving.result(60)


async def test_a_stream_at_rest_gives_up_its_buffer_for_large_messages(loop):
    def large_buffers():
        return sum(trace.size >> 20 for trace in tracemalloc.take_snapshot().traces)

    async with pair() as (_, writer, reader, _):
        tracemalloc.start()
        try:
            writer.write(DATA)
            assert await reader.readexactly(len(DATA)) == DATA
            while large_buffers():
                await asyncio.sleep(0.1)
        finally:
            tracemalloc.stop()
        writer.write(DATA)
        assert await reader.readexactly(len(DATA)) == DATA


async def test_writing_to_a_peer_that_has_gone_raises(loop):
    async with pair() as (reader, writer, _, theirs):
        theirs.close()
        assert await reader.read() == b""
        with pytest.raises((BrokenPipeError, ConnectionResetError)):
            while True:
                writer.write(b"anybody?")
                await writer.drain()
                await asyncio.sleep(0.001)


async def test_a_protocol_hears_each_event_once(loop):
    async with facing_a_connection(protocol := Recorder()) as (transport, conn):
        transport.set_write_buffer_limits(100)
        assert transport.get_write_buffer_limits() == (25, 100)
        transport.write(DATA)
        assert transport.get_write_buffer_size() == len(DATA)
        transport.pause_reading()
        await conn.send(b"held")
        await conn.send(b"")
        received = b""
        while len(received) < len(DATA):
            received += await conn.recv()
        while transport.get_write_buffer_size():
            await asyncio.sleep(0.001)
        assert protocol.events == ["made", "pause", "resume"] and not transport.is_reading()
        transport.resume_reading()
        assert await protocol.lost is None
        assert protocol.events[3:] == [b"held", "eof"] and type(protocol.events[3]) is bytes
        assert received == DATA and await conn.recv() == b""


async def test_a_buffered_protocol_may_pause_within_a_message(loop):
    class Sipper(asyncio.BufferedProtocol):
        connection_made, connection_lost = Recorder.connection_made, Recorder.connection_lost
        __init__ = Recorder.__init__
        buffer = bytearray(4)

        def get_buffer(self, hint):
            return self.buffer

        def buffer_updated(self, size):
            assert self.transport.is_reading()
            self.events.append(self.buffer[:size])
            self.transport.pause_reading()
            loop.call_soon(self.transport.resume_reading)

    async with facing_a_connection(protocol := Sipper()) as (_, conn):
        await conn.send(b"0123456789")
        await conn.send(b"")
        assert await protocol.lost is None
        assert protocol.events == ["made", b"0123", b"4567", b"89"]


async def test_an_exception_in_the_protocol_is_reported_and_ends_the_stream(loop):
    reported, protocol = [], Recorder()
    loop.set_exception_handler(lambda _, context: reported.append(context["exception"]))
    protocol.data_received = lambda data: 1 / 0
    async with facing_a_connection(protocol) as (_, conn):
        await conn.send(b"x")
        error = await protocol.lost
        assert isinstance(error, ZeroDivisionError) and reported == [error]
        assert await conn.recv() == b""


async def test_a_peer_cannot_send_a_huge_message(loop):
    async with facing_a_connection(Recorder()) as (_, conn):
        with pytest.raises(rdma.InvalidArgument):
            await conn.send(DATA)


@pytest.mark.parametrize("fault", ["issuer", "name", "default context"])
async def test_a_bad_certificate_is_refused(loop, tls, fault):
    if fault == "issuer":
        trustme.CA().issue_cert("127.0.0.1").configure_cert(tls.server)
    served = []
    async with await aio.start_server(lambda *ends: served.append(ends), URL, ssl=tls.server) as up:
        with pytest.raises(ssl.SSLCertVerificationError):
            await aio.open_connection(
                up.addresses[0],
                ssl=True if fault == "default context" else tls.client,
                server_hostname="other.example" if fault == "name" else None,
            )
    assert served == []


async def test_a_peer_that_never_answers_the_tls_handshake_is_given_up(loop, tls):
    async with aio.listen(URL) as listener:
        connecting = asyncio.create_task(
            aio.open_connection(listener.addresses[0], ssl=tls.client, ssl_handshake_timeout=0.05)
        )
        async with await listener.accept():
            with pytest.raises(ConnectionAbortedError):
                await connecting


def test_start_tls_upgrades_a_stream_under_asyncios_loop(tls):
    async def main():
        async with pair() as (_, writer, reader, theirs):
            await asyncio.gather(
                theirs.start_tls(tls.server),
                writer.start_tls(tls.client, server_hostname="127.0.0.1"),
            )
            writer.write(b"secret\n")
            assert await reader.readline() == b"secret\n" and theirs.get_extra_info("cipher")

    asyncio.run(main())


async def test_a_servers_life(loop):
    protocols = []

    def factory():
        protocols.append(Recorder())
        return protocols[-1]

    server = await aio.create_server(factory, URL, start_serving=False)
    assert not server.is_serving() and server.get_loop() is loop
    serving = asyncio.create_task(server.serve_forever())
    reader, writer = await aio.open_connection(("127.0.0.1", server.port))
    while not protocols:
        await asyncio.sleep(0.001)
    assert server.is_serving()
    serving.cancel()
    await asyncio.wait([serving])
    assert not server.is_serving()
    with pytest.raises(ConnectionRefusedError):
        await aio.open_connection(server.addresses[0])
    protocols[0].transport.write(b"still here")
    server.close_clients()
    assert await reader.read() == b"still here"
    writer.close()
    await asyncio.gather(server.wait_closed(), writer.wait_closed(), protocols[0].lost)


@pytest.mark.parametrize(
    "options",
    [
        {"server_hostname": "name"},
        {"ssl_handshake_timeout": 1},
        {"ssl": True, "ssl_shutdown_timeout": 0},
        {"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "server_hostname": ""},
        {"framing": "raw"},
    ],
)
def test_options_that_make_no_sense_are_refused_before_connecting(options):
    with pytest.raises(rdma.InvalidArgument):
        asyncio.run(aio.open_connection("rdma://127.0.0.1:1", **options))
