"""Makes an installed transport misbehave on demand, in this process."""

import errno
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from rdmacm_core.errors import InvalidState, RdmaOSError
from rdmacm_core.soft.event_relay import events
from rdmacm_core.transport import (
    Address,
    ConnParam,
    EventType,
    IdOwner,
    NotMine,
    Timer,
    Transport,
    TransportId,
    service,
)
from rdmacm_core.transport.registry import registry
from rdmacm_core.verbs import ProtectionDomain, QpInit, QpState, QueuePair

_SILENCE_LIMIT = 60.0
"""Seconds after which a dropped request is UNREACHABLE, since no wait may last for ever."""
_faulty: set[Transport] = set()


class Faults:
    """While it is entered, faults can be injected into ids and connections that are made in it.

    The application keeps its URLs and config: the transport of that name is itself affected.
    So that `rdma://` does not get round it, shared memory is passed over meanwhile.
    """

    def __init__(self, transport: str = "iwarp", backend: str | None = None) -> None:
        self._transports = [fabric.transport for fabric in registry.select([transport], backend)]
        self._ids: weakref.WeakSet[_FaultyId] = weakref.WeakSet()
        self.restore()

    def refuse(self) -> None:
        """From now on, connecting fails as if nobody listened."""
        self._refusing = True

    def delay(self, seconds: float) -> None:
        """From now on, each connection request leaves this much later."""
        self._delay = seconds

    def drop(self) -> None:
        """From now on, requests, replies, data and goodbyes that this process sends vanish."""
        with service.lock:
            events.deliver()  # What has been sent already must first leave the rings.
            self._dropping = True

    def cut(self) -> None:
        """End each live connection at once, with no farewell from the layers above."""
        with service.lock:
            events.deliver()
            for id in list(self._ids):
                id.cut()

    def remove_device(self) -> None:
        """Report DEVICE_REMOVAL to each id, and own no address from now on."""
        with service.lock:
            self._removed = True
            for id in list(self._ids):
                id.lose_device()

    def restore(self) -> None:
        """End all lasting faults. A connection that has lost something stays silent."""
        self._refusing = self._dropping = self._removed = False
        self._delay = 0.0

    def __enter__(self) -> Self:
        if _faulty.intersection(self._transports):
            raise InvalidState("another Faults is already active on this transport")
        for transport in self._transports:
            vars(transport)["create_id"] = self._wrapping(transport.create_id)
        _faulty.update(self._transports)
        _review_shortcuts()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.restore()
        for transport in self._transports:
            del vars(transport)["create_id"]
        _faulty.difference_update(self._transports)
        _review_shortcuts()

    def _wrapping(self, make: Callable[[Any], TransportId]) -> Callable[[IdOwner], Any]:
        def wrap(owner: Any) -> object:
            # A listener may make its children through `create_id`, and those are wrapped already.
            return make(owner) if isinstance(owner, _FaultyOwner) else _FaultyId(self, owner, make)

        return wrap


def _review_shortcuts() -> None:
    """A backend for this host alone is absent while others have faults and it has none."""
    for fabric in registry.select(None, shortcuts=True):
        if fabric.spec.same_host:
            vars(fabric.transport).pop("why_absent", None)
            if _faulty and fabric.transport not in _faulty:
                vars(fabric.transport)["why_absent"] = lambda: "another transport has faults"


class _FaultyId:
    """Stands between the core and a transport's id, and is each one's counterpart."""

    def __init__(self, faults: Faults, owner: IdOwner, make: Callable[[Any], TransportId]) -> None:
        self._faults = faults
        self._owner = owner
        self._qp: QueuePair | None = None
        self._timer: Timer | None = None
        self._connected = self._silenced = False
        self._inner = make(_FaultyOwner(self, owner))
        faults._ids.add(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    @property
    def silent(self) -> bool:
        return self._silenced or self._faults._dropping

    def bind(self, address: Address) -> None:
        self._check_present()
        self._inner.bind(address)

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        self._check_present()
        self._inner.resolve_addr(destination, timeout)

    def create_qp(self, pd: ProtectionDomain, init: QpInit) -> QueuePair:
        qp = self._qp = self._inner.create_qp(pd, init)
        for name in "post_send", "send_inline", "post_spans":
            setattr(qp, name, self._unless_silent(getattr(qp, name)))
        return qp

    def connect(self, param: ConnParam) -> None:
        if self._faults._refusing:
            self._owner.report(EventType.REJECTED, -errno.ECONNREFUSED, refused=True)
        elif self._faults._dropping:
            self._lose_handshake()
        elif self._faults._delay:
            self._timer = service.call_later(self._faults._delay, lambda: self._connect_late(param))
        else:
            self._inner.connect(param)

    def accept(self, param: ConnParam) -> None:
        if self.silent:
            self._lose_handshake()
        else:
            self._inner.accept(param)

    def reject(self, private_data: bytes) -> None:
        if not self._cancel_held():
            self._inner.reject(private_data)

    def disconnect(self) -> None:
        if self.silent:
            self.cut()
        elif not self._timer:
            self._inner.disconnect()

    def close(self) -> None:
        self._cancel_held()
        self._faults._ids.discard(self)
        self._inner.close()

    def cut(self) -> None:
        if self._connected:
            self._connected = False
            self._owner.report(EventType.DISCONNECTED, -errno.ECONNRESET, detail="the link was cut")
            with suppress(InvalidState):  # Its user is closing the QP just now.
                self._inner.disconnect()

    def lose_device(self) -> None:
        if self._inner.device or self._inner.local_address:
            self._cancel_held()
            self._owner.report(EventType.DEVICE_REMOVAL)
            if self._qp:
                with suppress(InvalidState):  # Its user has closed it.
                    self._qp.set_error()

    def _check_present(self) -> None:
        if self._faults._removed:
            raise NotMine("its device was removed")

    def _unless_silent(self, post: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any, **keywords: Any) -> None:
            if self.silent and self._qp and self._qp.state is QpState.RTS:
                self._silenced = True
            else:
                post(*arguments, **keywords)

        return guarded

    def _lose_handshake(self) -> None:
        self._timer = service.call_later(
            _SILENCE_LIMIT, lambda: self._owner.report(EventType.UNREACHABLE, -errno.ETIMEDOUT)
        )

    def _connect_late(self, param: ConnParam) -> None:
        self._timer = None
        try:
            self._inner.connect(param)
        except RdmaOSError as error:
            self._owner.report(EventType.CONNECT_ERROR, -(error.errno or 1), detail=str(error))

    def _cancel_held(self) -> bool:
        """Forget a handshake step that the transport has not seen. True if there was one."""
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
        return timer is not None


class _FaultyOwner:
    def __init__(self, id: _FaultyId, owner: IdOwner) -> None:
        self._id = id
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def report(self, type: EventType, *arguments: Any, **keywords: Any) -> None:
        if type is EventType.DISCONNECTED and self._id.silent:
            return
        if type in (EventType.ESTABLISHED, EventType.DISCONNECTED):
            self._id._connected = type is EventType.ESTABLISHED
        self._owner.report(type, *arguments, **keywords)

    def offer(self, make_child: Callable[[IdOwner], TransportId], param: ConnParam) -> bool:
        return self._owner.offer(self._id._faults._wrapping(make_child), param)
