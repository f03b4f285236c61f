"""aiohttp's own client and server, joined as the example joins them."""

import asyncio
import random
import runpy
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from rdmacm_core import aio
from tests.support.example import EXAMPLES

example = runpy.run_path(str(EXAMPLES / "http/aiohttp_over_rdma.py"))
BODY = random.Random(0).randbytes(2_000_000)


async def reverse(request):
    port = request.transport.get_extra_info("peername")[1]
    return web.Response(body=(await request.read())[::-1], headers={"Client-Port": str(port)})


async def echo_frames(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await socket.send_str(message.data.upper())
    return socket


@asynccontextmanager
async def session_for(contexts, *routes):
    app = web.Application(client_max_size=2 * len(BODY))
    app.add_routes([web.post("/", reverse), web.get("/ws", echo_frames), *routes])
    runner = web.AppRunner(app)
    await runner.setup()
    server = await aio.create_server(runner.server, "rdma://127.0.0.1:0", ssl=contexts.server)
    base = f"{'https' if contexts.server else 'http'}://127.0.0.1:{server.port}"
    connector = example["RdmaConnector"](contexts.client)
    async with server, aiohttp.ClientSession(base, connector=connector) as session:
        yield session
    await runner.cleanup()


async def test_requests_share_connections_and_run_side_by_side(loop, contexts):
    async def post(body):
        async with session.post("/", data=body) as response:
            assert await response.read() == body[::-1]
            return response.headers["Client-Port"]

    async with session_for(contexts) as session:
        assert await post(b"small") == await post(BODY[: 1 << 20])
        assert len(set(await asyncio.gather(*(post(BODY[n::2]) for n in range(4))))) == 4


async def test_files_are_served_whole(loop, contexts, tmp_path):
    (tmp_path / "file").write_bytes(BODY[:300_000])
    async with session_for(contexts, web.static("/files", tmp_path)) as session:
        for headers, expected in ({}, BODY[:300_000]), ({"Range": "bytes=5-9"}, BODY[5:10]):
            async with session.get("/files/file", headers=headers) as response:
                assert await response.read() == expected


async def test_a_websocket(loop, contexts):
    async with session_for(contexts) as session, session.ws_connect("/ws") as socket:
        await socket.send_str("hello")
        assert await socket.receive_str() == "HELLO"


async def test_the_client_refuses_an_unknown_issuer(loop, tls):
    async with session_for(tls._replace(client=True)) as session:
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            await session.post("/")


def test_the_example(capsys):
    asyncio.run(example["main"]())
    assert capsys.readouterr().out == "hello over soft shm\n"
