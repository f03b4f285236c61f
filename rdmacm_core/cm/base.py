"""The half of a CmId that faces its transport: identity, events, children and destruction."""

import errno
import itertools
import logging
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from rdmacm_core.cm.address import Address
from rdmacm_core.cm.channel import BaseChannel, PrivateChannel, Sink
from rdmacm_core.cm.children import Children
from rdmacm_core.cm.dispatch import Binding, Choice
from rdmacm_core.cm.events import ConnParam, Event, EventType, Option, PortSpace
from rdmacm_core.cm.fanout import FanOut
from rdmacm_core.cm.outcomes import cause_of, error_for
from rdmacm_core.cm.states import CALLS, TRANSITIONS, State
from rdmacm_core.errors import DeviceRemoved, InvalidState, Timeout
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after, inherited
from rdmacm_core.transport.contract import IdOwner, TransportId
from rdmacm_core.transport.registry import Fabric
from rdmacm_core.verbs import Capabilities, CompletionQueue, Device, QueuePair
from rdmacm_core.verbs.interfaces import Closeable

if TYPE_CHECKING:
    from rdmacm_core.cm.id import CmId

log = logging.getLogger("rdmacm.cm")

live_ids: "weakref.WeakValueDictionary[int, CmId]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_ADVISORY = (EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT)


class IdBase:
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

    def _begin(self, sink: Sink | None, choice: Choice, options: dict[Option, Any]) -> None:
        self._choice = choice
        self._options = options
        self._owned: list[Closeable] = []
        self._generation = service.generation
        self._number = next(_numbers)
        self._sink = PrivateChannel() if sink is None else sink
        with service.lock:
            self._sink._add(self._self)
            self._state = State.IDLE
            live_ids[self._number] = self._self

    @property
    def _self(self) -> "CmId":
        return self  # type: ignore[return-value]  # CmId is the only subclass.

    @property
    def state(self) -> State:
        return self._state

    @property
    def port_space(self) -> PortSpace:
        return self._choice.port_space

    @property
    def channel(self) -> BaseChannel | None:
        """None for an id that has a handler or waits in each call."""
        sink = self._sink
        return sink if isinstance(sink, BaseChannel) and not self._is_synchronous else None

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
                self._siblings.forget(self._self)
            self._sink._remove(self._self)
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
        event = Event(type, self._self, status, param, detail, refused, None, group)
        if after is State.FAILED:
            self._ended_because = cause_of(event)
            if before is State.REQUEST_PENDING and not self._sink.hears_lapsed_requests:
                return
        self._sink._put(event)

    def _on_offer(
        self, fabric: Fabric, make_child: Callable[[IdOwner], TransportId], param: ConnParam
    ) -> bool:
        if self._state is not State.LISTEN or self._children.full:
            return False
        child = object.__new__(type(self._self))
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
        self._sink._put(Event(EventType.CONNECT_REQUEST, child, 0, param, listen_id=self._self))
        binding.go_live()
        return True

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
                raise error_for(event, self._step(call))
            return event

    def _step(self, call: str) -> str:
        fabric = f" on {self._binding.fabric}" if self._binding else ""
        source = f" from {self.local_address}" if self.local_address else ""
        return f"{call}{fabric}{source}" + (f" to {self.peer_address}" if self.peer_address else "")
