"""CmId: librdmacm's calls, checked here and dispatched to whichever transport has the address.

A CmId puts each call's steps in order, and turns what a transport reports into events. Its state is
in parts that know nothing of it:

- `Lifecycle` has the state, which changes only as the tables in `states.py` allow.
- `Bindings` has the transports' halves of the id, and its options.
- `Queues` has the QP, and what was made for it.
- A `Sink` has the events that are not yet fetched.

Invariants:
- `service.lock` guards the id and its parts. No call waits while it holds the lock, and a signal
  handler can break into a call only while it waits.
- A call enters its next state before it asks the transport, which may report the outcome at once,
  and goes back if the transport raises.
- A transport holds an id weakly and a channel holds it strongly. So the collector closes a dropped
  id that waits in its own calls, and any other lives as long as its channel.
"""

import dataclasses
import errno
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from rdmacm_core.address import NAME_TIMEOUT, Address, AddressLike, is_name, look_up_listening
from rdmacm_core.cm import checks
from rdmacm_core.cm.bindings import Bindings
from rdmacm_core.cm.choice import Choice, SettingsByName
from rdmacm_core.cm.dispatch import Attachment, Binding, Report, Upcalls
from rdmacm_core.cm.event import EventOf
from rdmacm_core.cm.queues import Queues
from rdmacm_core.cm.resolution import Resolution, look_up_source
from rdmacm_core.cm.sinks import Channel, HandlerSink, PrivateSink, Sink, sink_of
from rdmacm_core.cm.states import Lifecycle, State
from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Timeout
from rdmacm_core.events import (
    ConnParam,
    Ece,
    EventType,
    Notification,
    Option,
    PortSpace,
    checked_private_data,
)
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after, run_interruptibly
from rdmacm_core.transport.contract import IdOwner, TransportId
from rdmacm_core.transport.registry import Fabric, registry
from rdmacm_core.verbs import (
    BufferLike,
    Capabilities,
    CompletionQueue,
    Device,
    ProtectionDomain,
    QpAttr,
    QpState,
    QpType,
    QueuePair,
    SharedReceiveQueue,
)

log = logging.getLogger("rdmacm.cm")

MAX_BACKLOG = 1024
"""Linux's ceiling, which also stands in for a backlog of zero."""

_ADVISORY = (EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT)
_PORT_SPACES = {space: space for space in PortSpace}
_numbers = itertools.count()
_live: dict[int, "weakref.ref[CmId]"] = {}
os.register_at_fork(after_in_child=_live.clear)


def live_ids() -> list[tuple[int, "CmId"]]:
    """This process's open ids with their numbers, oldest first. Call it with the service lock."""
    return [(number, cm_id) for number, weak in list(_live.items()) if (cm_id := weak())]


class Event(EventOf["CmId"]):
    """A plain value: there is nothing to acknowledge."""

    __slots__ = ()


