"""All of a connection that never waits. The blocking and asyncio drivers add the waiting."""

import errno
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rdmacm_core.address import Address
from rdmacm_core.endpoint import closing
from rdmacm_core.endpoint.framed import Framed
from rdmacm_core.endpoint.gather import Buffers, parts_of, scatter
from rdmacm_core.endpoint.link import Link
from rdmacm_core.endpoint.memory import Region, RemoteRegion, locate
from rdmacm_core.endpoint.readiness import Readiness
from rdmacm_core.endpoint.receiving import Landing
from rdmacm_core.endpoint.spans import Spans, checked_spans, whole_range
from rdmacm_core.endpoint.stats import Stats
from rdmacm_core.endpoint.workqueue import Operation, Transfer
from rdmacm_core.errors import (
    BufferTooSmall,
    ConnectionClosed,
    InvalidArgument,
    InvalidState,
    RdmaOSError,
    Timeout,
    Unsupported,
)
from rdmacm_core.runtime.service import service
from rdmacm_core.verbs import BufferLike, Capabilities, Opcode

GRACE = 1.0
"""Seconds that a cancelled send waits for an adapter to let go of its buffer."""
_LONGEST_REQUEST = 16 << 20  # So that a slow link still shows keepalive some progress.


class Arrival:
    """Done when a receiving call has something to return or raise."""

    def __init__(self, link: Link, landing: Landing | None = None) -> None:
        self._link = link
        self._inbox = link.protocol.inbox
        self.landing = landing

    @property
    def done(self) -> object:
        link, landing = self._link, self.landing
        return self._inbox or link.closing or link.ended or (landing is not None and landing.done)


