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


def test_messages_are_taken_in_while_the_loop_is_busy_and_a_task_waits(ends):
    async def check(conn, peer):
        waiting = asyncio.create_task(conn.recv())
        await asyncio.sleep(LONG_ENOUGH)
        for _ in range(200):  # The loop cannot run meanwhile.
            peer.send(bytes(100_000), PATIENCE)
        eventually(lambda: conn.stats.messages_received == 200)
        assert await waiting == bytes(100_000)

    run(ends, check)


def test_a_message_wakes_none_of_the_tasks_that_wait_behind(ends):
    steps = []

    class Counted:
        """Awaits a coroutine, and notes each time that it is resumed."""

        def __init__(self, coroutine):
            self.coroutine = coroutine

        def __await__(self):
            try:
                while True:
                    steps.append(self)
                    yield self.coroutine.send(None)
            except StopIteration as stop:
                return stop.value

    async def check(conn, peer):
        tasks = [asyncio.ensure_future(Counted(conn.recv())) for _ in range(1000)]
        for _ in range(3):
            await asyncio.sleep(0)
        steps.clear()
        peer.send(b"one")
        done, waiting = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert [task.result() for task in done] == [b"one"]
        assert len(set(steps)) <= 2  # The next in line takes its place.
        conn.abort()
        await asyncio.gather(*waiting, return_exceptions=True)

    run(ends, check)