class CmId:
    """One end of an RDMA connection, or a listener: `rdma_cm_id`.

    Events go to `channel`, or to `handler`. With neither, each call waits for its own event and
    raises if that is a failure. `transports`, `backend` and `device` narrow the choice of fabric;
    `settings` maps a transport's name to its settings.

    Any thread may make any call. One that does not fit the id's state raises `InvalidState`, a bad
    argument raises `InvalidArgument`, and what the fabric cannot do raises `Unsupported`.
    """

    context: Any = None
    """Yours to use. A child starts with its listener's."""
    event: Event | None = None
    """The last event that a call waited for; on a new child, its request."""

    _backlog = 0
    """Above 0 once the id has listened."""
    _listener_number: int | None = None
    _request: ConnParam | None = None
    """These two are a child's."""

    def __init__(
        self,
        channel: Channel[Event] | None = None,
        *,
        handler: Callable[[Event], object] | None = None,
        port_space: PortSpace = PortSpace.TCP,
        transports: str | Sequence[str] | None = None,
        backend: str | None = None,
        device: str | None = None,
        settings: SettingsByName | None = None,
    ) -> None:
        if handler is not None and channel is not None:
            raise InvalidArgument("give a channel or a handler, not both")
        if port_space not in _PORT_SPACES:
            raise InvalidArgument(f"{port_space!r} is not a port space")
        names = (transports,) if isinstance(transports, str) else transports
        fabrics = registry.select(names, backend)
        choice = Choice(fabrics, names is not None, _PORT_SPACES[port_space], device, settings)
        with service.lock:
            self._begin(
                choice, {}, channel, HandlerSink(handler) if handler else _sink_for(channel)
            )

    def _begin(
        self,
        choice: Choice,
        options: dict[Option, Any],
        channel: Channel[Event] | None,
        sink: Sink[Event],
    ) -> None:
        sink.add(self)
        self._choice, self._channel, self._sink = choice, channel, sink
        self._number = next(_numbers)
        weak = _live[self._number] = weakref.ref(self)
        upcalls = Upcalls(partial(_report_to, weak), partial(_offer_to, weak))
        self._bindings = Bindings(choice, options, upcalls)
        self._life = Lifecycle()
        self._queues = Queues(self._life)

    @property
    def state(self) -> State:
        """Where the id is now, which may be ahead of the events that you have fetched."""
        return self._life.state

    @property
    def port_space(self) -> PortSpace:
        """The port space that the id, or its listener, was made with."""
        return self._choice.port_space

    @property
    def channel(self) -> Channel[Event] | None:
        """Where the id's events go. None for an id that has a handler or waits in each call."""
        return self._channel

    @property
    def transport(self) -> str | None:
        """The plugin that claimed the address. None before that, and for a wildcard."""
        binding = self._bindings.claimed
        return binding.fabric.plugin.name if binding else None

    @property
    def backend(self) -> str | None:
        """Which of the transport's backends has the id, "kernel" or "soft". None if neither."""
        binding = self._bindings.claimed
        return binding.fabric.spec.name if binding else None

    @property
    def transport_id(self) -> TransportId | None:
        """The plugin's half of this id, for calls that only that plugin has."""
        binding = self._bindings.claimed
        return binding.transport_id if binding else None

    @property
    def device(self) -> Device | None:
        """The device, once a specific address is bound or a peer's is resolved."""
        binding = self._bindings.claimed
        return binding.transport_id.device if binding else None

    @property
    def capabilities(self) -> Capabilities | None:
        """What the device can do, or with none the backend. None with no `transport` either."""
        if binding := self._bindings.claimed:
            return (binding.transport_id.device or binding.fabric.transport).capabilities
        return None

    @property
    def local_address(self) -> Address | None:
        """This end's address. On iWARP an unbound client's port is 0 until it connects."""
        return self._bindings.local_address

    @property
    def peer_address(self) -> Address | None:
        """The other end's address, from ADDR_RESOLVED or the request on."""
        binding = self._bindings.claimed
        return binding.transport_id.peer_address if binding else None

    @property
    def attachments(self) -> list[Attachment]:
        """The fabrics that the id is bound on: none, one, or for a wildcard one for each device."""
        with service.lock:
            return self._bindings.attachments

    # Addresses.

    @signals.deferring
    def bind_addr(self, address: AddressLike) -> None:
        """Take a local address, with a free port in place of 0. A name is looked up first.

        A wildcard is bound on every transport, all on one port. Raises `RdmaOSError` with Linux's
        errno if the port is taken or no fabric has the address.
        """
        self._life.check("bind_addr")
        if is_name(local := self._choice.parse(address)):
            find = partial(look_up_listening, local)
            local = run_interruptibly(find, NAME_TIMEOUT, f"looking up {local.host!r}")[0]
        service.run_patiently(partial(self._bind, local))

    def _bind(self, local: Address) -> None:
        self._life.check("bind_addr")
        self._bindings.bind(local)
        self._life.enter(State.ADDR_BOUND)

    def resolve_addr(
        self, destination: AddressLike, *, source: AddressLike | None = None, timeout: float = 2
    ) -> None:
        """Find the device that leads to a peer: ADDR_RESOLVED or ADDR_ERROR.

        An id that is not bound takes `source`, or else the address that the route picks.
        """
        peer, local = self._choice.parse(destination), None
        deadline_after(timeout)
        if source is not None and self.state is State.IDLE:
            if is_name(local := self._choice.parse(source)):
                local = look_up_source(local, peer)
            checks.check_families(local, peer)
        with service.lock:
            self._life.check("resolve_addr")
            if local:
                try:
                    self._bind(local)
                except RdmaOSError as error:
                    if error.errno != errno.EBUSY:  # Or else the resolution keeps trying.
                        raise
            if bound := self._bindings.local_address:
                checks.check_families(bound, peer)
            resolution = Resolution(self._bindings, self._life, bound or local, timeout)
            self._life.attempt(State.ADDR_QUERY, resolution.start, peer)
        if self._synchronous:
            self._await(f"resolve_addr {peer}", None, EventType.ADDR_RESOLVED)

    def resolve_route(self, timeout: float = 2) -> None:
        """Find the path to the resolved address: ROUTE_RESOLVED or ROUTE_ERROR."""
        with service.lock:
            transport_id = self._bound("resolve_route").transport_id
            if not timeout > 0:
                raise InvalidArgument(f"resolve_route needs a timeout above 0, not {timeout!r}")
            self._life.attempt(State.ROUTE_QUERY, transport_id.resolve_route, timeout)
        if self._synchronous:
            self._await("resolve_route", None, EventType.ROUTE_RESOLVED)

    # Listening.

    def listen(self, backlog: int = 0) -> None:
        """Take requests, each as a CONNECT_REQUEST. An id that is not bound takes any port.

        `backlog` bounds the requests that are not yet fetched; 0 means 1024, the most.
        """
        service.run_patiently(partial(self._listen, backlog))

    def _listen(self, backlog: int) -> None:
        self._life.check("listen")
        if not self._bindings.is_bound:
            self._bindings.bind(Address("0.0.0.0"))
            self._life.enter(State.ADDR_BOUND)
        self._backlog = backlog if 0 < backlog < MAX_BACKLOG else MAX_BACKLOG
        try:
            self._life.attempt(State.LISTEN, self._bindings.listen, self._backlog)
        finally:
            self._idle_if_unbound()

    @signals.deferring
    def get_request(self, timeout: float | None = None) -> "CmId":
        """Wait for a child, on a listener with no channel or handler, or raise `Timeout`.

        The child's `event` is its request.
        """
        self._life.check("get_request")
        if not self._synchronous:
            raise InvalidState("get_request is for a listener with no channel and no handler")
        event = self._await("get_request", timeout, EventType.CONNECT_REQUEST)
        event.id.event = event
        return event.id

    # Queues.

    @property
    def qp(self) -> QueuePair | None:
        """The QP that `create_qp` made, with its queues in `send_cq` and `recv_cq`."""
        return self._queues.qp

    @property
    def send_cq(self) -> CompletionQueue | None:
        """Where the sends of the id's QP complete, once it has one."""
        return self._queues.send_cq

    @property
    def recv_cq(self) -> CompletionQueue | None:
        """Where its receives complete."""
        return self._queues.recv_cq

    @property
    def pd(self) -> ProtectionDomain:
        """The domain of the id's QP. Before there is one, a domain that the id makes and owns."""
        with service.lock:
            return self._queues.pd or self._queues.own_pd(self._device_for("pd"))

    @signals.deferring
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
        qp_type: QpType | None = None,
    ) -> QueuePair:
        """Give the id a QP, which it takes through its states, and return it.

        A domain or queue that you leave out is made, and closed with the id. `qp_type` is UD in a
        datagram port space. Otherwise it is RC, or UC if both ends choose that.
        """
        sizes = max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data
        with service.lock:
            transport_id = self._bound("create_qp").transport_id
            assert transport_id.device is not None
            qp_type = checks.checked_qp_type(qp_type, self._choice.datagrams, transport_id.device)
        return self._queues.create_qp(transport_id, pd, send_cq, recv_cq, srq, qp_type, sizes)

    def create_srq(
        self, pd: ProtectionDomain | None = None, *, max_wr: int = 256, max_sge: int = 1
    ) -> SharedReceiveQueue:
        """Make a shared receive queue, which a QP created afterwards uses. The id owns it."""
        with service.lock:
            return self._queues.create_srq(self._device_for("create_srq"), pd, max_wr, max_sge)

    # The handshake.

    def private_data_limit(self, call: str) -> int:
        """The most bytes that "connect", "accept" or "reject" carries on this id's fabric."""
        if call not in ("connect", "accept", "reject"):
            raise InvalidArgument(f"{call!r} is not 'connect', 'accept' or 'reject'")
        if (capabilities := self.capabilities) is None:
            raise InvalidState("the limit depends on the fabric: resolve or bind an address first")
        return checks.private_data_limit(capabilities, self._choice.datagrams, call)

    def connect(
        self,
        private_data: BufferLike = b"",
        *,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        retry_count: int = 7,
        rnr_retry_count: int = 7,
        qp_num: int | None = None,
        ece: Ece | None = None,
        timeout: float | None = None,
    ) -> None:
        """Send a request: ESTABLISHED, REJECTED, UNREACHABLE or CONNECT_ERROR.

        The depths default to the device's limit. `qp_num` names a QP of your own, for which `ece`
        may offer options; success is then CONNECT_RESPONSE. `timeout` is for an id that waits in
        each call. If that wait times out or is interrupted, the request is abandoned.
        """
        with service.lock:
            binding = self._bound("connect")
            deadline_after(timeout)
            param = checks.checked_param(
                "connect",
                binding,
                self._queues.qp,
                None,
                private_data=private_data,
                responder_resources=responder_resources,
                initiator_depth=initiator_depth,
                retry_count=retry_count,
                rnr_retry_count=rnr_retry_count,
                qp_num=qp_num,
                ece=ece,
            )
            self._life.attempt(State.CONNECTING, binding.transport_id.connect, param)
        if self._synchronous:
            self._await_handshake("connect", timeout)

    def accept(
        self,
        private_data: BufferLike = b"",
        *,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        rnr_retry_count: int = 7,
        qp_num: int | None = None,
        ece: Ece | None = None,
        timeout: float | None = None,
    ) -> None:
        """Accept a child's request: ESTABLISHED or a failure, or for datagrams no event.

        The depths default to the request's, within the device's limit. The other arguments are as
        in `connect`.
        """
        with service.lock:
            binding = self._bound("accept")
            deadline_after(timeout)
            param = checks.checked_param(
                "accept",
                binding,
                self._queues.qp,
                self._request,
                private_data=private_data,
                responder_resources=responder_resources,
                initiator_depth=initiator_depth,
                retry_count=0,
                rnr_retry_count=rnr_retry_count,
                qp_num=qp_num,
                ece=ece,
            )
            state = State.ESTABLISHED if self._choice.datagrams else State.ACCEPTING
            self._life.attempt(state, binding.transport_id.accept, param)
        if self._synchronous and not self._choice.datagrams:
            self._await_handshake("accept", timeout)

    @signals.deferring
    def _await_handshake(self, call: str, timeout: float | None) -> None:
        try:
            self._await(call, timeout, EventType.ESTABLISHED, EventType.CONNECT_RESPONSE)
        except BaseException:
            with service.lock:
                if self._synchronous and self.state in (State.CONNECTING, State.ACCEPTING):
                    self.reject()
            raise

    def reject(self, private_data: BufferLike = b"") -> None:
        """Refuse a request or a response, or abandon our own request. No event follows."""
        with service.lock:
            binding, room = self._bound("reject"), self.private_data_limit("reject")
            data = checked_private_data(private_data, room, "reject", binding.fabric)
            binding.transport_id.reject(data)
            self._life.fail("it was rejected from this side")

    def establish(self) -> None:
        """Finish the handshake after CONNECT_RESPONSE, once your own QP is in RTS."""
        with service.lock:
            self._life.attempt(State.ESTABLISHED, self._bound("establish").transport_id.establish)

    def notify(self, what: Notification) -> None:
        """Pass on an event of your own QP, such as data that arrived before ESTABLISHED."""
        with service.lock:
            transport_id = self._bound("notify").transport_id
            if what == Notification.COMM_EST and self.state is State.ESTABLISHED:
                raise InvalidState("notify: the connection is already established", errno.EISCONN)
            transport_id.notify(Notification(what))

    def disconnect(self, timeout: float | None = None) -> None:
        """Flush the QP and tell the peer. Both sides get DISCONNECTED. A second call is harmless.

        `timeout` is for an id that waits in each call.
        """
        with service.lock:
            transport_id = self._bound("disconnect").transport_id
            ending = self.state is State.ESTABLISHED and not self._choice.datagrams
            waits = self._synchronous and (
                ending or any(e.type is EventType.DISCONNECTED for e in self._sink.events)
            )
            self._life.attempt(
                State.DISCONNECTING if ending else self.state, transport_id.disconnect
            )
        if waits:
            self._await("disconnect", timeout, EventType.DISCONNECTED, EventType.REJECTED)

    def init_qp_attr(self, state: QpState) -> QpAttr:
        """The attributes that take a QP of your own to INIT, RTR or RTS."""
        with service.lock:
            transport_id = self._bound("init_qp_attr").transport_id
            if state not in (QpState.INIT, QpState.RTR, QpState.RTS):
                raise InvalidArgument(f"init_qp_attr takes INIT, RTR or RTS, not {state!r}")
            attr = transport_id.init_qp_attr(QpState(state))
            return dataclasses.replace(attr, qp_state=QpState(state))

    # Multicast, options and events.

    def join_multicast(
        self, group: AddressLike, *, send_only: bool = False, timeout: float | None = None
    ) -> None:
        """Join a group, with the id's QP if it has one: MULTICAST_JOIN or MULTICAST_ERROR."""
        address = self._choice.parse(group).with_port(0)
        with service.lock:
            transport_id = self._bound("join_multicast").transport_id
            self._device_for("join_multicast").capabilities.require(
                "multicast", str(self.transport)
            )
            if not self._choice.datagrams:
                raise InvalidArgument("multicast needs an id in the UDP or IPOIB port space")
            transport_id.join_multicast(address, send_only)
        if self._synchronous:
            self._await(f"join_multicast {address.host}", timeout, EventType.MULTICAST_JOIN)

    def leave_multicast(self, group: AddressLike) -> None:
        """Leave a group. Raises `RdmaOSError` with EADDRNOTAVAIL if the id has not joined it."""
        address = self._choice.parse(group).with_port(0)
        with service.lock:
            self._life.check("leave_multicast")
            if self.transport_id is None:
                raise RdmaOSError(f"the id has not joined {address.host}", errno.EADDRNOTAVAIL)
            self.transport_id.leave_multicast(address)

    def set_option(self, option: Option, value: Any) -> None:
        """Set an `Option`. A listener's children start with its options."""
        with service.lock:
            self._life.check("set_option")
            value = checks.checked_option(option, value, self.state, self._choice.qp_type)
            if option is Option.ACK_TIMEOUT and self.capabilities:
                self.capabilities.require("ack_timeout", str(self.transport))
            state = State.ROUTE_QUERY if option is Option.IB_PATH else self.state
            self._life.attempt(state, self._bindings.set_option, option, value)
        if option is Option.IB_PATH and self._synchronous:
            self._await("set_option IB_PATH", None, EventType.ROUTE_RESOLVED)

    def migrate(self, channel: Channel[Event] | None) -> None:
        """Move to another channel, or with None to waiting in each call. Queued events follow."""
        with service.lock:
            self._life.check("migrate")
            if channel is None and self._synchronous:
                raise InvalidState("migrate: the id already waits in each call")
            if channel is None or channel is not self._channel:
                self._move_to(channel)

    def _move_to(self, channel: Channel[Event] | None) -> None:
        sink = _sink_for(channel)
        sink.add(self)
        queued = self._sink.remove(self)
        self._channel, self._sink = channel, sink
        for event in queued:
            sink.put(event)
            if event.id is not self:
                event.id._move_to(channel)

    def write_event(self, status: int = 0, arg: int = 0) -> None:
        """Put a USER event with this `status` and `arg` behind the id's other events.

        It wakes whoever reads the channel, and changes nothing else: `rdma_write_cm_event`.
        """
        with service.lock:
            self._life.check("write_event")
            if self._synchronous:
                raise InvalidState("write_event is for an id that has a channel or a handler")
            self._sink.put(Event(EventType.USER, self, status, arg=arg))

    # The end.

    def close(self) -> None:
        """Destroy the id, its QP and what it made for that. Safe in any state, and never waits.

        A listener rejects the children that are not yet accepted; the accepted ones live on.
        """
        if self._life.generation != service.generation:
            return
        with service.lock:
            if self._life.state is State.CLOSED:
                return
            self._life.enter(State.CLOSED)
            del _live[self._number]
            queued = self._sink.remove(self)
            if self._backlog:
                self._turn_away_children(queued)
            try:
                self._bindings.close()
            finally:
                self._queues.close()

    def _turn_away_children(self, queued: Sequence[Event]) -> None:
        for unfetched in queued:
            if unfetched.listen_id is self:
                unfetched.id.close()
        for _, child in live_ids():
            if child._listener_number == self._number and child.state is State.REQUEST_PENDING:
                try:
                    child.reject()
                except OSError as error:
                    log.debug("cannot reject %r: %s", child, error)
                child._life.fail("its listener was closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self, closed: State = State.CLOSED, service: Any = service) -> None:
        life = vars(self).get("_life")  # An id whose construction failed has none.
        if life and life.state is not closed and life.generation == service.generation:
            service.call_soon(self.close)

    def __repr__(self) -> str:
        if "_life" not in vars(self):
            return "<CmId CLOSED>"
        fabric = self._bindings.claimed and self._bindings.claimed.fabric
        parts = (self.state.name, fabric, self.local_address, self.peer_address)
        return f"<CmId {' '.join(str(part) for part in parts if part)}>"

    # What the transports say.

    def _on_report(self, report: Report) -> None:
        type, status, param, detail, refused, group = report
        before = self._life.state
        if not self._life.follow(type):
            return log.debug("%r drops %s", self, type.name)
        event = Event(type, self, status, param, detail, refused, None, group)
        if type is EventType.ADDR_ERROR:
            self._idle_if_unbound()
        if self._life.state is State.FAILED and before is not State.FAILED:
            self._life.fail(event.cause)
            if before is State.REQUEST_PENDING and not self._sink.hears_lapsed_requests:
                return
        self._sink.put(event)

    def _on_offer(
        self, fabric: Fabric, make_child: Callable[[IdOwner], TransportId], param: ConnParam
    ) -> bool:
        if self.state is not State.LISTEN or self._sink.queued_requests(self) >= self._backlog:
            return False
        child = object.__new__(type(self))
        sink = _sink_for(None) if self._synchronous else self._sink
        child._begin(self._choice, dict(self._bindings.options), self._channel, sink)
        try:
            binding = child._bindings.adopt(fabric, make_child)
        except BaseException:
            child.close()
            raise
        child._listener_number, child._request, child.context = self._number, param, self.context
        child._life.enter(State.REQUEST_PENDING)
        self._sink.put(Event(EventType.CONNECT_REQUEST, child, 0, param, listen_id=self))
        binding.go_live()
        return True

    # What the calls share.

    @property
    def _synchronous(self) -> bool:
        """Whether each call waits for its own event."""
        return type(self._sink) is PrivateSink

    def _bound(self, call: str) -> Binding:
        """Check the state, and return the binding of an id that has a device."""
        self._life.check(call)
        if (binding := self._bindings.claimed) and binding.transport_id.device:
            return binding
        raise InvalidState(
            f"{call} needs a device: resolve an address first, or bind a specific one"
        )

    def _device_for(self, call: str) -> Device:
        device = self._bound(call).transport_id.device
        assert device is not None
        return device

    def _idle_if_unbound(self) -> None:
        """A failure that cost the id its wildcard, or never got it an address, leaves it IDLE."""
        if self.state is State.ADDR_BOUND and not self._bindings.is_bound:
            self._life.enter(State.IDLE)

    @signals.deferring
    def _await(self, call: str, timeout: float | None, *successes: EventType) -> Event:
        """Wait for the outcome of a call, and raise unless it is a success."""
        deadline = deadline_after(timeout)
        if not isinstance(self._sink, PrivateSink):
            raise InvalidState(f"{call}: the id was migrated during the call")
        sink: PrivateSink[Event] = self._sink
        while event := sink.get(deadline):
            if event.type in _ADVISORY:
                continue
            if event.listen_id is None:
                self.event = event
            if event.type not in successes:
                raise event.to_error(self._step(call))
            return event
        raise Timeout(f"{self._step(call)}: no answer within {timeout:g} s")

    def _step(self, call: str) -> str:
        fabric = f" on {self._bindings.claimed.fabric}" if self._bindings.claimed else ""
        source = f" from {self.local_address}" if self.local_address else ""
        return f"{call}{fabric}{source}" + (f" to {self.peer_address}" if self.peer_address else "")


def _sink_for(channel: Channel[Event] | None) -> Sink[Event]:
    return PrivateSink() if channel is None else sink_of(channel)


def _report_to(weak: "weakref.ref[CmId]", report: Report) -> None:
    if cm_id := weak():
        cm_id._on_report(report)


def _offer_to(
    weak: "weakref.ref[CmId]",
    fabric: Fabric,
    make_child: Callable[[IdOwner], TransportId],
    param: ConnParam,
) -> bool:
    listener = weak()
    return listener is not None and listener._on_offer(fabric, make_child, param)
