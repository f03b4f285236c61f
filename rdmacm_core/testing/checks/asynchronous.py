"""The asyncio endpoints and channel, against each other and against blocking peers."""

import asyncio
import itertools
import os
import signal
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventType, aio
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.checks.messages import EACH_FRAMING, echo
from rdmacm_core.testing.processes import Peer, stop
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import pattern, same


def run_async(rig: Rig, check: Coroutine[Any, Any, None]) -> None:
    asyncio.run(asyncio.wait_for(check, 2 * rig.patience))


async def _listen(rig: Rig, **settings: Any) -> aio.Listener:
    return rig.note_listener(await aio.listen(rig.listener_config(**settings)))


async def async_pair(rig: Rig, **settings: Any) -> tuple[aio.Connection, aio.Connection]:
    async with await _listen(rig, **settings) as listener:
        connecting = aio.connect(rig.client_config(listener.addresses[0], **settings))
        client, server = await asyncio.gather(connecting, listener.accept())
    rig.callback(client.abort)
    rig.callback(server.abort)
    return client, server


async def _fills(connection: aio.Connection, buffer: bytearray, timeout: float | None) -> bool:
    try:
        return await connection.recv_into(buffer, timeout) == len(buffer)
    except rdma.Timeout:
        return False


class AsyncioChecks:
    def test_channel_yields_events_to_async_for(self, rig: Rig) -> None:
        listener = rig.listening()
        client = rig.ready(listener.address)

        async def check() -> None:
            asyncio.get_running_loop().call_later(0.005, client.id.connect)
            async for event in listener.inbox.channel:
                rig.own(event.id)
                assert event.type is EventType.CONNECT_REQUEST
                return
            raise AssertionError("the iteration ended without an event")

        run_async(rig, check())

    def test_asyncio_server_talks_to_a_blocking_process(self, rig: Rig) -> None:
        async def check() -> None:
            async with await _listen(rig) as listener:
                address = listener.addresses[0]
                peer = rig.fork(lambda parent: echo(rig.connect(address), parent))
                async with await listener.accept() as server:
                    for size in 0, 5, 4161, rig.target.large:
                        await server.send(pattern(size))
                        assert same(await server.recv(), pattern(size))
                await asyncio.to_thread(peer.hear)

        run_async(rig, check())

    @EACH_FRAMING
    def test_asyncio_client_talks_to_a_blocking_server(self, rig: Rig, framing: str) -> None:
        listener = rig.listen(framing=framing)
        serving = rig.start(lambda: echo(rig.accept(listener), None))

        async def check() -> None:
            config = rig.client_config(listener.addresses[0], framing=framing)
            async with await aio.connect(config) as client:
                await client.send(pattern(2000))
                assert await client.recv_into(landing := bytearray(2000)) == 2000
                assert same(landing, pattern(2000))

        run_async(rig, check())
        serving.result()

    def test_cancelled_recv_loses_no_message(self, rig: Rig) -> None:
        messages = [pattern(size) for size in (9, rig.target.large, 0, 70000, 9)]

        async def check() -> None:
            client, server = await async_pair(rig)

            async def send_all() -> None:
                for message in messages:
                    await client.send(message)

            sending = asyncio.create_task(send_all())
            for message in messages:
                for turns in itertools.count(1):
                    receiving = asyncio.ensure_future(server.recv())
                    for _ in range(turns):
                        await asyncio.sleep(0)
                    receiving.cancel()
                    await asyncio.wait([receiving])
                    if not receiving.cancelled():
                        assert same(receiving.result(), message)
                        break
            await sending

        run_async(rig, check())

    @pytest.mark.parametrize("size", [10, 40000])
    @pytest.mark.parametrize("timeout", [None, 0], ids=["waiting", "at_once"])
    def test_recv_that_is_cancelled_and_not_awaited_takes_no_message(
        self, rig: Rig, size: int, timeout: float | None
    ) -> None:
        async def check() -> None:
            client, server = await async_pair(rig)
            buffer = bytearray(size)
            for seed in range(0, 6, 2):
                cancelled = asyncio.ensure_future(server.recv_into(buffer))
                await asyncio.sleep(rig.quiet / 10)
                await client.send(pattern(size, seed))
                await client.send(pattern(size, seed + 1), timeout=None if size > 10 else 0)
                time.sleep(rig.quiet)  # They arrive, and the task does not get to run.
                if not cancelled.cancel():
                    assert same(buffer, pattern(size, seed))
                for expected in range(seed + cancelled.done(), seed + 2):
                    while not await _fills(server, buffer, timeout):
                        await asyncio.sleep(0)
                    assert same(buffer, pattern(size, expected))

        run_async(rig, check())

    @needs("read")
    def test_peer_gets_its_time_however_often_a_read_is_cancelled(self, rig: Rig) -> None:
        if rig.backend != "soft":
            pytest.skip("a device answers for a process that is stopped")

        def share(parent: Peer, address: rdma.Address) -> None:
            connection = rig.connect(address)
            connection.send(connection.export(connection.register(pattern(64), "r")).to_bytes())
            parent.hear()

        async def check() -> None:
            async with await _listen(rig) as listener:
                peer = rig.fork(partial(share, address=listener.addresses[0]))
                server = await listener.accept()
            rig.callback(server.abort)
            ends = server.register(bytearray(64)), rdma.RemoteRegion.from_bytes(await server.recv())
            await server.read(*ends)
            stop(peer)
            reading = asyncio.ensure_future(server.read(*ends))
            for _ in range(3):
                await asyncio.sleep(rig.quiet / 3)
                assert reading.cancel()
            os.kill(peer.pid, signal.SIGCONT)
            await asyncio.wait([reading])
            assert reading.cancelled()
            await server.read(*ends)

        run_async(rig, check())

    def test_cancelled_send_leaves_no_part_of_a_message(self, rig: Rig) -> None:
        async def check() -> None:
            client, server = await async_pair(rig)
            for turns in 1, 2, 4, 16:
                buffer = bytearray(data := pattern(rig.target.large, turns))
                receiving = asyncio.ensure_future(server.recv())
                sending = asyncio.ensure_future(client.send(buffer))
                for _ in range(turns):
                    await asyncio.sleep(0)
                sending.cancel()
                await asyncio.wait([sending])
                buffer[:] = bytes(len(buffer))
                await client.send(b"next")
                # A send that was cancelled as it finished may have gone whole.
                if len(first := await receiving) != 4 or not sending.cancelled():
                    assert same(first, data)
                    first = await server.recv()
                assert same(first, b"next")

        run_async(rig, check())

    @needs("read", "write")
    def test_asyncio_reads_and_writes_a_region(self, rig: Rig) -> None:
        async def check() -> None:
            client, server = await async_pair(rig)
            memory = bytearray(pattern(5000) + bytes(5000))
            remote = server.export(rig.own(server.register(memory, access="rw")))
            local = rig.own(client.register(bytearray(5000), access=""))
            await client.read(local, remote[:5000])
            await client.write(local, remote[5000:])
            await client.flush()
            assert same(memory, pattern(5000) * 2)

        run_async(rig, check())

    def test_close_wakes_waiting_tasks_on_both_ends(self, rig: Rig) -> None:
        async def check() -> None:
            client, server = await async_pair(rig)
            waiting = [asyncio.ensure_future(end.recv()) for end in (client, server)]
            await asyncio.sleep(0.005)
            await client.close()
            for task in waiting:
                with pytest.raises(rdma.ConnectionClosed):
                    await task

        run_async(rig, check())
