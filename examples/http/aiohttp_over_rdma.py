"""aiohttp's server and client over rdma://. It needs `pip install aiohttp`."""

import asyncio
import ssl

import aiohttp
from aiohttp import web

from rdmacm_core import aio


class RdmaConnector(aiohttp.BaseConnector):
    """Reaches each URL's host and port over RDMA. aiohttp's own connectors override this method."""

    def __init__(self, context: ssl.SSLContext | bool = True) -> None:
        super().__init__()
        self._context = context

    async def _create_connection(self, req, traces, timeout):
        tls = self._context if req.is_ssl() else None
        _, protocol = await aio.create_connection(self._factory, (req.url.host, req.port), ssl=tls)
        return protocol


async def greet(request: web.Request) -> web.Response:
    conn = request.transport.get_extra_info("connection")
    return web.Response(text=f"hello over {conn.backend} {conn.transport}")


async def main() -> None:
    app = web.Application()
    app.router.add_get("/", greet)
    runner = web.AppRunner(app)
    await runner.setup()
    async with (
        await aio.create_server(runner.server, "rdma://127.0.0.1:0") as server,
        aiohttp.ClientSession(connector=RdmaConnector()) as session,
        session.get(f"http://127.0.0.1:{server.port}/") as response,
    ):
        print(await response.text())
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
