"""An agent's one thread, and the lock that it shares with the program's.

The service thread will not do, because accepting, registering and revoking can block on a device.
"""

import heapq
import itertools
import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import inherited
from rdmacm_core.runtime.workers import start_thread

log = logging.getLogger("rdmacm.agent")

Callback = Callable[[], object]

_LONGEST_SLEEP = 3600.0


class Guard:
    """A reentrant lock that keeps signal handlers waiting, and refuses a forked child.

    The service lock may be taken inside it, and never the other way round.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._generation = service.generation

    @property
    def inherited(self) -> bool:
        return self._generation != service.generation

    def __enter__(self) -> None:
        if self._generation != service.generation:
            raise inherited("agent")
        signals.deferred.__enter__()
        try:
            self._lock.acquire()
        except BaseException:
            signals.deferred.__exit__(None, None, None)
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()
        signals.deferred.__exit__(None, None, None)


class Loop:
    """Runs callbacks one at a time, with no lock held. Any thread may call it, under any lock."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._bell, select.EPOLLIN)
        self._readers: dict[int, Callback] = {self._bell: lambda: os.eventfd_read(self._bell)}
        self._asked: deque[tuple[float, Callback]] = deque()
        self._life = threading.RLock()
        self._running = True
        self._stopped = threading.Event()
        try:
            start_thread(self._run, "rdmacm-agent")
        except BaseException:
            self._release()
            raise

    def call_at(self, when: float, callback: Callback) -> None:
        """`when` is by `time.monotonic`. Nothing is called once the loop has stopped."""
        with self._life:
            if self._running:
                self._asked.append((when, callback))
                os.eventfd_write(self._bell, 1)

    def watch(self, fd: int, callback: Callback) -> None:
        """Call back while `fd` is readable, and now and then when it is not."""
        with self._life:
            if self._running:
                self._epoll.register(fd, select.EPOLLIN)
                self._readers[fd] = callback

    def unwatch(self, fd: int) -> None:
        with self._life:
            if self._readers.pop(fd, None) and self._running:
                with suppress(OSError):  # Its owner has closed it, which took it out.
                    self._epoll.unregister(fd)

    def stop(self) -> None:
        """Returns when no callback runs any more."""
        with self._life:
            was_running, self._running = self._running, False
            if was_running:
                os.eventfd_write(self._bell, 1)
        self._stopped.wait()

    def _run(self) -> None:
        timers: list[tuple[float, int, Callback]] = []
        order = itertools.count()
        try:
            while self._running:
                sleep = timers[0][0] - time.monotonic() if timers else _LONGEST_SLEEP
                for fd, _ in self._epoll.poll(min(max(sleep, 0), _LONGEST_SLEEP)):
                    _call(self._readers.get(fd))
                while self._asked:
                    when, callback = self._asked.popleft()
                    heapq.heappush(timers, (when, next(order), callback))
                while timers and timers[0][0] <= time.monotonic():
                    _call(heapq.heappop(timers)[2])
        finally:
            self._release()

    def _release(self) -> None:
        with self._life:
            self._running = False
            self._readers.clear()
            self._epoll.close()
            os.close(self._bell)
        self._stopped.set()


def _call(callback: Callback | None) -> None:
    try:
        if callback:
            callback()
    except Exception:
        log.exception("agent callback %r failed", callback)
