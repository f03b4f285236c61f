"""Thread pools whose threads end when they run out of work."""

import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Callable

from rdmacm_core.runtime import signals

log = logging.getLogger("rdmacm")

LINGER = 0.05
"""Seconds that an idle thread waits for more work, so a busy loop does not restart it."""


class _Local(threading.local):
    ours = False


_local = _Local()


def start_thread(target: Callable[[], None], name: str) -> None:
    def run() -> None:
        # Leave Ctrl-C to the application's threads, whose waits it must interrupt.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGALRM})
        _local.ours = True
        target()

    threading.Thread(target=run, name=name, daemon=True).start()


def on_library_thread() -> bool:
    return _local.ours


class Pool:
    """Unlike ThreadPoolExecutor, it keeps no idle thread and never delays an exit."""

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._size = size
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], object]] = deque()
        self._threads = 0
        self._idle = 0

    def submit(self, job: Callable[[], object]) -> None:
        with signals.deferred, self._changed:
            self._jobs.append(job)
            if len(self._jobs) > self._idle and self._threads < self._size:
                start_thread(self._work, self._name)
                self._threads += 1
            self._changed.notify()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs, LINGER)
            self._idle -= 1
            if not self._jobs:
                self._threads -= 1
                return False
            job = self._jobs.popleft()
        try:
            job()
        except BaseException:
            log.exception("a job on %s failed", self._name)
        return True


workers = Pool("rdmacm-worker", 16)
