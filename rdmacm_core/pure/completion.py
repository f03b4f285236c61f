"""A completion queue that grows as needed, and has no descriptor until one is asked for."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from rdmacm_core.pure.lifetime import Lifetime
from rdmacm_core.verbs import Completion, CompletionQueue

# A signal that lands on another thread does not end our sleep, so look up now and then.
_LONGEST_SLEEP = 0.5


class PureCompletionQueue(CompletionQueue):
    def __init__(self) -> None:
        self._life = Lifetime("completion queue")
        self._changed = threading.Condition()
        self._entries: deque[Completion] = deque()
        self._woken = False
        self._armed = False
        self._bell: int | None = None
        self._close_bell: Callable[[], object] | None = None

    def push(self, completion: Completion) -> None:
        with self._changed:
            if not self._life.closed:
                self._entries.append(completion)
                self._changed.notify_all()
                self._ring()

    def poll(self, max_entries: int = 64, timeout: float | None = 0) -> list[Completion]:
        self._life.check()
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._changed:
            while not (self._entries or self._life.closed):
                if (remaining := deadline - time.monotonic()) <= 0:
                    break
                if self._woken:
                    self._woken = False
                    break
                self._changed.wait(min(remaining, _LONGEST_SLEEP))
            return [self._entries.popleft() for _ in range(min(max_entries, len(self._entries)))]

    def wake(self) -> None:
        with self._life.holding(self._changed):
            self._woken = True
            self._changed.notify_all()

    def fileno(self) -> int:
        with self._life.holding(self._changed):
            if self._bell is None:
                self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
                self._close_bell = weakref.finalize(self, os.close, self._bell)
            return self._bell

    def arm(self) -> None:
        with self._life.holding(self._changed):
            with suppress(BlockingIOError):
                os.eventfd_read(self.fileno())
            self._armed = True
            if self._entries:
                self._ring()

    def close(self) -> None:
        if self._life.end():
            with self._changed:
                self._entries.clear()
                self._changed.notify_all()
                if self._close_bell:
                    self._close_bell()

    def _ring(self) -> None:
        if self._armed and self._bell is not None:
            self._armed = False
            os.eventfd_write(self._bell, 1)
