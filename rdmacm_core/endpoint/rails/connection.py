"""The connection and the transfer that a program gets when both ends have agreed on rails.

They are the public classes with every call turned to the bundle. Each call that waits is written
once, as steps, which the blocking classes here and the asyncio ones run in their own ways.
"""

import copy
import errno
import math
import sys
import time
import weakref
from abc import abstractmethod
from functools import partial
from typing import Any, TypeVar

from rdmacm_core.endpoint.connection import BaseConnection, Connection
from rdmacm_core.endpoint.memory import (
    Buffers,
    Region,
    Registration,
    RemoteRegion,
    parts_of,
    usable,
)
from rdmacm_core.endpoint.rail import GRACE
from rdmacm_core.endpoint.rails import tokens
from rdmacm_core.endpoint.rails.bundle import Bundle
from rdmacm_core.endpoint.rails.machine import CLOSED_HERE
from rdmacm_core.endpoint.rails.mailbox import Message, Order
from rdmacm_core.endpoint.rails.pieces import Plan
from rdmacm_core.endpoint.rails.waiting import Steps, run, wait_for
from rdmacm_core.endpoint.stats import RailInfo, Stats
from rdmacm_core.endpoint.transfer import (
    BaseTransfer,
    Regions,
    RemoteRegions,
    Spans,
    Transfer,
    check_able,
    pair_up,
)
from rdmacm_core.errors import (
    BufferTooSmall,
    ConnectionClosed,
    InvalidArgument,
    InvalidState,
    RdmaOSError,
    Timeout,
)
from rdmacm_core.messaging._native import MOST_OPEN_TRANSFERS
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after, inherited
from rdmacm_core.runtime.workers import on_library_thread
from rdmacm_core.verbs import BufferLike, as_bytes

T = TypeVar("T", bound=BaseTransfer)

_CANCELLED = RdmaOSError("the transfer was cancelled", errno.ECANCELED)
_COUNTERS = (
    *("messages_sent", "messages_received", "bytes_sent", "bytes_received"),
    *("bytes_read", "bytes_written", "credit_waits"),
)


def _worded(bundle: Bundle, cause: RdmaOSError) -> RdmaOSError:
    if not isinstance(cause, ConnectionClosed):
        return copy.copy(cause)
    return type(cause)(f"{bundle} has ended: {cause}", cause.errno)


def _check_process(bundle: Bundle) -> None:
    if bundle.inherited:
        raise inherited("connection")


class BundledTransferBase(BaseTransfer):
    def __init__(self, bundle: Bundle, order: Order) -> None:
        self._bundle, self._order = bundle, order
        self._call = order.call

    def done(self) -> bool:
        _check_process(self._bundle)
        if (done := self._order.ticket.settled) and self._order.held:
            self._unlist()
        return done

    @property
    def cancelled(self) -> bool:
        return self._order.ticket.settled and self._order.error is _CANCELLED

    def __repr__(self) -> str:
        return f"<Transfer: a {self._call} on {self._bundle}>"

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if self._order.held and not (self._bundle.inherited or finalizing()):
            self._unlist()

    @signals.deferring
    def _unlist(self) -> None:
        self._bundle.mailbox.unlist(self._order)

    def _waiting(self, timeout: float | None) -> Steps[None]:
        deadline = deadline_after(timeout)
        if not self.done():
            yield from self._order.ticket.wait(deadline)
        if not self.done():
            raise Timeout(f"{self._call} on {self._bundle} is still under way after {timeout:g} s")
        if not self._order.ticket.done:
            raise _worded(self._bundle, self._order.error or CLOSED_HERE)

    def _cancelling(self, timeout: float | None) -> Steps[None]:
        deadline_after(timeout)
        drained = self.done() or (yield from self._bundle.recall(self._order, _CANCELLED, timeout))
        self.done()
        if not drained:
            raise Timeout(
                f"the peer did not confirm within {timeout:g} s that the {self._call} had stopped, "
                f"so {self._bundle} was ended"
            )


