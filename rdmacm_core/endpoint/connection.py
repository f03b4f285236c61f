"""The connection: what blocking and asyncio connections share, and the blocking one.

A connection holds its association and little else. A send or a receive is one call into the
Messenger, waiting included, so a signal handler that breaks into it may use the same connection.
"""

import time
import weakref
from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, Self, TypeVar

from rdmacm_core.address import Address
from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.exiting import cover_worker
from rdmacm_core.endpoint.failures import timed_out
from rdmacm_core.endpoint.memory import Buffers, Region, RemoteRegion, locate, revoke, whole
from rdmacm_core.endpoint.registrations import Claim
from rdmacm_core.endpoint.spans import Regions, RemoteRegions, Spans
from rdmacm_core.endpoint.stats import RailInfo, Stats
from rdmacm_core.endpoint.transfer import (
    BaseTransfer,
    Transfer,
    conclude,
    start_transfer,
)
from rdmacm_core.errors import RdmaOSError, Unsupported
from rdmacm_core.messaging._native import (
    OPERATION_FLUSH,
    OPERATION_PEEK,
    OPERATION_PROBE,
    OPERATION_RECEIVE,
    OPERATION_SEND,
    OUTCOME_CANCELLED,
    OUTCOME_ENDED,
    PATIENCE_NONE,
    Failure,
    Operation,
    is_plain,
)
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after, inherited
from rdmacm_core.runtime.workers import on_library_thread
from rdmacm_core.verbs import BufferLike, Capabilities
from rdmacm_core.verbs.device_memory import DeviceMemory

T = TypeVar("T", bound=BaseTransfer)


class Closing(NamedTuple):
    """A close that has begun. Its block waits for `farewell`, and leaving that ends it."""

    association: Association
    farewell: Operation
    linger: float

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        if kind:
            self.association.linger_in_background(self.linger)
        elif error := self.association.finish_close(self.linger):
            raise error


