"""An `asyncio.Transport` over a connection.

The stream is the connection's messages, end to end, and an empty message is its end. Nothing else
counts as one. Even a program that dies of an exception has its connections closed in good order,
so a close without that mark is reported as a reset.

One task reads while the protocol wants data, and another writes while there is a backlog. A write
that finds no backlog goes out at once, as on a socket. Small writes that follow it closely are
sent as one batch, when that is full or the loop next turns. The batch comes after the backlog.

The backlog does the job of a socket's send buffer too: it is as roomy, so that a run of writes goes
as few messages, and after `close` it is still sent when the loop shuts down.
"""

import asyncio
import errno
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from rdmacm_core.aio.connection import Connection
from rdmacm_core.errors import ConnectionClosed, PeerClosed, RdmaError, Timeout

LARGEST_MESSAGE = 1 << 20
_HIGH_WATER = LARGEST_MESSAGE - (64 << 10)
"""The backlog, with the usual write that takes it past this, is one message."""
_LARGEST_AT_ONCE = _HIGH_WATER
"""A send that may not wait takes a copy. For more than this, `drain` waits instead."""
_LARGEST_DELIVERY = 128 << 10
"""A protocol copies its data several times, which is far cheaper while that fits the cache."""
_SPARE_LIFE = 0.5
"""Seconds after a large message for which a buffer is kept for the next."""
_BURST_GAP = 20e-6
_LARGEST_BATCHED = 8 << 10
_FULL_BATCH = 48 << 10


class _Task(asyncio.Task[None]):
    """A task that asks before it lets itself be cancelled."""

    may_cancel: Callable[["_Task"], bool]

    def cancel(self, msg: Any = None) -> bool:
        return self.may_cancel(self) and super().cancel(msg)


