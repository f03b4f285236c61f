"""The second half of a kernel id: listening, the handshake, multicast and closing.

The id's QP is never given to librdmacm. We move it through its states ourselves, which lets the
settings change its attributes, and lets the id and the QP be closed in either order.
"""

import errno
import functools
import itertools
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rdmacm_core.address import Address
from rdmacm_core.errors import InvalidArgument, RdmaError, RdmaOSError, Unsupported
from rdmacm_core.events import ConnParam, EventType, Notification, Option
from rdmacm_core.kernel.claim import ClaimingId
from rdmacm_core.transport.contract import IdOwner, TransportId
from rdmacm_core.verbs import (
    AhAttr,
    ProtectionDomain,
    QpAttr,
    QpAttrMask,
    QpInit,
    QpState,
    QpType,
    QueuePair,
)

if TYPE_CHECKING:
    from rdmacm_core.kernel.channel import CmEvent, RawId
    from rdmacm_core.kernel.handles import Handle
    from rdmacm_core.kernel.queues import KernelQueuePair

log = logging.getLogger("rdmacm.kernel")

_RESOLUTIONS = range(EventType.ADDR_RESOLVED, EventType.ROUTE_ERROR + 1)
_FAILURES = (EventType.CONNECT_ERROR, EventType.UNREACHABLE, EventType.REJECTED)
_MULTICAST = (EventType.MULTICAST_JOIN, EventType.MULTICAST_ERROR)
_TIMEOUT = int(QpAttrMask.TIMEOUT)
_join_numbers = itertools.count(1)


@dataclass(slots=True)
class _Join:
    group: Address
    send_only: bool
    attached: AhAttr | None = None


