"""CmId: librdmacm's calls, checked here and dispatched to whichever transport has the address.

Invariants:
- `service.lock` guards every field. No call waits while it holds the lock.
- `_state` changes only as the tables in `states.py` allow. A call enters its next state before it
  asks the transport, which may report the outcome at once, and goes back if the transport raises.
- An id has one `_binding`, or a `_fanout` if it is bound to a wildcard, or neither; never both.
- A transport holds an id weakly and a channel holds it strongly. So the collector closes a dropped
  id that waits in its own calls, and any other lives as long as its channel.
"""

import dataclasses
import errno
import itertools
import logging
import socket
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar

from rdmacm_core.address import (
    NAME_TIMEOUT,
    Address,
    AddressLike,
    is_name,
    look_up,
    look_up_listening,
    look_up_local,
    source_for,
)
from rdmacm_core.cm import checks
from rdmacm_core.cm.channel import BaseChannel, DirectChannel, HandlerSink, PrivateChannel, Sink
from rdmacm_core.cm.dispatch import Attachment, Binding, Choice, SettingsByName, claim
from rdmacm_core.cm.events import Event
from rdmacm_core.cm.listening import Children, FanOut
from rdmacm_core.cm.states import CALLS, TRANSITIONS, State
from rdmacm_core.errors import (
    DeviceRemoved,
    InvalidArgument,
    InvalidState,
    RdmaError,
    RdmaOSError,
    Timeout,
)
from rdmacm_core.events import (
    ConnParam,
    EventType,
    Notification,
    Option,
    PortSpace,
    checked_private_data,
)
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.waiting import deadline_after, inherited, run_interruptibly
from rdmacm_core.transport.contract import IdOwner, NotMine, TransportId
from rdmacm_core.transport.interfaces import route_source
from rdmacm_core.transport.registry import Fabric, registry
from rdmacm_core.verbs import (
    BufferLike,
    Capabilities,
    CompletionQueue,
    Device,
    ProtectionDomain,
    QpAttr,
    QpInit,
    QpState,
    QpType,
    QueuePair,
    SharedReceiveQueue,
)
from rdmacm_core.verbs.interfaces import Closeable

log = logging.getLogger("rdmacm.cm")

live_ids: "weakref.WeakValueDictionary[int, CmId]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_ADVISORY = (EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT)

C = TypeVar("C", bound=Closeable)


