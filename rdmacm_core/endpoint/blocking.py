"""The connection whose calls wait on the caller's own thread."""

import functools
import time
from typing import Self

from rdmacm_core.endpoint import closing
from rdmacm_core.endpoint.caretaker import caretaker
from rdmacm_core.endpoint.connection import BaseConnection
from rdmacm_core.endpoint.gather import Buffers, parts_of
from rdmacm_core.endpoint.link import Awaited
from rdmacm_core.endpoint.memory import Region, RemoteRegion
from rdmacm_core.endpoint.spans import Spans
from rdmacm_core.endpoint.workqueue import Operation
from rdmacm_core.errors import ConnectionClosed, RdmaOSError
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after
from rdmacm_core.runtime.workers import on_library_thread
from rdmacm_core.verbs import Opcode


class Connection(BaseConnection):
    """Whole messages in order, and READ and WRITE. Any number of threads may use it at once.

    A `timeout` is in seconds. None waits for as long as the connection lives, and 0 never waits.
    """

    def send(self, data: Buffers, timeout: float | None = None) -> None:
        """Send a buffer, or a list of them, as one message. On return they may be reused.

        If this raises, the peer gets none of the message.
        """
        deadline = None if timeout is None else deadline_after(timeout)
        if (type(data) is bytes or type(data) is bytearray) and self._send_at_once(data):
            return
        if operation := self._start_send(data, timeout):
            self._finish(operation, "send", timeout, deadline)

    def recv(self, timeout: float | None = None) -> bytearray:
        """The next whole message. A timeout loses nothing."""
        if timeout is None and not self._readiness:
            message = self._take() if self._protocol.inbox else None
            while message is None:
                if (message := self._link.turn(None, None)) is None:
                    message = self._take()
            return message
        deadline = deadline_after(timeout)
        while (message := self._take()) is None:
            if not self._wait(self._arrival, deadline):
                raise self._timed_out("recv", timeout)
        return message

    def recv_into(self, buffers: Buffers, timeout: float | None = None) -> int:
        """Fill a buffer, or a list of them, with the next message, and return its length."""
        deadline = None if timeout is None else deadline_after(timeout)
        parts = parts_of(buffers, writable=True)
        capacity = sum(map(len, parts))
        while (size := self._take_into(parts, capacity)) is None:
            arrival = self._arrival if timeout == 0 else self._expect(parts, timeout is not None)
            try:
                arrived = self._wait(arrival, deadline)
            except BaseException:
                self._withdraw(arrival)
                raise
            if (size := self._landed(arrival)) is not None:
                break
            if not arrived and not self._arrival.done:
                raise self._timed_out("recv_into", timeout)
        return size

    def read(self, local: Region, remote: RemoteRegion, timeout: float | None = None) -> None:
        """Fill `local` from the peer's memory. A timeout after it is posted ends the connection."""
        self._transfer(Opcode.READ, local, remote, None, timeout)

    def write(self, local: Region, remote: RemoteRegion, timeout: float | None = None) -> None:
        """Copy `local` to the peer's memory. It is there before any later message, or `flush`."""
        self._transfer(Opcode.WRITE, local, remote, None, timeout)

    def read_many(
        self, local: Region, remote: RemoteRegion, spans: Spans, timeout: float | None = None
    ) -> None:
        """READ each (local offset, remote offset, length), in batches."""
        self._transfer(Opcode.READ, local, remote, spans, timeout)

    def write_many(
        self, local: Region, remote: RemoteRegion, spans: Spans, timeout: float | None = None
    ) -> None:
        """WRITE each (local offset, remote offset, length), in batches."""
        self._transfer(Opcode.WRITE, local, remote, spans, timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the peer's adapter has placed everything written or sent so far."""
        deadline = deadline_after(timeout)
        self._finish(self._start_flush(), "flush", timeout, deadline)

    def close(self, timeout: float | None = None) -> None:
        """Wait until the peer has what was sent, for at most `timeout` or the `linger` setting.

        Raises if a live peer may lack some of it. In a handler, the wait goes on in the background.
        """
        link = self._link
        deadline_after(timeout)
        if link.interrupted_this_thread:
            return service.call_soon(functools.partial(closing.close_in_background, link))
        self._release_descriptor()
        if not (lingering := closing.begin_close(link, timeout)):
            return
        if on_library_thread() or timeout == 0:
            return lingering.continue_in_background()
        try:
            lingering.wait()
        finally:
            error = lingering.finish()
        if error:
            raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        if kind is None:
            self.close()
        else:  # Neither hold up nor replace the exception that is on its way.
            self.close(0)

    def _transfer(
        self,
        opcode: Opcode,
        local: Region,
        remote: RemoteRegion,
        spans: Spans | None,
        timeout: float | None,
    ) -> None:
        deadline = None if timeout is None else deadline_after(timeout)
        transfer = self._start_transfer(opcode, local, remote, spans, timeout)
        self._finish(transfer, opcode.name.lower(), timeout, deadline)

    def _wait(self, awaited: Awaited, deadline: float | None) -> bool:
        turn = self._link.turn
        while not awaited.done:
            if (now := time.monotonic()) > caretaker.postpone_after:
                caretaker.postpone(self._link)
            remaining = None if deadline is None else max(deadline - now, 0)
            turn(awaited, None if remaining == float("inf") else remaining)
            if remaining == 0 and not awaited.done:
                if self._readiness:
                    self._link.pump()
                    self._readiness.rearm()
                return bool(awaited.done)
        return True

    def _finish(
        self, operation: Operation, call: str, timeout: float | None, deadline: float | None
    ) -> None:
        try:
            if not self._wait(operation, deadline):
                self._give_up(operation, self._timed_out(call, timeout))
        except BaseException:
            self._give_up(operation, ConnectionClosed(f"{call} was interrupted"))
            raise
        finally:
            self._collect(operation)
        if operation.error:
            raise self._link.worded(operation.error)

    def _give_up(self, operation: Operation, why: RdmaOSError) -> None:
        try:
            if grace := self._cancel(operation, why):
                self._wait(operation, deadline_after(grace))
        finally:
            self._abandon(operation, why)
