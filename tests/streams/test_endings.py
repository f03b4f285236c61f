"""However a stream ends, it delivers what asyncio's TCP would."""

import asyncio
import contextvars
import gc
import os
import signal
import ssl
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager, suppress

import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.aio import stream_sender
from tests.streams.ends import DATA, URL, Recorder, facing_a_connection, pair


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def read_until_error(reader):
    received = b""
    with pytest.raises(ConnectionError):
        while data := await reader.read(1 << 20):
            received += data
    return received


async def test_one_write_to_a_peer_that_has_closed_passes(loop):
    async with pair() as (reader, writer, _, theirs):
        theirs.write(b"no such user")
        theirs.close()
        await until(lambda: writer.get_extra_info("connection").closed)
        writer.write(b"body")
        await writer.drain()
        assert await reader.read() == b"no such user"
        writer.close()
        await writer.wait_closed()


@pytest.mark.parametrize("size", [10, len(DATA)])
async def test_a_second_write_fails_and_the_reply_is_still_there(loop, size):
    async with pair() as (reader, writer, _, theirs):
        theirs.write(DATA[:size])
        theirs.close()
        await until(lambda: writer.get_extra_info("connection").closed)
        writer.write(b"one")
        await writer.drain()
        writer.write(b"two")
        with pytest.raises((BrokenPipeError, ConnectionResetError)):
            await writer.drain()
        assert await reader.read() == DATA[:size]


async def test_drain_raises_for_a_write_after_close(loop):
    async with pair() as (_, writer, reader, _):
        writer.write(b"kept")
        writer.close()
        writer.write(b"lost")
        with pytest.raises(ConnectionResetError):
            await writer.drain()
        assert await reader.read() == b"kept"


async def test_an_abort_sends_what_sockets_would_hold_and_no_more(loop, contexts):
    async with pair(contexts) as (_, writer, reader, _):
        for _ in range(4):
            writer.write(DATA)
        writer.transport.abort()
        await writer.wait_closed()
        received = await reader.read()
        assert 2 * len(DATA) < len(received) < 3 * len(DATA) and (3 * DATA).startswith(received)


async def test_a_reset_comes_after_the_bytes_that_had_arrived(loop):
    async with pair() as (reader, writer, _, theirs):
        theirs.write(b"half")
        await theirs.get_extra_info("connection").flush()
        theirs.get_extra_info("connection").abort()
        await until(writer.is_closing)
        assert await read_until_error(reader) == b"half"


async def test_a_connection_that_closes_in_good_order_ends_the_stream(loop):
    async with facing_a_connection(protocol := Recorder()) as (_, conn):
        await conn.send(b"all")
        await conn.close()
        assert await protocol.lost is None
        assert protocol.events == ["made", b"all", "eof"]


async def test_a_closed_stream_outlasts_linger_for_a_slow_reader(loop):
    accepted = loop.create_future()
    server = await aio.start_server(lambda *ends: accepted.set_result(ends), URL, receive_limit=1)
    async with server:
        _, writer = await aio.open_connection(server.addresses[0], linger=0.01)
        writer.write(DATA)
        writer.close()
        await writer.wait_closed()
        reader, theirs = await accepted
        assert await reader.read() == DATA
        theirs.close()


async def test_a_peer_that_never_reads_is_reset_in_the_end(loop, monkeypatch, caplog):
    monkeypatch.setattr(stream_sender, "ORPHAN_LIFE", 0.05)
    async with pair(receive_limit=1) as (_, writer, reader, theirs):
        writer.write(DATA)
        writer.transport.abort()
        await until(lambda: theirs.get_extra_info("connection").closed)
        assert DATA.startswith(await read_until_error(reader))
    assert "did not take the end of the stream" in caplog.text


async def test_two_that_close_on_each_others_bytes_both_finish(loop):
    async with pair() as (_, writer, _, theirs):
        for end in writer, theirs:
            end.write(5 * DATA)
            end.close()
        await asyncio.wait(map(asyncio.create_task, [writer.wait_closed(), theirs.wait_closed()]))
        assert writer.get_extra_info("connection").closed


