"""Threads, forked peers and the watchdog: the means to make a check fail rather than hang."""

import faulthandler
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from rdmacm_core.runtime.signals import Urgent

T = TypeVar("T")


class Hang(BaseException):
    """Raised by the watchdog. It is no Exception, so the code under test does not swallow it."""


@contextmanager
def watchdog(limit: float, stderr: int) -> Iterator[None]:
    """Interrupt the main thread each `limit` seconds. If even that fails, end the process."""

    def interrupt(*_: object) -> None:
        raise Hang(f"the check hangs: it has not finished within {limit:g} s")

    handler = signal.signal(signal.SIGALRM, Urgent(interrupt))
    timer = signal.setitimer(signal.ITIMER_REAL, limit, limit)
    faulthandler.dump_traceback_later(max(5 * limit, 30), exit=True, file=stderr)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def eventually(condition: Callable[[], object], patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Task(Generic[T]):
    """A call on a thread of its own, which does not keep the interpreter alive if it hangs."""

    def __init__(self, call: Callable[[], T], patience: float) -> None:
        self._future: Future[T] = Future()
        self._patience = patience
        self._thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._future.set_result(call())
        except BaseException as error:
            self._future.set_exception(error)

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> T:
        self._thread.join(self._patience)
        if not self._future.done():
            raise AssertionError(f"a call has not returned within {self._patience:g} s")
        return self._future.result()


class Peer:
    """A function in a forked process. Each side can `tell` the other a value, and `hear` one."""

    def __init__(self, run: "Callable[[Peer], object]", patience: float) -> None:
        self._patience = patience
        self._reaped = False
        ours, theirs = multiprocessing.Pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads is promised.
            self.pid = os.fork()
        self._pipe, unused = (ours, theirs) if self.pid else (theirs, ours)
        unused.close()
        if not self.pid:
            self._be_child(run)

    def _be_child(self, run: "Callable[[Peer], object]") -> None:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 10 * self._patience)
            self.tell(run(self))
        except BaseException:
            # Our end may fail the check before it comes to hear why.
            os.write(2, f"the other process failed:\n{traceback.format_exc()}".encode())
            self._pipe.send((False, traceback.format_exc()))
        finally:
            os._exit(0)

    def fileno(self) -> int:
        """Readable when there is something to hear."""
        return self._pipe.fileno()

    def tell(self, value: object = None) -> None:
        self._pipe.send((True, value))

    def hear(self) -> Any:
        """The next value told. The function's result is the last, and its exception fails us."""
        if not self._pipe.poll(2 * self._patience):
            raise AssertionError("the other process has said nothing in time")
        try:
            succeeded, value = self._pipe.recv()
        except EOFError:
            raise AssertionError("the other process has died") from None
        if not succeeded:
            raise AssertionError(f"the other process failed:\n{value}")
        return value

    def kill(self) -> None:
        if not self._reaped:
            self._reaped = True
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)

    def close(self) -> None:
        self.kill()
        self._pipe.close()


def stop(peer: Peer) -> None:
    """Return once the process is paused. SIGCONT lets it go on."""
    os.kill(peer.pid, signal.SIGSTOP)
    os.waitpid(peer.pid, os.WUNTRACED)


def _thread_ids() -> list[str]:
    """A listing can skip a live thread while another exits, so two in a row must agree."""
    previous, listed = None, os.listdir("/proc/self/task")
    while listed != previous:
        previous, listed = listed, os.listdir("/proc/self/task")
    return listed


def holdings() -> set[str]:
    """This process's threads and descriptors, each as a line of text."""
    names = {str(thread.native_id): thread.name for thread in threading.enumerate()}
    held = {f"thread {id} {names.get(id, '')}" for id in _thread_ids()}
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # Such as the one that the listing used.
            held.add(f"descriptor {descriptor} {os.readlink(f'/proc/self/fd/{descriptor}')}")
    return held
