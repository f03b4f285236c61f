"""Every transition of the CM, as data.

A state and an input give a step: the next state, what to send, and what to tell the user. A
received message that has no entry is ignored, since repeats and latecomers are routine. A local
input that has none is the caller's mistake. Each state but IDLE and ESTABLISHED runs a timer, and
so has an entry for TIMEOUT: nothing waits for ever.
"""

from enum import IntEnum, auto
from typing import NamedTuple


class State(IntEnum):
    IDLE = auto()
    REQ_SENT = auto()
    MRA_REQ_RCVD = auto()
    REP_RCVD = auto()
    MRA_REP_SENT = auto()
    REQ_RCVD = auto()
    MRA_REQ_SENT = auto()
    REP_SENT = auto()
    MRA_REP_RCVD = auto()
    ESTABLISHED = auto()
    LAP_SENT = auto()
    """Established, and our alternate path awaits its answer. So too the next."""
    MRA_LAP_RCVD = auto()
    DREQ_SENT = auto()
    DREQ_RCVD = auto()
    TIMEWAIT = auto()
    SIDR_REQ_SENT = auto()
    SIDR_REQ_RCVD = auto()


class Input(IntEnum):
    RECV_REQ = auto()
    RECV_MRA = auto()
    RECV_REJ = auto()
    RECV_REP = auto()
    RECV_RTU = auto()
    RECV_DREQ = auto()
    RECV_DREP = auto()
    RECV_SIDR_REQ = auto()
    RECV_SIDR_REP = auto()
    RECV_LAP = auto()
    RECV_APR = auto()
    SEND_REQ = auto()
    SEND_REJ = auto()
    SEND_REP = auto()
    SEND_RTU = auto()
    SEND_SIDR_REQ = auto()
    SEND_SIDR_REP = auto()
    SEND_LAP = auto()
    DISCONNECT = auto()
    COMM_EST = auto()
    """Data has arrived before the RTU."""
    PEER_GONE = auto()
    """The peer's QP is known to be gone: a new connection uses its number, or its process ended."""
    DESTROY = auto()
    TIMEOUT = auto()
    """The state's timer has run out, after all its retries."""


class Send(IntEnum):
    GIVEN = auto()
    """The message that comes with the input."""
    AGAIN = auto()
    """The last one that was given."""
    MRA = auto()
    RTU = auto()
    REJ_CONSUMER = auto()
    REJ_TIMEOUT = auto()
    DREQ = auto()
    DREP = auto()
    SIDR_REJECT = auto()
    APR = auto()


class Notice(IntEnum):
    RESPONSE = auto()
    """A REP has come: make the QP ready and call `establish`, or `reject`."""
    ESTABLISHED = auto()
    REJECTED = auto()
    UNREACHABLE = auto()
    PEER_GONE = auto()
    """It went in the middle of the handshake."""
    DISCONNECTED = auto()
    DISCONNECT_UNANSWERED = auto()
    TIMEWAIT_EXIT = auto()
    RESOLVED = auto()
    """A SIDR_REP has come, with any status."""
    ALTERNATE_LOADED = auto()
    """Both sides hold a new alternate path: apply the RTS attributes again to arm it."""
    ALTERNATE_FAILED = auto()
    PEER_MIGRATED = auto()
    """A LAP has come along the alternate path. Migrate now, or it is rejected."""


class Step(NamedTuple):
    next: State
    send: Send | None = None
    notices: tuple[Notice, ...] = ()


S, In, N = State, Input, Notice

_OPEN = {
    In.RECV_REJ: Step(S.IDLE, None, (N.REJECTED,)),
    In.SEND_REJ: Step(S.IDLE, Send.GIVEN),
    In.DESTROY: Step(S.IDLE, Send.REJ_CONSUMER),
    In.PEER_GONE: Step(S.IDLE, None, (N.PEER_GONE,)),
    In.TIMEOUT: Step(S.IDLE, Send.REJ_TIMEOUT, (N.UNREACHABLE,)),
}
_AWAITING_REP = {
    **_OPEN,
    In.RECV_REP: Step(S.REP_RCVD, None, (N.RESPONSE,)),
    In.DESTROY: Step(S.IDLE, Send.REJ_TIMEOUT),
}
_OWING_RTU = {
    **_OPEN,
    In.RECV_REP: Step(S.MRA_REP_SENT, Send.MRA),
    In.RECV_DREQ: Step(S.DREQ_RCVD, None, (N.DISCONNECTED,)),
    In.SEND_RTU: Step(S.ESTABLISHED, Send.RTU),
}
_OWING_REP = {
    **_OPEN,
    In.RECV_REQ: Step(S.MRA_REQ_SENT, Send.MRA),
    In.SEND_REP: Step(S.REP_SENT, Send.GIVEN),
}
_AWAITING_RTU = {
    **_OPEN,
    In.RECV_RTU: Step(S.ESTABLISHED, None, (N.ESTABLISHED,)),
    In.COMM_EST: Step(S.ESTABLISHED, None, (N.ESTABLISHED,)),
    # Only a peer that was established sends a DREQ, so its RTU was lost, and its data may be here.
    In.RECV_DREQ: Step(S.DREQ_RCVD, None, (N.ESTABLISHED, N.DISCONNECTED)),
}
_DISCONNECTED = Step(S.TIMEWAIT, None, (N.DISCONNECTED,))
_CONNECTED = {
    In.RECV_REJ: _DISCONNECTED,
    In.RECV_DREQ: Step(S.DREQ_RCVD, None, (N.DISCONNECTED,)),
    In.DISCONNECT: Step(S.DREQ_SENT, Send.DREQ),
    In.PEER_GONE: Step(S.DREQ_RCVD, Send.DREQ, (N.DISCONNECTED,)),
    In.DESTROY: Step(S.DREQ_SENT, Send.DREQ),
}
_AWAITING_APR = {
    **_CONNECTED,
    In.RECV_APR: Step(S.ESTABLISHED),
    In.TIMEOUT: Step(S.ESTABLISHED, None, (N.ALTERNATE_FAILED,)),
}

