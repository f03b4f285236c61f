"""The life of a CmId as two tables: which calls each state allows, and where each event leads."""

import errno
from collections.abc import Callable
from enum import Enum, auto

from rdmacm_core.errors import DeviceRemoved, InvalidState
from rdmacm_core.events import EventType as E
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import inherited


class State(Enum):
    """Linux's states, with its single CONNECT split into the steps of a handshake."""

    IDLE = auto()
    ADDR_BOUND = auto()
    ADDR_QUERY = auto()
    ADDR_RESOLVED = auto()
    ROUTE_QUERY = auto()
    ROUTE_RESOLVED = auto()
    LISTEN = auto()
    CONNECTING = auto()
    RESPONSE_PENDING = auto()
    """CONNECT_RESPONSE came, and the user owes `establish` or `reject`."""
    REQUEST_PENDING = auto()
    """A child whose user owes `accept` or `reject`."""
    ACCEPTING = auto()
    ESTABLISHED = auto()
    DISCONNECTING = auto()
    DISCONNECTED = auto()
    FAILED = auto()
    """Rejected by either side, unanswered or abandoned."""
    DEVICE_REMOVAL = auto()
    CLOSED = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and these are looked up often.


S = State
_RESOLVING = {S.ADDR_BOUND, S.ADDR_QUERY, S.ADDR_RESOLVED, S.ROUTE_QUERY, S.ROUTE_RESOLVED}
_HANDSHAKE = {S.CONNECTING, S.RESPONSE_PENDING, S.REQUEST_PENDING, S.ACCEPTING}
_CONNECTED = {S.ESTABLISHED, S.DISCONNECTING}
_ENDED = {S.DISCONNECTED, S.FAILED}
_ALIVE = set(State) - {S.DEVICE_REMOVAL, S.CLOSED}

CALLS: dict[str, set[State]] = {
    "bind_addr": {S.IDLE},
    "resolve_addr": {S.IDLE, S.ADDR_BOUND},
    "resolve_route": {S.ADDR_RESOLVED},
    "listen": {S.IDLE, S.ADDR_BOUND},
    "get_request": {S.LISTEN},
    "pd": _ALIVE,
    "create_qp": _RESOLVING | {S.REQUEST_PENDING},
    "create_srq": _ALIVE,
    "connect": {S.ROUTE_RESOLVED},
    "accept": {S.REQUEST_PENDING},
    "reject": _HANDSHAKE,
    "establish": {S.RESPONSE_PENDING},
    "notify": {S.ACCEPTING, S.ESTABLISHED},
    "disconnect": _HANDSHAKE | _CONNECTED | _ENDED,
    "init_qp_attr": _RESOLVING | _HANDSHAKE | {S.ESTABLISHED},
    "join_multicast": {S.ADDR_BOUND, S.ADDR_RESOLVED},
    "leave_multicast": _ALIVE,
    "set_option": _ALIVE,
    "write_event": _ALIVE,
    "migrate": _ALIVE | {S.DEVICE_REMOVAL},
}

_FAILURES = dict.fromkeys((E.REJECTED, E.UNREACHABLE, E.CONNECT_ERROR), S.FAILED)
_ENDINGS = {**_FAILURES, E.DISCONNECTED: S.DISCONNECTED}

_SPECIFIC: dict[State, dict[E, State]] = {
    S.ADDR_QUERY: {E.ADDR_RESOLVED: S.ADDR_RESOLVED, E.ADDR_ERROR: S.ADDR_BOUND},
    S.ROUTE_QUERY: {E.ROUTE_RESOLVED: S.ROUTE_RESOLVED, E.ROUTE_ERROR: S.ADDR_RESOLVED},
    S.CONNECTING: {
        E.ESTABLISHED: S.ESTABLISHED,
        E.CONNECT_RESPONSE: S.RESPONSE_PENDING,
        E.ADDR_ERROR: S.FAILED,  # A SIDR reply with the wrong Q_Key.
        **_ENDINGS,
    },
    S.RESPONSE_PENDING: _ENDINGS,
    S.REQUEST_PENDING: dict.fromkeys(_ENDINGS, S.FAILED),
    S.ACCEPTING: {E.ESTABLISHED: S.ESTABLISHED, **_ENDINGS},
    S.ESTABLISHED: _ENDINGS,
    S.DISCONNECTING: _ENDINGS,
    S.DISCONNECTED: {E.TIMEWAIT_EXIT: S.DISCONNECTED},
}

TRANSITIONS: dict[State, dict[E, State]] = {
    state: {
        **dict.fromkeys((E.ADDR_CHANGE, E.MULTICAST_JOIN, E.MULTICAST_ERROR), state),
        E.DEVICE_REMOVAL: S.DEVICE_REMOVAL,
        **_SPECIFIC.get(state, {}),
    }
    if state in _ALIVE
    else {}
    for state in State
}
"""An event that a state lacks is late or repeated, and is dropped."""


class Lifecycle:
    """One id's place in the tables, and why it ended. Change it only with the service lock."""

    def __init__(self) -> None:
        self.state = State.IDLE
        self.generation = service.generation
        self._cause = ""

    def check(self, call: str) -> None:
        """Raise Linux's errno unless the state allows the call."""
        if self.generation != service.generation:
            raise inherited("CmId")
        if self.state not in CALLS[call]:
            if self.state is State.DEVICE_REMOVAL:
                raise DeviceRemoved(f"{call}: the device was removed; close the id", errno.ENXIO)
            why = f" ({self._cause})" if self._cause else ""
            allowed = " or ".join(sorted(state.name for state in CALLS[call]))
            needs = f"; it needs {allowed}" if len(CALLS[call]) < 5 else ""
            raise InvalidState(f"{call} is not allowed in state {self.state.name}{why}{needs}")

    def enter(self, state: State) -> None:
        self.state = state

    def attempt(self, state: State, call: Callable[..., object], *arguments: object) -> None:
        """Enter a state before the call, since that may report at once; go back if it fails."""
        before, self.state = self.state, state
        try:
            call(*arguments)
        except BaseException:
            if self.state is state:
                self.state = before
            raise

    def follow(self, event: E) -> bool:
        """Go where an event leads. False if it is late or repeated."""
        after = TRANSITIONS[self.state].get(event)
        self.state = after or self.state
        return after is not None

    def fail(self, cause: str) -> None:
        self.state, self._cause = State.FAILED, cause
