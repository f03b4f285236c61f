"""The sending half of a stream, which does for it what the kernel does for a socket.

Invariants:
- Bytes go in the order of `put`. An empty message, the mark, follows the last of them.
- Neither the mark nor a close in good order follows bytes that failed to go. So a peer that sees a
  clean end has all that was put, but for what `truncate` took back.
- Once it is closed it finishes by itself: on its loop while that lasts, and then on the service.
"""

import asyncio
import contextvars
import logging
import math
import time
from collections import deque
from contextlib import suppress
from enum import IntEnum
from typing import Protocol

from rdmacm_core.aio.connection import Connection
from rdmacm_core.aio.stream_lifetime import run_at_once, spawn
from rdmacm_core.errors import ConnectionClosed, RdmaError, Timeout
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog

_log = ThrottledLog(logging.getLogger("rdmacm.endpoint"))

LARGEST_MESSAGE = 1 << 20
LARGEST_AT_ONCE = LARGEST_MESSAGE - (64 << 10)
"""A send that may not wait takes a copy. More than this is left to the task, which takes none."""
ORPHAN_LIFE = 300.0
"""Seconds for which we go on sending for a protocol that has left. Linux has about as long."""
_RETRY_INTERVALS = 0.001, 0.1
"""Without a loop we poll: at first soon, and then ever more rarely while the peer has no room."""

Bytes = bytes | bytearray | memoryview


class Owner(Protocol):
    """Hears how the sending goes. None of these is called once the sender has left its loop."""

    def on_sent(self) -> bool:
        """`size` has fallen. True if that may have woken a task that writes."""

    def on_send_error(self, error: RdmaError, unsent: int) -> None:
        """The connection has ended, and that many bytes have been dropped."""

    def on_closed(self) -> None:
        """The connection is closed, and the peer has all that it ever will."""


class _Mark(IntEnum):
    UNWANTED = 0
    DUE = 1
    """It goes when the backlog is empty, which may grow until then."""
    SENDING = 2
    SENT = 3


