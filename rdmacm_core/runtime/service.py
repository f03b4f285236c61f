"""Timers and descriptors for the control path, and the one lock that guards it.

The service thread runs the timers and serves the descriptors. But a hand-over between threads costs
more than a step of a handshake does, so whoever waits for an event serves the descriptors instead:
a blocking caller as the driver, or an event loop that has a task waiting. They keep them for a
short lease afterwards, because they are likely to be back, and the thread would get in their way.

Invariants:
- Nothing that can block runs under `lock`, so nobody waits for it for long.
- No signal handler runs on a thread that holds `lock`. A handler may therefore make any call, and
  what it raises is never mistaken for the failure of a callback.
- While the descriptors are lent and there is no driver, the alarm is at most two leases away, and
  the thread takes them back whenever it wakes. So a loop that is stuck holds up nothing.
- `_open` is set exactly while the thread runs, and the thread runs while there is anything to do.
"""

import errno
import heapq
import itertools
import logging
import math
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

from rdmacm_core.runtime import signals
from rdmacm_core.runtime.descriptors import Descriptors
from rdmacm_core.runtime.workers import LINGER, start_thread, workers

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

log = logging.getLogger("rdmacm")

Callback = Callable[[], object]
T = TypeVar("T")

_READABLE = select.EPOLLIN | select.EPOLLHUP | select.EPOLLERR
_WRITABLE = select.EPOLLOUT | select.EPOLLHUP | select.EPOLLERR

LONGEST_SLEEP = 0.5
"""A signal that lands on another thread does not end our sleep, so we look up this often."""
LEASE = 0.001
"""Seconds for which the descriptors stay lent after a wait. It may stretch to twice that."""
BUSY_PATIENCE = 1.0
BUSY_PAUSE = 0.001
"""For how long, and how often, we try again what fails with EBUSY. Both are in seconds."""


class Timer:
    """A callback that `service.call_later` has scheduled."""

    __slots__ = ("_callback", "_service")

    def __init__(self, service: "Service", callback: Callback) -> None:
        self._service = service
        self._callback: Callback | None = callback

    def cancel(self) -> None:
        """Safe twice, and after the timer has fired."""
        if self._callback is not None:
            self._service._cancel(self)


