"""What the service holds open while its thread runs: two epolls, three bells and an alarm."""

import ctypes
import os
import select
import sys
import time
from contextlib import ExitStack

from rdmacm_core.errors import Unsupported

_LONGEST_ALARM = 3600  # Seconds. The kernel's timeouts overflow before a float does.

# `os` has timerfds only from Python 3.13. These calls never wait, so they keep the GIL.
_libc = ctypes.PyDLL(None, use_errno=True)
_ABSOLUTE = 1
_Times = ctypes.c_long * 4  # struct itimerspec


class Descriptors:
    """The thread sleeps on `outer`, which holds `inner`, which holds all that is watched."""

    def __init__(self) -> None:
        _require_real_threads()
        self.lent = False
        """Another thread serves `inner`, so what happens there does not wake ours."""
        with ExitStack() as stack:
            self.inner = stack.enter_context(select.epoll())
            self.outer = stack.enter_context(select.epoll())
            self.thread_bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self.thread_bell)
            self.caller_bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self.caller_bell)
            self.native_bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self.native_bell)
            self.alarm = _open_alarm()
            stack.callback(os.close, self.alarm)
            self.outer.register(self.alarm, select.EPOLLIN | select.EPOLLET)
            self.inner.register(self.caller_bell, select.EPOLLIN)
            self.inner.register(self.native_bell, select.EPOLLIN)
            self.outer.register(self.thread_bell, select.EPOLLIN)
            self.outer.register(self.inner, select.EPOLLIN)
            self.close = stack.pop_all().close

    def lend(self) -> None:
        if not self.lent:
            self.lent = True
            self.outer.modify(self.inner, 0)

    def take_back(self) -> None:
        if self.lent:
            self.lent = False
            self.outer.modify(self.inner, select.EPOLLIN)

    def set_alarm(self, due: float) -> None:
        """Wake the thread at that `time.monotonic()`, in place of any time that was set before."""
        due = min(due, time.monotonic() + _LONGEST_ALARM)
        nanoseconds = max(int(due * 1e9), 0) + 1  # Zero would turn it off.
        times = _Times(0, 0, *divmod(nanoseconds, 10**9))
        _libc.timerfd_settime(self.alarm, _ABSOLUTE, times, None)


def _open_alarm() -> int:
    fd: int = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def _require_real_threads() -> None:
    gevent = sys.modules.get("gevent.monkey")
    if not hasattr(select, "epoll") or (gevent and gevent.is_module_patched("threading")):
        raise Unsupported(
            "gevent or eventlet has patched the standard library, and rdmacm needs real threads "
            "and select.epoll; use it in a process that is not patched, or patch with "
            "gevent.monkey.patch_all(thread=False, select=False, queue=False)"
        )
