"""The two ends of a stream, for tests."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress

from rdmacm_core import aio

URL = "rdma://127.0.0.1:0"
DATA = random.Random(0).randbytes(3_000_001)


@asynccontextmanager
async def pair(contexts=(None, None), url=URL, **settings):
    """The client's reader and writer, and then the server's."""
    accepted = asyncio.Queue()
    server = await aio.start_server(
        lambda *ends: accepted.put_nowait(ends), url, ssl=contexts[0], **settings
    )
    async with server:
        ends = (
            *await aio.open_connection(server.addresses[0], ssl=contexts[1]),
            *await accepted.get(),
        )
        try:
            yield ends
        finally:
            for writer in ends[1], ends[3]:
                writer.transport.abort()
                with suppress(ConnectionError):
                    await writer.wait_closed()


class Recorder(asyncio.Protocol):
    def __init__(self):
        self.events = []
        self.lost = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport
        self.events.append("made")

    def data_received(self, data):
        self.events.append(data)

    def eof_received(self):
        self.events.append("eof")

    def pause_writing(self):
        self.events.append("pause")

    def resume_writing(self):
        self.events.append("resume")

    def connection_lost(self, error):
        self.lost.set_result(error)


@asynccontextmanager
async def facing_a_connection(protocol):
    """A transport whose peer is a plain connection, which shows what is on the wire."""
    async with aio.listen(URL) as listener:
        (transport, _), conn = await asyncio.gather(
            aio.create_connection(lambda: protocol, listener.addresses[0]), listener.accept()
        )
    try:
        yield transport, conn
    finally:
        transport.abort()
        conn.abort()
        await protocol.lost
