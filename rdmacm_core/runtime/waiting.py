"""Deadlines, and waiting for something that the service lock guards."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from rdmacm_core.errors import InvalidArgument, InvalidState, Timeout
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import LONGEST_SLEEP, service

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


def deadline_after(timeout: float | None) -> float:
    """The `time.monotonic()` at which a wait ends; infinity for None."""
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise InvalidArgument(f"timeout must be None or seconds from 0 up, not {timeout!r}")
    return time.monotonic() + timeout


def inherited(what: str) -> InvalidState:
    return InvalidState(
        f"this {what} was inherited through fork and belongs to the parent; make a new one"
    )


class Bell:
    """Wakes threads, coroutines and `select` when the state that they wait on changes."""

    def __init__(self) -> None:
        self._sleepers: list[threading.Lock] = []
        self._futures: set[asyncio.Future[None]] = set()
        self._fd = -1
        self._readable = False

    def ring(self) -> None:
        """Have every waiter look again. Call it with the service lock."""
        service.wake_driver()
        while self._sleepers:
            self._sleepers.pop().release()
        while self._futures:
            future = self._futures.pop()
            if future.get_loop() is service.serving_loop:
                resolve(future)
            else:
                resolve_threadsafe(future)

    def set_readable(self, readable: bool) -> None:
        if self._fd >= 0 and readable != self._readable:
            if readable:
                os.eventfd_write(self._fd, 1)
            else:
                os.eventfd_read(self._fd)
        self._readable = readable

    def fileno(self) -> int:
        if self._fd < 0:
            self._fd = os.eventfd(self._readable, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._close_fd = weakref.finalize(self, os.close, self._fd)
            self._close_fd.atexit = False
        return self._fd

    def close(self) -> None:
        if self._fd >= 0:
            self._fd = -1
            self._close_fd()

    def wait(self, ready: Callable[[], object], deadline: float) -> None:
        """Return when `ready()` or at the deadline. Call it without the service lock.

        Signal handlers run in here, so it may raise anything.
        """
        with signals.deferred:
            while not ready() and (remaining := deadline - time.monotonic()) > 0:
                if not service.drive(ready, deadline):
                    self._sleep(ready, min(remaining, LONGEST_SLEEP))
            # Better now than when the caller has taken what it waited for, which would be lost.
            signals.checkpoint()

    def _sleep(self, ready: Callable[[], object], seconds: float) -> None:
        sleeper = threading.Lock()
        sleeper.acquire()
        with service.lock:
            if ready():
                return
            self._sleepers.append(sleeper)
            service.count_sleeper(+1)
        try:
            with signals.allowed:
                sleeper.acquire(timeout=seconds)
        finally:
            with service.lock:
                service.count_sleeper(-1)
                if sleeper in self._sleepers:
                    self._sleepers.remove(sleeper)

    async def wait_async(self, ready: Callable[[], object], deadline: float) -> None:
        """As `wait`, for a task. Its event loop does the service's work meanwhile."""
        import asyncio

        loop, generation = asyncio.get_running_loop(), service.generation
        while not ready() and time.monotonic() < deadline:
            future, lent = loop.create_future(), False
            try:
                with service.lock:
                    if ready():
                        return
                    self._futures.add(future)
                    lent = service.lend_to(loop)
                await until(future, deadline)
            finally:
                if lent and generation == service.generation:
                    service.recall_from(loop)
                if future in self._futures:
                    with service.lock:
                        self._futures.discard(future)


def resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def resolve_threadsafe(future: "asyncio.Future[None]") -> None:
    with suppress(RuntimeError):  # Its loop is closed, so nobody waits.
        future.get_loop().call_soon_threadsafe(resolve, future)


async def until(future: "asyncio.Future[None]", deadline: float) -> None:
    """Await a future, resolving it ourselves at the deadline."""
    if deadline == math.inf:
        return await future
    timer = future.get_loop().call_later(deadline - time.monotonic(), resolve, future)
    try:
        await future
    finally:
        timer.cancel()


def run_interruptibly(work: Callable[[], T], timeout: float | None, what: str) -> T:
    """Run a call that cannot be interrupted on a worker, so that we can stop waiting for it."""
    bell, results = Bell(), list[Future[T]]()

    def done(result: Future[T]) -> None:
        results.append(result)
        bell.ring()

    service.run_blocking(work, done)
    bell.wait(lambda: results, deadline_after(timeout))
    if not results:
        raise Timeout(f"{what} took more than {timeout:g} s")
    return results[0].result()
