"""Calls that finish later: torch's handle for one, and a thread that runs them in order."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rdmacm_core.integrations.torch.internals import profiled, untraced


@untraced
class Work(dist.Work):  # type: ignore[misc]
    """Finished once, by any thread. Its result is a list of tensors."""

    def __init__(self, result: list[Any]) -> None:
        super().__init__()
        self._result = result
        self._failure: str | None = None
        self._done = False
        self._trigger: Any = None
        self._future: Any = None
        self._lock = threading.Lock()
        self._unfinished = threading.Lock()  # Cheaper than an Event, which every call would make.
        self._unfinished.acquire()

    def finish(self, failure: str | None = None) -> None:
        """Wake the waiters, and run the future's callbacks on this thread."""
        with self._lock:
            self._failure, self._done = failure, True
            trigger = self._trigger
        self._unfinished.release()
        if trigger is not None:
            trigger.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A timeout leaves the call running. To torch, a timeout of zero means none."""
        if not self._done and not self._finishes_within(timeout.total_seconds() if timeout else -1):
            raise dist.DistBackendError(f"rdmacm: the call is still running after {timeout}")
        self.result()
        return True

    def get_future(self) -> Any:
        # DDP crashes on a future that was given `set_exception`, but not on one whose step raised.
        with self._lock:
            if self._future is None:
                self._trigger = torch.futures.Future()
                self._future = self._trigger.then(lambda _: self.result())
                if self._done:
                    self._trigger.set_result(None)
            return self._future

    def result(self) -> list[Any]:
        if error := self.exception():
            raise error
        return self._result

    def exception(self) -> Exception | None:
        return None if self._failure is None else dist.DistBackendError(f"rdmacm: {self._failure}")

    def is_completed(self) -> bool:
        return self._done

    def is_success(self) -> bool:
        return self._failure is None

    def is_of_one_number(self) -> bool:
        """Whether its result is a lone number, which holds on to nothing larger."""
        tensor = self._result[0]
        if tensor.numel() != 1 or tensor.is_sparse or tensor.requires_grad:
            return False
        return bool(tensor.untyped_storage().nbytes() == tensor.itemsize)

    def _finishes_within(self, seconds: float) -> bool:
        with profiled("wait"):
            if self._unfinished.acquire(timeout=seconds):
                self._unfinished.release()
        return self._done


class Lane:
    """Runs jobs one at a time, in order. Its thread starts with the first that has to queue."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._unfinished = 0
        self._stopped = False
        self._lock = threading.Lock()
        self._turn = threading.Lock()

    def run(self, job: Callable[[], None], caller_waits: bool = False) -> None:
        """A caller that waits anyway runs its own job, unless others are ahead of it.

        A job that comes from a callback on the lane's thread runs at once: the callback may wait
        for it, and it then has the same place as on a rank where the callback was added late.
        """
        if threading.current_thread() is self._thread:
            return job()
        with self._lock:
            here = self._stopped or (caller_waits and not self._unfinished)
            self._unfinished += 1
            if not here:
                self._jobs.put(job)
                if self._thread is None:
                    self._thread = threading.Thread(target=self._serve, name=self._name)
                    self._thread.daemon = True
                    self._thread.start()
        if here:
            self._take_turn(job)

    def stop(self, timeout: float | None = None) -> None:
        """Wait for the jobs that are queued. Later ones run on their caller's thread."""
        with self._lock:
            self._stopped = True
            self._jobs.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._take_turn(job)
            del job  # Or its tensors would live until the next one came.

    def _take_turn(self, job: Callable[[], None]) -> None:
        try:
            with self._turn:
                job()
        finally:
            with self._lock:
                self._unfinished -= 1
