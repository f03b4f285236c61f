"""An asyncio echo server: python server.py endpoints.toml"""

import asyncio
import sys
from contextlib import suppress

import rdmacm_core as rdma
from rdmacm_core import aio


async def echo(connection: aio.Connection) -> None:
    with suppress(rdma.ConnectionClosed):
        async with connection:
            while True:
                await connection.send(await connection.recv())


async def serve(config: rdma.EndpointConfig) -> None:
    async with await aio.listen(config) as listener, asyncio.TaskGroup() as clients:
        print("listening on", *listener.addresses, flush=True)
        while True:
            clients.create_task(echo(await listener.accept()))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(rdma.load_config(sys.argv[1])["echo"]))