class BaseConnection(ABC, Generic[T]):
    """All of a connection that never waits."""

    _released = False

    def __init__(self, association: Association) -> None:
        self._association = association
        self._native, self._first = association.native, association.first
        self._held: weakref.WeakValueDictionary[int, T] | None = None
        cover_worker()

    @property
    def transport(self) -> str:
        """The transport's name, such as "iwarp"."""
        return self._first.transport

    @property
    def backend(self) -> str:
        """Either "kernel", for a device, or "soft"."""
        return self._first.backend

    @property
    def device(self) -> str:
        """The device's name."""
        return self._first.device.name

    @property
    def capabilities(self) -> Capabilities:
        """What the device can do."""
        return self._first.device.capabilities

    @property
    def local_address(self) -> Address:
        """This end's address."""
        return self._first.local_address

    @property
    def peer_address(self) -> Address:
        """The other end's address."""
        return self._first.peer_address

    @property
    def rails(self) -> tuple[RailInfo, ...]:
        """The paths that the connection uses or has used: one, unless both ends allow more."""
        if self._association.inherited:
            raise inherited("connection")
        with service.lock:
            self._association.refresh()
            return self._association.history.infos()

    @property
    def private_data(self) -> bytes:
        """What the peer gave to `connect` or `accept`."""
        return self._first.peer.private_data

    @property
    def closed(self) -> bool:
        """True once either side has ended the connection. Messages may still be left to read."""
        return self._association.refresh() is not None

    @property
    def close_reason(self) -> RdmaOSError | None:
        """None while the connection is open, and then the first cause of its end.

        It is a `PeerClosed` if the peer closed in good order.
        """
        cause = self._association.refresh()
        return cause and self._association.worded(cause)

    @property
    def stats(self) -> Stats:
        """The connection's counters, as they are now. They outlast its end."""
        association = self._association
        try:
            status = association.messenger.status()
        except Failure as failure:
            raise association.error(failure, "stats", None) from None
        with service.lock:
            retransmits = association.history.retransmits()
        return Stats(
            messages_sent=status.messages_sent,
            messages_received=status.messages_received,
            bytes_sent=status.bytes_sent,
            bytes_received=status.bytes_received,
            bytes_read=status.bytes_read,
            bytes_written=status.bytes_written,
            credit_waits=status.credit_waits,
            retransmits=retransmits,
            setup=dict(self._first.setup),
        )

    def fileno(self) -> int:
        """Return a descriptor for `select` and its kin, or -1 after `close` or `abort`.

        It is readable exactly while there is a message, a transfer for `finished`, or the end; and
        after a `send` with `timeout=0` has raised `Timeout`, once there is room for it.
        """
        try:
            return -1 if self._released else self._native.descriptor()
        except Failure as failure:
            raise self._association.error(failure, "fileno", None) from None

    def register(self, buffer: BufferLike, access: str = "") -> Region:
        """Register a buffer for READ and WRITE, until the region or the connection is closed.

        `access` is what the peer may do: "", "r", "w" or "rw". A CUDA tensor or array is taken as
        by `register_dmabuf`. Raises `InvalidArgument` for a buffer that is unfit, and
        `RdmaOSError` if the device cannot lock it.
        """
        self._association.check_open()
        reach, framed = self._association.reach, self._association.framed
        return whole(reach.registrar.register(buffer, access, reach.pds, framed))

    def register_dmabuf(
        self,
        fd: int,
        length: int,
        *,
        offset: int = 0,
        address: int | None = None,
        access: str = "",
    ) -> Region:
        """Return a region for `length` bytes of a dma-buf from `offset` on, such as a GPU's memory.

        It serves READ and WRITE, and no message. Its tokens name the first byte by `address`, which
        is `offset` by default and must lie at the same place in a page. The descriptor may be
        closed once this returns. Raises `Unsupported` without the capability `device_memory`, and
        `InvalidArgument` for a number that cannot be right.
        """
        return self.register(DeviceMemory(fd, length, offset, address), access)

    def export(self, region: Region) -> RemoteRegion:
        """Return what the peer needs to READ or WRITE a region of this connection or its domain.

        For a slice, the token reaches those bytes and no others. The same bytes give the same token
        until it is revoked. Raises `InvalidArgument` if the region allows the peer nothing or is
        another's, and `RdmaOSError` if the device cannot lock it or there are too many exports.
        """
        association, reach = self._association, self._association.reach
        association.check_open()
        registration, part = locate(region, reach.owners)
        token = registration.owner.export(registration, part, reach.pds, framed=association.framed)
        if association.lends and association.framed:
            self._native.expect_question()
        return RemoteRegion(*token, len(region))

    def revoke(self, token: RemoteRegion) -> None:
        """End the export that a token, or a slice of one, is of. The region stays open.

        No peer touches the bytes by it after this returns, and it never waits for one. A second
        call does nothing. Raises `InvalidArgument` for a live token of another connection.
        """
        association = self._association
        revoke(association.reach.owners, token, None if association.framed else self._first.pd)

    def start_read(
        self,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None = None,
        *,
        notify: BufferLike | None = None,
    ) -> T:
        """Start to fill `local` from the peer's memory, and return the transfer at once.

        `local` and `remote` are a region each, or two lists of equal length: the pairs. `spans` is
        None for each pair whole; N x (local offset, remote offset, length), which applies to every
        pair; or N x 4, with the pair's index first. `notify` reaches the peer as a message once
        the transfer has finished, and never if it was cancelled or failed. A bad span or pair
        raises `InvalidArgument` before any byte moves, and so does `wait` for a stale token.
        """
        return self._start_held("read", local, remote, spans, notify)

    def start_write(
        self,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None = None,
        *,
        notify: BufferLike | None = None,
    ) -> T:
        """Start to copy `local` to the peer's memory, as `start_read` does the reverse.

        A message that is sent meanwhile may overtake it, so use `notify` to tell the peer.
        """
        return self._start_held("write", local, remote, spans, notify)

    def finished(self) -> list[T]:
        """Return the transfers that have ended, which the program holds and has not seen end.

        It has seen a transfer end once that has come from here, or its `done`, `wait` or `cancel`
        has said so.
        """
        if self._association.inherited:
            return []
        self._association.refresh()
        found = map(self._transfers.get, iter(self._native.next_finished, 0))
        return [transfer for transfer in found if transfer is not None]

    def abort(self) -> None:
        """End the connection at once. What was sent may not arrive."""
        with signals.deferred:
            self._release_descriptor()
            self._association.abort()

    def __repr__(self) -> str:
        return f"<Connection {self.local_address} to {self.peer_address}{' closed' * self.closed}>"

    def __del__(self, service: Any = service) -> None:
        if not self._association.cause:
            service.call_soon(self._association.close_in_background)

    @abstractmethod
    def _new_transfer(self, claim: Claim, call: str) -> T: ...

    @property
    def _transfers(self) -> weakref.WeakValueDictionary[int, T]:
        """Those that the program holds. Most connections have none, so it is made on demand."""
        if self._held is None:
            with service.lock:
                if self._held is None:
                    self._held = weakref.WeakValueDictionary()
        return self._held

    def _start_held(
        self,
        call: str,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None,
        notify: BufferLike | None,
    ) -> T:
        claim = start_transfer(self._association, call, local, remote, spans, notify, held=True)
        transfer = self._new_transfer(claim, call)
        self._transfers[claim.operation.serial] = transfer
        claim.operation.enlist()  # Only now, or another thread could ask for it too soon.
        return transfer

    def _parts(
        self, buffers: Buffers, timeout: float | None, *, writable: bool
    ) -> tuple[Any, bool]:
        """The buffers as the Messenger takes them, and whether it may show any to an adapter."""
        if is_plain(buffers, writable):
            return buffers, False
        association = self._association
        lend = association.lends and timeout != 0 and not association.cause
        return association.reach.parts(buffers, writable=writable, lend=lend)

    def _start(self, kind: int, parts: Any, call: str) -> Operation:
        try:
            return self._native.start(kind, parts, PATIENCE_NONE)
        except Failure as failure:
            raise self._association.error(failure, call, None) from None

    def _check_can_ping(self) -> None:
        self._association.check_open()
        if not self._first.reads:
            raise Unsupported(f"{self._association} has no READ, which is what a ping is")

    def _begin_close(self, timeout: float | None, abruptly: bool) -> Closing | None:
        """None if there is nothing to wait for."""
        deadline_after(timeout)
        self._release_descriptor()
        if not (farewell := self._association.begin_close(abruptly=abruptly)):
            return None
        linger = timeout or self._association.config.linger
        if timeout == 0 or on_library_thread() or self._association.owes_only_a_goodbye:
            self._association.linger_in_background(linger)
            return None
        return Closing(self._association, farewell, linger)

    def _release_descriptor(self) -> None:
        if not self._association.inherited:
            self._released = True
            self._native.close_descriptor()


