"""Decides who does the work of a bundle: the caller that happens to be there, or a thread.

Handing a message to another thread costs more than all the rest of its way. So a caller takes the
turn itself, and the thread covers the time when no caller is there.

- One turn runs at a time. Only a turn touches the machine, the carriers and the dialer.
- A caller never waits for the turn. If it is taken, the caller leaves a command and rings the bell.
  So a turn may wait for the service lock, although callers may hold that.
- Callers are in a section of `signals`, so no handler finds a turn half done or holds one up.
"""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from rdmacm_core.messaging import _native
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.workers import start_thread

LEAD_TIME = 0.01
"""Seconds for which a caller that waits does the work itself, and so holds signals back."""
SPIN_TIME = 0.0002
"""For the first of those it does not sleep, since waking takes longer than a quick answer."""


class Turns:
    """`turn` takes the poller's tokens, and returns when the next is due if nothing happens before.

    `fail` is told of its exceptions.
    """

    def __init__(
        self, turn: Callable[[Sequence[int]], float], fail: Callable[[BaseException], object]
    ) -> None:
        self.poller = _native.Poller()
        self._turn, self._fail = turn, fail
        self._commands: deque[Callable[[], object]] = deque()
        self._taken = threading.Lock()
        self._due = 0.0
        self._thread_wakes_at = 0.0
        self._bell_lock = threading.RLock()
        self._rung = self._stopped = False
        self._news = self.poller.fileno()
        self._thread_waits, self._leader_waits = select.epoll(), select.poll()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        for descriptor in self._news, self._bell:
            self._thread_waits.register(descriptor, select.EPOLLIN)
            self._leader_waits.register(descriptor, select.POLLIN)

    def start(self, clean_up: Callable[[], object]) -> None:
        """`clean_up` is the last turn, after `stop`."""
        try:
            start_thread(lambda: self._run(clean_up), "rdmacm-rails")
        except BaseException:
            self._close()
            raise

    def stop(self) -> None:
        self._stopped = True
        self.hand_off()

    def add(self, command: Callable[[], object]) -> None:
        """Have the next turn make this call."""
        self._commands.append(command)

    def hand_off(self, command: Callable[[], object] | None = None) -> None:
        """Have another thread take a turn soon."""
        if command:
            self._commands.append(command)
        with signals.deferred, self._bell_lock:
            if not self._rung:
                self._rung = True
                os.eventfd_write(self._bell, 1)

    def take(self, command: Callable[[], object] | None = None) -> None:
        """Take a turn here and now, or else hand it off."""
        if not self._taken.acquire(False):
            return self.hand_off(command)
        try:
            if command:
                self._commands.append(command)
            self._work(polls=False)
        finally:
            self._leave()

    def lead(self, ready: Callable[[], object], deadline: float) -> None:
        """Unless the turn is taken, work until `ready()`, the deadline, or `LEAD_TIME` is up."""
        if not self._taken.acquire(False):
            return
        try:
            self._thread_waits.modify(self._news, 0)
            now = time.monotonic()
            deadline = min(deadline, now + LEAD_TIME)
            spin_until = min(deadline, now + SPIN_TIME)
            while not (ready() or self._stopped):
                while not self._leader_waits.poll(0) and (now := time.monotonic()) < spin_until:
                    os.sched_yield()
                self._leader_waits.poll(1e3 * max(min(deadline, self._due) - now, 0))
                self._work(polls=True)
                if (now := time.monotonic()) >= deadline:
                    break
        finally:
            self._thread_waits.modify(self._news, select.EPOLLIN)
            self._leave()

    def _leave(self) -> None:
        overslept = self._due < self._thread_wakes_at
        self._taken.release()
        if overslept:
            self.hand_off()

    def _work(self, *, polls: bool) -> None:
        if self._stopped:
            return
        try:
            if self._rung:
                with self._bell_lock:
                    os.eventfd_read(self._bell)
                    self._rung = False
            for _ in range(len(self._commands)):
                self._commands.popleft()()
            self._due = self._turn(self.poller.run() if polls else ())
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            if self._stopped:  # We may have taken the ring that was to wake the thread.
                self.hand_off()

    def _run(self, clean_up: Callable[[], object]) -> None:
        try:
            while not self._stopped:
                self._thread_waits.poll(min(max(self._thread_wakes_at - time.monotonic(), 0), 60))
                self._thread_wakes_at = 0.0
                with self._taken:
                    self._work(polls=True)
                    self._thread_wakes_at = self._due
        finally:
            self._taken.acquire()  # For good, as is `_rung`, which keeps callers from all below.
            clean_up()
            self._close()

    def _close(self) -> None:
        with self._bell_lock:
            self._rung, self._commands = True, deque(maxlen=0)
            os.close(self._bell)
        self._thread_waits.close()
        del self.poller, self._turn, self._fail