class Service:
    """Callbacks run one at a time with `lock` held, and must not block.

    Any thread may call any method. In a forked child the service starts afresh, and the child's
    copies of all watched descriptors are detached, so it cannot disturb the parent.
    """

    _section = signals.deferred
    if TYPE_CHECKING:
        lock: threading.RLock
    else:
        lock = property(attrgetter("_section.here.lock"))
    """Reentrant. `with service.lock:` also keeps signal handlers waiting until it is released.

    There is one lock, but the way to take it depends on the thread and the moment (`signals.py`
    says why). So write `with service.lock:` each time, and never store it.
    """

    def __init__(self) -> None:
        self.generation = 0
        """Rises in a forked child. An object from another generation is inherited."""
        self._reset()

    def _reset(self) -> None:
        self._life = threading.RLock()  # Guards `_open`. It is never held while `lock` is awaited.
        self._open: Descriptors | None = None
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._unwatched: set[int] = set()
        """Lazy readers that are not in the epoll yet. Whoever is about to sleep sees to them."""
        self._pollers: list[Callable[[bool], object]] = []
        self._soon: deque[Callback] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._live_timers = 0
        self._order = itertools.count()
        self._wakes_at = math.inf
        self._last_used = 0.0
        self._driver: int | None = None
        self._serving = False
        """The driver is running callbacks, after which it asks `ready()` anyway."""
        self._sleepers = 0
        """Callers that wait while another drives, and rely on the thread once that one leaves."""
        self._loops: dict[AbstractEventLoop, int] = {}
        """The event loops that watch the descriptors, with the number of tasks that wait."""
        self.serving_loop: AbstractEventLoop | None = None
        """The event loop that is running callbacks just now."""

    def call_soon(self, callback: Callback) -> None:
        """Run a callback on the service thread. This is the one call that a finalizer may make."""
        if not sys.is_finalizing():
            with signals.deferred, self._life:
                self._soon.append(callback)
                os.eventfd_write(self._start().thread_bell, 1)

    def call_later(self, delay: float, callback: Callback) -> Timer:
        timer = Timer(self, callback)
        due = time.monotonic() + delay
        with self.lock:
            if not self._open:
                self._start()
            self._live_timers += 1
            heapq.heappush(self._timers, (due, next(self._order), timer))
            if due < self._wakes_at:
                self._wake_at(due)
        return timer

    def add_reader(self, fd: int, callback: Callback, *, lazy: bool = False) -> None:
        """Call back while `fd` is readable, and now and then when it is not.

        Remove the reader before closing the descriptor. A `lazy` reader may hear a few milliseconds
        late at first, and costs no system call if it is removed by then. If not, it is called once
        whether or not `fd` is readable.
        """
        with self.lock:
            descriptors = self._open or self._start()
            if fd in self._writers:
                descriptors.inner.modify(fd, select.EPOLLIN | select.EPOLLOUT)
            elif fd in self._readers:
                pass
            elif lazy:
                self._unwatched.add(fd)
                if (due := time.monotonic() + 2 * LEASE) < self._wakes_at:
                    self._wake_at(due)
            else:
                descriptors.inner.register(fd, select.EPOLLIN)
            self._readers[fd] = callback

    def add_writer(self, fd: int, callback: Callback) -> None:
        """As `add_reader`, for when `fd` is writable."""
        with self.lock:
            inner = (self._open or self._start()).inner
            if fd in self._unwatched:
                inner.register(fd, select.EPOLLIN | select.EPOLLOUT)
                self._unwatched.remove(fd)
            elif fd in self._readers:
                inner.modify(fd, select.EPOLLIN | select.EPOLLOUT)
            elif fd not in self._writers:
                inner.register(fd, select.EPOLLOUT)
            self._writers[fd] = callback

    def remove_reader(self, fd: int) -> None:
        """Stop calling back. It is harmless if there is no such reader."""
        with self.lock:
            if self._readers.pop(fd, None) and self._open:
                if fd in self._unwatched:
                    self._unwatched.remove(fd)
                elif fd in self._writers:
                    self._open.inner.modify(fd, select.EPOLLOUT)
                else:
                    self._open.inner.unregister(fd)
                if not self._readers:
                    self._note_idle()

    def remove_writer(self, fd: int) -> None:
        """As `remove_reader`."""
        with self.lock:
            if self._writers.pop(fd, None) and self._open:
                if fd in self._readers:
                    self._open.inner.modify(fd, select.EPOLLIN)
                else:
                    self._open.inner.unregister(fd)
                    self._note_idle()

    def open_native_bell(self, callback: Callback) -> int:
        """Lend out the one eventfd that C may ring for a callback. Call it with the lock."""
        bell = (self._open or self._start()).native_bell
        self._readers[bell] = callback
        return bell

    def close_native_bell(self) -> None:
        """Take it back, once it is not readable and C has let go of it. Call it with the lock."""
        assert self._open
        del self._readers[self._open.native_bell]
        self._note_idle()

    def add_poller(self, poller: Callable[[bool], object]) -> None:
        """Let a caller that waits for an event do a transport's work in its place.

        The caller runs `poller(False)` a few times, and `poller(True)` just before it sleeps.
        """
        with self.lock:
            self._pollers = [*self._pollers, poller]

    def remove_poller(self, poller: Callable[[bool], object]) -> None:
        with self.lock:
            self._pollers = [other for other in self._pollers if other != poller]

    def run_blocking(self, work: Callable[[], T], done: Callable[[Future[T]], object]) -> None:
        """Run `work` on a worker with no lock held, then `done` as a service callback."""

        def job() -> None:
            future: Future[T] = Future()
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            with self.lock:
                done(future)

        workers.submit(job)

    def run_patiently(self, work: Callable[[], T]) -> T:
        """Run `work` with the lock, and again for up to a second while it raises EBUSY.

        This is how to wait for something that another process holds: the pauses are spent without
        the lock. So a caller that already holds it gets only one try.
        """
        deadline = time.monotonic() + BUSY_PATIENCE
        while True:
            with self.lock:
                try:
                    return work()
                except OSError as error:
                    if error.errno != errno.EBUSY:
                        raise
                    busy = error
            if signals.holds_lock() or time.monotonic() >= deadline:
                raise busy
            with signals.allowed:
                time.sleep(BUSY_PAUSE)

    # The rest of the public calls are for `Bell`, through which all waiting is done.

    def count_sleeper(self, change: int) -> None:
        """A caller begins or ends a wait in which it does not drive. Call it with the lock."""
        self._sleepers += change

    def drive(self, ready: Callable[[], object], deadline: float) -> bool:
        """Serve the descriptors on this thread until `ready()` or the deadline.

        False, at once, if another caller does so already. Call it without the lock, and with
        signals deferred.
        """
        with self.lock:
            descriptors, interrupted = self._open, self._driver
            # A signal handler that waits takes over from the wait that it broke into.
            if descriptors is None or interrupted not in (None, threading.get_ident()):
                return False
            self._driver = threading.get_ident()
            descriptors.lend()
            if self._unwatched:
                self._serving = True
                self._watch_the_rest(descriptors)
                self._serving = False
        try:
            while not ready() and (remaining := deadline - time.monotonic()) > 0:
                if self._pollers and self._spin(ready):
                    break
                with signals.allowed:
                    events = descriptors.inner.poll(min(remaining, LONGEST_SLEEP), 64)
                with self.lock:
                    self._serving = True
                    self._dispatch(descriptors, events)
                    self._serving = False
            return True
        finally:
            with self.lock:
                self._driver = interrupted
                if interrupted:
                    os.eventfd_write(descriptors.caller_bell, 1)
                elif self._sleepers:
                    descriptors.take_back()
                else:
                    self._renew_lease(descriptors)
                if not self._readers:
                    self._note_idle()

    def wake_driver(self) -> None:
        """Have the driving caller ask `ready()` again. Call it with the lock."""
        if self._driver and not self._serving and self._open:
            os.eventfd_write(self._open.caller_bell, 1)

    def lend_to(self, loop: "AbstractEventLoop") -> bool:
        """Have a loop serve the descriptors until `recall_from`. Call it with the lock."""
        if (descriptors := self._open) is None:
            return False
        if loop not in self._loops:
            loop.add_reader(descriptors.inner.fileno(), self._serve_on, loop, descriptors)
        self._loops[loop] = self._loops.get(loop, 0) + 1
        if self._unwatched:
            self._watch_the_rest(descriptors)
        self._renew_lease(descriptors)
        return True

    def recall_from(self, loop: "AbstractEventLoop") -> None:
        """Undo one `lend_to`. A loop's entry needs no lock: only its own thread changes it."""
        if self._loops[loop] > 1:
            self._loops[loop] -= 1
            return
        assert self._open is not None
        try:
            loop.remove_reader(self._open.inner.fileno())
        finally:
            del self._loops[loop]
            if not self._readers:
                with self.lock:
                    self._note_idle()

    def _serve_on(self, loop: "AbstractEventLoop", descriptors: Descriptors) -> None:
        with self.lock:
            self.serving_loop = loop
            if self._unwatched:
                self._watch_the_rest(descriptors)
            self._renew_lease(descriptors)
            self._dispatch(descriptors, descriptors.inner.poll(0, 64))
            self.serving_loop = None

    def _renew_lease(self, descriptors: Descriptors) -> None:
        descriptors.lend()
        soonest = time.monotonic() + LEASE
        if not soonest <= self._wakes_at <= soonest + LEASE and self._wakes_at:
            timers = self._timers
            while timers and timers[0][2]._callback is None:
                heapq.heappop(timers)
            due = min(soonest + LEASE, timers[0][0] if timers else math.inf)
            if due != self._wakes_at:
                self._wake_at(due)

    def _spin(self, ready: Callable[[], object]) -> bool:
        for last in (False, False, True):
            with self.lock:
                self._serving = True
                for poller in self._pollers:
                    _run(poller, last)
                self._serving = False
            if ready():
                return True
        return False

    def _watch_the_rest(self, descriptors: Descriptors) -> None:
        """Give each lazy reader a turn, which most need no more than, and watch those that stay."""
        for fd in list(self._unwatched):
            if fd in self._unwatched:
                _run(self._readers[fd])
            if fd in self._unwatched:
                self._unwatched.remove(fd)
                _run(descriptors.inner.register, fd, select.EPOLLIN)

    def _cancel(self, timer: Timer) -> None:
        with self.lock:
            if timer._callback is None:
                return
            timer._callback = None
            self._live_timers -= 1
            if len(self._timers) > 2 * self._live_timers + 64:
                self._timers = [entry for entry in self._timers if entry[2]._callback is not None]
                heapq.heapify(self._timers)
            if not self._readers:
                self._note_idle()

    def _is_idle(self) -> bool:
        watching = self._readers or self._writers
        return not (watching or self._live_timers or self._driver or self._loops)

    def _note_idle(self) -> None:
        if self._is_idle():
            self._last_used = time.monotonic()
            # Waking the thread now, only to shorten its sleep, would have it fight for the GIL.
            if self._last_used + LINGER < self._wakes_at:
                self._wake_at(self._last_used + LINGER)

    def _wake_at(self, due: float) -> None:
        self._wakes_at = due
        if self._open and due != math.inf:
            self._open.set_alarm(due)

    def _running(self) -> Descriptors | None:
        return self._open

    def _start(self) -> Descriptors:
        with self._life:
            if self._open is None:
                descriptors = Descriptors()
                if started := self._running():  # By a finalizer that ran just now.
                    descriptors.close()
                    return started
                self._open = descriptors
                self._wakes_at = 0
                self._last_used = time.monotonic()
                try:
                    start_thread(lambda: self._loop(descriptors), "rdmacm-service")
                except BaseException:
                    self._open = None
                    descriptors.close()
                    raise
            return self._open

    def _loop(self, descriptors: Descriptors) -> None:
        while self._run_due(descriptors):
            for fd, _ in descriptors.outer.poll(-1, 3):
                if fd == descriptors.thread_bell:
                    os.eventfd_read(fd)
                elif fd != descriptors.alarm and self._driver is None:
                    ready = descriptors.inner.poll(0, 64)
                    with self.lock:
                        self._dispatch(descriptors, ready)

    def _run_due(self, descriptors: Descriptors) -> bool:
        """Run what is due, and set the alarm for what is next. False ends the thread."""
        with self.lock:
            self._wakes_at = 0
            if not self._driver:
                descriptors.take_back()
            for _ in range(len(self._soon)):
                _run(self._soon.popleft())
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                timer = heapq.heappop(self._timers)[2]
                if callback := timer._callback:
                    timer.cancel()
                    _run(callback)
            while self._unwatched:
                self._watch_the_rest(descriptors)
            due = self._timers[0][0] if self._timers else math.inf
            if self._is_idle():
                due = self._last_used + LINGER
                with self._life:
                    if due <= now and not self._soon:
                        self._open = None
                        self._timers.clear()
                        descriptors.close()
                        return False
            self._wake_at(due)
            return True

    def _dispatch(self, descriptors: Descriptors, events: list[tuple[int, int]]) -> None:
        for fd, mask in events:
            if mask & _READABLE and (reader := self._readers.get(fd)):
                _run(reader)
            if mask & _WRITABLE and (writer := self._writers.get(fd)):
                _run(writer)
            if fd == descriptors.caller_bell and (self._serving or not self._driver):
                with suppress(BlockingIOError):
                    os.eventfd_read(fd)

    def _after_fork(self) -> None:
        if self._open:
            self._open.close()
            # Their owners may still close these numbers, so replace them instead of freeing them.
            with open(os.devnull, "rb") as nothing:
                for fd in {*self._readers, *self._writers}:
                    os.dup2(nothing.fileno(), fd, inheritable=False)
        self.generation += 1
        self._reset()


def _run(callback: Callable[..., object], *arguments: object) -> None:
    try:
        callback(*arguments)
    except Exception:
        log.exception("service callback %r failed", callback)


service = Service()
"""The one thread that watches descriptors and runs timers for every transport."""
os.register_at_fork(after_in_child=service._after_fork)