async def test_a_tls_peer_that_says_goodbye_and_reads_on_gets_everything(loop, tls):
    accepted = loop.create_future()
    server = await aio.start_server(lambda *ends: accepted.set_result(ends), URL)
    opening = asyncio.create_task(aio.open_connection(server.addresses[0], ssl=tls.client))
    reader, theirs = await accepted
    server.close()
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    peer = tls.server.wrap_bio(incoming, outgoing, server_side=True)
    while not peer.version():
        incoming.write(await reader.read(1 << 16))
        with suppress(ssl.SSLWantReadError):
            peer.do_handshake()
        theirs.write(outgoing.read())
    _, writer = await opening
    for _ in range(4):
        writer.write(DATA)
    with suppress(ssl.SSLWantReadError):
        peer.unwrap()
    theirs.write(outgoing.read())
    await until(writer.is_closing)
    incoming.write(await reader.read())
    received = bytearray()
    with pytest.raises(ssl.SSLZeroReturnError):
        while True:
            received += peer.read(1 << 14)
    assert received == 4 * DATA
    theirs.close()


async def test_closing_a_tls_stream_with_unread_data_is_no_error(loop, tls):
    async with pair(tls) as (_, writer, reader, theirs):
        theirs.write(DATA)
        writer.write(b"enough")
        writer.close()
        assert await reader.read() == b"enough"
        await writer.wait_closed()


async def test_a_tls_stream_closes_with_unread_data_from_a_peer_that_has_gone(loop, tls):
    async with pair(tls) as (_, writer, _, theirs):
        theirs.write(DATA[:300_000])
        theirs.transport.abort()
        await until(lambda: writer.get_extra_info("connection").closed)
        await asyncio.sleep(0.01)
        writer.close()
        await writer.wait_closed()


async def test_a_tls_goodbye_that_came_while_the_loop_was_held_up_counts(loop, tls):
    async def client(address):
        reader, writer = await aio.open_connection(address, ssl=tls.client)
        await reader.read()
        await writer.wait_closed()

    accepted = loop.create_future()
    options = {"ssl": tls.server, "ssl_shutdown_timeout": 0.01}
    async with await aio.start_server(
        lambda *ends: accepted.set_result(ends), URL, **options
    ) as up:
        other = loop.run_in_executor(None, asyncio.run, client(up.addresses[0]))
        _, writer = await accepted
        conn = writer.get_extra_info("connection")
        writer.close()
        while time.sleep(0.02) or not conn.closed:
            pass
        await writer.wait_closed()
        await other


async def test_streams_are_not_among_the_programs_tasks(loop):
    before = asyncio.all_tasks()
    async with pair() as (_, writer, reader, _):
        writer.write(DATA)
        for task in asyncio.all_tasks() - before:
            task.cancel()
        assert await reader.readexactly(len(DATA)) == DATA


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_stream_that_the_program_drops_closes(loop):
    class Forgetful(asyncio.Protocol):
        def eof_received(self):
            self.transport.write(b"bye")
            return True

        def connection_made(self, transport):
            self.transport = transport

    async with await aio.create_server(Forgetful, URL) as server:
        reader, writer = await aio.open_connection(server.addresses[0])
        writer.write_eof()
        assert await reader.readexactly(3) == b"bye"
        await asyncio.sleep(0.01)
        gc.collect()
        assert await reader.read() == b""
        writer.close()


async def test_a_stream_that_has_ended_is_freed_without_the_collector(loop):
    gc.disable()
    try:
        async with facing_a_connection(protocol := Recorder()) as (transport, _):
            transport.close()
            await protocol.lost
        left = weakref.ref(transport)
        del transport, protocol
        await until(lambda: left() is None)
    finally:
        gc.enable()


async def test_a_server_that_closes_serves_each_client_that_had_connected(loop):
    async def serve(reader, writer):
        got.put_nowait(await reader.read())
        writer.close()

    def client():
        conn = rdma.connect(server.addresses[0])
        connected.set()
        conn.send(b"all")
        conn.close()

    got, connected = asyncio.Queue(), threading.Event()
    server = await aio.start_server(serve, URL)
    done = loop.run_in_executor(None, client)
    while not connected.wait(0.02):  # So that we close before the loop has seen it connect.
        await asyncio.sleep(0)
    server.close()
    await done
    assert await got.get() == b"all"


async def test_each_stream_has_its_own_context(loop, contexts):
    user, seen = contextvars.ContextVar("user", default=None), []

    class Session(Recorder):
        def connection_made(self, transport):
            seen.append(user.get())
            user.set(self)
            transport.close()

    def factory():
        seen.append(user.get())
        user.set(None)
        return Session()

    async with await aio.create_server(factory, URL, ssl=contexts.server) as server:
        for _ in range(2):
            _, client = await aio.create_connection(
                Session, server.addresses[0], ssl=contexts.client
            )
            await client.lost
        await until(lambda: len(seen) == 6)
    assert seen == [None] * 6 and user.get() is None


