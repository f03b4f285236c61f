"""Lets each call of a connection with rails be written once, for threads and for asyncio.

A call is a generator that yields what it waits for. It runs in a section of `signals`. An
interruption or a cancellation is thrown into it, and it may wait again to clean up.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from rdmacm_core.endpoint.rails.turns import Turns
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
    """It may end before `ready()` and before the deadline."""

    sleepers: Sleepers
    ready: Callable[[], object]
    deadline: float


Steps = Generator[Wait, None, T]


def wait_for(sleepers: Sleepers, ready: Callable[[], object], deadline: float) -> Steps[bool]:
    """Return whether `ready()` by the deadline."""
    while not ready():
        yield Wait(sleepers, ready, deadline)
        if time.monotonic() >= deadline:
            return bool(ready())
    return True


def _leave(wait: Wait, waker: Callable[[], object]) -> None:
    wait.sleepers.wakers.pop(waker, None)
    if wait.ready():
        wait.sleepers.wake()


def _sleep(wait: Wait, turns: Turns) -> None:
    turns.lead(wait.ready, wait.deadline)
    signals.checkpoint()
    if wait.ready() or (remaining := wait.deadline - time.monotonic()) <= 0:
        return
    lock = threading.Lock()
    lock.acquire()
    try:
        wait.sleepers.wakers[lock.release] = None
        if not wait.ready():
            with signals.allowed:
                lock.acquire(timeout=min(remaining, LONGEST_SLEEP))
    finally:
        _leave(wait, lock.release)


def run(steps: Steps[T], turns: Turns) -> T:
    with signals.deferred:
        try:
            wait = next(steps)
            while True:
                try:
                    _sleep(wait, turns)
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
        if not wait.ready() and time.monotonic() < wait.deadline:
            await until(future, wait.deadline)
    finally:
        _leave(wait, waker)


async def run_async(steps: Steps[T]) -> T:
    resume: Callable[[], Wait] = steps.__next__
    while True:
        with signals.deferred:
            try:
                wait = resume()
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
        try:
            await _sleep_async(wait)
            resume = steps.__next__
        except BaseException as error:
            resume = partial(steps.throw, error)
