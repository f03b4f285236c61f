"""Many clients at once, on each soft backend."""

import asyncio

import pytest
import uvloop

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.testing import Faults
from tests.endpoint.scripted import PATIENCE
from tests.support.schedule import on_schedule
from tests.support.targets import SOFT_TARGETS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", SOFT_TARGETS)]
LOOPS = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


async def echo_all(listener, pause=0):
    async def echo(conn):
        async with conn:
            await conn.send(await conn.recv(PATIENCE))

    async with asyncio.TaskGroup() as group:
        async for conn in listener:
            group.create_task(echo(conn))
            await asyncio.sleep(pause)


async def ask(listener, message):
    async with aio.connect(listener.addresses[0], timeout=PATIENCE) as conn:
        await conn.send(message)
        return await conn.recv(PATIENCE) == message


@LOOPS
def test_200_connects_at_once_all_succeed(name, run):
    async def main():
        async with aio.listen(SOFT_TARGETS[name].url) as listener:
            server = asyncio.create_task(echo_all(listener))
            messages = [bytes([n]) * (100_000 if n % 20 == 0 else 10) for n in range(200)]
            assert all(await asyncio.gather(*(ask(listener, message) for message in messages)))
        await server

    run(main())


def test_with_a_backlog_of_1_each_client_is_served_or_refused_and_the_listener_recovers(name):
    async def main():
        async with aio.listen(SOFT_TARGETS[name].url, backlog=1) as listener:
            server = asyncio.create_task(echo_all(listener, pause=0.05))
            asks = (ask(listener, b"x") for _ in range(30))
            results = await asyncio.gather(*asks, return_exceptions=True)
            assert {type(result) for result in results} == {bool, rdma.Refused}
            assert await ask(listener, b"later")
        await server

    asyncio.run(main())


@LOOPS
def test_cancelling_at_any_moment_loses_and_cuts_no_message(name, run):
    async def main():
        async with aio.listen(SOFT_TARGETS[name].url) as listener:
            a, b = await asyncio.gather(aio.connect(listener.addresses[0]), listener.accept())
        sure, got, buffer = [], [], bytearray(1 << 20)

        async def cut_short(call, turns):
            task = asyncio.ensure_future(call)
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            return (await asyncio.gather(task, return_exceptions=True))[0]

        async def send():
            for n in range(1, 60):
                if await cut_short(a.send(bytes([n]) * (1 << 20)), n % 15) is None:
                    sure.append(n)
            await a.send(b"")

        sending = asyncio.create_task(send())
        for turn in range(10**6):
            size = await cut_short(b.recv_into(buffer), 1 + turn % 7)
            if size == 0:
                break
            if not isinstance(size, asyncio.CancelledError):
                assert buffer[:size] == buffer[:1] * (1 << 20)
                got.append(buffer[0])
            buffer[:] = bytes(len(buffer))
        await sending
        assert got == sorted(set(got)) and set(sure) <= set(got)
        await asyncio.gather(a.close(), b.close())

    run(main())


def test_keepalive_ends_a_connection_on_time_and_its_keys_are_useless_on_the_next(ends, name):
    secret = bytearray(b"old secret")
    with Faults(name, "soft") as faults:
        listener = ends.listen(SOFT_TARGETS[name].url)
        client, server = ends.join(listener, keepalive=0.1, keepalive_timeout=0.2)
        old = server.export(server.register(secret, "r"))
        with on_schedule(0.2, 1.25 * (0.1 + 0.2) + 0.1):  # It looks twice before it gives up.
            server.send(b"last words")
            assert client.recv(PATIENCE) == b"last words"
            faults.drop()
            with pytest.raises(rdma.ConnectionClosed, match="keepalive"):
                client.recv(PATIENCE)
        faults.restore()
        client, _ = ends.join(listener)
        copy = bytearray(len(secret))
        with pytest.raises(rdma.InvalidArgument, match="no export"):
            client.read(client.register(copy), old, PATIENCE)
        assert not any(copy)