TRANSITIONS: dict[State, dict[Input, Step]] = {
    S.IDLE: {
        In.SEND_REQ: Step(S.REQ_SENT, Send.GIVEN),
        In.RECV_REQ: Step(S.REQ_RCVD),
        In.SEND_SIDR_REQ: Step(S.SIDR_REQ_SENT, Send.GIVEN),
        In.RECV_SIDR_REQ: Step(S.SIDR_REQ_RCVD),
    },
    # The active side.
    S.REQ_SENT: {**_AWAITING_REP, In.RECV_MRA: Step(S.MRA_REQ_RCVD)},
    S.MRA_REQ_RCVD: _AWAITING_REP,
    S.REP_RCVD: _OWING_RTU,
    S.MRA_REP_SENT: _OWING_RTU,
    # The passive side.
    S.REQ_RCVD: _OWING_REP,
    S.MRA_REQ_SENT: _OWING_REP,
    S.REP_SENT: {
        **_AWAITING_RTU,
        In.RECV_REQ: Step(S.REP_SENT, Send.AGAIN),
        In.RECV_MRA: Step(S.MRA_REP_RCVD),
    },
    S.MRA_REP_RCVD: _AWAITING_RTU,
    # Both sides.
    S.ESTABLISHED: {
        **_CONNECTED,
        In.RECV_REP: Step(S.ESTABLISHED, Send.RTU),
        In.RECV_LAP: Step(S.ESTABLISHED, Send.APR),
        In.SEND_LAP: Step(S.LAP_SENT, Send.GIVEN),
    },
    S.LAP_SENT: {
        **_AWAITING_APR,
        In.RECV_REP: Step(S.LAP_SENT, Send.RTU),
        In.RECV_LAP: Step(S.LAP_SENT, Send.APR),
        In.RECV_MRA: Step(S.MRA_LAP_RCVD),
    },
    S.MRA_LAP_RCVD: {**_AWAITING_APR, In.RECV_LAP: Step(S.MRA_LAP_RCVD, Send.APR)},
    S.DREQ_SENT: {
        In.RECV_DREP: _DISCONNECTED,
        In.RECV_REJ: _DISCONNECTED,
        In.PEER_GONE: _DISCONNECTED,
        In.RECV_DREQ: Step(S.TIMEWAIT, Send.DREP, (N.DISCONNECTED,)),
        In.TIMEOUT: Step(S.TIMEWAIT, None, (N.DISCONNECT_UNANSWERED,)),
        In.DESTROY: Step(S.DREQ_SENT),
    },
    S.DREQ_RCVD: {
        In.DISCONNECT: Step(S.TIMEWAIT, Send.DREP),
        In.RECV_DREQ: Step(S.TIMEWAIT, Send.DREP),
        In.TIMEOUT: Step(S.TIMEWAIT, Send.DREP),
        In.DESTROY: Step(S.IDLE, Send.DREP),
    },
    S.TIMEWAIT: {
        In.RECV_DREQ: Step(S.TIMEWAIT, Send.DREP),
        In.TIMEOUT: Step(S.IDLE, None, (N.TIMEWAIT_EXIT,)),
        In.DESTROY: Step(S.IDLE),
    },
    # Service id resolution, for datagrams.
    S.SIDR_REQ_SENT: {
        In.RECV_SIDR_REP: Step(S.IDLE, None, (N.RESOLVED,)),
        In.PEER_GONE: Step(S.IDLE, None, (N.PEER_GONE,)),
        In.TIMEOUT: Step(S.IDLE, None, (N.UNREACHABLE,)),
        In.DESTROY: Step(S.IDLE),
    },
    S.SIDR_REQ_RCVD: {
        In.SEND_SIDR_REP: Step(S.IDLE, Send.GIVEN),
        In.TIMEOUT: Step(S.IDLE, Send.SIDR_REJECT, (N.UNREACHABLE,)),
        In.DESTROY: Step(S.IDLE, Send.SIDR_REJECT),
    },
}

CONNECTED = frozenset({S.ESTABLISHED, S.LAP_SENT, S.MRA_LAP_RCVD})
RESENDING = frozenset({S.REQ_SENT, S.REP_SENT, S.LAP_SENT, S.DREQ_SENT, S.SIDR_REQ_SENT})
"""The states that repeat their message until it is answered."""
HASTENED = frozenset({S.REQ_SENT, S.REP_SENT, S.SIDR_REQ_SENT})
"""Those that also repeat it early, without spending a retry, so that one lost packet does not hold
up a handshake for seconds. A DREQ is left out, because its repeat ends the peer's time to drain."""
EXTENDED = frozenset({S.MRA_REQ_RCVD, S.MRA_REP_RCVD, S.MRA_LAP_RCVD})
"""Those that go on repeating it, at the pace of the peer's MRA."""
