"""CmId: librdmacm's calls, checked here and dispatched to whichever transport has the address.

Invariants:
- `service.lock` guards every field. No call waits while it holds the lock, and a signal handler
  can break into a call only while it waits.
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
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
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
from rdmacm_core.cm.states import CALLS, TRANSITIONS, State
from rdmacm_core.cm.wildcard import FanOut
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
    Ece,
    EventType,
    Notification,
    Option,
    PortSpace,
    checked_private_data,
)
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import BUSY_PATIENCE, BUSY_PAUSE, service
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

MAX_BACKLOG = 1024
"""Linux's ceiling, which also stands in for a backlog of zero."""

_ADVISORY = (EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT)
_PORT_SPACES = {space: space for space in PortSpace}
_numbers = itertools.count()
_live: dict[int, "weakref.ref[CmId]"] = {}
os.register_at_fork(after_in_child=_live.clear)

C = TypeVar("C", bound=Closeable)


def live_ids() -> list[tuple[int, "CmId"]]:
    """This process's open ids with their numbers, oldest first. Call it with the service lock."""
    return [(number, cm_id) for number, weak in list(_live.items()) if (cm_id := weak())]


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
    qp: QueuePair | None = None
    """The QP that `create_qp` made, with its queues in `send_cq` and `recv_cq`."""
    send_cq: CompletionQueue | None = None
    """Where the sends of the id's QP complete, once it has one."""
    recv_cq: CompletionQueue | None = None
    """Where its receives complete."""

    _state = State.CLOSED  # Until construction has succeeded, there is nothing to close.
    _generation = -1
    _binding: Binding | None = None
    _fanout: FanOut | None = None
    _ended_because = ""
    _pd: ProtectionDomain | None = None
    _srq: SharedReceiveQueue | None = None
    _qp_under_way = False
    # A listener's.
    _backlog = 0
    _unfetched: "set[CmId]"
    """The children whose requests are still queued. As on Linux, these fill the backlog."""
    _child_qp: Callable[["CmId"], object] | None = None
    # A child's.
    _siblings: "set[CmId] | None" = None
    """Its listener's `_unfetched`."""
    _request = ConnParam()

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
        if handler is not None and channel is not None:
            raise InvalidArgument("give a channel or a handler, not both")
        if port_space not in _PORT_SPACES:
            raise InvalidArgument(f"{port_space!r} is not a port space")
        names = (transports,) if isinstance(transports, str) else transports
        fabrics = registry.select(names, backend)
        choice = Choice(fabrics, names is not None, _PORT_SPACES[port_space], device, settings)
        with service.lock:
            self._begin(HandlerSink(handler) if handler else channel, choice, {})

    def _begin(self, sink: Sink | None, choice: Choice, options: dict[Option, Any]) -> None:
        self._choice = choice
        self._options = options
        self._owned: list[Closeable] = []
        self._generation = service.generation
        self._number = next(_numbers)
        self._sink = sink or PrivateChannel()
        self._synchronous = sink is None
        self._sink._add(self)
        self._state = State.IDLE
        _live[self._number] = weakref.ref(self)

    @property
    def state(self) -> State:
        """Where the id is now, which may be ahead of the events that you have fetched."""
        return self._state

    @property
    def port_space(self) -> PortSpace:
        """The port space that the id, or its listener, was made with."""
        return self._choice.port_space

    @property
    def channel(self) -> BaseChannel | DirectChannel | None:
        """Where the id's events go. None for an id that has a handler or waits in each call."""
        sink = None if self._synchronous else self._sink
        return sink if isinstance(sink, BaseChannel | DirectChannel) else None

    @property
    def transport(self) -> str | None:
        """The plugin that claimed the address. None before that, and for a wildcard."""
        return self._binding.fabric.plugin.name if self._binding else None

    @property
    def backend(self) -> str | None:
        """Which of the transport's backends has the id, "kernel" or "soft". None if neither."""
        return self._binding.fabric.spec.name if self._binding else None

    @property
    def transport_id(self) -> TransportId | None:
        """The plugin's half of this id, for calls that only that plugin has."""
        return self._binding.transport_id if self._binding else None

    @property
    def device(self) -> Device | None:
        """The device, once a specific address is bound or a peer's is resolved."""
        return self._binding.transport_id.device if self._binding else None

    @property
    def capabilities(self) -> Capabilities | None:
        """What the device can do, or with none the backend. None with no `transport` either."""
        if binding := self._binding:
            return (binding.transport_id.device or binding.fabric.transport).capabilities
        return None

    @property
    def local_address(self) -> Address | None:
        """This end's address. On iWARP an unbound client's port is 0 until it connects."""
        if self._binding:
            return self._binding.transport_id.local_address
        return self._fanout.address if self._fanout else None

    @property
    def peer_address(self) -> Address | None:
        """The other end's address, from ADDR_RESOLVED or the request on."""
        return self._binding.transport_id.peer_address if self._binding else None

    @property
    def attachments(self) -> list[Attachment]:
        """The fabrics that the id is bound on: none, one, or for a wildcard one for each device."""
        if self._binding:
            return [self._binding.attachment]
        with service.lock:
            bindings = self._fanout.endpoints.values() if self._fanout else ()
            return list(dict.fromkeys(binding.attachment for binding in bindings))

    # Addresses.

    @signals.deferring
    def bind_addr(self, address: AddressLike) -> None:
        """Take a local address, with a free port in place of 0. A name is looked up first.

        A wildcard is bound on every transport, all on one port. Raises `RdmaOSError` with Linux's
        errno if the port is taken or no fabric has the address.
        """
        self._check("bind_addr")
        if is_name(local := self._choice.parse(address)):
            find = partial(look_up_listening, local)
            local = run_interruptibly(find, NAME_TIMEOUT, f"looking up {local.host!r}")[0]
        service.run_patiently(partial(self._bind, local))

    def _bind(self, local: Address) -> None:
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
        """Find the device that leads to a peer: ADDR_RESOLVED or ADDR_ERROR.

        An id that is not bound takes `source`, or else the address that the route picks.
        """
        peer, local = self._choice.parse(destination), None
        deadline = deadline_after(timeout)
        if source is not None and self._state is State.IDLE:
            if is_name(local := self._choice.parse(source)):
                local = _look_up_source(local, peer)
            checks.check_families(local, peer)
        with service.lock:
            self._check("resolve_addr")
            if local:
                try:
                    self._bind(local)
                    local = None
                except RdmaOSError as error:
                    if error.errno != errno.EBUSY:  # Or else `_resolve` keeps trying.
                        raise
            if bound := self.local_address:
                checks.check_families(bound, peer)
            if is_name(peer):
                self._attempt(State.ADDR_QUERY, self._look_up, peer, local, timeout)
            else:
                self._attempt(State.ADDR_QUERY, self._resolve, peer, local, timeout, deadline)
        if self._synchronous:
            self._await(f"resolve_addr {peer}", None, EventType.ADDR_RESOLVED)

    def _resolve(
        self, peer: Address, source: Address | None, timeout: float, deadline: float
    ) -> None:
        if peer.is_wildcard:
            peer = Address("127.0.0.1" if peer.family == socket.AF_INET else "::1", peer.port)

        def ask(new: TransportId) -> None:
            if source:
                new.bind(source)
            new.resolve_addr(peer, timeout)

        try:
            if self._binding:
                return self._binding.transport_id.resolve_addr(peer, timeout)
            source = self._fanout.address if self._fanout else source
            if source and source.is_wildcard:
                source = route_source(peer).with_port(source.port)
            if self._fanout:
                self._fanout.close()
                self._fanout = None
            self._binding = claim(self, peer, ask)
            self._binding.go_live()
        except NotMine as refusal:
            self._fail_resolution(refusal.errno, str(refusal))
        except RdmaOSError as error:
            now = time.monotonic()
            if error.errno != errno.EBUSY or now >= deadline:
                raise
            again = partial(
                self._resolve, peer, source, timeout, min(deadline, now + BUSY_PATIENCE)
            )
            service.call_later(BUSY_PAUSE, partial(self._resume_resolution, again))

    def _look_up(self, peer: Address, source: Address | None, timeout: float) -> None:
        local, deadline = source or self.local_address, deadline_after(timeout)
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            self._fail_resolution(errno.ETIMEDOUT, f"looking up {peer.host!r} timed out")

        def found(result: Future[list[Address]]) -> None:
            timer.cancel()
            if not expired:
                self._resume_resolution(
                    lambda: self._resolve(result.result()[0], source, timeout, deadline)
                )

        timer = service.call_later(timeout, expire)
        service.run_blocking(partial(look_up, peer, local.family if local else 0), found)

    def _resume_resolution(self, step: Callable[[], None]) -> None:
        """The caller has gone by now, so what the step raises becomes the event."""
        try:
            if self._state is State.ADDR_QUERY:
                step()
        except RdmaError as error:
            self._fail_resolution(getattr(error, "errno", errno.EINVAL), str(error))

    def _fail_resolution(self, code: int | None, detail: str) -> None:
        self._on_report(None, EventType.ADDR_ERROR, -(code or errno.ENODEV), ConnParam(), detail)

    def resolve_route(self, timeout: float = 2) -> None:
        """Find the path to the resolved address: ROUTE_RESOLVED or ROUTE_ERROR."""
        with service.lock:
            transport_id = self._bound("resolve_route")
            if not timeout > 0:
                raise InvalidArgument(f"resolve_route needs a timeout above 0, not {timeout!r}")
            self._attempt(State.ROUTE_QUERY, transport_id.resolve_route, timeout)
        if self._synchronous:
            self._await("resolve_route", None, EventType.ROUTE_RESOLVED)

    # Listening.

    def listen(self, backlog: int = 0) -> None:
        """Take requests, each as a CONNECT_REQUEST. An id that is not bound takes any port.

        `backlog` bounds the requests that are not yet fetched; 0 means 1024, the most.
        """
        service.run_patiently(partial(self._listen, backlog))

    def _listen(self, backlog: int) -> None:
        self._check("listen")
        if self._state is State.IDLE:
            self._bind(Address("0.0.0.0"))
        endpoints = self._fanout or self.transport_id
        assert endpoints is not None
        self._unfetched = set()
        self._backlog = backlog if 0 < backlog < MAX_BACKLOG else MAX_BACKLOG
        try:
            self._attempt(State.LISTEN, endpoints.listen, self._backlog)
        except BaseException:
            if self._fanout:  # Some of its endpoints may be listening already.
                self._fanout.close()
                self._fanout, self._state = None, State.IDLE
            raise

    @signals.deferring
    def get_request(self, timeout: float | None = None) -> "CmId":
        """Wait for a child, on a listener with no channel or handler, or raise `Timeout`.

        The child's `event` is its request.
        """
        self._check("get_request")
        if not self._synchronous:
            raise InvalidState("get_request is for a listener with no channel and no handler")
        event = self._await("get_request", timeout, EventType.CONNECT_REQUEST)
        event.id.event = event
        if self._child_qp:
            try:
                self._child_qp(event.id)
            except BaseException:
                event.id.close()
                raise
        return event.id

    # Queues.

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
        qp_type: QpType | None = None,
    ) -> QueuePair:
        """Give the id a QP, which it takes through its states, and return it.

        A domain or queue that you leave out is made, and closed with the id. `qp_type` is UD in a
        datagram port space. Otherwise it is RC, or UC if both ends choose that.
        """
        sizes = max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data
        with self._creating_qp(qp_type) as (transport_id, device, qp_type, made):
            if pd is None and self._pd is None:
                made.append(pd := device.alloc_pd())
            pd = self._checked_pd(pd, device)
            if not send_cq:
                made.append(send_cq := device.create_cq(max(max_send_wr, 1)))
            if not recv_cq:
                made.append(recv_cq := device.create_cq(max(max_recv_wr, 256)))
            init = QpInit(send_cq, recv_cq, qp_type, *sizes, srq or self._srq)
            made.append(qp := transport_id.create_qp(pd, init))
            with service.lock:
                self._check("create_qp")
                self._owned += made
                made.clear()
                self.qp, self._pd, self.send_cq, self.recv_cq = qp, pd, send_cq, recv_cq
            return qp

    @contextmanager
    def _creating_qp(
        self, qp_type: QpType | None
    ) -> Iterator[tuple[TransportId, Device, QpType, list[Closeable]]]:
        """Hold the lock unless the transport may sleep, and close what the id has not adopted."""
        sleeps = self.transport_id and self.transport_id.sleeps_in_create_qp
        with signals.deferred if sleeps else service.lock:
            with service.lock:
                transport_id, device = self._bound("create_qp"), self._device_for("create_qp")
                if self.qp is not None or self._qp_under_way:
                    raise InvalidState("create_qp: the id already has a QP")
                if qp_type is not None:
                    checks.check_qp_type(qp_type, self._choice.datagrams, device)
                qp_type = self._choice.qp_type if qp_type is None else QpType(qp_type)
                self._qp_under_way = True
            made: list[Closeable] = []
            try:
                yield transport_id, device, qp_type, made
            finally:
                self._qp_under_way = False
                while made:
                    made.pop().close()

    def create_srq(
        self, pd: ProtectionDomain | None = None, *, max_wr: int = 256, max_sge: int = 1
    ) -> SharedReceiveQueue:
        """Make a shared receive queue, which a QP created afterwards uses. The id owns it."""
        with service.lock:
            pd = self._checked_pd(pd, self._device_for("create_srq"))
            self._srq = self._own(pd.create_srq(max_wr, max_sge))
            self._pd = self._pd or pd
            return self._srq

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
            transport_id = self._bound("connect")
            asked = responder_resources, initiator_depth, retry_count, rnr_retry_count, qp_num, ece
            param = self._param("connect", transport_id, private_data, timeout, *asked)
            self._attempt(State.CONNECTING, transport_id.connect, param)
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
            transport_id = self._bound("accept")
            asked = responder_resources, initiator_depth, 0, rnr_retry_count, qp_num, ece
            param = self._param("accept", transport_id, private_data, timeout, *asked)
            state = State.ESTABLISHED if self._choice.datagrams else State.ACCEPTING
            self._attempt(state, transport_id.accept, param)
        if self._synchronous and not self._choice.datagrams:
            self._await_handshake("accept", timeout)

    def _param(
        self,
        call: str,
        transport_id: TransportId,
        data: BufferLike,
        timeout: float | None,
        responder_resources: int | None,
        initiator_depth: int | None,
        retry_count: int,
        rnr_retry_count: int,
        qp_num: int | None,
        ece: Ece | None,
    ) -> ConnParam:
        device, qp, datagrams = transport_id.device, self.qp, self._choice.datagrams
        assert device is not None and self._binding is not None
        capabilities = device.capabilities
        if timeout is not None:
            deadline_after(timeout)
        room = checks.private_data_limit(capabilities, datagrams, call)
        data = checked_private_data(data, room, call, self._binding.fabric)
        if qp is not None:
            qp_num = qp.qp_num
        elif not datagrams or (call == "accept" and qp_num is None):
            if qp_num is None:
                raise InvalidState(f"{call} needs a QP: call create_qp, or pass qp_num")
            capabilities.require("external_qp", device.name)
        if ece is not None:
            checks.check_ece(ece, device, qp is None and not datagrams)
        limit = capabilities.max_read_depth
        defaults = self._request[1:3] if call == "accept" else (limit, limit)
        return ConnParam(
            data,
            checks.checked_depth("responder_resources", responder_resources, defaults[0], limit),
            checks.checked_depth("initiator_depth", initiator_depth, defaults[1], limit),
            checks.checked_retries("retry_count", retry_count),
            checks.checked_retries("rnr_retry_count", rnr_retry_count),
            srq=qp is not None and qp.init.srq is not None,
            qp_num=qp_num or 0,
            ece=ece,
        )

    @signals.deferring
    def _await_handshake(self, call: str, timeout: float | None) -> None:
        try:
            self._await(call, timeout, EventType.ESTABLISHED, EventType.CONNECT_RESPONSE)
        except BaseException:
            with service.lock:
                if self._synchronous and self._state in (State.CONNECTING, State.ACCEPTING):
                    self.reject()
            raise

    def reject(self, private_data: BufferLike = b"") -> None:
        """Refuse a request or a response, or abandon our own request. No event follows."""
        with service.lock:
            transport_id = self._bound("reject")
            assert self._binding is not None
            room = self.private_data_limit("reject")
            transport_id.reject(
                checked_private_data(private_data, room, "reject", self._binding.fabric)
            )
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
        """Flush the QP and tell the peer. Both sides get DISCONNECTED. A second call is harmless.

        `timeout` is for an id that waits in each call.
        """
        with service.lock:
            transport_id = self._bound("disconnect")
            ending = self._state is State.ESTABLISHED and not self._choice.datagrams
            waits = self._synchronous and (
                ending or any(e.type is EventType.DISCONNECTED for e in self._sink._events)
            )
            self._attempt(State.DISCONNECTING if ending else self._state, transport_id.disconnect)
        if waits:
            self._await("disconnect", timeout, EventType.DISCONNECTED, EventType.REJECTED)

    def init_qp_attr(self, state: QpState) -> QpAttr:
        """The attributes that take a QP of your own to INIT, RTR or RTS."""
        with service.lock:
            transport_id = self._bound("init_qp_attr")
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
            transport_id = self._bound("join_multicast")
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
            self._check("leave_multicast")
            if self.transport_id is None:
                raise RdmaOSError(f"the id has not joined {address.host}", errno.EADDRNOTAVAIL)
            self.transport_id.leave_multicast(address)

    def set_option(self, option: Option, value: Any) -> None:
        """Set an `Option`. A listener's children start with its options."""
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
        if option is Option.IB_PATH and self._synchronous:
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
            if channel is None and self._synchronous:
                raise InvalidState("migrate: the id already waits in each call")
            if channel is not self._sink:
                self._move_to(channel)

    def _move_to(self, channel: Sink | None) -> None:
        sink = channel or PrivateChannel()
        sink._add(self)
        old, self._sink, self._synchronous = self._sink, sink, channel is None
        for event in old._remove(self):
            if event.id is not self:
                self._unfetched.discard(event.id)
            sink._put(event)
            if event.id is not self:
                event.id._move_to(channel)

    def write_event(self, status: int = 0, arg: int = 0) -> None:
        """Put a USER event with this `status` and `arg` behind the id's other events.

        It wakes whoever reads the channel, and changes nothing else: `rdma_write_cm_event`.
        """
        with service.lock:
            self._check("write_event")
            if self._synchronous:
                raise InvalidState("write_event is for an id that has a channel or a handler")
            self._sink._put(Event(EventType.USER, self, status, arg=arg))

    # The end.

    def close(self) -> None:
        """Destroy the id, its QP and what it made for that. Safe in any state, and never waits.

        A listener rejects the children that are not yet accepted; the accepted ones live on.
        """
        if self._generation != service.generation:
            return
        with service.lock:
            if self._state is State.CLOSED:
                return
            self._state = State.CLOSED
            del _live[self._number]
            if self._siblings:
                self._siblings.discard(self)
            self._sink._remove(self)
            if self._backlog:
                self._turn_away_children()
            try:
                if endpoints := self._binding or self._fanout:
                    endpoints.close()
            finally:
                while self._owned:
                    self._owned.pop().close()

    def _turn_away_children(self) -> None:
        for child in list(self._unfetched):
            child.close()
        for _, child in live_ids():
            if child._siblings is self._unfetched and child._state is State.REQUEST_PENDING:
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
        if self._fanout and source:
            if type is EventType.DEVICE_REMOVAL:
                self._fanout.drop(source)
            return
        before = self._state
        if (after := TRANSITIONS[before].get(type)) is None:
            log.debug("%r drops %s", self, type.name)
            return
        self._state = State.IDLE if not self._binding and after is State.ADDR_BOUND else after
        event = Event(type, self, status, param, detail, refused, None, group)
        if after is State.FAILED:
            self._ended_because = event.cause
            if before is State.REQUEST_PENDING and not self._sink.hears_lapsed_requests:
                return
        self._sink._put(event)

    def _on_offer(
        self, fabric: Fabric, make_child: Callable[[IdOwner], TransportId], param: ConnParam
    ) -> bool:
        if self._state is not State.LISTEN or len(self._unfetched) >= self._backlog:
            return False
        child = object.__new__(type(self))
        child._begin(None if self._synchronous else self._sink, self._choice, {**self._options})
        binding = Binding(child, fabric)
        try:
            binding.transport_id = make_child(binding)
        except BaseException:
            child.close()
            raise
        child._binding, child._siblings, child._request = binding, self._unfetched, param
        child._state, child.context = State.REQUEST_PENDING, self.context
        self._sink._put(Event(EventType.CONNECT_REQUEST, child, 0, param, listen_id=self))
        binding.go_live()
        return True

    # What the calls share.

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
        if self._binding and (transport_id := self._binding.transport_id).device:
            return transport_id
        raise InvalidState(
            f"{call} needs a device: resolve an address first, or bind a specific one"
        )

    def _attempt(self, state: State, call: Callable[..., object], *arguments: object) -> None:
        """Enter a state before the call, since that may report at once; go back if it fails."""
        before, self._state = self._state, state
        try:
            call(*arguments)
        except BaseException:
            if self._state is state:
                self._state = before
            raise

    @signals.deferring
    def _await(self, call: str, timeout: float | None, *successes: EventType) -> Event:
        """Wait for the outcome of a call, and raise unless it is a success."""
        channel, deadline = self._sink, deadline_after(timeout)
        if not isinstance(channel, PrivateChannel):
            raise InvalidState(f"{call}: the id was migrated during the call")
        while event := channel._get(deadline):
            if event.type in _ADVISORY:
                continue
            if event.listen_id is None:
                self.event = event
            if event.type not in successes:
                raise event.to_error(self._step(call))
            return event
        raise Timeout(f"{self._step(call)}: no answer within {timeout:g} s")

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


def _look_up_source(name: Address, peer: Address) -> Address:
    def choose() -> Address:
        sources, peers = look_up_local(name), [peer]
        if is_name(peer) and len(sources) > 1:
            with suppress(RdmaError):  # An ADDR_ERROR will say so.
                peers = look_up(peer)
        return source_for(peers, sources)

    return run_interruptibly(choose, NAME_TIMEOUT, f"looking up {name.host!r}")
