"""An `asyncio.Transport` over a connection.

The stream is the connection's messages, end to end. An empty message ends it, and so does a close
in good order. Any other end of the connection is a reset.

A task reads while the protocol wants data, and a `Sender` writes. Small writes that follow another
closely are put as one batch, when that is full or the loop next turns.

Every byte and every clean end that asyncio's TCP would deliver is delivered. So, as with a socket,
the protocol's end is not the stream's: every way out leads to `_release`, after which the sender
finishes by itself.

| What happens             | The protocol is released          | The peer gets                  |
|--------------------------|-----------------------------------|--------------------------------|
| `close`, loop shuts down | when the peer has all, see below  | all, and a clean end           |
| `abort`, protocol raises | at once                           | what sockets would hold, ditto |
| loop closed, exit        | never, as in asyncio              | all, and a clean end           |
| the connection fails     | with an error, after what arrived | a reset                        |

A closed stream's protocol is released sooner if it writes again, so that `drain` raises; or after
`linger`, once sockets could hold the rest.
"""

import asyncio
import contextvars
import errno
import time
from asyncio import base_events, constants, transports
from asyncio.sslproto import SSLProtocol
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any

from rdmacm_core.aio.connection import Connection
from rdmacm_core.aio.stream_lifetime import enrol, spawn
from rdmacm_core.aio.stream_sender import LARGEST_AT_ONCE, LARGEST_MESSAGE, Bytes, Sender
from rdmacm_core.errors import PeerClosed, RdmaError, Timeout

_HIGH_WATER = LARGEST_AT_ONCE
"""The backlog, with the usual write that takes it past this, is one message."""
_SOCKET_BUFFERS = 8 << 20
"""About what the two sockets of a TCP connection can take from a program that then leaves."""
_LARGEST_DELIVERY = 128 << 10
"""A protocol copies its data several times, which is far cheaper while that fits the cache."""
_SPARE_LIFE = 0.5
"""Seconds after a large message for which a buffer is kept for the next."""
_BURST_GAP = 20e-6
_LARGEST_BATCHED = 8 << 10
_FULL_BATCH = 48 << 10
_END = memoryview(b"")


class _Phase(IntEnum):
    """It only moves forward. The hot paths test it for truth, as naming a member is slow."""

    OPEN = 0
    CLOSING = 1
    """The protocol gets no more data, and waits for the peer to have its own."""
    RELEASING = 2
    """For a moment, while the protocol's last bytes are collected."""
    RELEASED = 3


