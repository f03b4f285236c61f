"""The kernel backend's half of a `CmId`.

- It touches no library until its transport has a device and the address could be on it. That is
  why most of this package is imported inside the methods.
- The id's QP is never given to librdmacm. We move it through its states ourselves, which lets the
  settings change its attributes, and lets the id and the QP be closed in either order.
- Nothing that can sleep runs under the service's lock. It goes to `RawId.in_background`, and what
  must follow it goes through `RawId.when_idle`.
"""

import errno
import functools
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rdmacm_core.address import Address
from rdmacm_core.errors import DeviceRemoved, InvalidState, RdmaError, RdmaOSError, Unsupported
from rdmacm_core.events import ConnParam, EventType, Notification, Option, PortSpace
from rdmacm_core.kernel.sysfs import Port
from rdmacm_core.kernel.transport import KernelTransport
from rdmacm_core.runtime.service import service
from rdmacm_core.transport.contract import IdOwner, NotMine, TransportId
from rdmacm_core.verbs import (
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
    from rdmacm_core.kernel.device import KernelDevice
    from rdmacm_core.kernel.groups import Groups
    from rdmacm_core.kernel.handles import Handle
    from rdmacm_core.kernel.queues import KernelQueuePair

log = logging.getLogger("rdmacm.kernel")

_RESOLUTIONS = range(EventType.ADDR_RESOLVED, EventType.ROUTE_ERROR + 1)
_FAILURES = (EventType.CONNECT_ERROR, EventType.UNREACHABLE, EventType.REJECTED)
_MULTICAST = (EventType.MULTICAST_JOIN, EventType.MULTICAST_ERROR)
_OPTIONS = (Option.REUSEADDR, Option.AFONLY, Option.TOS, Option.ACK_TIMEOUT)
_TIMEOUT = int(QpAttrMask.TIMEOUT)


class KernelId(TransportId):
    """An id on the host's librdmacm, which a plugin subclasses.

    `explain`, `screen` and `check_source` are the plugin's to override.
    """

    device: "KernelDevice | None" = None
    port: Port | None = None
    """The port that the id is on, once it has a device."""
    sleeps_in_create_qp = True
    _raw: "RawId | None" = None
    _scout: "RawId | None" = None
    _destination: Address | None = None
    _request = ConnParam()
    _qp: "KernelQueuePair | None" = None
    # On iWARP, from `connect` until its outcome. Disconnecting, or destroying the id or its QP,
    # would wait for that outcome.
    _awaiting_reply = False
    _held_qp: "Handle | None" = None
    _active = _answered = _disconnect_wanted = _closing_later = False

    def __init__(self, transport: KernelTransport, owner: IdOwner) -> None:
        self.owner = owner
        self.transport = transport
        """The backend that made the id."""

    def check_source(self, port: Port, address: Address) -> None:
        """Raise `ConfigError` if the settings cannot be honoured from this local address."""

    def explain(self, type: EventType, status: int, param: ConnParam) -> tuple[str, bool]:
        """Return a failed handshake in words, and whether it means that nobody listens."""
        return os.strerror(-status) if status < 0 else f"status {status}", False

    def screen(self, param: ConnParam) -> ConnParam:
        """On a new child, return the request as the user is to see it. Raise to turn it away."""
        return param

    @property
    def raw(self) -> "RawId":
        """librdmacm's id. Raises `InvalidState` or `DeviceRemoved` once that is gone."""
        if self._raw is not None:
            return self._raw
        if self.device and self.device.removed:
            raise DeviceRemoved(f"device {self.device.name} was removed", errno.ENXIO)
        raise InvalidState("the id's attempt has ended; make a new id")

    @property
    def _iwarp(self) -> bool:
        return self.device is not None and self.device.iwarp

    def _sockaddr(self, address: Address) -> bytes:
        return self.transport.to_sockaddr(address, self.owner.port_space, self.owner.settings)

    # Options and addresses.

    def option(self, option: Option) -> Any:
        """An option's value: as set on the id, else the setting of the same name, else None."""
        if option is Option.ACK_TIMEOUT and self.owner.qp_type is not QpType.RC:
            return None
        return self.owner.options.get(option, getattr(self.owner.settings, option.value, None))

    def _options(self) -> dict[Option, Any]:
        return {name: value for name in _OPTIONS if (value := self.option(name)) is not None}

    def set_option(self, option: Option, value: Any) -> None:
        if option is Option.IB_PATH:
            super().set_option(option, value)
        else:
            self.raw.when_idle(functools.partial(self.raw.set_option, option, value))

    def bind(self, address: Address) -> None:
        self._rule_out(address)
        self._bind(address)

    def _rule_out(self, address: Address) -> None:
        if not self.transport.ports():
            raise NotMine(f"this host has no {self.transport.title} device")
        if address.is_loopback:
            raise NotMine("a device does not serve loopback addresses")

    def _bind(self, address: Address) -> None:
        from rdmacm_core.kernel.claim import claim

        raw, port = claim(self.transport, self.owner, address, self._options())
        try:
            self._adopt(raw, port, self.transport.from_sockaddr(raw.source))
        except BaseException:
            self.close()
            raise

    def _adopt(self, raw: "RawId", port: Port | None, local: Address) -> None:
        from rdmacm_core.kernel.device import device_of

        transport = self.transport
        self._raw, self.port = raw, port
        raw.on_event = self._on_event
        self.local_address = local
        if port is None:
            return
        self.check_source(port, local)
        device = device_of(raw, transport.capabilities, port.node_type == "RNIC")
        device.add_user(
            self._on_removal,
            lambda: transport.to_sockaddr(local.with_port(0), PortSpace.IB, self.owner.settings),
        )
        self.device = device

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        owner = self.owner
        if self._raw is None:
            self._rule_out(destination)
            self._bind(self.transport.source_for(destination, owner.device_name, owner.settings))
        if destination.is_loopback:
            raise NotMine("a device does not serve loopback addresses")
        if self.port is None:
            raise InvalidState("resolve_addr needs a specific source address, or none")
        if (state := self.port.state) != "ACTIVE":
            raise NotMine(f"{self.port} is down (state {state})", errno.ENETDOWN)
        self._destination = destination
        self.raw.resolve_addr(self._sockaddr(destination), timeout)

    def resolve_route(self, timeout: float) -> None:
        self._resolve_route_of(self.raw, timeout)

    def _resolve_route_of(self, raw: "RawId", timeout: float) -> None:
        from rdmacm_core.kernel.channel import ROUTE_CALLS, CmEvent

        def asked(error: RdmaOSError | None) -> None:
            if error:
                raw.deliver(CmEvent(EventType.ROUTE_ERROR, _status_of(error), ConnParam()))

        if self._iwarp:
            raw.resolve_route(timeout)
        else:
            raw.in_background(ROUTE_CALLS, lambda: raw.resolve_route(timeout), asked)

    def resolve_amended_route(
        self, timeout: float, amend: Callable[[dict[str, Any]], bytes]
    ) -> None:
        """Resolve the route as Linux would, and install what `amend` makes of that path.

        `amend` gets the fields of a path record, and returns a record's 64 bytes. An id's path
        cannot be replaced, so a second id goes ahead to find it.
        """
        from rdmacm_core.kernel.claim import claim

        def on_event(event: "CmEvent") -> None:
            if event.type is EventType.ADDR_RESOLVED:
                self._resolve_route_of(scout, timeout)
            elif event.type in _RESOLUTIONS:
                status = event.status
                try:
                    if not status:
                        self.raw.set_path(amend(scout.path))
                except RdmaOSError as error:
                    status = _status_of(error)
                self._dismiss_scout()
                if status:
                    self._on_resolution(EventType.ROUTE_ERROR, status)

        assert self.local_address and self._destination
        source = self.local_address.with_port(0)
        self._dismiss_scout()
        scout = self._scout = claim(self.transport, self.owner, source, self._options())[0]
        scout.on_event = on_event
        scout.resolve_addr(self._sockaddr(self._destination), timeout)

    def _dismiss_scout(self) -> None:
        scout, self._scout = self._scout, None
        if scout:
            scout.close()

    def _on_resolution(self, type: EventType, status: int) -> None:
        assert self._destination and self.local_address and self.port
        detail = ""
        if type is EventType.ADDR_RESOLVED:
            self.peer_address = self._destination
        elif status:
            what = "reach" if type is EventType.ADDR_ERROR else "find a path to"
            detail = (
                f"cannot {what} {self._destination.host} from {self.port.device} "
                f"({self.local_address.host}): {os.strerror(abs(status))}{self._detour()}"
            )
        self.owner.report(type, status, detail=detail)

    def _detour(self) -> str:
        assert self._destination and self.local_address
        try:
            routed = self.transport.source_for(self._destination, None, self.owner.settings)
        except RdmaOSError:
            return ""
        if routed.host == self.local_address.host:
            return ""
        return f"; the route leads through {self.transport.describe_source(routed)}"

    # The queue pair.

    def create_qp(self, pd: ProtectionDomain, init: QpInit) -> QueuePair:
        from rdmacm_core.kernel.domain import KernelDomain

        assert isinstance(pd, KernelDomain)
        with service.lock:
            initial = self._qp_attr(self.raw, QpState.INIT)
        qp = pd.create_qp(init)
        try:
            qp.apply(*initial)
            if init.qp_type == QpType.UD:
                qp.modify(QpAttr(QpAttrMask.STATE, QpState.RTR))
                qp.modify(QpAttr(QpAttrMask.STATE | QpAttrMask.SQ_PSN, QpState.RTS))
        except BaseException:
            qp.close()
            raise
        self._qp = qp
        return qp

    def _qp_attr(self, raw: "RawId", state: QpState) -> tuple[Any, int]:
        attr, mask = raw.native_qp_attr(state)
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
        return read_qp_attr(*self._qp_attr(self.raw, state))

    def _flush(self) -> None:
        if self._qp and not self._awaiting_reply:
            with suppress(RdmaError):  # The user may have closed it.
                self._qp.set_error()

    def _make_ready(
        self, raw: "RawId", qp: "KernelQueuePair", theirs: ConnParam, accepted: ConnParam | None
    ) -> None:
        """It runs on another thread, while the id may be closed."""
        qp.agree_to_ece(theirs.ece)
        for state in QpState.INIT, QpState.RTR, QpState.RTS:
            attr, mask = self._qp_attr(raw, state)
            if accepted:
                attr.max_dest_rd_atomic = accepted.responder_resources
                attr.max_rd_atomic = accepted.initiator_depth
            qp.apply(attr, mask)

    def _hold_qp(self, qp_num: int) -> None:
        """iWARP's connect and accept work on the QP, which must outlive them."""
        assert self.device
        if qp := self.device.queue_pairs.get(qp_num):
            qp.handle.hold()
            self._held_qp = qp.handle

    def _release_qp(self) -> None:
        held, self._held_qp, self._awaiting_reply = self._held_qp, None, False
        if held:
            held.release()

    # The handshake.

    def listen(self, backlog: int) -> None:
        try:
            self.raw.listen()
        except RdmaOSError as error:
            raise type(error)(f"{error} ({self.local_address})", error.errno) from None

    def connect(self, param: ConnParam) -> None:
        from rdmacm_core.kernel.channel import PEER_CALLS

        raw = self.raw
        if not self._iwarp:
            offers = self._qp and self.owner.qp_type is QpType.RC and self._qp.query_ece()
            raw.connect(param._replace(ece=offers) if offers else param)
            return
        self._hold_qp(param.qp_num)
        self._active = self._awaiting_reply = True
        if self._qp:
            self._qp.allow_reads(param.initiator_depth > 0)
        raw.in_background(PEER_CALLS, lambda: raw.connect(param), self._on_connect_returned)

    def _on_connect_returned(self, error: RdmaOSError | None) -> None:
        """siw makes its TCP connection inside the call, and so fails the call and not an event."""
        if error is None or self._raw is None:
            return
        type = EventType.CONNECT_ERROR
        if error.errno in (errno.ECONNREFUSED, errno.ECONNRESET):
            type = EventType.REJECTED
        elif error.errno in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH):
            type = EventType.UNREACHABLE
        self._on_outcome(type, _status_of(error), ConnParam())

    def accept(self, param: ConnParam) -> None:
        from rdmacm_core.kernel.channel import FIRMWARE_CALLS, PEER_CALLS

        raw, qp, iwarp = self.raw, self._qp, self._iwarp
        ended = threading.Event()

        def work() -> None:
            try:
                if qp and not iwarp:
                    self._make_ready(raw, qp, self._request, param)
                    raw.accept(param._replace(ece=self._request.ece and qp.query_ece()))
                else:
                    raw.accept(param)
                if qp and iwarp:
                    qp.start_sending()
            finally:
                ended.set()

        self._answered = True
        if self.owner.qp_type is not QpType.RC or not (qp or iwarp):
            try:
                raw.accept(param)  # It only sends a message.
            except RdmaOSError as error:
                self._on_accept_returned(error)
            return
        self._hold_qp(param.qp_num)
        if qp and iwarp:
            qp.allow_reads(param.initiator_depth > 0)
        if sender := qp or (self.device and self.device.queue_pairs.get(param.qp_num)):
            sender.connecting = ended
        raw.in_background(PEER_CALLS if iwarp else FIRMWARE_CALLS, work, self._on_accept_returned)

    def _on_accept_returned(self, error: RdmaOSError | None) -> None:
        self._release_qp()
        if error is None or self._raw is None:
            return
        detail = str(error)
        if error.errno in (errno.EINVAL, errno.ECONNRESET):
            # The kernel tells a child nothing until it is accepted.
            detail = f"the peer may have given up its request ({error})"
        self._flush()
        if not self._iwarp:
            self.reject(b"")
        self.owner.report(EventType.CONNECT_ERROR, _status_of(error), detail=detail)

    def reject(self, private_data: bytes) -> None:
        if self._iwarp and (self._active or self._answered):
            # iWARP can reject only a request. Trying otherwise has crashed kernels.
            if private_data:
                raise Unsupported("on iWARP only the answer to a request can carry private data")
            if not self.raw.busy:  # Otherwise that follows the id's end.
                self._flush()
            self._let_go()
            return
        self._answered = True
        self.raw.when_idle(functools.partial(_reject, self.raw, private_data))

    def establish(self) -> None:
        if not self._iwarp:
            self.raw.establish()

    def notify(self, what: Notification) -> None:
        if not self._iwarp:
            self.raw.when_idle(functools.partial(self.raw.notify, what))

    def disconnect(self) -> None:
        if self._awaiting_reply:
            self._disconnect_wanted = True
        elif self._raw:
            self._raw.when_idle(functools.partial(self._disconnect, self._raw))
        else:
            self._flush()

    def _disconnect(self, raw: "RawId") -> None:
        if self._iwarp:
            raw.disconnect()  # First, or the QP's error would make the close abrupt.
        self._flush()
        if not self._iwarp and self.owner.qp_type is QpType.RC:
            raw.disconnect()

    # Multicast.

    @functools.cached_property
    def _groups(self) -> "Groups":
        from rdmacm_core.kernel.groups import Groups

        return Groups(self.owner, self._sockaddr)

    def join_multicast(self, group: Address, send_only: bool) -> None:
        self._groups.join(self.raw, group, send_only)

    def leave_multicast(self, group: Address) -> None:
        self._groups.leave(self.raw, group)

    # Closing.

    def close(self) -> None:
        self._dismiss_scout()
        self._let_go()
        if self.device and not self._closing_later:
            self.device.remove_user(self._on_removal)

    def _let_go(self) -> None:
        raw, self._raw = self._raw, None
        if raw and (self._awaiting_reply or raw.busy):
            self._closing_later = True
            raw.close_slowly(self._closed_at_last)
        elif raw:
            raw.close()

    def _closed_at_last(self) -> None:
        self._closing_later = False
        self._release_qp()
        self._flush()
        self.close()

    def _on_removal(self) -> None:
        assert self.device
        self.close()
        self.owner.report(EventType.DEVICE_REMOVAL, detail=f"device {self.device.name} was removed")

    # Events.

    def _on_event(self, event: "CmEvent") -> None:
        type = event.type
        if type in _RESOLUTIONS and self._destination:
            self._on_resolution(type, event.status)
        elif event.child:
            self._on_request(event.child, event.param)
        elif type in _MULTICAST:
            self._groups.on_event(self.raw, self._qp, event)
        elif type is EventType.DEVICE_REMOVAL and self.device:
            self.device.remove()
        elif type is EventType.DISCONNECTED:
            if self._iwarp:
                self._flush()  # After some errors siw leaves the QP as it was.
            detail = "the peer did not answer the disconnect" if event.status else ""
            if event.status == -errno.ECONNRESET:
                detail = "the peer reset the connection"
            self.owner.report(type, event.status, detail=detail)
        elif type in (EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT):
            self.owner.report(type, event.status)
        elif type is EventType.CONNECT_RESPONSE and self._qp:
            self._on_response(self._qp, event.param)
        else:
            self._on_outcome(type, event.status, event.param)

    def _on_request(self, raw: "RawId", param: ConnParam) -> None:
        from rdmacm_core.kernel.claim import port_of

        child = self.transport.create_id(self.owner)
        assert isinstance(child, KernelId)

        def make_child(owner: IdOwner) -> TransportId:
            child.owner = owner
            return child

        accepted = False
        try:
            child._raw, child._request = raw, param
            if port := port_of(self.transport, raw):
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

    def _on_response(self, qp: "KernelQueuePair", param: ConnParam) -> None:
        from rdmacm_core.kernel.channel import FIRMWARE_CALLS

        def work() -> None:
            self._make_ready(raw, qp, param, None)
            raw.establish()

        def done(error: RdmaOSError | None) -> None:
            if self._raw is None:
                return
            if error is None:
                self._on_outcome(EventType.ESTABLISHED, 0, param)
                return
            self._flush()
            self.reject(b"")
            self.owner.report(EventType.CONNECT_ERROR, _status_of(error), detail=str(error))

        raw = self.raw
        raw.in_background(FIRMWARE_CALLS, work, done)

    def _on_outcome(self, type: EventType, status: int, param: ConnParam) -> None:
        self._release_qp()
        if type is EventType.ESTABLISHED and self.device and self._iwarp:
            if self.device.provider.names_depths_as_linux:
                param = param._replace(
                    responder_resources=param.initiator_depth,
                    initiator_depth=param.responder_resources,
                )
            if self._qp:
                self._qp.start_sending()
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


def _reject(raw: "RawId", private_data: bytes) -> None:
    try:
        raw.reject(private_data)
    except RdmaOSError as error:
        if error.errno not in (errno.EINVAL, errno.ECONNRESET, errno.ECONNABORTED):
            raise  # Otherwise the peer has given up already.


def _status_of(error: RdmaOSError) -> int:
    return -(error.errno or errno.EIO)
