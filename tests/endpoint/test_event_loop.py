"""A connection that always finds work still shares its event loop."""

import asyncio
import time
from contextlib import suppress

import pytest

from rdmacm_core import aio
from tests.endpoint.scripted import PATIENCE, eventually

LONG_ENOUGH = 0.005
"""Longer than a connection may keep the loop to itself."""


def run(ends, check):
    """Run `check(conn, peer)` with a connection for asyncio and its blocking peer."""
    listener = ends.listen()
    accepted = ends.submit(listener.accept, PATIENCE)

    async def main():
        conn = ends.keep(await aio.connect(listener.addresses[0]))
        await check(conn, ends.keep(accepted.result()))

    asyncio.run(main())


async def lets_others_run(call):
    time.sleep(LONG_ENOUGH)
    ran = []
    asyncio.get_running_loop().call_soon(ran.append, True)
    await call
    return bool(ran)


@pytest.mark.parametrize("into", [False, True])
def test_taking_a_message_that_is_already_there(ends, into):
    async def check(conn, peer):
        peer.send(b"x")
        eventually(lambda: conn.stats.messages_received)
        assert await lets_others_run(conn.recv_into(bytearray(1)) if into else conn.recv())

    run(ends, check)


def test_polling_with_no_timeout(ends):
    async def poll(conn):
        with suppress(TimeoutError):
            await conn.recv(0)

    async def check(conn, _):
        assert await lets_others_run(poll(conn))

    run(ends, check)


def test_a_send_in_fragments_that_need_not_wait(ends):
    async def check(conn, peer):
        assert await lets_others_run(conn.send(bytes(20_000)))
        assert peer.recv(PATIENCE) == bytes(20_000)

    run(ends, check)


def test_a_task_that_loses_a_message_to_another_goes_on_waiting(ends):
    async def check(conn, peer):
        sleeping = asyncio.create_task(conn.recv())
        await asyncio.sleep(LONG_ENOUGH)
        finder = asyncio.create_task(conn.recv())
        peer.send(b"first")
        time.sleep(LONG_ENOUGH)
        await asyncio.wait([sleeping, finder], return_when=asyncio.FIRST_COMPLETED)
        peer.send(b"second")
        assert sorted(await asyncio.gather(sleeping, finder)) == [b"first", b"second"]

    run(ends, check)
