"""A timerfd, which `os` has only from Python 3.13."""

import ctypes
import os
import time

_ABSOLUTE = 1
_Times = ctypes.c_long * 4  # struct itimerspec
_libc = ctypes.PyDLL(None, use_errno=True)  # These calls never wait, so they keep the GIL.


def open_alarm() -> int:
    fd: int = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def set_alarm(fd: int, due: float) -> None:
    """Have the descriptor turn readable at that `time.monotonic()`, in place of any earlier one."""
    nanoseconds = max(int(due * 1e9), 0) + 1  # Zero would turn it off.
    _libc.timerfd_settime(fd, _ABSOLUTE, _Times(0, 0, *divmod(nanoseconds, 10**9)), None)