class BundledBase(BaseConnection[T]):
    """What it does not override describes the first rail."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._mailbox, self._turns = bundle, bundle.mailbox, bundle.turns
        self._held: weakref.WeakValueDictionary[Order, T] = weakref.WeakValueDictionary()
        self._offered = weakref.WeakSet[Registration]()
        BaseConnection.__init__(self, bundle.first)

    @property
    def rails(self) -> tuple[RailInfo, ...]:
        _check_process(self._bundle)
        return self._bundle.ledger.infos(ended=bool(self._bundle.ended))

    @property
    def closed(self) -> bool:
        return self._bundle.inherited or self._mailbox.cause is not None

    @property
    def close_reason(self) -> RdmaOSError | None:
        cause = inherited("connection") if self._bundle.inherited else self._mailbox.cause
        return cause and _worded(self._bundle, cause)

    @property
    def stats(self) -> Stats:
        _check_process(self._bundle)
        counts = {name: self._mailbox.counts[name] for name in _COUNTERS}
        return Stats(**counts, retransmits=self._bundle.retransmits(), setup=dict(self._rail.setup))

    @signals.deferring
    def fileno(self) -> int:
        _check_process(self._bundle)
        return -1 if self._released else self._mailbox.descriptor()

    def register(self, buffer: BufferLike, access: str = "") -> Region:
        self._check_open()
        with service.lock:
            pds = [rail.pd for rail in self._bundle.rails.values()]
        # ConnectionClosed means that a device has gone, and that its rail is about to.
        return self._bundle.registrar.register(buffer, access, pds, ConnectionClosed)

    @signals.deferring
    def export(self, region: Region) -> RemoteRegion:
        self._check_open()
        usable(region, self._bundle.owners)
        if not region.access:
            raise InvalidArgument("the region allows a peer nothing: register it with an access")
        token = tokens.export(region)
        if region._registration not in self._offered:
            self._offered.add(region._registration)
            self._turns.take(partial(self._bundle.machine.offer_key, token.rkey))
        return token

    @signals.deferring
    def finished(self) -> list[T]:
        if self._bundle.inherited:
            return []
        found = map(self._held.get, self._mailbox.take_finished())
        return [transfer for transfer in found if transfer is not None]

    @signals.deferring
    def abort(self) -> None:
        if not self._bundle.inherited:
            self._release_descriptor()
            self._bundle.end(CLOSED_HERE)
            self._bundle.close_error = None

    def __del__(self, service: Any = service) -> None:
        # It takes no lock: at exit, a thread may have been stopped while it held one.
        if not self._bundle.inherited and not self._released:
            service.call_soon(self._bundle.close_in_background)

    @abstractmethod
    def _hold(self, order: Order) -> T: ...

    def _release_descriptor(self) -> None:
        self._released = True
        self._mailbox.close_descriptor()

    def _check_open(self) -> None:
        if (self._mailbox.cause or self._bundle.inherited) and (error := self.close_reason):
            if self._mailbox.cause is not CLOSED_HERE:
                self._bundle.close_error = None  # The program knows now.
            raise error

    def _timed_out(self, call: str, timeout: float | None) -> Timeout:
        return Timeout(f"{call} on {self._bundle} timed out after {timeout or 0:g} s")

    def _views(self, buffers: Buffers, *, writable: bool) -> list[memoryview]:
        parts, _ = parts_of(buffers, self._bundle.owners, None, writable)
        return parts if isinstance(parts, list) else [parts]

    def _check_size(self, size: int) -> None:
        if size > (limit := self._rail.peer_max_message_size):
            message = f"the message is above the peer's max_message_size limit of {limit}"
            raise InvalidArgument(message, errno.EMSGSIZE)

    def _sending(self, data: Buffers, timeout: float | None) -> Steps[None]:
        deadline = deadline_after(timeout)
        parts: list[Any] = [data] if type(data) is bytes else self._views(data, writable=False)
        self._check_open()
        self._check_size(sum(map(len, parts)))
        if not (ticket := self._mailbox.offer(b"".join(parts), may_wait=timeout != 0)):
            return
        try:
            yield from ticket.wait(deadline)
        finally:
            if not ticket.settled:
                self._mailbox.withdraw(ticket)
        if not ticket.done:
            self._check_open()
            if timeout == 0:
                message = f"send on {self._bundle} would have to wait for the peer"
                raise Timeout(message, errno.EAGAIN)
            raise self._timed_out("send", timeout)

    def _receiving(
        self, buffers: Buffers | None, timeout: float | None, taken: list[Message]
    ) -> Steps[Any]:
        """The message, or with `buffers` its length. After an exception, give `taken` back."""
        deadline, mailbox = deadline_after(timeout), self._mailbox
        views = None if buffers is None else self._views(buffers, writable=True)
        capacity = math.inf if views is None else sum(map(len, views))
        _check_process(self._bundle)
        while not mailbox.inbox or (size := mailbox.take(capacity, taken)) is None:
            if mailbox.cause and not mailbox.inbox:
                self._check_open()
            if not (yield from wait_for(mailbox.receivers, mailbox.has_news, deadline)):
                raise self._timed_out("recv" if views is None else "recv_into", timeout)
        if not taken:
            raise BufferTooSmall(f"the next message has {size} bytes, and does not fit", size=size)
        if views is None:
            return bytearray().join(taken[0].parts)
        _scatter(taken[0].parts, views)
        return size

    @signals.deferring
    def _give_back(self, taken: list[Message]) -> None:
        if not self._bundle.inherited:
            self._mailbox.give_back(taken)

    def _polling(self, timeout: float | None) -> Steps[bool]:
        _check_process(self._bundle)
        return wait_for(self._mailbox.receivers, self._mailbox.has_news, deadline_after(timeout))

    def _pinging(self, timeout: float | None) -> Steps[float]:
        began, machine = time.perf_counter(), self._bundle.machine
        yield from self._asking(lambda done: machine.ping(done, time.monotonic()), "ping", timeout)
        return time.perf_counter() - began

    def _flushing(self, timeout: float | None) -> Steps[None]:
        return self._asking(self._bundle.machine.flush, "flush", timeout)

    def _asking(self, request: Any, call: str, timeout: float | None) -> Steps[None]:
        deadline = deadline_after(timeout)
        self._check_open()
        ticket = self._mailbox.ask(request)
        try:
            yield from ticket.wait(deadline)
        finally:
            self._mailbox.withdraw(ticket)
        if not ticket.done:
            self._check_open()
            raise self._timed_out(call, timeout)

    def _order(
        self,
        call: str,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None,
        notify: BufferLike | None,
        held: bool,
    ) -> Order:
        self._check_open()
        check_able(self._rail, call)
        pairs = pair_up(call, local, remote, whole=spans is None)
        for index, (region, _) in enumerate(pairs):
            try:
                usable(region, self._bundle.owners, sink=call == "read")
            except (InvalidArgument, InvalidState) as error:
                raise type(error)(f"pair {index}: {error}") if len(pairs) > 1 else error from None
        notice = None if notify is None else bytes(as_bytes(notify))
        self._check_size(len(notice or b""))
        if len(self._mailbox.orders) >= MOST_OPEN_TRANSFERS:
            message = f"{self._bundle} has {MOST_OPEN_TRANSFERS} open transfers, which is the limit"
            raise RdmaOSError(message, errno.ENOBUFS)
        plan, handles = Plan(pairs, spans), frozenset(token.rkey for _, token in pairs if token)
        return Order(plan.size, call == "write", handles, notice, plan=plan, held=held)

    @signals.deferring
    def _start_held(
        self,
        call: str,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None,
        notify: BufferLike | None,
    ) -> T:
        order = self._order(call, local, remote, spans, notify, held=True)
        transfer = self._held[order] = self._hold(order)
        if not self._mailbox.start(order):
            self._check_open()
        return transfer

    def _transferring(
        self,
        call: str,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None,
        timeout: float | None,
    ) -> Steps[None]:
        bundle, deadline = self._bundle, deadline_after(timeout)
        order = self._order(call, local, remote, spans, None, held=False)
        if not order.size:
            return
        if timeout == 0:
            raise Timeout(f"{call} always has to wait, so nothing was posted for timeout=0")
        try:
            in_time = self._mailbox.start(order) and (yield from order.ticket.wait(deadline))
        except GeneratorExit:  # No more waiting is possible.
            bundle.abandon(order)
            raise
        except BaseException:
            if order in self._mailbox.orders:
                yield from bundle.recall(order, _CANCELLED, bundle.config.linger)
            raise
        if not in_time:
            self._check_open()
            yield from bundle.recall(order, _CANCELLED, GRACE)
        if not order.ticket.done:
            error = order.error or CLOSED_HERE
            raise _worded(bundle, error) if in_time else self._timed_out(call, timeout)

    def _closing(self, timeout: float | None, abruptly: bool) -> Steps[None]:
        deadline_after(timeout)
        bundle = self._bundle
        if bundle.inherited:
            return
        self._release_descriptor()
        waits = timeout != 0 and not on_library_thread()
        linger = timeout or bundle.config.linger
        bundle.begin_close(linger, abruptly=abruptly, waits=waits)
        if waits:  # A turn ends it on time, unless we are a finalizer within that turn.
            yield from bundle.over.wait(deadline_after(linger + GRACE))
            error, bundle.close_error = bundle.close_error, None
            if error:
                raise error


def _scatter(parts: list[memoryview], views: list[memoryview]) -> None:
    targets, room = iter(views), memoryview(b"")
    for part in parts:
        while part:
            while not room:
                room = next(targets)
            size = min(len(part), len(room))
            room[:size] = part[:size]
            part, room = part[size:], room[size:]


class BundledTransfer(BundledTransferBase, Transfer):
    def wait(self, timeout: float | None = None) -> None:
        run(self._waiting(timeout), self._bundle.turns)

    def cancel(self, timeout: float | None = None) -> None:
        run(self._cancelling(timeout), self._bundle.turns)


class BundledConnection(BundledBase[Transfer], Connection):
    def send(self, data: Buffers, timeout: float | None = None) -> None:
        run(self._sending(data, timeout), self._turns)

    def recv(self, timeout: float | None = None) -> bytearray:
        return self._receive(None, timeout)  # type: ignore[no-any-return]

    def recv_into(self, buffers: Buffers, timeout: float | None = None) -> int:
        return int(self._receive(buffers, timeout))

    def poll(self, timeout: float | None = 0) -> bool:
        return run(self._polling(timeout), self._turns)

    def ping(self, timeout: float | None = None) -> float:
        return run(self._pinging(timeout), self._turns)

    def flush(self, timeout: float | None = None) -> None:
        run(self._flushing(timeout), self._turns)

    def _receive(self, buffers: Buffers | None, timeout: float | None) -> Any:
        taken: list[Message] = []
        try:
            return run(self._receiving(buffers, timeout, taken), self._turns)
        except BaseException:
            self._give_back(taken)
            raise

    def _close(self, timeout: float | None, abruptly: bool) -> None:
        run(self._closing(timeout, abruptly), self._turns)

    def _hold(self, order: Order) -> Transfer:
        return BundledTransfer(self._bundle, order)

    def _transfer(
        self,
        call: str,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None,
        timeout: float | None,
    ) -> None:
        run(self._transferring(call, local, remote, spans, timeout), self._turns)