class Sender:
    def __init__(
        self, conn: Connection, owner: Owner, linger: float, context: contextvars.Context
    ) -> None:
        self.size = 0
        """The bytes that the connection has yet to take."""
        self._conn, self._owner, self._linger, self._context = conn, owner, linger, context
        self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        """It is kept when its loop has gone, since a send that it has begun goes on without it."""
        self._backlog: deque[memoryview] = deque()
        self._mark = _Mark.UNWANTED
        self._closing = self._closed = False
        self._expiry: Timer | None = None
        self._sent_at = 0.0
        self._awaited_since = math.inf

    @property
    def sealed(self) -> bool:
        """Whether it is too late to `put`."""
        return self._mark >= _Mark.SENDING

    def put(self, data: Bytes) -> None:
        """Send bytes that will not change: at once, as on a socket, unless others are ahead."""
        if self._task is None and self._loop and len(data) <= LARGEST_AT_ONCE:
            try:
                return run_at_once(self._conn.send(data, timeout=0))
            except ConnectionClosed as error:
                return self._owner.on_send_error(error, len(data))
            except RdmaError:
                pass
        self._backlog.append(memoryview(data))
        self.size += len(data)
        self._start_task()

    def truncate(self, size: int) -> None:
        """Take back all but the first `size` bytes of the backlog."""
        kept, _ = self._take(size)
        self.size -= sum(map(len, self._backlog))
        self._backlog = deque(kept)

    def shut_down(self) -> None:
        """End the stream after the backlog."""
        if self._mark is _Mark.UNWANTED:
            self._mark = _Mark.DUE
            if self._task is None and self._loop:
                with suppress(RdmaError):
                    run_at_once(self._conn.send(b"", timeout=0))
                    self._mark = _Mark.SENT
                    return
            self._start_task()

    def close(self) -> None:
        """End the stream after the backlog, and close the connection when the peer has it all."""
        if not self._closing:
            self._closing = True
            self.shut_down()
            self._start_task()

    def orphan(self) -> None:
        """Close with nobody left to wait for the outcome, and so within a limit of time."""
        self.close()
        with service.lock:
            if not (self._closed or self._expiry):
                self._expiry = service.call_later(ORPHAN_LIFE, self.give_up)

    def leave_loop(self) -> bool:
        """Do no more on the loop. `finish_alone` must follow, unless this returns False."""
        had_loop, self._loop = self._loop is not None, None
        return had_loop and not self._closed

    def finish_alone(self) -> None:
        self.orphan()
        with service.lock:
            self._send_without_loop(_RETRY_INTERVALS[0])

    def worth_waiting_for(self) -> bool:
        now = time.monotonic()
        self._awaited_since = min(self._awaited_since, now)
        return not self._closed and now < max(self._awaited_since, self._sent_at) + self._linger

    def give_up(self) -> None:
        with service.lock:
            if not self._closed:
                _log.warning("%s is reset: its peer did not take the end of the stream", self._conn)
                self._conn.abort()
                self._note_closed()

    def _note_closed(self) -> None:
        self._closed = True
        if self._expiry:
            self._expiry.cancel()

    def _take(self, most: int) -> tuple[list[memoryview], int]:
        """Remove up to that many bytes from the head of the backlog."""
        parts, room = [], most
        while self._backlog and room:
            part = self._backlog.popleft()
            if len(part) > room:
                self._backlog.appendleft(part[room:])
            parts.append(part[:room])
            room -= len(parts[-1])
        return parts, most - room

    # On the loop

    def _start_task(self) -> None:
        if self._task is None and self._loop:
            self._task = spawn(self._send_on_loop(), self._loop, self._context)

    async def _send_on_loop(self) -> None:
        while self._backlog:
            await self._send_message()
            if self._owner.on_sent():
                await asyncio.sleep(0)  # So that what is written next goes as one message too.
        if self._mark is _Mark.DUE:
            self._mark = _Mark.SENDING
            with suppress(RdmaError):  # A peer that has gone has no use for it.
                await self._conn.send(b"")
            self._mark = _Mark.SENT
        if self._closing:
            with suppress(RdmaError):
                await self._conn.flush()  # `close` would give a peer that is paused only `linger`.
            with suppress(RdmaError):
                await self._conn.close()
            self._note_closed()
            self._owner.on_closed()
            del self._owner  # It refers to us, and the connection may hold megabytes.
        self._task = None

    async def _send_message(self) -> None:
        parts, size = self._take(LARGEST_MESSAGE)
        try:
            await self._conn.send(parts)
        except RdmaError as error:
            unsent, self.size = self.size, 0
            self._backlog.clear()
            if not self._conn.closed:
                self._conn.abort()
            self._owner.on_send_error(error, unsent)
        except (KeyboardInterrupt, SystemExit):
            self._conn.abort()  # Nobody knows whether the message went.
            raise
        else:
            self.size -= size
            self._sent_at = time.monotonic()

    # On the service

    def _send_without_loop(self, interval: float) -> None:
        """Each send waits its turn behind one that the task had begun, by raising `Timeout`."""
        if self._closed:
            return
        try:
            if self._backlog:
                self._offer_message()
                self._sent_at, interval = time.monotonic(), _RETRY_INTERVALS[0]
            if not self._backlog:
                if self._mark is not _Mark.SENT:  # Nobody reads past a first, so two do no harm.
                    run_at_once(self._conn.send(b"", timeout=0))
                run_at_once(self._conn.close(timeout=0))
                return self._note_closed()
        except Timeout:
            pass
        except RdmaError:
            self._conn.abort()
            return self._note_closed()
        later = min(2 * interval, _RETRY_INTERVALS[1])
        service.call_later(interval, lambda: self._send_without_loop(later))

    def _offer_message(self) -> None:
        parts, _ = self._take(LARGEST_MESSAGE)
        try:
            run_at_once(self._conn.send(parts, timeout=0))
        except Timeout:
            self._backlog.extendleft(reversed(parts))
            raise
