"""Gives streams the lifetime that sockets have, which is not that of any task or event loop.

- Their tasks are hidden, so a program that cancels or awaits all tasks leaves them alone.
- When a loop shuts down, after its tasks have ended, it closes its streams and waits for them.
- What a stream still holds when its loop is closed, or when the process exits, is sent without
  the loop. The exit waits for that.
"""

import asyncio
import contextvars
import math
import os
import time
import weakref
from collections.abc import AsyncGenerator, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from rdmacm_core.endpoint import exiting
from rdmacm_core.runtime.service import service

_POLL_INTERVAL = 0.001


class Stream(Protocol):
    def close(self) -> None: ...

    def leave_loop(self) -> None:
        """Close, and finish without the loop, which will not run again. Safe twice."""

    def worth_waiting_for(self) -> bool:
        """Whether it has more to send, and has not been stuck for `linger` since first asked."""

    def give_up(self) -> None:
        """Reset the connection, unless everything has been sent."""


_streams = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.WeakSet[Stream]]()
"""The service lock guards it. Like a socket, a stream that nothing refers to closes."""
_tasks: set[asyncio.Task[None]] = set()


def enrol(stream: Stream, loop: asyncio.AbstractEventLoop) -> None:
    """See to the stream when its loop, which is running, or the process comes to an end."""
    with service.lock:
        if loop not in _streams:
            _streams[loop] = weakref.WeakSet()
            _watch(loop)
        _streams[loop].add(stream)


def spawn(
    work: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop, context: contextvars.Context
) -> asyncio.Task[None]:
    """Start a task that `asyncio.all_tasks` does not list, and that may die with its loop."""
    # Not `create_task`: under an eager factory it would call the protocol back at once.
    task = asyncio.Task(work, loop=loop, context=context)
    asyncio._unregister_task(task)
    task._log_destroy_pending = False  # type: ignore[attr-defined]
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def run_at_once(call: Coroutine[Any, Any, object]) -> None:
    """Run a call that never suspends, such as one with `timeout=0`, without a task."""
    try:
        call.send(None)
    except StopIteration:
        return
    call.close()
    raise RuntimeError("a call that should have returned at once tried to wait")


def _watch(loop: asyncio.AbstractEventLoop) -> None:
    """A loop has no hooks, but it ends its generators at shutdown and drops its timers at close."""
    generator = _until_shutdown()
    run_at_once(generator.asend(None))
    timer = loop.call_later(math.inf, id, generator, context=contextvars.Context())
    weakref.finalize(timer, _leave_closed_loops).atexit = False


def _streams_by_loop() -> dict[asyncio.AbstractEventLoop, list[Stream]]:
    with service.lock:
        return {loop: list(streams) for loop, streams in _streams.items()}


async def _until_shutdown() -> AsyncGenerator[None, None]:
    try:
        yield
    finally:
        await asyncio.sleep(0)  # The program's own generators may have last words.
        streams = _streams_by_loop().get(asyncio.get_running_loop(), [])
        for stream in streams:
            stream.close()
        while streams := [stream for stream in streams if stream.worth_waiting_for()]:
            await asyncio.sleep(_POLL_INTERVAL)


def _leave_closed_loops() -> None:
    for loop, streams in _streams_by_loop().items():
        if loop.is_closed():
            _leave(loop, streams)


def _leave(loop: asyncio.AbstractEventLoop, streams: list[Stream]) -> None:
    for stream in streams:
        stream.leave_loop()
    for task in _tasks.copy():
        if task.get_loop() is loop:
            _tasks.discard(task)
            work: Any = task.get_coro()
            if not work.cr_suspended:
                work.close()  # Or Python warns that it was never awaited.


def _finish_at_exit(crashed: bool) -> None:
    """A crash makes no difference: what was written goes, as it does from a socket."""
    everything = []
    for loop, streams in _streams_by_loop().items():
        everything += streams
        if not loop.is_running():
            _leave(loop, streams)
            continue
        with suppress(RuntimeError):  # It is on a daemon thread, and may close at any time.
            for stream in streams:
                loop.call_soon_threadsafe(stream.close)
    waiting = everything
    while waiting := [stream for stream in waiting if stream.worth_waiting_for()]:
        time.sleep(_POLL_INTERVAL)
    for stream in everything:
        stream.give_up()


exiting.before_closing.insert(0, _finish_at_exit)  # Before anything closes our connections.
os.register_at_fork(after_in_child=_streams.clear)