class Connection(BaseConnection[Transfer]):
    """Whole messages in order, and READ and WRITE. Any number of threads may use it at once.

    A `timeout` is in seconds. None waits for as long as the connection lives, and 0 never waits.
    Once the connection has ended, calls raise `ConnectionClosed` with the first cause.
    """

    def send(self, data: Buffers, timeout: float | None = None) -> None:
        """Send a buffer or a `Region`, or a list of them, as one message.

        On return they may be reused. After `Timeout` or `InvalidArgument` the peer gets none of the
        message. After an exception from a signal handler it gets all or none, and
        `stats.messages_sent` tells which.
        """
        if type(data) is not bytes and type(data) is not bytearray:
            data, lent = self._parts(data, timeout, writable=False)
            if lent:
                self._call_lending(OPERATION_SEND, data, "send", timeout)
                return
        try:
            self._native.call(OPERATION_SEND, data, timeout)
        except Failure as failure:
            raise self._association.error(failure, "send", timeout) from None

    def recv(self, timeout: float | None = None) -> bytearray:
        """Return the next whole message. `Timeout` loses nothing."""
        try:
            return self._native.call(OPERATION_RECEIVE, None, timeout)  # type: ignore[no-any-return]
        except Failure as failure:
            raise self._association.error(failure, "recv", timeout) from None

    def recv_into(self, buffers: Buffers, timeout: float | None = None) -> int:
        """Fill a buffer or a `Region`, or a list of them, with the next message.

        Returns its length. After `Timeout` or `BufferTooSmall` the message is still to be had.
        """
        if type(buffers) is not bytearray:
            buffers, lent = self._parts(buffers, timeout, writable=True)
            if lent:
                return int(self._call_lending(OPERATION_RECEIVE, buffers, "recv_into", timeout))
        try:
            return self._native.call(OPERATION_RECEIVE, buffers, timeout)  # type: ignore[no-any-return]
        except Failure as failure:
            raise self._association.error(failure, "recv_into", timeout) from None

    def poll(self, timeout: float | None = 0) -> bool:
        """Return whether `recv` would not wait: there is a message, or the connection has ended."""
        try:
            self._native.call(OPERATION_PEEK, None, timeout)
        except Failure as failure:
            if failure.args[0] not in (OUTCOME_ENDED, OUTCOME_CANCELLED):
                raise self._association.error(failure, "poll", timeout) from None
            return self.closed
        return True

    def ping(self, timeout: float | None = None) -> float:
        """Return the seconds that a round trip to the peer's adapter takes.

        The peer's program has no part in it. Raises `Timeout`, which harms nothing, or
        `Unsupported` on a transport with no READ.
        """
        self._check_can_ping()
        began = time.perf_counter()
        self._call(OPERATION_PROBE, "ping", timeout)
        return time.perf_counter() - began

    def read(self, local: Regions, remote: RemoteRegions, timeout: float | None = None) -> None:
        """Fill `local` from the peer's memory: a region each, or two lists of them.

        After `Timeout` the READ has stopped. If the peer did not let it within one more second,
        that took the end of the connection.
        """
        self._transfer("read", local, remote, None, timeout)

    def write(self, local: Regions, remote: RemoteRegions, timeout: float | None = None) -> None:
        """Copy `local` to the peer's memory, as `read` does the reverse.

        The bytes are there before any later message, and when a later `flush` returns.
        """
        self._transfer("write", local, remote, None, timeout)

    def read_many(
        self, local: Regions, remote: RemoteRegions, spans: Spans, timeout: float | None = None
    ) -> None:
        """As `read`, for the `spans` that `start_read` describes."""
        self._transfer("read", local, remote, spans, timeout)

    def write_many(
        self, local: Regions, remote: RemoteRegions, spans: Spans, timeout: float | None = None
    ) -> None:
        """As `write`, for the `spans` that `start_read` describes."""
        self._transfer("write", local, remote, spans, timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the peer's adapter has placed everything written or sent so far."""
        self._call(OPERATION_FLUSH, "flush", timeout)

    def close(self, timeout: float | None = None) -> None:
        """Wait until the peer has what was sent, for at most `timeout` or the `linger` setting.

        Transfers that `start_read` and `start_write` began get that time too. Raises if a live peer
        may lack something, a transfer had to be cut short, or one that you dropped was refused.
        With `timeout=0`, or in a `CmId`'s handler, the wait goes on in the background.
        """
        self._close(timeout, abruptly=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        if kind is None:
            self.close()
        else:  # Neither hold up nor replace the exception that is on its way.
            self._close(0, abruptly=kind is not GeneratorExit)

    def _close(self, timeout: float | None, abruptly: bool) -> None:
        if timeout is None and self._association.is_settled:
            return self._release_descriptor()
        with signals.deferred:
            if closing := self._begin_close(timeout, abruptly):
                with closing, signals.allowed:
                    closing.farewell.wait(closing.linger)

    def _new_transfer(self, claim: Claim, call: str) -> Transfer:
        return Transfer(self._association, claim, call)

    def _call(self, kind: int, call: str, timeout: float | None) -> None:
        try:
            self._native.call(kind, None, timeout)
        except Failure as failure:
            raise self._association.error(failure, call, timeout) from None

    def _call_lending(self, kind: int, parts: Any, call: str, timeout: float | None) -> Any:
        """An adapter may have the buffers, so giving up takes a wait of its own."""
        deadline_after(timeout)
        operation = self._start(kind, parts, call)
        try:
            self._wait_or_recall(operation, timeout)
            return operation.result()
        except Failure as failure:
            raise self._association.error(failure, call, timeout) from None
        finally:
            operation.close()

    def _transfer(
        self,
        call: str,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None,
        timeout: float | None,
    ) -> None:
        deadline_after(timeout)
        claim = start_transfer(self._association, call, local, remote, spans, timeout=timeout)
        try:
            if not self._wait_or_recall(claim.operation, timeout):
                raise timed_out(self._association, call, timeout)
        finally:
            claim.end_loans()
        conclude(self._association, claim, call, timeout)

    def _wait_or_recall(self, operation: Operation, timeout: float | None) -> bool:
        """False if it timed out, and the connection had to end to stop it."""
        try:
            if operation.wait(timeout):
                return True
        except BaseException:
            self._association.recall(operation)
            raise
        return self._association.recall(operation)
