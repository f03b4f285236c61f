"""The jobs for asyncio peers. Each adapts its library to `Channel`, and pays the same for that."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jobs

PATIENCE = 60  # Ours has a timeout on every receive.


class Channel(NamedTuple):
    send: Callable
    recv_small: Callable
    recv_large: Callable
    close: Callable


class Streams:
    connections = jobs.CONNECTIONS

    @staticmethod
    def channel(reader, writer):
        async def send(data):
            writer.write(data)
            await writer.drain()

        async def close():
            writer.close()
            await writer.wait_closed()

        read = reader.readexactly
        return Channel(send, lambda: read(jobs.SMALL), lambda: read(jobs.LARGE), close)

    async def listen(self):
        queue = asyncio.Queue()
        self.server = await asyncio.start_server(
            lambda *ends: queue.put_nowait(self.channel(*ends)), "127.0.0.1", 0, limit=4 << 20
        )
        return self.server.sockets[0].getsockname()[1], queue.get

    async def connect(self, port):
        return self.channel(*await asyncio.open_connection("127.0.0.1", port, limit=4 << 20))


class Rdmacm:
    connections = jobs.CONNECTIONS

    def __init__(self):
        from rdmacm_core import aio

        self.aio = aio
        self.buffer = bytearray(jobs.LARGE)

    def channel(self, conn):
        large = partial(conn.recv_into, self.buffer, PATIENCE)
        return Channel(conn.send, partial(conn.recv, PATIENCE), large, conn.close)

    async def listen(self):
        listener = await self.aio.listen("iwarp://127.0.0.1:0")

        async def accept():
            return self.channel(await listener.accept())

        return listener.port, accept

    async def connect(self, port):
        return self.channel(await self.aio.connect(f"iwarp://127.0.0.1:{port}"))


class Ucxx:
    connections = jobs.CONNECTIONS // 10

    def __init__(self):
        import numpy
        import ucxx

        self.ucxx = ucxx
        self.small = numpy.zeros(jobs.SMALL, "u1")
        self.large = numpy.zeros(jobs.LARGE, "u1")

    def channel(self, endpoint, finished=None):
        async def recv_small():
            await endpoint.recv(self.small)
            return self.small

        async def close():
            await endpoint.close()
            if finished:
                finished.set()

        return Channel(endpoint.send, recv_small, lambda: endpoint.recv(self.large), close)

    async def listen(self):
        queue = asyncio.Queue()

        async def on_client(endpoint):
            finished = asyncio.Event()
            queue.put_nowait(self.channel(endpoint, finished))
            await finished.wait()

        self.listener = self.ucxx.create_listener(on_client)
        return self.listener.port, queue.get

    async def connect(self, port):
        return self.channel(await self.ucxx.create_endpoint("127.0.0.1", port))


LIBRARIES = {"streams": Streams, "rdmacm": Rdmacm, "ucxx": Ucxx}


async def serve_jobs(name):
    library = LIBRARIES[name]()
    port, accept = await library.listen()
    jobs.announce([name, port])
    send, recv_small, recv_large, _ = await accept()
    done = bytes(jobs.SMALL)
    for job in jobs.turns():
        if job == "round_trip":
            for _ in range(jobs.ROUND_TRIPS):
                await send(await recv_small())
        if job == "stream":
            with jobs.cpu_per_gigabyte():
                for _ in range(jobs.LARGE_MESSAGES):
                    await recv_large()
            await send(done)
        if job == "messages":
            for _ in range(jobs.SMALL_MESSAGES):
                await recv_small()
            await send(done)
        if job == "connections":
            for _ in range(library.connections):
                short = await accept()
                await short.send(await short.recv_small())
                await short.close()
    await recv_small()


async def run_jobs(name, port):
    library = LIBRARIES[name]()
    send, recv_small, _, _ = await library.connect(port)
    small, large = bytes(jobs.SMALL), b"x" * jobs.LARGE
    for job in jobs.turns():
        if job == "round_trip":
            stamps = []
            for _ in range(jobs.ROUND_TRIPS):
                stamps.append(time.perf_counter())
                await send(small)
                await recv_small()
            jobs.report_round_trips(stamps)
        if job == "stream":
            with jobs.stream_rate(), jobs.cpu_per_gigabyte():
                for _ in range(jobs.LARGE_MESSAGES):
                    await send(large)
                await recv_small()
        if job == "messages":
            with jobs.rate("messages", jobs.SMALL_MESSAGES):
                for _ in range(jobs.SMALL_MESSAGES):
                    await send(small)
                await recv_small()
        if job == "connections":
            with jobs.rate("connections", library.connections):
                for _ in range(library.connections):
                    short = await library.connect(port)
                    await short.send(small)
                    await short.recv_small()
                    await short.close()
    await send(small)
    await asyncio.sleep(0.05)


def serve(name):
    asyncio.run(serve_jobs(name))


def run(address):
    asyncio.run(run_jobs(*address))