class KernelId(ClaimingId):
    """A plugin subclasses it. `explain`, `screen` and `check_source` are its to override."""

    _qp: "KernelQueuePair | None" = None
    # On iWARP, from `connect` until its outcome. Disconnecting, or destroying the id or its QP,
    # would wait for that outcome.
    _awaiting_reply = False
    _held_qp: "Handle | None" = None
    _active = _answered = _reads = _disconnect_wanted = _closing_later = False

    @functools.cached_property
    def _joins(self) -> dict[int, "_Join"]:
        return {}

    def explain(self, type: EventType, status: int, param: ConnParam) -> tuple[str, bool]:
        """A failed handshake in words, and whether it means that nobody listens."""
        return os.strerror(-status) if status < 0 else f"status {status}", False

    def screen(self, param: ConnParam) -> ConnParam:
        """On a new child: the request as the user is to see it. Raise to turn it away."""
        return param

    def listen(self, backlog: int) -> None:
        try:
            self.raw.listen()
        except RdmaOSError as error:
            raise type(error)(f"{error} ({self.local_address})", error.errno) from None

    def create_qp(self, pd: ProtectionDomain, init: QpInit) -> QueuePair:
        from rdmacm_core.kernel.memory import KernelDomain

        assert isinstance(pd, KernelDomain)
        qp = pd.create_qp(init)
        try:
            qp.apply(*self._qp_attr(QpState.INIT))
            if init.qp_type == QpType.UD:
                qp.modify(QpAttr(QpAttrMask.STATE, QpState.RTR))
                qp.modify(QpAttr(QpAttrMask.STATE | QpAttrMask.SQ_PSN, QpState.RTS))
        except BaseException:
            qp.close()
            raise
        self._qp = qp
        return qp

    @property
    def _iwarp(self) -> bool:
        return self.device is not None and self.device.iwarp

    def _qp_attr(self, state: QpState) -> tuple[Any, int]:
        attr, mask = self.raw.native_qp_attr(state)
        if state is QpState.RTR:
            # The kernel's own choice is 655 ms, which stalls a sender that is briefly ahead.
            attr.min_rnr_timer = getattr(self.owner.settings, "min_rnr_timer", 0)
        elif mask & _TIMEOUT and (timeout := self.option(Option.ACK_TIMEOUT)) is not None:
            attr.timeout = timeout
        return attr, mask

    def init_qp_attr(self, state: QpState) -> QpAttr:
        from rdmacm_core.kernel.attributes import read_qp_attr

        if self._iwarp and self._active and self.port:
            # The provider moves the QP itself, and moving it back would end the connection.
            return QpAttr(QpAttrMask.PORT, state, port_num=self.port.number)
        return read_qp_attr(*self._qp_attr(state))

    def _make_ready(self, qp: "KernelQueuePair", accepted: ConnParam | None) -> None:
        for state in QpState.INIT, QpState.RTR, QpState.RTS:
            attr, mask = self._qp_attr(state)
            if accepted:
                attr.max_dest_rd_atomic = accepted.responder_resources
                attr.max_rd_atomic = accepted.initiator_depth
            qp.apply(attr, mask)

    def connect(self, param: ConnParam) -> None:
        assert self.device
        if not self._iwarp:
            self.raw.connect(param)
            return
        if qp := self.device.queue_pairs.get(param.qp_num):
            qp.handle.hold()
            self._held_qp = qp.handle
        self._active = self._awaiting_reply = True
        self._reads = param.initiator_depth > 0
        self.raw.connect_later(param, self._connect_failed)

    def _connect_failed(self, error: RdmaOSError) -> None:
        """siw makes its TCP connection inside the call, and so fails the call and not an event."""
        code = error.errno or errno.EIO
        if self._raw is None:
            return
        if code in (errno.ECONNREFUSED, errno.ECONNRESET):
            self._on_outcome(EventType.REJECTED, -code, ConnParam())
        elif code in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH):
            self._on_outcome(EventType.UNREACHABLE, -code, ConnParam())
        else:
            self._on_outcome(EventType.CONNECT_ERROR, -code, ConnParam())

    def accept(self, param: ConnParam) -> None:
        self._answered = True
        try:
            if self._qp and self.owner.qp_type is QpType.RC and not self._iwarp:
                self._make_ready(self._qp, param)
            self.raw.accept(param)
        except RdmaOSError as error:
            if error.errno not in (errno.EINVAL, errno.ECONNRESET):
                raise
            # The kernel tells a child nothing until it is accepted.
            detail = f"the peer may have given up its request ({error})"
            self._flush()
            self.owner.report(EventType.CONNECT_ERROR, -error.errno, detail=detail)
            return
        if self._qp and self._iwarp:
            self._qp.start_sending(reads=param.initiator_depth > 0)

    def reject(self, private_data: bytes) -> None:
        if self._iwarp and (self._active or self._answered):
            # iWARP can reject only a request. Trying otherwise has crashed kernels.
            if private_data:
                raise Unsupported("on iWARP only the answer to a request can carry private data")
            self._flush()
            self._let_go()
            return
        self._answered = True
        try:
            self.raw.reject(private_data)
        except RdmaOSError as error:
            if error.errno not in (errno.EINVAL, errno.ECONNRESET, errno.ECONNABORTED):
                raise  # Otherwise the peer has given up already.

    def establish(self) -> None:
        if not self._iwarp:
            self.raw.establish()

    def notify(self, what: Notification) -> None:
        if not self._iwarp:
            self.raw.notify(what)

    def disconnect(self) -> None:
        if self._awaiting_reply:
            self._disconnect_wanted = True
            return
        if self._iwarp and self._raw:
            self._raw.disconnect()  # First, or the QP's error would make the close abrupt.
        self._flush()
        if not self._iwarp and self._raw and self.owner.qp_type is QpType.RC:
            self._raw.disconnect()

    def _flush(self) -> None:
        if self._qp and not self._awaiting_reply:
            with suppress(RdmaError):  # The user may have closed it.
                self._qp.set_error()

    def join_multicast(self, group: Address, send_only: bool) -> None:
        if not group.opaque and not (group.packed and _is_multicast(group.packed)):
            raise InvalidArgument(f"{group.host} is not a multicast address")
        if any(group == join.group for join in self._joins.values()):
            raise RdmaOSError(f"the id has already joined {group.host}", errno.EADDRINUSE)
        number = next(_join_numbers)
        self.raw.join(self._sockaddr(group), send_only, number)
        self._joins[number] = _Join(group, send_only)

    def leave_multicast(self, group: Address) -> None:
        number = next((key for key, join in self._joins.items() if join.group == group), 0)
        if not number:
            raise RdmaOSError(f"the id has not joined {group.host}", errno.EADDRNOTAVAIL)
        if (attached := self._joins.pop(number).attached) and self._qp:
            with suppress(RdmaError):
                self._qp.detach(attached)
        self.raw.leave(self._sockaddr(group))

    def _sockaddr(self, address: Address) -> bytes:
        return self.transport.to_sockaddr(address, self.owner.port_space, self.owner.settings)

    def close(self) -> None:
        self._let_go()
        if self.device and not self._closing_later:
            self.device.remove_user(self._on_removal)

    def _let_go(self) -> None:
        raw, self._raw = self._raw, None
        if raw and (self._awaiting_reply or raw.in_connect):
            self._closing_later = True
            raw.close_later(self._closed_at_last)
        elif raw:
            raw.close()

    def _closed_at_last(self) -> None:
        self._closing_later = False
        self._stop_awaiting()
        self._flush()
        self.close()

    def _stop_awaiting(self) -> None:
        held, self._held_qp, self._awaiting_reply = self._held_qp, None, False
        if held:
            held.release()

    def _on_removal(self) -> None:
        assert self.device
        self.close()
        self.owner.report(EventType.DEVICE_REMOVAL, detail=f"device {self.device.name} was removed")

    def _on_event(self, event: "CmEvent") -> None:
        type = event.type
        if type in _RESOLUTIONS and self._destination:
            self._on_resolution(event)
        elif event.child:
            self._on_request(event.child, event.param)
        elif type in _MULTICAST:
            self._on_join(event)
        elif type is EventType.DEVICE_REMOVAL and self.device:
            self.device.remove()
        elif type is EventType.DISCONNECTED:
            if self._iwarp:
                self._flush()  # After some errors siw leaves the QP as it was.
            detail = "the peer did not answer the disconnect" if event.status else ""
            self.owner.report(type, event.status, detail=detail)
        elif type in (EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT):
            self.owner.report(type, event.status)
        else:
            self._on_outcome(type, event.status, event.param)

    def _on_request(self, raw: "RawId", param: ConnParam) -> None:
        child = self.transport.create_id(self.owner)
        assert isinstance(child, KernelId)

        def make_child(owner: IdOwner) -> TransportId:
            child.owner = owner
            return child

        accepted = False
        try:
            child._raw = raw
            if port := child._port_of(raw):
                child._adopt(raw, port, self._in_our_zone(raw.source))
                child.peer_address = self._in_our_zone(raw.destination)
                accepted = self.owner.offer(make_child, child.screen(param))
        except RdmaError as error:
            log.warning("rejected a request from %s: %s", child.peer_address, error)
        finally:
            if not accepted:
                child.close()

    def _in_our_zone(self, sockaddr: bytes) -> Address:
        """The link-local addresses of a request come without a zone. It is the listener's."""
        address = self.transport.from_sockaddr(sockaddr)
        if not (address.is_link_local and self.local_address) or "%" in address.host:
            return address
        return Address(f"{address.host}%{self.local_address.host.partition('%')[2]}", address.port)

    def _on_outcome(self, type: EventType, status: int, param: ConnParam) -> None:
        self._stop_awaiting()
        if type is EventType.CONNECT_RESPONSE and self._qp:
            try:
                self._make_ready(self._qp, None)
                self.raw.establish()
            except RdmaOSError as error:
                self._flush()
                self.reject(b"")
                code = -(error.errno or errno.EIO)
                self.owner.report(EventType.CONNECT_ERROR, code, detail=str(error))
                return
            type = EventType.ESTABLISHED
        elif type is EventType.ESTABLISHED and self._iwarp:
            # Here Linux gives our own two depths, under each other's names.
            param = param._replace(
                responder_resources=param.initiator_depth, initiator_depth=param.responder_resources
            )
            if self._qp:
                self._qp.start_sending(self._reads)
            elif self._active:
                type = EventType.CONNECT_RESPONSE
        if type not in _FAILURES:
            self.owner.report(type, status, param)
        else:
            if self.owner.qp_type is QpType.RC:
                self._flush()
            detail, refused = self.explain(type, status, param)
            self.owner.report(type, status, param, detail=detail, refused=refused)
        if self._disconnect_wanted:
            self.disconnect()

    def _on_join(self, event: "CmEvent") -> None:
        if (join := self._joins.get(event.group)) is None:
            return
        group = join.group
        type, status, attr = event.type, event.status, event.param.ah_attr
        detail = f"cannot join {group.host}: {os.strerror(abs(status))}" if status else ""
        if not status and attr and self._qp and not join.send_only:
            try:
                self._qp.attach(attr)
                join.attached = attr
            except RdmaOSError as error:
                type, status, detail = EventType.MULTICAST_ERROR, -(error.errno or 0), str(error)
        if status:
            with suppress(RdmaError):
                self.leave_multicast(group)
        self.owner.report(type, status, event.param, detail=detail, group=group)


def _is_multicast(packed: bytes) -> bool:
    return packed[0] >> 4 == 0xE if len(packed) == 4 else packed[0] == 0xFF
