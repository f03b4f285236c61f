"""Lets each call of a connection with rails be written once, for threads and for asyncio.

A call is a generator that yields what it waits for. An interruption or a cancellation is thrown
into it, and it may wait again to clean up.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import LONGEST_SLEEP
from rdmacm_core.runtime.waiting import resolve_threadsafe, until

T = TypeVar("T")


class Sleepers:
    """Only the first is woken. Each that leaves wakes the next, if that one can get further."""

    def __init__(self) -> None:
        self.wakers: OrderedDict[Callable[[], object], None] = OrderedDict()

    def wake(self) -> None:
        if self.wakers:
            with suppress(KeyError):  # Another thread has just taken the last.
                self.wakers.popitem(last=False)[0]()


class Wait(NamedTuple):
    sleepers: Sleepers
    ready: Callable[[], object]
    deadline: float


Steps = Generator[Wait, None, T]


def wait_for(sleepers: Sleepers, ready: Callable[[], object], deadline: float) -> Steps[bool]:
    """Return whether `ready()` by the deadline."""
    while not ready():
        if time.monotonic() >= deadline:
            return False
        yield Wait(sleepers, ready, deadline)
    return True


def _leave(wait: Wait, waker: Callable[[], object]) -> None:
    wait.sleepers.wakers.pop(waker, None)
    if wait.ready():
        wait.sleepers.wake()


def _sleep(wait: Wait) -> None:
    lock = threading.Lock()
    lock.acquire()
    try:
        wait.sleepers.wakers[lock.release] = None
        if not wait.ready():
            with signals.allowed:
                lock.acquire(timeout=min(max(wait.deadline - time.monotonic(), 0), LONGEST_SLEEP))
    finally:
        _leave(wait, lock.release)


def run(steps: Steps[T]) -> T:
    try:
        wait = next(steps)
        while True:
            try:
                _sleep(wait)
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = next(steps)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


async def _sleep_async(wait: Wait) -> None:
    import asyncio

    future = asyncio.get_running_loop().create_future()
    waker = partial(resolve_threadsafe, future)
    try:
        wait.sleepers.wakers[waker] = None
        if not wait.ready():
            await until(future, wait.deadline)
    finally:
        _leave(wait, waker)


async def run_async(steps: Steps[T]) -> T:
    try:
        wait = next(steps)
        while True:
            try:
                await _sleep_async(wait)
            except BaseException as error:
                wait = steps.throw(error)
            else:
                wait = next(steps)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