class StreamTransport(transports._FlowControlMixin):
    # asyncio's `sendfile` and `start_tls` refuse a transport without that base and these two.
    _sendfile_compatible = constants._SendfileMode.FALLBACK
    _start_tls_compatible = True

    # From the base.
    _loop: asyncio.AbstractEventLoop
    _high_water: int
    _protocol_paused: bool
    _maybe_pause_protocol: Callable[[], None]
    _maybe_resume_protocol: Callable[[], None]

    def __init__(self, conn: Connection, protocol: asyncio.BaseProtocol, linger: float) -> None:
        ours, theirs = conn.local_address, conn.peer_address
        names = {"sockname": (ours.host, ours.port), "peername": (theirs.host, theirs.port)}
        super().__init__({"connection": conn, **names}, asyncio.get_running_loop())
        self._conn = conn
        self._protocol: Any = protocol
        self._context = contextvars.copy_context()
        """All that we call the protocol for runs in this, which no other stream shares."""

        self._reader: asyncio.Task[None] | None = None
        self._unread: memoryview | None = None
        self._spare: bytearray | None = None
        self._spare_until = 0.0
        self._reading_paused = self._eof_received = False

        self._sender = Sender(conn, self, linger, self._context)
        self._batch = bytearray()
        self._batch_limit = 0
        self._burst_until = 0.0
        self._eof_written = self._wrote_in_vain = False

        self._linger = linger
        self._phase = _Phase.OPEN
        self._write_error: ConnectionError | None = None
        self._close_timer: asyncio.TimerHandle | None = None
        self._on_release: Callable[[], object] | None = None
        self.set_write_buffer_limits()

    def start(self, on_release: Callable[[], object] | None = None) -> None:
        """Introduce the transport to its protocol, and begin to read."""
        self._on_release = on_release
        enrol(self, self._loop)
        self._context.run(self._call, self._protocol.connection_made, self)
        self._start_reader()

    def get_protocol(self) -> asyncio.BaseProtocol:
        protocol: asyncio.BaseProtocol = self._protocol
        return protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        # `sendfile` hands back a protocol that it has resumed, and that fails if it is again.
        if isinstance(self._protocol, base_events._SendfileFallbackProtocol):  # type: ignore[attr-defined]
            self._protocol_paused = False
        self._protocol = protocol

    def __repr__(self) -> str:
        return f"<StreamTransport of {self._conn!r}>"

    # Reading

    def is_reading(self) -> bool:
        return not (self._reading_paused or self._phase)

    def pause_reading(self) -> None:
        self._reading_paused = True

    def resume_reading(self) -> None:
        self._reading_paused = False
        self._start_reader()

    def _wants_data(self) -> bool:
        """Before an error ends the stream, a `StreamReader` gets what has arrived, full or not."""
        if self._phase or self._eof_received:
            return False
        return not self._reading_paused or (
            self._write_error is not None and type(self._protocol) is asyncio.StreamReaderProtocol
        )

    def _start_reader(self) -> None:
        wanted = self._wants_data() or (self.is_closing() and not self._eof_received)
        if wanted and self._reader is None and not self._loop.is_closed():
            self._reader = spawn(self._read(), self._loop, self._context)

    async def _read(self) -> None:
        try:
            while self._wants_data():
                if self._unread is None:
                    self._flush_batch()
                    self._unread = await self._receive()
                    if not self._wants_data():
                        break
                self._call(self._deliver, self._unread)
                # Whoever waits for the data runs before `recv` spins for what it has yet to answer.
                await asyncio.sleep(0)
            while self.is_closing() and not self._eof_received:
                # Or a peer that writes before it reads would never take our last bytes.
                self._eof_received = not await self._conn.recv()
        except RdmaError as error:
            if self._wants_data():  # A protocol that has paused meets it when it reads on.
                self._release(_as_socket_error(error))
        self._reader = None
        if self._write_error:
            self._release(self._write_error)

    async def _receive(self) -> memoryview:
        """Large messages that follow each other share a buffer, since a new one must be cleared."""
        message = None
        try:
            if (spare := self._spare) and (left := self._spare_until - time.monotonic()) > 0:
                with suppress(Timeout):
                    message = memoryview(spare)[: await self._conn.recv_into(spare, left)]
            if message is None:
                spare = self._spare = None
                message = memoryview(await self._conn.recv())
        except PeerClosed:
            return _END
        if len(message) > _LARGEST_DELIVERY:
            if (now := time.monotonic()) < self._spare_until and not self._spare:
                self._spare = bytearray(LARGEST_MESSAGE)
            self._spare_until = now + _SPARE_LIFE
        return message

    def _deliver(self, data: memoryview) -> None:
        protocol, self._unread = self._protocol, None
        if not data:
            self._eof_received, self._spare = True, None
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

    def _call(self, callback: Callable[..., object], *arguments: object) -> None:
        """An exception in the protocol ends the stream, and goes to the loop's handler."""
        try:
            callback(*arguments)
        except Exception as error:
            where = {"transport": self, "protocol": self._protocol}
            message = "a stream's protocol raised an exception"
            self._loop.call_exception_handler({"message": message, "exception": error, **where})
            self._force_close(error)

    # Writing

    def write(self, data: Bytes) -> None:
        if type(data) is not bytes:
            data = _frozen(data)
        if not self._batch or len(data) > _LARGEST_BATCHED:  # No batch outlives the stream's end.
            if self._eof_written:
                raise RuntimeError("Cannot call write() after write_eof()")
            if not data:
                return
            if self._phase:
                return self._write_after_close(data)
            if len(data) > _LARGEST_BATCHED or time.monotonic() > self._burst_until:
                self._flush_batch()
                return self._put(data)
            self._batch_limit = min(self._high_water - self._sender.size, _FULL_BATCH)
            self._loop.call_soon(self._flush_batch)
        self._batch += data
        if len(self._batch) > self._batch_limit:
            self._flush_batch()

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not (self.is_closing() or self._eof_written):
            self._flush_batch()
            self._eof_written = True
            self._sender.shut_down()

    def get_write_buffer_size(self) -> int:
        return 0 if self._released else self._sender.size + len(self._batch)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._flush_batch()
        super().set_write_buffer_limits(_HIGH_WATER if high is None is low else high, low)

    def _flush_batch(self) -> None:
        if self._batch:
            batch, self._batch = self._batch, bytearray()
            self._put(batch)

    def _put(self, data: Bytes) -> None:
        self._sender.put(data)
        if self._sender.size:
            self._maybe_pause_protocol()
        self._burst_until = 0.0 if self._wrote_in_vain else time.monotonic() + _BURST_GAP

    def on_sent(self) -> bool:
        if not self._protocol_paused or self._write_error or self._released:
            return False
        self._maybe_resume_protocol()
        return not self._protocol_paused

    # Ending

    def is_closing(self) -> bool:
        return self._phase != 0

    @property
    def _released(self) -> bool:
        return self._phase > _Phase.CLOSING

    def close(self) -> None:
        if not self.is_closing():
            self._phase = _Phase.CLOSING
            self._flush_batch()
            self._sender.close()
            self._start_reader()
            self._release_after_linger()

    def abort(self) -> None:
        self._force_close(None)

    def _force_close(self, error: Exception | None) -> None:
        """asyncio's TLS layer calls this by name."""
        if not self._released:
            self._release(error)
            self._sender.truncate(_SOCKET_BUFFERS)

    def _write_after_close(self, data: Bytes) -> None:
        """asyncio takes these while its buffer lasts, and its TLS layer counts on that."""
        if self._sender.sealed:
            self._release(None)
        elif self._phase is not _Phase.RELEASED:
            self._put(data)

    def on_send_error(self, error: RdmaError, unsent: int) -> None:
        """A socket takes one write after its peer has closed, and fails the next."""
        first, self._wrote_in_vain = not self._wrote_in_vain, True
        forgiven = first and isinstance(error, PeerClosed) and unsent <= _SOCKET_BUFFERS
        if forgiven or self._write_error or self._released:
            return
        self._write_error = _as_socket_error(error)
        if not self._wants_data():
            return self._release(self._write_error)
        self._start_reader()  # It releases the protocol, after what has arrived.
        if not self._protocol_paused:  # No `drain` may succeed meanwhile.
            self._protocol_paused = True
            self._call(self._protocol.pause_writing)

    def on_closed(self) -> None:
        self._release(None)

    def _release_after_linger(self) -> None:
        def look() -> None:
            if self._sender.size <= _SOCKET_BUFFERS:
                self._release(None)
            else:
                self._release_after_linger()

        if not self._released:
            self._close_timer = self._loop.call_later(max(self._linger, 0.01), look)

    def _release(self, error: Exception | None) -> None:
        """Part with the protocol, and leave the rest to the sender."""
        if self._stop_serving_protocol():
            self._sender.orphan()
            self._start_reader()
            error = error or self._write_error
            self._loop.call_soon(self._tell_of_loss, error, context=self._context)

    def _stop_serving_protocol(self) -> bool:
        """Give the sender all that has been written. False if that has been done before."""
        if self._released:
            return False
        self._phase = _Phase.RELEASING
        self._unread = self._spare = None
        if self._close_timer:
            self._close_timer.cancel()
        self._flush_batch()
        if self._protocol_paused and isinstance(self._protocol, SSLProtocol):
            self._protocol.resume_writing()  # It holds records back that a socket had room for.
        self._phase = _Phase.RELEASED
        return True

    def _tell_of_loss(self, error: Exception | None) -> None:
        try:
            self._protocol.connection_lost(error)
        finally:
            self._protocol = None
            if self._on_release:
                self._on_release()

    def leave_loop(self) -> None:
        if self._sender.leave_loop():
            self._stop_serving_protocol()
            self._sender.finish_alone()

    def worth_waiting_for(self) -> bool:
        return self._sender.worth_waiting_for()

    def give_up(self) -> None:
        self._sender.give_up()


def _frozen(data: Bytes) -> bytes | memoryview:
    """The same bytes, in a form that the caller cannot change after `write` has returned."""
    view = memoryview(data)
    return view.cast("B") if view and type(view.obj) is bytes and view.c_contiguous else bytes(view)


def _as_socket_error(error: RdmaError) -> ConnectionError:
    """The error that a program written for asyncio's streams catches."""
    converted: ConnectionError
    if isinstance(error, PeerClosed):
        converted = BrokenPipeError(errno.EPIPE, str(error))
    else:
        converted = ConnectionResetError(errno.ECONNRESET, str(error))
    converted.__cause__ = error
    return converted
