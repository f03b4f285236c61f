"""The agent under asyncio."""

import asyncio

import pytest
import uvloop

import rdmacm_core as rdma
from rdmacm_core import aio
from tests.support.agents import PATIENCE, URL, pause, resume, share


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_tasks_read_write_and_wait_for_news(run):
    async def main():
        async with aio.Agent(URL) as owner, aio.Agent() as agent:
            theirs, ours = bytearray(b"abcdefgh"), bytearray(8)
            handle, local = share(owner, theirs, "rw"), agent.register(ours)
            news = asyncio.gather(owner.poll(PATIENCE), owner.poll(PATIENCE))
            await asyncio.gather(
                *(agent.read(local[n:][:1], handle[7 - n :][:1]) for n in range(8))
            )
            assert not news.done()
            await agent.write(local, handle, notify=b"turned")
            assert theirs == b"hgfedcba" and await news == [True, True]
            assert owner.notices() == [rdma.Notice(b"turned", agent.id)]

            transfer = agent.start_read(local, handle)
            assert await agent.poll(PATIENCE) and agent.finished() == [transfer]
            await transfer
            owner.revoke(handle)
            with pytest.raises(rdma.InvalidArgument):
                await agent.start_read(local, handle)
        assert agent.closed and owner.closed

    run(main())


def test_a_read_has_stopped_when_its_task_ends_however_often_that_is_cancelled(agents):
    process, handle = agents.owner(b"x" * (32 << 20))

    async def main():
        async with aio.Agent(linger=PATIENCE) as agent:
            buffer = bytearray(len(handle))
            local = agent.register(buffer)
            await agent.read(local[:1], handle[:1])
            pause(process)
            task = asyncio.create_task(agent.read(local, handle))
            for _ in range(3):
                await asyncio.sleep(0.01)
                assert task.cancel()
            resume(process)
            with pytest.raises(asyncio.CancelledError):
                await task
            buffer[:] = bytes(len(buffer))
            await agent.read(local[:1], handle[:1])
            assert (buffer.count(b"x"), agent.stats.dials) == (1, 1)

    asyncio.run(main())


def test_timeouts_and_cancel_before_there_is_a_connection(agents):
    process, handle = agents.owner(b"abc")
    pause(process)

    async def main():
        async with aio.Agent() as agent:
            local = agent.register(bytearray(3))
            with pytest.raises(rdma.Timeout, match="timed out"):
                await agent.read(local, handle, timeout=0.01)
            transfer = agent.start_read(local, handle)
            with pytest.raises(rdma.Timeout, match="still under way"):
                await transfer.wait(0.01)
            await transfer.cancel(0)
            assert transfer.cancelled

    asyncio.run(main())
