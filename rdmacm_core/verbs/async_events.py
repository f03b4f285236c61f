"""A device's asynchronous events: what happens to its objects that no completion reports."""

import os
import threading
import time
from collections import deque
from enum import IntEnum
from typing import NamedTuple, Self

from rdmacm_core.errors import InvalidArgument, InvalidState, Timeout

_MOST_WAITING = 1024
_LONGEST_SLEEP = 0.5  # A signal that lands on another thread does not end our sleep.


class AsyncEventType(IntEnum):
    """What happened, with the names and values of `ibv_event_type`."""

    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    COMM_EST = 4
    SQ_DRAINED = 5
    PATH_MIG = 6
    PATH_MIG_ERR = 7
    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    SRQ_ERR = 14
    SRQ_LIMIT_REACHED = 15
    QP_LAST_WQE_REACHED = 16
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


class AsyncEvent(NamedTuple):
    """One event of a device. It needs no acknowledgement."""

    type: AsyncEventType
    """What happened."""
    source: object = None
    """The queue pair, shared receive queue or completion queue that it concerns, if any."""
    port: int = 0
    """The number of the port that it concerns, or 0."""


class AsyncEventQueue:
    """The events of a device since `Device.open_events`. Any thread may use it.

    It holds the latest 1024 events, and `dropped` counts the older ones that made room for them.
    """

    def __init__(self) -> None:
        self.dropped = 0
        self._events: deque[AsyncEvent] = deque(maxlen=_MOST_WAITING)
        self._changed = threading.Condition()
        self._bell = -1
        self._closed = False
        self._pid = os.getpid()

    def get(self, timeout: float | None = None) -> AsyncEvent:
        """Take the oldest event, waiting up to `timeout` seconds (None: no limit).

        Raises `Timeout` if none comes, and `InvalidState` once the queue is closed.
        """
        if timeout is not None and not timeout >= 0:
            raise InvalidArgument(f"timeout must be None or seconds from 0 up, not {timeout!r}")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self._check_open()
        with self._changed:
            while not self._events:
                self._check_open()
                if (remaining := deadline - time.monotonic()) <= 0:
                    raise Timeout(f"the device had no event within {timeout:g} s")
                self._changed.wait(min(remaining, _LONGEST_SLEEP))
            if len(self._events) == 1 and self._bell >= 0:
                os.eventfd_read(self._bell)
            return self._events.popleft()

    def fileno(self) -> int:
        """Return a descriptor that is readable while an event waits."""
        self._check_open()
        with self._changed:
            if self._bell < 0:
                self._bell = os.eventfd(bool(self._events), os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            return self._bell

    def close(self) -> None:
        """Stop taking events, and end every `get` that waits. It is safe twice."""
        if self._pid != os.getpid():
            return
        with self._changed:
            self._closed = True
            self._events.clear()
            bell, self._bell = self._bell, -1
            self._changed.notify_all()
        if bell >= 0:
            os.close(bell)

    def put(self, event: AsyncEvent) -> None:
        """Add an event, as `Device.report_event` does. A full queue drops its oldest."""
        if self._pid != os.getpid():
            return
        with self._changed:
            if self._closed:
                return
            if not self._events and self._bell >= 0:
                os.eventfd_write(self._bell, 1)
            self.dropped += len(self._events) == _MOST_WAITING
            self._events.append(event)
            self._changed.notify()

    def _check_open(self) -> None:
        if self._closed or self._pid != os.getpid():
            raise InvalidState("the event queue is closed, or was inherited through fork")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._bell >= 0:
            self.close()