def test_sendfile_may_begin_and_end_with_a_full_buffer(tmp_path):
    async def main():
        loop, reported = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda _, context: reported.append(context))
        async with pair(receive_limit=1) as (_, writer, reader, _):
            writer.transport.set_write_buffer_limits(0)
            reading = asyncio.create_task(reader.read())
            writer.write(DATA)
            with open(tmp_path / "file", "rb") as file:
                assert await loop.sendfile(writer.transport, file, 7) == 100_000 - 7
            writer.write(DATA)
            await writer.drain()
            assert writer.transport.get_write_buffer_size() == 0
            writer.close()
            assert await reading == DATA + DATA[7:100_000] + DATA
        assert reported == []

    (tmp_path / "file").write_bytes(DATA[:100_000])
    asyncio.run(main())


@contextmanager
def client_process(body, run="asyncio.run(main())", **settings):
    """The process, and the plain connection that its stream leads to."""
    script = f"""if True:
        import asyncio, multiprocessing, os, sys, threading, time
        from rdmacm_core import aio
        async def main():
            global writer
            reader, writer = await aio.open_connection(sys.argv[1], linger=60)
            await reader.readexactly(2)
            {body}
        {run}
    """
    with rdma.listen(URL, **settings) as listener:
        command = [sys.executable, "-c", script, str(listener.addresses[0])]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                with listener.accept(60) as conn:
                    conn.send(b"go")
                    yield process, conn
            finally:
                process.kill()


def stream_of(conn):
    return b"".join(iter(lambda: conn.recv(60), b""))


WRITE = "writer.write(bytes(3_000_000))"
LEAVE = "asyncio.new_event_loop().run_until_complete(main())"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "run"),
    [
        (WRITE, "asyncio.run(main()); os._exit(0)"),
        (f"{WRITE}; writer.close(); await writer.wait_closed(); os._exit(0)", LEAVE),
        (f"{WRITE}; await asyncio.sleep(0)", LEAVE),
        (WRITE, f"multiprocessing.get_context('fork').Process(target=lambda: {LEAVE}).start()"),
        (
            f"{WRITE}; wrote.set(); await asyncio.sleep(60)",
            "wrote = threading.Event(); "
            f"threading.Thread(target=lambda: {LEAVE}, daemon=True).start(); wrote.wait()",
        ),
    ],
    ids=["after run", "after wait_closed", "loop stopped", "worker", "daemon thread"],
)
def test_a_process_that_exits_delivers_what_it_wrote(body, run):
    with client_process(body, run, receive_limit=1) as (process, conn):
        assert stream_of(conn) == bytes(3_000_000)
        assert process.communicate(timeout=60)[1] == ""


def test_a_closed_loops_streams_finish_while_the_process_lives():
    run = "(it := asyncio.new_event_loop()).run_until_complete(main()); it.close(); time.sleep(90)"
    with client_process(WRITE, run, receive_limit=1) as (process, conn):
        assert stream_of(conn) == bytes(3_000_000) and process.poll() is None


def test_a_killed_process_is_not_an_end_of_file():
    script = """if True:
        import os, sys, rdmacm_core as rdma
        conn = rdma.connect(sys.argv[1])
        conn.send(b"last words")
        conn.flush()
        os.kill(os.getpid(), 9)
    """

    async def main():
        accepted = asyncio.get_running_loop().create_future()
        async with await aio.start_server(lambda *ends: accepted.set_result(ends), URL) as server:
            with subprocess.Popen([sys.executable, "-c", script, str(server.addresses[0])]):
                reader, writer = await accepted
                await until(writer.is_closing)
                assert await read_until_error(reader) == b"last words"

    asyncio.run(main())


@pytest.mark.slow
def test_a_peer_that_is_stopped_for_longer_than_linger_loses_nothing():
    script = """if True:
        import os, signal, sys, rdmacm_core as rdma
        conn = rdma.connect(sys.argv[1])
        conn.flush()
        os.kill(os.getpid(), signal.SIGSTOP)
        print(sum(map(len, iter(conn.recv, b""))))
    """

    async def main():
        accepted = asyncio.get_running_loop().create_future()
        server = await aio.start_server(lambda *ends: accepted.set_result(ends), URL, linger=0.01)
        command = [sys.executable, "-c", script, str(server.addresses[0])]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                _, writer = await accepted
                await asyncio.to_thread(os.waitid, os.P_PID, process.pid, os.WSTOPPED)
                writer.write(DATA[:500_000])
                writer.close()
                await writer.wait_closed()
                await asyncio.sleep(0.05)
                process.send_signal(signal.SIGCONT)
                assert await asyncio.to_thread(process.stdout.read) == b"500000\n"
            finally:
                process.kill()
                server.close()

    asyncio.run(main())
