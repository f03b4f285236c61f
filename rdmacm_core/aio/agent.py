"""The agent and its transfers for asyncio. Its own thread does the work, and wakes tasks."""

import asyncio
import time
from collections.abc import Generator
from typing import Any, Self

from rdmacm_core.agent.agent import GRACE, BaseAgent
from rdmacm_core.agent.job import Call, Handles, Job
from rdmacm_core.agent.transfer import BaseTransfer
from rdmacm_core.endpoint.spans import Regions, Spans
from rdmacm_core.runtime.waiting import deadline_after, resolve_threadsafe, until
from rdmacm_core.verbs import BufferLike


async def _wait(job: Job, deadline: float) -> bool:
    """As `Job.wait`."""
    future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(_: Job) -> None:
        resolve_threadsafe(future)

    with job.guard:
        if job.refresh():
            return True
        job.at_end.append(wake)
    try:
        await until(future, deadline)
    finally:
        with job.guard:
            if wake in job.at_end:
                job.at_end.remove(wake)
    return job.refresh()


async def _recall(job: Job, patience: float) -> None:
    """Stop it, and give the peer its time however often the task is cancelled meanwhile."""
    deadline, cancelled = deadline_after(patience), None
    job.stop()
    while not job.ended and time.monotonic() < deadline:
        try:
            await _wait(job, deadline)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


class Transfer(BaseTransfer):
    """As `rdmacm_core.aio.Transfer`, but it may have to wait for its connection first."""

    async def wait(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.aio.Transfer.wait`. It also raises what `connect` does."""
        await _wait(self._job, deadline_after(timeout))
        self._conclude(timeout)

    async def cancel(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.Transfer.cancel`. If the task is cancelled, it is as after `stop`."""
        deadline = deadline_after(timeout)
        self.stop()
        await _wait(self._job, deadline)
        self._conclude_cancel(self._job.abandon(), timeout)

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()


class Agent(BaseAgent[Transfer]):
    """As `rdmacm_core.Agent`, for any number of tasks. It is made without `await`.

    A cancelled `read` or `write` has stopped by the time that it raises.
    """

    async def read(
        self,
        local: Regions,
        handle: Handles,
        spans: Spans | None = None,
        *,
        notify: BufferLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `rdmacm_core.Agent.read`."""
        await self._transfer("read", local, handle, spans, notify, timeout)

    async def write(
        self,
        local: Regions,
        handle: Handles,
        spans: Spans | None = None,
        *,
        notify: BufferLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `rdmacm_core.Agent.write`."""
        await self._transfer("write", local, handle, spans, notify, timeout)

    async def poll(self, timeout: float | None = 0) -> bool:
        """As `rdmacm_core.Agent.poll`."""
        await self._news.bell.wait_async(self._news.ready, deadline_after(timeout))
        return self._news.ready()

    async def close(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.Agent.close`. If it is cancelled, it goes on in the background."""
        await asyncio.shield(asyncio.to_thread(self._close, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        if kind is None:
            await self.close()
        else:
            self._close(None, abruptly=True)

    def _new_transfer(self, job: Job) -> Transfer:
        return Transfer(job, self._news)

    async def _transfer(
        self,
        call: Call,
        local: Regions,
        handles: Handles,
        spans: Spans | None,
        notify: BufferLike | None,
        timeout: float | None,
    ) -> None:
        deadline = self._deadline_for(call, timeout)
        job = Job(self._guard, call, local, handles, spans, notify)
        try:
            self._pool.start(job)
            if not (in_time := await _wait(job, deadline)):
                await _recall(job, GRACE)
        except asyncio.CancelledError:
            await _recall(job, self._linger)
            raise
        finally:
            job.abandon()
        job.conclude(None if in_time else timeout)
