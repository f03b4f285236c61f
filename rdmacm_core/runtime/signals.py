"""Keeps Python's signal handlers out of code that must not be cut in two.

Python runs a handler on the main thread between any two bytecodes. What it raises can skip a
`finally` or be caught as if it were a system call's `OSError`, and what it calls can find our state
half changed. So a section puts a stand-in in the place of each Python handler, and puts the
program's own back at its end.

A library should leave a program's handlers alone, but no plainer way keeps Ctrl-C from leaking a
queue pair or leaving a handshake half done:

- `pthread_sigmask` blocks a signal for one thread. Another then takes it, and Python still runs the
  handler on the main thread.
- `set_wakeup_fd` tells of a signal, and does not hold its handler back.
- Trio's guard replaces the handler too, for the whole run, and covers only SIGINT.
- With every step of a handshake on the service thread, the main thread would only wait. But a
  hand-over between threads costs more than the step, and a connection has many steps.
- `try` and `finally` cannot do it, since a handler may also raise inside the `finally`.

This is the one module that uses what CPython does not document, each for a reason given there:
`_signal`, `sigaction` through ctypes, and `RLock._is_owned`. Messages need none of it, because a
`send` or `recv` is a single call into C.

Invariants:
- Inside `with deferred:` a handler runs only within `with allowed:`, which is for waits. One whose
  signal came at any other time runs at the next such wait, or when the outermost section ends.
- It runs once for each signal, as it would have, and what it raises travels on unchanged.
- Outside a section the process has its own handlers, both Python's and those set from C.
- `deferred.here.lock`, which is `service.lock`, is only ever held inside a section. It begins one
  itself where that is needed, and is a bare lock, at a tenth of the cost, where it is not.
- Other threads run no handlers, so for them none of this does anything.
"""

# `signal` wraps these in conversions to enums, which cost many times what the calls do.
import _signal  # type: ignore[import-not-found]
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from itertools import compress
from threading import RLock, get_ident
from types import FrameType
from typing import NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

PATIENCE = 2.0
"""Seconds after which a second Ctrl-C gets through to a section that is stuck."""

_SIGNALS = tuple(sorted(_signal.valid_signals()))
_Action = ctypes.c_char * 256  # Room for any platform's struct sigaction.
_sigaction = ctypes.PyDLL(None).sigaction


class Urgent(functools.partial[object]):
    """Wraps the handler of a watchdog, which must get through to a section that is stuck."""


class _Pending(NamedTuple):
    handler: Handler
    frame: FrameType | None
    since: float


class _StandIn:
    """It acts as its handler outside a section, so a program that finds one may keep it."""

    __slots__ = ("handler",)

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        deferred.on_signal(number, _Pending(self.handler, frame, time.monotonic()))


class _DeferringLock:
    """A lock whose `with` is also a section."""

    def __init__(self, lock: "RLock") -> None:
        self._lock = lock

    def __enter__(self) -> bool:
        deferred.__enter__()
        try:
            return self._lock.acquire()
        except BaseException:
            deferred.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()
        deferred.__exit__(None, None, None)

    def __getattr__(self, name: str) -> object:
        return getattr(self._lock, name)


class _PerThread(threading.local):
    """Each thread's way to take the lock: the bare one wherever no handler can run anyway."""

    def __init__(self, section: "_Section") -> None:
        self.lock = section.guarded if get_ident() == section.thread else section.bare


class _Section:
    def __init__(self) -> None:
        self.thread = threading.main_thread().ident
        self.depth = 0
        self.open_at = 0
        """The depth at which handlers may run: that of the wait that is under way, else 0."""
        self.pending: dict[int, _Pending] = {}
        self._diverted: list[int] = []
        self._restores = 0
        self._make_lock()

    def _make_lock(self) -> None:
        self.bare = RLock()
        self.guarded = _DeferringLock(self.bare)
        self.here = _PerThread(self)

    def __enter__(self) -> None:
        if get_ident() != self.thread:
            return
        if self.depth:
            self.depth += 1
            return
        try:
            while not self.depth:
                restores = self._restores
                self._divert()
                # A handler that ran just now may have had a section, whose end undid our work.
                self.depth = 1 if restores == self._restores else 0
        except BaseException:
            self._restore()
            raise
        self.here.lock = self.bare

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if get_ident() != self.thread:
            return
        self.depth -= 1
        if self.depth > self.open_at:
            return
        self.here.lock = self.guarded
        try:
            if not self.depth:
                self._restore()
        except BaseException:
            self._restore()
            raise
        finally:
            if self.pending:
                self.run_pending()

    def on_signal(self, number: int, signal: _Pending) -> None:
        waited = signal.since - self.pending.setdefault(number, signal).since
        insists = (number == _signal.SIGINT and waited > PATIENCE) or type(signal.handler) is Urgent
        if self.depth == self.open_at or insists:
            self.run_pending()

    def run_pending(self) -> None:
        open_at = self.open_at
        try:
            while self.pending:
                number, (handler, frame, _) = self.pending.popitem()
                handler(number, frame)
                self.open_at, self.here.lock = open_at, self.guarded  # It may have had waits too.
        except BaseException:
            self.open_at = 0  # The wait is over, and cleaning up after it must not be cut short.
            if self.pending:
                self.run_pending()
            raise
        finally:
            if self.depth:
                self._divert()  # The handler may have installed others.

    def _divert(self) -> None:
        for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
            handler = _signal.getsignal(number)
            self._diverted.append(number)
            if type(handler) is not _StandIn:
                _replace(number, _StandIn(handler))

    def _restore(self) -> None:
        self._restores += 1
        for number in tuple(self._diverted):
            if type(stand_in := _signal.getsignal(number)) is _StandIn:
                _replace(number, stand_in.handler)
        self._diverted.clear()

    def after_fork(self) -> None:
        self.pending.clear()
        if self.thread != get_ident():  # The thread that may have been in a section is gone.
            self.thread, self.depth, self.open_at = get_ident(), 0, 0
            self._restore()
        self._make_lock()


class _Wait:
    def __enter__(self) -> None:
        if get_ident() == deferred.thread:
            deferred.here.lock = deferred.guarded
            deferred.open_at = deferred.depth
            if deferred.pending:
                deferred.run_pending()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if get_ident() == deferred.thread:
            deferred.open_at = 0
            if deferred.depth:
                deferred.here.lock = deferred.bare


def _replace(number: int, handler: Handler) -> None:
    """Change only Python's half of a handler.

    `signal` also resets the kernel's half, which `siginterrupt` or a C library may have set.
    """
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


deferred = _Section()
"""A section. The outermost costs some microseconds, so never hold one across an `await`, and keep
them off the path of messages. One inside another costs next to nothing."""

allowed = _Wait()
"""Goes round a wait in a section, with no lock held. Handlers run in there, and may raise."""

os.register_at_fork(after_in_child=deferred.after_fork)


def holds_lock() -> bool:
    """Whether this thread has `service.lock`. An RLock knows, but has no public way to say."""
    return bool(deferred.bare._is_owned())  # type: ignore[attr-defined]


def checkpoint() -> None:
    """Run the handlers that are due, as a wait would."""
    if deferred.pending:
        with allowed:
            pass


def deferring(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function in a section, along with the finalizers of its local variables."""

    @functools.wraps(function)
    def in_section(*arguments: P.args, **keywords: P.kwargs) -> T:
        with deferred:
            return function(*arguments, **keywords)

    return in_section