class BaseConnection:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._protocol = link.protocol
        self._arrival = Arrival(link)
        self._readiness: Readiness | None = None
        self._moved = {Opcode.READ: 0, Opcode.WRITE: 0}
        self._released = False

    @property
    def transport(self) -> str:
        return self._link.transport

    @property
    def backend(self) -> str:
        return self._link.backend

    @property
    def device(self) -> str:
        """The device's name."""
        return self._link.device.name

    @property
    def capabilities(self) -> Capabilities:
        return self._link.device.capabilities

    @property
    def local_address(self) -> Address:
        return self._link.local_address

    @property
    def peer_address(self) -> Address:
        return self._link.peer_address

    @property
    def private_data(self) -> bytes:
        """What the peer gave to `connect` or `accept`."""
        return self._link.peer_data

    @property
    def closed(self) -> bool:
        """True once either side has ended the connection. Messages may still be left to read."""
        return bool(self._link.closing or self._protocol.error)

    @property
    def stats(self) -> Stats:
        link, protocol = self._link, self._protocol
        with link.lock:
            if not link.ended:
                with suppress(OSError):
                    link.retransmits = protocol.work.qp.retransmits
            return Stats(
                messages_sent=protocol.messages_sent,
                messages_received=protocol.messages_received,
                bytes_sent=protocol.bytes_sent,
                bytes_received=protocol.bytes_received,
                bytes_read=self._moved[Opcode.READ],
                bytes_written=self._moved[Opcode.WRITE],
                credit_waits=protocol.credit_waits,
                retransmits=link.retransmits,
                setup=dict(link.setup),
            )

    def fileno(self) -> int:
        """Readable when a call with `timeout=0` may get further. It is the same until `close`."""
        with self._link.lock:
            if self._released or self._link.registrar.generation != service.generation:
                raise InvalidState("the connection is closed, or was inherited through fork")
            self._readiness = self._readiness or Readiness(self._link)
            return self._readiness.fileno()

    def register(self, buffer: BufferLike, access: str = "") -> Region:
        """`access` is what the peer may do: "", "r", "w" or "rw". It ends with the connection."""
        self._check_open()
        return self._link.registrar.register(buffer, access, [self._link.pd])

    def export(self, region: Region) -> RemoteRegion:
        """What the peer needs to READ or WRITE a region of this connection or of its domain."""
        self._check_open()
        local, rkey = locate(region, self._link.owners, self._link.pd)
        if not region.access:
            raise InvalidArgument("the region allows a peer nothing: register it with an access")
        return RemoteRegion(local.address, rkey, local.length)

    def abort(self) -> None:
        """End the connection at once. What was sent may not arrive."""
        self._release_descriptor()
        if self._link.interrupted_this_thread:
            service.call_soon(self._link.abort)
        else:
            self._link.abort()

    def __repr__(self) -> str:
        return f"<Connection {self.local_address} to {self.peer_address}{' closed' * self.closed}>"

    def __del__(self, service: Any = service, close: Any = closing.close_in_background) -> None:
        link = self._link
        if not link.ended and not link.closing:
            service.call_soon(lambda: close(link))

    def _check_open(self) -> None:
        if self._link.closing or self._protocol.error:
            raise self._link.failure()

    def _release_descriptor(self) -> None:
        self._released = True
        readiness, self._readiness = self._readiness, None
        if readiness and self._link.registrar.generation == service.generation:
            readiness.close()

    def _send_at_once(self, data: bytes | bytearray) -> bool:
        link, protocol = self._link, self._protocol
        if len(data) > protocol.largest_at_once:
            return False
        with link.lock:
            link.used = True
            try:
                if not (link.closing or protocol.error) and protocol.send_at_once(data):
                    if self._readiness:
                        self._readiness.send_blocked = False
                    return True
            except BaseException as error:
                link.broke(error)
        return False

    def _start_send(self, data: Buffers, timeout: float | None) -> Operation | None:
        """None if the message has gone already."""
        parts = parts_of(data)
        small = sum(map(len, parts)) <= self._protocol.largest_at_once
        if small and self._send_at_once(b"".join(parts)):
            return None
        if timeout == 0:
            self._send_copy(parts)
            return None
        return self._start(self._protocol.start_send, parts)

    def _send_copy(self, parts: list[memoryview]) -> None:
        """A send that may not wait goes on in the background, from a copy."""
        link, protocol = self._link, self._protocol
        link.pump()
        try:
            self._check_open()
            with link.lock:
                blocked = not protocol.can_start_send
                if self._readiness:
                    self._readiness.send_blocked = blocked
                if blocked:
                    protocol.credit_waits += 1
                    raise Timeout(f"send on {link} would have to wait for the peer", errno.EAGAIN)
            send = self._start(protocol.start_send, [memoryview(b"".join(parts))])
            with link.lock:
                protocol.unwaited.append(send)
            if send.done and send.error:
                raise link.worded(send.error)
        finally:
            if self._readiness:
                self._readiness.rearm()

    def _start(self, start: Callable[[Any], Operation], argument: object) -> Operation:
        link = self._link
        try:
            with link.lock:
                link.used = True
                if not (link.closing or self._protocol.error):
                    return start(argument)
        except InvalidArgument:
            raise
        except BaseException as error:
            try:
                with link.lock:
                    link.broke(error)
            finally:  # Requests may be posted, and the caller is about to have its buffers back.
                link.after_turn()
        raise link.failure()

    def _start_transfer(
        self,
        opcode: Opcode,
        local: Region,
        remote: RemoteRegion,
        spans: Spans | None,
        timeout: float | None,
    ) -> Operation:
        link, name = self._link, opcode.name.lower()
        self._check_open()
        capabilities = self.capabilities
        capabilities.require(name, self.device)
        if opcode is Opcode.READ and not (
            link.peer_serves_reads and link.config.initiator_depth != 0
        ):
            raise Unsupported(
                f"{link} allows no READ: our initiator_depth or the peer's responder_resources is 0"
            )
        if not isinstance(remote, RemoteRegion):
            raise TypeError(f"{name} takes a RemoteRegion second, not {type(remote).__name__}")
        piece, _ = locate(local, link.owners, link.pd, sink=opcode is Opcode.READ)
        table: array[int]
        if spans is not None:
            table = checked_spans(
                spans, piece.length, remote.length, capabilities.max_transfer_size
            )
        elif piece.length == remote.length:
            table = whole_range(piece.length, min(capabilities.max_transfer_size, _LONGEST_REQUEST))
        else:
            raise InvalidArgument(
                f"{name} needs equal lengths, and local has {piece.length} bytes while remote "
                f"has {remote.length}: slice one of them"
            )
        if timeout == 0 and table:
            raise Timeout(f"{name} always has to wait, so nothing was posted for timeout=0")
        transfer = Transfer(opcode, piece, (remote.address, remote.rkey), table)
        self._protocol.writes_started += opcode is Opcode.WRITE
        return self._start(self._protocol.start_transfer, transfer)

    def _start_flush(self) -> Operation:
        self._check_open()
        return self._start(self._protocol.start_flush, self._protocol.new_flush())

    def _cancel(self, operation: Operation, why: RdmaOSError) -> float:
        """Returns how long the caller should still wait for the operation before `_abandon`."""
        link = self._link
        with link.lock:
            if not operation.done and not self._protocol.error:
                link.guarded(operation.cancel, why)
                link.guarded(self._protocol.advance)
                link.changed()
        return 0 if operation.done or isinstance(operation, Transfer) else GRACE

    def _abandon(self, operation: Operation, why: RdmaOSError) -> None:
        """Only the end of the connection takes a posted request back from an adapter."""
        if not operation.done:
            operation.error = operation.error or (None if self._protocol.error else why)
            cause = "a call was interrupted while the adapter was using its buffer"
            self._link.end(ConnectionClosed(cause, errno.ECONNABORTED))

    def _collect(self, operation: Operation) -> None:
        with self._link.lock:
            if operation.holds_regions:
                self._protocol.unwaited.append(operation)
            else:
                self._protocol.pending.discard(operation)
            if type(operation) is Transfer and not operation.error:
                self._moved[operation.opcode] += operation.size
        if self._readiness:
            self._readiness.rearm()

    def _timed_out(self, call: str, timeout: float | None) -> Timeout:
        return Timeout(f"{call} on {self._link} timed out after {timeout or 0:g} s")

    def _take(self) -> bytearray | None:
        """The next message, None if it has yet to come, or the error if it never will."""
        link, protocol = self._link, self._protocol
        if not (protocol.inbox or link.closing or protocol.error):
            return None
        with link.lock:
            if protocol.inbox:
                link.used = True
                message = link.take()
                if self._readiness:
                    self._readiness.rearm()
                return message
            if not (link.closing or protocol.error):
                return None
        raise link.failure()

    def _take_into(self, parts: list[memoryview], capacity: int) -> int | None:
        inbox = self._protocol.inbox
        if not (inbox or self._link.closing or self._protocol.error):
            return None
        with self._link.lock:
            if inbox and (size := len(inbox[0])) > capacity:
                raise BufferTooSmall(
                    f"the next message has {size} bytes, and the buffer {capacity}", size=size
                )
            over = not inbox and self.closed
            message = self._take() if inbox else None
        if over:
            raise self._link.failure()
        if message is None:
            return None
        scatter(message, parts)
        return len(message)

    def _expect(self, parts: list[memoryview], may_be_cut_short: bool) -> Arrival:
        """Let a large message be written straight into `parts`, where we could take them back."""
        protocol = self._protocol
        movable = self._link.device.capabilities.movable_regions
        if type(protocol) is Framed and (movable or not may_be_cut_short):
            with self._link.lock:
                if protocol.landing is None and not protocol.inbox and not protocol.error:
                    protocol.landing = Landing(protocol, parts)
                    return Arrival(self._link, protocol.landing)
        return self._arrival

    def _landed(self, arrival: Arrival) -> int | None:
        """After a wait: the length of the message that is in the buffers, if one is."""
        if not (landing := arrival.landing):
            return None
        with self._link.lock:
            size, landing.size = landing.size, None
            self._link.used = True
        if size is None:
            self._withdraw(arrival)
        if self._readiness:
            self._readiness.rearm()
        return size

    def _withdraw(self, arrival: Arrival) -> None:
        """Take the buffers back. A message that has begun to arrive in them is kept."""
        if landing := arrival.landing:
            why = ConnectionClosed("recv_into was interrupted")
            with self._link.lock:
                self._link.guarded(landing.cancel, why)
                self._link.changed()
            self._abandon(landing, why)