class StreamTransport(asyncio.Transport):
    _start_tls_compatible = True  # Without it, asyncio refuses `start_tls`.

    def __init__(
        self,
        conn: Connection,
        protocol: asyncio.BaseProtocol,
        linger: float,
        on_lost: Callable[["StreamTransport"], None] | None = None,
    ) -> None:
        ours, theirs = conn.local_address, conn.peer_address
        names = {"sockname": (ours.host, ours.port), "peername": (theirs.host, theirs.port)}
        super().__init__({"connection": conn, **names})
        self._loop = asyncio.get_running_loop()
        self._conn = conn
        self._protocol: Any = protocol
        self._linger = linger
        self._on_lost = on_lost
        self._closing = self._lost = False

        self._reader: asyncio.Task[None] | None = None
        self._unread: memoryview | None = None
        self._spare: bytearray | None = None
        self._spare_until = 0.0
        self._reading_paused = self._eof_received = False

        self._writer: asyncio.Task[None] | None = None
        self._backlog: deque[memoryview] = deque()
        self._backlog_size = 0
        self._batch = bytearray()
        self._batch_limit = 0
        self._burst_until = 0.0
        self._high_water, self._low_water = _HIGH_WATER, _HIGH_WATER // 4
        self._writing_paused = self._eof_written = self._eof_sent = False

    def start(self) -> None:
        """Introduce the transport to its protocol, and begin to read."""
        self._call(self._protocol.connection_made, self)
        self._start_reader()

    def get_protocol(self) -> asyncio.BaseProtocol:
        protocol: asyncio.BaseProtocol = self._protocol
        return protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol

    def __repr__(self) -> str:
        return f"<StreamTransport of {self._conn!r}>"

    # Reading

    def is_reading(self) -> bool:
        return not (self._reading_paused or self._closing)

    def pause_reading(self) -> None:
        self._reading_paused = True

    def resume_reading(self) -> None:
        self._reading_paused = False
        self._start_reader()

    def _start_reader(self) -> None:
        if self._reader is None and self.is_reading() and not self._eof_received:
            self._reader = self._spawn(self._read())

    async def _read(self) -> None:
        while self.is_reading() and not self._eof_received:
            if self._unread is None:
                self._flush_batch()
                self._unread = await self._receive()
                if not self.is_reading():
                    break
            self._call(self._deliver, self._unread)
            # Whoever waits for the data runs before `recv` spins for what it has yet to answer.
            await asyncio.sleep(0)
        self._reader = None

    async def _receive(self) -> memoryview:
        """Large messages that follow each other share a buffer, since a new one must be cleared."""
        message = None
        if self._spare and (left := self._spare_until - time.monotonic()) > 0:
            with suppress(Timeout):
                message = memoryview(self._spare)[: await self._conn.recv_into(self._spare, left)]
        if message is None:
            self._spare = None
            message = memoryview(await self._conn.recv())
        if len(message) > _LARGEST_DELIVERY:
            if (now := time.monotonic()) < self._spare_until and not self._spare:
                self._spare = bytearray(LARGEST_MESSAGE)
            self._spare_until = now + _SPARE_LIFE
        return message

    def _deliver(self, data: memoryview) -> None:
        protocol, self._unread = self._protocol, None
        if not data:
            self._eof_received = True
            if not protocol.eof_received():
                self.close()
        elif not isinstance(protocol, asyncio.BufferedProtocol):
            if len(data) > _LARGEST_DELIVERY:
                data, self._unread = data[:_LARGEST_DELIVERY], data[_LARGEST_DELIVERY:]
            # A StreamReader copies what it is given. Others may keep it, and count on `bytes`.
            copies = type(protocol) is asyncio.StreamReaderProtocol
            protocol.data_received(data if copies else bytes(data))
        else:
            while data and self.is_reading() and protocol is self._protocol:
                with memoryview(protocol.get_buffer(len(data))).cast("B") as buffer:
                    if not (size := min(len(buffer), len(data))):
                        raise RuntimeError("get_buffer() returned an empty buffer")
                    buffer[:size], data = data[:size], data[size:]
                protocol.buffer_updated(size)
            self._unread = data or None

    # Writing

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if type(data) is not bytes:
            data = _frozen(data)
        if not self._batch or len(data) > _LARGEST_BATCHED:  # No batch outlives the stream's end.
            if self._closing or not data:
                return
            if self._eof_written:
                raise RuntimeError("cannot call write() after write_eof()")
            if len(data) > _LARGEST_BATCHED or time.monotonic() > self._burst_until:
                self._flush_batch()
                return self._submit(data)
            self._batch_limit = min(self._high_water - self._backlog_size, _FULL_BATCH)
            self._loop.call_soon(self._flush_batch)
        self._batch += data
        if len(self._batch) > self._batch_limit:
            self._flush_batch()

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not (self._closing or self._eof_written):
            self._flush_batch()
            self._eof_written = True
            self._eof_sent = self._send_at_once(b"")
            if not self._eof_sent:
                self._start_writer()

    def get_write_buffer_size(self) -> int:
        return self._backlog_size + len(self._batch)

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._low_water, self._high_water

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        if high is None:
            high = _HIGH_WATER if low is None else 4 * low
        low = high // 4 if low is None else low
        if not 0 <= low <= high:
            raise ValueError(f"the limits must keep to 0 <= low ({low}) <= high ({high})")
        self._high_water, self._low_water = high, low
        self._flush_batch()
        self._pause_if_full()

    def _flush_batch(self) -> None:
        if self._batch:
            batch, self._batch = self._batch, bytearray()
            self._submit(batch)

    def _submit(self, data: bytes | bytearray | memoryview) -> None:
        if len(data) > _LARGEST_AT_ONCE or not self._send_at_once(data):
            self._backlog.append(memoryview(data))
            self._backlog_size += len(data)
            self._start_writer()
            self._pause_if_full()
        self._burst_until = time.monotonic() + _BURST_GAP

    def _send_at_once(self, data: bytes | bytearray | memoryview) -> bool:
        """False if the writer must do it. That task also reports a connection that has ended."""
        if self._writer is None:
            try:
                _without_waiting(self._conn.send(data, timeout=0))
            except RdmaError:
                return False
        return self._writer is None

    def _start_writer(self) -> None:
        if self._writer is None and not self._lost:
            self._writer = self._spawn(self._write())

    async def _write(self) -> None:
        while self._backlog:
            parts, size = self._next_message()
            await self._conn.send(parts)
            self._backlog_size -= size
            if self._writing_paused and self._backlog_size <= self._low_water:
                self._writing_paused = False
                self._call(self._protocol.resume_writing)
                await asyncio.sleep(0)  # So that what is written next goes as one message too.
        if self._eof_written and not self._eof_sent:
            with suppress(ConnectionClosed):  # A peer that has gone has no use for the mark.
                await self._conn.send(b"")
            self._eof_sent = True
        if self._closing:
            await self._conn.close()
            self._lose(None)
        self._writer = None

    def _next_message(self) -> tuple[list[memoryview], int]:
        parts, room = [], LARGEST_MESSAGE
        while self._backlog and room:
            part = self._backlog.popleft()
            if len(part) > room:
                self._backlog.appendleft(part[room:])
            parts.append(part[:room])
            room -= len(parts[-1])
        return parts, LARGEST_MESSAGE - room

    def _pause_if_full(self) -> None:
        if self._backlog_size > self._high_water and not self._writing_paused:
            self._writing_paused = True
            self._call(self._protocol.pause_writing)

    # Ending

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        if not self._closing:
            self.write_eof()
            self._closing = True
            if self._reader:
                self._reader.cancel()
            self._start_writer()

    def abort(self) -> None:
        self._force_close(None)

    def _force_close(self, error: Exception | None) -> None:
        """asyncio's TLS layer calls this by name."""
        self._conn.abort()
        self._lose(error)

    def _lose(self, error: Exception | None) -> None:
        if self._lost:
            return
        self._closing = self._lost = True
        self._backlog.clear()
        self._batch.clear()
        self._backlog_size, self._unread, self._spare = 0, None, None
        for task in self._reader, self._writer:
            if task:
                task.cancel()
        self._loop.call_soon(self._tell_of_loss, error)

    def _tell_of_loss(self, error: Exception | None) -> None:
        try:
            self._protocol.connection_lost(error)
        finally:
            self._protocol = self._reader = self._writer = None
            if self._on_lost:
                self._on_lost(self)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Not `create_task`: under an eager factory it would call the protocol back at once.
        task = _Task(work, loop=self._loop)
        task.may_cancel = self._may_cancel
        task.add_done_callback(self._task_ended)
        return task

    def _may_cancel(self, task: asyncio.Task[None]) -> bool:
        """A loop that shuts down cancels all tasks and waits for them, so we can have `linger`."""
        if task is not self._writer or not self._closing or self._lost:
            return True
        self._loop.call_later(self._linger, self.abort)
        return False

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            if not self._lost and (task is self._writer or not self._closing):
                # As when the loop shuts down. What has been sent may still arrive.
                with suppress(RdmaError):
                    _without_waiting(self._conn.close(timeout=0))
                self._lose(ConnectionAbortedError(errno.ECONNABORTED, "the stream was cancelled"))
        elif isinstance(error := task.exception(), RdmaError):
            self._force_close(_as_socket_error(error, writing=task is self._writer))
        elif isinstance(error, Exception):
            self._force_close(error)

    def _call(self, callback: Callable[..., object], *arguments: object) -> None:
        """An exception in the protocol ends the stream, and goes to the loop's handler."""
        try:
            callback(*arguments)
        except Exception as error:
            where = {"transport": self, "protocol": self._protocol}
            message = "a stream's protocol raised an exception"
            self._loop.call_exception_handler({"message": message, "exception": error, **where})
            self._force_close(error)


def _frozen(data: bytes | bytearray | memoryview) -> bytes | memoryview:
    """The same bytes, in a form that the caller cannot change after `write` has returned."""
    view = memoryview(data)
    return view.cast("B") if view and type(view.obj) is bytes and view.c_contiguous else bytes(view)


def _without_waiting(call: Coroutine[Any, Any, None]) -> None:
    """Run a call that was given `timeout=0`, and so has no need of a task."""
    try:
        call.send(None)
    except StopIteration:
        return
    call.close()
    raise RuntimeError("a call with timeout=0 tried to wait")


def _as_socket_error(error: RdmaError, writing: bool) -> ConnectionError:
    """The error that a program written for asyncio's streams catches."""
    converted: ConnectionError
    if not isinstance(error, PeerClosed):
        converted = ConnectionResetError(errno.ECONNRESET, str(error))
    elif writing:
        converted = BrokenPipeError(errno.EPIPE, str(error))
    else:
        converted = ConnectionResetError(errno.ECONNRESET, "the peer left with its stream unended")
    converted.__cause__ = error
    return converted