class CmId:
    """One end of an RDMA connection, or a listener: `rdma_cm_id`.

    Events go to `channel`, or to `handler`. With neither, each call waits for its own event and
    raises if that is a failure. `transports`, `backend` and `device` narrow the choice of fabric;
    `settings` maps a transport's name to its settings.
    """

    context: Any = None
    """Yours to use. A child starts with its listener's."""
    event: Event | None = None
    """The last event that a call waited for; on a new child, its request."""
    qp: QueuePair | None = None
    send_cq: CompletionQueue | None = None
    recv_cq: CompletionQueue | None = None

    _state = State.CLOSED  # Until construction has succeeded, there is nothing to close.
    _generation = -1
    _binding: Binding | None = None
    _fanout: FanOut | None = None
    _children: Children
    _siblings: Children | None = None
    _request = ConnParam()
    _ended_because = ""
    _child_qp: Callable[["CmId"], object] | None = None
    _pd: ProtectionDomain | None = None
    _srq: SharedReceiveQueue | None = None

    def __init__(
        self,
        channel: BaseChannel | DirectChannel | None = None,
        *,
        handler: Callable[[Event], object] | None = None,
        port_space: PortSpace = PortSpace.TCP,
        transports: str | Sequence[str] | None = None,
        backend: str | None = None,
        device: str | None = None,
        settings: SettingsByName | None = None,
    ) -> None:
        if channel is not None and handler is not None:
            raise InvalidArgument("give a channel or a handler, not both")
        if port_space not in PortSpace.__members__.values():
            raise InvalidArgument(f"{port_space!r} is not a port space")
        names = [transports] if isinstance(transports, str) else transports
        fabrics = registry.select(names, backend)
        choice = Choice(fabrics, names is not None, PortSpace(port_space), device, settings)
        self._begin(HandlerSink(handler) if handler else channel, choice, {})

    def _begin(self, sink: Sink | None, choice: Choice, options: dict[Option, Any]) -> None:
        self._choice = choice
        self._options = options
        self._owned: list[Closeable] = []
        self._generation = service.generation
        self._number = next(_numbers)
        self._sink = PrivateChannel() if sink is None else sink
        with service.lock:
            self._sink._add(self)
            self._state = State.IDLE
            live_ids[self._number] = self

    @property
    def state(self) -> State:
        return self._state

    @property
    def port_space(self) -> PortSpace:
        return self._choice.port_space

    @property
    def channel(self) -> BaseChannel | DirectChannel | None:
        """None for an id that has a handler or waits in each call."""
        sink = None if self._is_synchronous else self._sink
        return sink if isinstance(sink, BaseChannel | DirectChannel) else None

    @property
    def transport(self) -> str | None:
        """The plugin that claimed the address. None before that, and for a wildcard."""
        return self._binding.fabric.plugin.name if self._binding else None

    @property
    def backend(self) -> str | None:
        return self._binding.fabric.spec.name if self._binding else None

    @property
    def transport_id(self) -> TransportId | None:
        """The plugin's half of this id, for calls that only that plugin has."""
        return self._binding.transport_id if self._binding else None

    @property
    def device(self) -> Device | None:
        return self._binding.transport_id.device if self._binding else None

    @property
    def capabilities(self) -> Capabilities | None:
        if device := self.device:
            return device.capabilities
        return self._binding.fabric.transport.capabilities if self._binding else None

    @property
    def local_address(self) -> Address | None:
        if self._fanout:
            return self._fanout.address
        return self._binding.transport_id.local_address if self._binding else None

    @property
    def peer_address(self) -> Address | None:
        return self._binding.transport_id.peer_address if self._binding else None

    @property
    def attachments(self) -> list[Attachment]:
        """The fabrics that the id is bound on: none, one, or for a wildcard one for each device."""
        with service.lock:
            bindings = self._fanout.endpoints.values() if self._fanout else [self._binding]
            return list(dict.fromkeys(binding.attachment for binding in bindings if binding))

    def bind_addr(self, address: AddressLike) -> None:
        """Take a local address. A wildcard is bound on every transport, all on one port."""
        self._check("bind_addr")
        parsed = self._choice.parse(address)
        local = parsed
        if is_name(parsed):
            local = run_interruptibly(
                lambda: look_up_listening(parsed), NAME_TIMEOUT, f"looking up {parsed.host!r}"
            )[0]
        with service.lock:
            self._check("bind_addr")
            if local.is_wildcard:
                self._fanout = FanOut(self, local)
            else:
                self._binding = claim(self, local, lambda new: new.bind(local))
                self._binding.go_live()
            self._state = State.ADDR_BOUND

    def resolve_addr(
        self, destination: AddressLike, *, source: AddressLike | None = None, timeout: float = 2
    ) -> None:
        """Find the device that leads to a peer: ADDR_RESOLVED or ADDR_ERROR."""
        peer = self._choice.parse(destination)
        deadline_after(timeout)
        if source is not None and self._state is State.IDLE:
            local = self._choice.parse(source)
            if is_name(local):
                local = _look_up_source(local, peer)
            _check_families(local, peer)
            self.bind_addr(local)
        with service.lock:
            self._check("resolve_addr")
            if self.local_address:
                _check_families(self.local_address, peer)
            start = self._resolve_name if is_name(peer) else self._resolve
            self._attempt(State.ADDR_QUERY, start, peer, timeout)
        if self._is_synchronous:
            self._await(f"resolve_addr {peer}", None, EventType.ADDR_RESOLVED)

    def _resolve(self, peer: Address, timeout: float) -> None:
        if peer.is_wildcard:
            peer = Address("127.0.0.1" if peer.family == socket.AF_INET else "::1", peer.port)
        try:
            if self._binding:
                return self._binding.transport_id.resolve_addr(peer, timeout)
            source = None
            if self._fanout:
                source = route_source(peer).with_port(self._fanout.address.port)
                self._fanout.close()
                self._fanout = None

            def ask(new: TransportId) -> None:
                if source:
                    new.bind(source)
                new.resolve_addr(peer, timeout)

            self._binding = claim(self, peer, ask)
            self._binding.go_live()
        except NotMine as refusal:
            self._fail_resolution(refusal.errno, str(refusal))

    def _resolve_name(self, peer: Address, timeout: float) -> None:
        family = self.local_address.family if self.local_address else socket.AF_UNSPEC
        timers: list[Timer] = []

        def expire() -> None:
            timers.clear()
            self._fail_resolution(errno.ETIMEDOUT, f"looking up {peer.host!r} timed out")

        def found(result: Future[list[Address]]) -> None:
            if timers and self._state is State.ADDR_QUERY:
                timers.pop().cancel()
                try:
                    self._resolve(result.result()[0], timeout)
                except RdmaError as error:
                    self._fail_resolution(getattr(error, "errno", errno.EINVAL), str(error))
            elif timers:
                timers.pop().cancel()

        timers.append(service.call_later(timeout, expire))
        service.run_blocking(lambda: look_up(peer, family), found)

    def _fail_resolution(self, code: int | None, detail: str) -> None:
        self._on_report(None, EventType.ADDR_ERROR, -(code or errno.ENODEV), ConnParam(), detail)

    def resolve_route(self, timeout: float = 2) -> None:
        """Find the path: ROUTE_RESOLVED or ROUTE_ERROR."""
        with service.lock:
            transport_id = self._bound("resolve_route")
            if not timeout > 0:
                raise InvalidArgument(f"resolve_route needs a timeout above 0, not {timeout!r}")
            self._attempt(State.ROUTE_QUERY, transport_id.resolve_route, timeout)
        self._await("resolve_route", None, EventType.ROUTE_RESOLVED)

    def listen(self, backlog: int = 0) -> None:
        """Take requests. `backlog` bounds those not yet fetched; 0 means 1024, the most."""
        with service.lock:
            self._check("listen")
            if self._state is State.IDLE:
                self.bind_addr(Address("0.0.0.0"))
            endpoints = self._fanout or self.transport_id
            assert endpoints is not None
            self._children = Children(backlog)
            try:
                self._attempt(State.LISTEN, endpoints.listen, self._children.backlog)
            except BaseException:
                if self._fanout:  # Some of its endpoints may be listening already.
                    self._fanout.close()
                    self._fanout, self._state = None, State.IDLE
                raise

    def get_request(self, timeout: float | None = None) -> "CmId":
        """Wait for a child on a listener with no channel or handler. Its `event` is the request."""
        self._check("get_request")
        event = self._await("get_request", timeout, EventType.CONNECT_REQUEST)
        if event is None:
            raise InvalidState("get_request is for a listener with no channel and no handler")
        event.id.event = event
        if self._child_qp:
            try:
                self._child_qp(event.id)
            except BaseException:
                event.id.close()
                raise
        return event.id

    @property
    def pd(self) -> ProtectionDomain:
        """The domain of the id's QP. Before there is one, a domain that the id makes and owns."""
        with service.lock:
            if self._pd is None:
                self._pd = self._own(self._device_for("pd").alloc_pd())
            return self._pd

    def create_qp(
        self,
        pd: ProtectionDomain | None = None,
        *,
        send_cq: CompletionQueue | None = None,
        recv_cq: CompletionQueue | None = None,
        srq: SharedReceiveQueue | None = None,
        max_send_wr: int = 64,
        max_recv_wr: int = 64,
        max_send_sge: int = 1,
        max_recv_sge: int = 1,
        max_inline_data: int = 0,
    ) -> QueuePair:
        """Give the id a QP, which it takes through its states. What is missing is made."""
        with service.lock:
            device = self._device_for("create_qp")
            if self.qp is not None:
                raise InvalidState("create_qp: the id already has a QP")
            pd = self._checked_pd(pd, device)
            owned = len(self._owned)
            try:
                send_cq = send_cq or self._own(device.create_cq(max(max_send_wr, 1)))
                recv_cq = recv_cq or self._own(device.create_cq(max(max_recv_wr, 256)))
                sizes = max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data
                init = QpInit(send_cq, recv_cq, self._choice.qp_type, *sizes, srq or self._srq)
                self.qp = self._own(self._bound("create_qp").create_qp(pd, init))
            except BaseException:
                while len(self._owned) > owned:
                    self._owned.pop().close()
                raise
            self._pd, self.send_cq, self.recv_cq = pd, send_cq, recv_cq
            return self.qp

    def create_srq(
        self, pd: ProtectionDomain | None = None, *, max_wr: int = 256, max_sge: int = 1
    ) -> SharedReceiveQueue:
        """Make a shared receive queue, which a QP created afterwards uses. The id owns it."""
        with service.lock:
            pd = self._checked_pd(pd, self._device_for("create_srq"))
            self._srq = self._own(pd.create_srq(max_wr, max_sge))
            self._pd = self._pd or pd
            return self._srq

    def private_data_limit(self, call: str) -> int:
        """The most bytes that "connect", "accept" or "reject" carries on this id's fabric."""
        if call not in ("connect", "accept", "reject"):
            raise InvalidArgument(f"{call!r} is not 'connect', 'accept' or 'reject'")
        if (capabilities := self.capabilities) is None:
            raise InvalidState("the limit depends on the fabric: resolve or bind an address first")
        return checks.private_data_limit(capabilities, self._choice.qp_type, call)

    def connect(
        self,
        private_data: BufferLike = b"",
        *,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        retry_count: int = 7,
        rnr_retry_count: int = 7,
        qp_num: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Send a request. Depths default to the device's limit; `qp_num` names a QP of your own.

        `timeout` is for an id that waits in each call; at its end the request is abandoned.
        """
        deadline_after(timeout)
        with service.lock:
            depths = responder_resources, initiator_depth
            param = self._param("connect", private_data, depths, rnr_retry_count, qp_num)
            param = param._replace(retry_count=checks.checked_retries("retry_count", retry_count))
            self._attempt(State.CONNECTING, self._bound("connect").connect, param)
        self._await_handshake("connect", timeout)

    def accept(
        self,
        private_data: BufferLike = b"",
        *,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        rnr_retry_count: int = 7,
        qp_num: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Accept a child's request. Depths default to the request's, within the device's limit."""
        deadline_after(timeout)
        connected = self._choice.qp_type is not QpType.UD
        with service.lock:
            depths = responder_resources, initiator_depth
            param = self._param("accept", private_data, depths, rnr_retry_count, qp_num)
            state = State.ACCEPTING if connected else State.ESTABLISHED
            self._attempt(state, self._bound("accept").accept, param)
            if self._siblings:
                self._siblings.accept(self)
        if connected:
            self._await_handshake("accept", timeout)

    def reject(self, private_data: BufferLike = b"") -> None:
        """Refuse a request or a response, or abandon our own request. No event follows."""
        with service.lock:
            self._bound("reject").reject(self._private_data("reject", private_data))
            self._state, self._ended_because = State.FAILED, "it was rejected from this side"

    def establish(self) -> None:
        """Finish the handshake after CONNECT_RESPONSE, once your own QP is in RTS."""
        with service.lock:
            self._attempt(State.ESTABLISHED, self._bound("establish").establish)

    def notify(self, what: Notification) -> None:
        """Pass on an event of your own QP, such as data that arrived before ESTABLISHED."""
        with service.lock:
            transport_id = self._bound("notify")
            if what == Notification.COMM_EST and self._state is State.ESTABLISHED:
                raise InvalidState("notify: the connection is already established", errno.EISCONN)
            transport_id.notify(Notification(what))

    def disconnect(self, timeout: float | None = None) -> None:
        """Flush the QP and tell the peer. Both sides get DISCONNECTED."""
        with service.lock:
            transport_id = self._bound("disconnect")
            ending = self._state is State.ESTABLISHED and self._choice.qp_type is not QpType.UD
            unheard = any(
                e.type is EventType.DISCONNECTED for e in self._sink._events if e.id is self
            )
            self._attempt(State.DISCONNECTING if ending else self._state, transport_id.disconnect)
        if ending or unheard:
            self._await("disconnect", timeout, EventType.DISCONNECTED, EventType.REJECTED)

    def init_qp_attr(self, state: QpState) -> QpAttr:
        """The attributes that take a QP of your own to INIT, RTR or RTS."""
        with service.lock:
            transport_id = self._bound("init_qp_attr")
            if state not in (QpState.INIT, QpState.RTR, QpState.RTS):
                raise InvalidArgument(f"init_qp_attr takes INIT, RTR or RTS, not {state!r}")
            attr = transport_id.init_qp_attr(QpState(state))
            return dataclasses.replace(attr, qp_state=QpState(state))

    def join_multicast(
        self, group: AddressLike, *, send_only: bool = False, timeout: float | None = None
    ) -> None:
        """Join a group, with the id's QP if it has one: MULTICAST_JOIN or MULTICAST_ERROR."""
        address = self._choice.parse(group).with_port(0)
        with service.lock:
            transport_id = self._bound("join_multicast")
            self._device_for("join_multicast").capabilities.require(
                "multicast", str(self.transport)
            )
            if self._choice.qp_type is not QpType.UD:
                raise InvalidArgument("multicast needs an id in the UDP or IPOIB port space")
            transport_id.join_multicast(address, send_only)
        self._await(f"join_multicast {address.host}", timeout, EventType.MULTICAST_JOIN)

    def leave_multicast(self, group: AddressLike) -> None:
        address = self._choice.parse(group).with_port(0)
        with service.lock:
            self._check("leave_multicast")
            if self.transport_id is None:
                raise RdmaOSError(f"the id has not joined {address.host}", errno.EADDRNOTAVAIL)
            self.transport_id.leave_multicast(address)

    def set_option(self, option: Option, value: Any) -> None:
        with service.lock:
            self._check("set_option")
            value = checks.checked_option(option, value, self._state, self._choice.qp_type)
            if option is Option.ACK_TIMEOUT and self.capabilities:
                self.capabilities.require("ack_timeout", str(self.transport))
            before = dict(self._options)
            self._options[option] = value
            try:
                self._apply_option(option, value)
            except BaseException:
                self._options.clear()
                self._options.update(before)
                raise
        if option is Option.IB_PATH:
            self._await("set_option IB_PATH", None, EventType.ROUTE_RESOLVED)

    def _apply_option(self, option: Option, value: Any) -> None:
        if self._fanout and option is Option.AFONLY:
            # It decides which addresses the wildcard stands for, so bind them again.
            self._fanout.close()
            self._fanout = FanOut(self, self._fanout.address)
        elif self._fanout:
            for endpoint in self._fanout.endpoints.values():
                endpoint.transport_id.set_option(option, value)
        elif self.transport_id:
            state = State.ROUTE_QUERY if option is Option.IB_PATH else self._state
            self._attempt(state, self.transport_id.set_option, option, value)

    def migrate(self, channel: BaseChannel | DirectChannel | None) -> None:
        """Move to another channel, or with None to waiting in each call. Queued events follow."""
        with service.lock:
            self._check("migrate")
            if channel is None and self._is_synchronous:
                raise InvalidState("migrate: the id already waits in each call")
            if channel is not self._sink:
                self._move_to(channel or PrivateChannel())

    def _move_to(self, sink: Sink) -> None:
        sink._add(self)
        old, self._sink = self._sink, sink
        for event in old._remove(self):
            sink._put(event)
            if event.id is not self:
                event.id._move_to(PrivateChannel() if self._is_synchronous else sink)

    def close(self) -> None:
        """Destroy the id, its QP and what it made for that. Safe in any state, and never waits.

        A listener rejects the children that are not yet accepted; the accepted ones live on.
        """
        if self._generation != service.generation:
            return
        with service.lock:
            state, self._state = self._state, State.CLOSED
            if state is State.CLOSED:
                return
            live_ids.pop(self._number, None)
            if self._siblings:
                self._siblings.forget(self)
            self._sink._remove(self)
            if hasattr(self, "_children"):
                self._turn_away_children()
            try:
                for endpoint in (self._fanout, self._binding):
                    if endpoint:
                        endpoint.close()
            finally:
                while self._owned:
                    self._owned.pop().close()

    def _turn_away_children(self) -> None:
        for child in list(self._children.undelivered):
            child.close()
        for child in list(self._children.pending):
            if child.state is State.REQUEST_PENDING:
                try:
                    child.reject()
                except OSError as error:
                    log.debug("cannot reject %r: %s", child, error)
                child._ended_because = "its listener was closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self, closed: State = State.CLOSED, service: Any = service) -> None:
        if self._state is not closed and self._generation == service.generation:
            service.call_soon(self.close)

    def __repr__(self) -> str:
        if not hasattr(self, "_choice"):
            return "<CmId CLOSED>"
        fabric = self._binding.fabric if self._binding else None
        parts = (self._state.name, fabric, self.local_address, self.peer_address)
        return f"<CmId {' '.join(str(part) for part in parts if part)}>"

    # What the transport says, through the id's `Binding`.

    def _on_report(
        self,
        source: Binding | None,
        type: EventType,
        status: int,
        param: ConnParam,
        detail: str = "",
        refused: bool = False,
        group: Address | None = None,
    ) -> None:
        if source and self._fanout:
            if type is EventType.DEVICE_REMOVAL:
                self._fanout.drop(source)
            return
        before = self._state
        after = TRANSITIONS[before].get(type)
        if after is None:
            log.debug("%r drops %s", self, type.name)
            return
        self._state = State.IDLE if after is State.ADDR_BOUND and not self._binding else after
        event = Event(type, self, status, param, detail, refused, None, group)
        if after is State.FAILED:
            self._ended_because = event.cause
            if before is State.REQUEST_PENDING and not self._sink.hears_lapsed_requests:
                return
        self._sink._put(event)

    def _on_offer(
        self, fabric: Fabric, make_child: Callable[[IdOwner], TransportId], param: ConnParam
    ) -> bool:
        if self._state is not State.LISTEN or self._children.full:
            return False
        child = object.__new__(type(self))
        child._begin(None if self._is_synchronous else self._sink, self._choice, {**self._options})
        binding = Binding(child, fabric)
        try:
            binding.transport_id = make_child(binding)
        except BaseException:
            child.close()
            raise
        child._binding, child._siblings, child._request = binding, self._children, param
        child._state, child.context = State.REQUEST_PENDING, self.context
        self._children.arrived(child)
        self._sink._put(Event(EventType.CONNECT_REQUEST, child, 0, param, listen_id=self))
        binding.go_live()
        return True

    # What the calls share.

    @property
    def _is_synchronous(self) -> bool:
        return isinstance(self._sink, PrivateChannel)

    def _check(self, call: str) -> None:
        """Raise Linux's errno unless the state allows the call."""
        if self._generation != service.generation:
            raise inherited("CmId")
        if self._state not in CALLS[call]:
            if self._state is State.DEVICE_REMOVAL:
                raise DeviceRemoved(f"{call}: the device was removed; close the id", errno.ENXIO)
            why = f" ({self._ended_because})" if self._ended_because else ""
            allowed = " or ".join(sorted(state.name for state in CALLS[call]))
            needs = f"; it needs {allowed}" if len(CALLS[call]) < 5 else ""
            raise InvalidState(f"{call} is not allowed in state {self._state.name}{why}{needs}")

    def _bound(self, call: str) -> TransportId:
        """Check the state, and return the transport's half of an id that has a device."""
        self._check(call)
        if not self._binding or not self._binding.transport_id.device:
            raise InvalidState(
                f"{call} needs a device: resolve an address first, or bind a specific one"
            )
        return self._binding.transport_id

    def _attempt(self, state: State, call: Callable[..., object], *arguments: object) -> None:
        """Enter a state before the call, since that may report at once; go back if it fails."""
        before, self._state = self._state, state
        try:
            call(*arguments)
        except BaseException:
            if self._state is state:
                self._state = before
            raise

    def _await(self, call: str, timeout: float | None, *successes: EventType) -> Event | None:
        """In synchronous mode, wait for the outcome of a call, and raise unless it is a success."""
        if not isinstance(channel := self._sink, PrivateChannel):
            return None
        deadline = deadline_after(timeout)
        while True:
            try:
                event = channel._get(timeout, deadline)
            except Timeout:
                raise Timeout(f"{self._step(call)}: no answer within {timeout:g} s") from None
            except InvalidState:
                raise InvalidState(f"{call}: the id was closed or migrated meanwhile") from None
            if event.type in _ADVISORY:
                continue
            if event.listen_id is None:
                self.event = event
            if event.type not in successes:
                raise event.to_error(self._step(call))
            return event

    def _step(self, call: str) -> str:
        fabric = f" on {self._binding.fabric}" if self._binding else ""
        source = f" from {self.local_address}" if self.local_address else ""
        return f"{call}{fabric}{source}" + (f" to {self.peer_address}" if self.peer_address else "")

    def _own(self, resource: C) -> C:
        self._owned.append(resource)
        return resource

    def _device_for(self, call: str) -> Device:
        device = self._bound(call).device
        assert device is not None
        return device

    def _checked_pd(self, pd: ProtectionDomain | None, device: Device) -> ProtectionDomain:
        if pd is not None and pd.device is not device:
            raise InvalidArgument(f"the domain is on device {pd.device.name}, not {device.name}")
        return pd or self.pd

    def _private_data(self, call: str, data: BufferLike) -> bytes:
        assert self._binding is not None
        limit = self.private_data_limit(call)
        return checked_private_data(data, limit, call, self._binding.fabric)

    def _param(
        self,
        call: str,
        data: BufferLike,
        depths: tuple[int | None, int | None],
        rnr_retry_count: int,
        qp_num: int | None,
    ) -> ConnParam:
        device = self._device_for(call)
        data = self._private_data(call, data)
        if self.qp is not None:
            qp_num = self.qp.qp_num
        elif self._choice.qp_type is not QpType.UD or (call == "accept" and qp_num is None):
            if qp_num is None:
                raise InvalidState(f"{call} needs a QP: call create_qp, or pass qp_num")
            device.capabilities.require("external_qp", device.name)
        limit = device.capabilities.max_read_depth
        asked = self._request[1:3] if call == "accept" else (limit, limit)
        return ConnParam(
            data,
            checks.checked_depth("responder_resources", depths[0], asked[0], limit),
            checks.checked_depth("initiator_depth", depths[1], asked[1], limit),
            rnr_retry_count=checks.checked_retries("rnr_retry_count", rnr_retry_count),
            srq=self.qp is not None and self.qp.init.srq is not None,
            qp_num=qp_num or 0,
        )

    def _await_handshake(self, call: str, timeout: float | None) -> None:
        try:
            self._await(call, timeout, EventType.ESTABLISHED, EventType.CONNECT_RESPONSE)
        except (Timeout, KeyboardInterrupt):
            with service.lock:
                if self._state in (State.CONNECTING, State.ACCEPTING):
                    self.reject()
            raise


def _look_up_source(name: Address, peer: Address) -> Address:
    def choose() -> Address:
        sources, peers = look_up_local(name), [peer]
        if is_name(peer) and len(sources) > 1:
            with suppress(RdmaError):  # An ADDR_ERROR will say so.
                peers = look_up(peer)
        return source_for(peers, sources)

    return run_interruptibly(choose, NAME_TIMEOUT, f"looking up {name.host!r}")


def _check_families(local: Address, peer: Address) -> None:
    if socket.AF_UNSPEC not in (local.family, peer.family) and local.family != peer.family:
        raise InvalidArgument(f"source {local.host} and destination {peer.host} differ in family")
