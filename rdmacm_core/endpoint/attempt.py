"""A client's try at one address over one transport."""

import errno
import time
from typing import NamedTuple

from rdmacm_core.address import Address, source_for
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.events import Event
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.fabrics import new_id
from rdmacm_core.endpoint.greeting import (
    BadGreeting,
    Greeting,
    Kind,
    OtherVersion,
    decode_greeting,
    room_for_user,
)
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.proofs import BadProof, Exchange, Session
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.errors import (
    ConnectionClosed,
    RdmaOSError,
    Refused,
    Rejected,
    Unauthorized,
    Unreachable,
)
from rdmacm_core.events import checked_private_data

_RESOLVE_TIMEOUT = 10.0
_CHALLENGEABLE = Kind.REQUEST, Kind.KNOCK
_UNPROVEN = "the listener did not prove that it knows the secret"


class Ask(NamedTuple):
    """What an attempt's request is to say."""

    kind: Kind
    data: bytes
    key: bytes
    """What it proves, or nothing."""


class Challenged(Exception):
    """The listener has proved itself and said yes, and wants this in response."""

    def __init__(self, response: Ask) -> None:
        super().__init__()
        self.response = response


class Attempt:
    """Its steps follow its id's events, in the order of the methods here. None of them waits."""

    _exchange: Exchange

    def __init__(
        self,
        config: EndpointConfig,
        ask: Ask,
        address: Address,
        transport: str,
        backend: str | None,
    ) -> None:
        self.cm_id: CmId | None = None
        self.rail: Rail | None = None
        self.session: Session | None = None
        self._config, self._ask, self._address = config, ask, address
        self._transport, self._backend = transport, backend
        self._framed = config.framing == "message"
        self._steps: dict[str, float] = {}
        self._step_began = 0.0

    def __str__(self) -> str:
        return f"{self.fabric} to {self._address.on(None)}"

    @property
    def fabric(self) -> str:
        """Such as "soft iwarp", or only the transport until a backend has claimed the address."""
        backend = self.cm_id.backend if self.cm_id else None
        return f"{backend} {self._transport}" if backend else self._transport

    @property
    def claimed(self) -> bool:
        """Whether one of the transport's backends has taken the address as its own."""
        return self.cm_id is not None and self.cm_id.backend is not None

    def again(self, ask: Ask) -> "Attempt":
        """A new attempt on the same path."""
        return Attempt(self._config, ask, self._address, self._transport, self._backend)

    def resolve_addr(self, channel: DirectChannel, sources: list[Address]) -> None:
        source = source_for([self._address], sources) if sources else None
        self._step_began = time.monotonic()
        self.cm_id = new_id(channel, self._config, self._transport, self._backend)
        self.cm_id.resolve_addr(self._address, source=source, timeout=_RESOLVE_TIMEOUT)

    def resolve_route(self) -> None:
        assert self.cm_id
        self._finish_step("resolve_addr")
        self.cm_id.resolve_route(_RESOLVE_TIMEOUT)

    def request(self, domain: Domain | None, nonce: bytes, number: int, features: int) -> None:
        cm_id, (kind, data, key) = self.cm_id, self._ask
        assert cm_id and cm_id.device
        self._finish_step("resolve_route")
        if data:
            limit = room_for_user("connect", cm_id.device.capabilities, self._framed, bool(key))
            checked_private_data(data, limit, "connect", self.fabric + " with a secret" * bool(key))
        if kind is Kind.KNOCK:  # Whoever answers must find nothing behind this queue pair.
            cm_id.create_qp(max_send_wr=1, max_recv_wr=1)
        else:
            self.rail = Rail(cm_id, self._config, domain)
            self.rail.initiator = True
        self._finish_step("create_qp")
        if self._framed:
            offer = self.rail.greeting(kind) if self.rail else Greeting(kind)
            features |= offer.features
            offer = offer._replace(private_data=data, nonce=nonce, number=number, features=features)
            self._exchange = Exchange(offer, key)
            data = self._exchange.sent
        responder_resources, initiator_depth = self.rail.depths if self.rail else (None, None)
        cm_id.connect(
            data, responder_resources=responder_resources, initiator_depth=initiator_depth
        )

    def commit(self, established: Event) -> Rail:
        """Make this attempt the connection."""
        rail, depth = self.rail, established.param.initiator_depth
        self._finish_step("handshake")
        if rail and not self._framed:
            rail.setup = self._steps
            rail.meet(established.private_data, depth)
            return rail
        try:
            greeting = self._open(established)
        except BadGreeting as error:
            if self._ask.key:
                raise Unauthorized(f"{_UNPROVEN}: {error}") from None
            raise Unreachable(str(error), errno.EPROTO) from None
        if greeting.kind != Kind.ACCEPT or not rail:
            raise Unreachable("the peer accepted without a greeting of its own", errno.EPROTO)
        rail.setup, self.session = self._steps, Session(self._exchange, greeting.number)
        rail.meet(greeting, depth)
        rail.commit(self._exchange.commit)
        return rail

    def error_for(self, event: Event) -> RdmaOSError | Challenged:
        """What an event of failure means. Only `Rejected` and `Unauthorized` are final."""
        error = event.to_error("")
        if not isinstance(error, Rejected):
            return reworded(error, str(error).removeprefix(": "))
        data, status = event.private_data, event.status
        rejected = f"connecting by {self}: the peer rejected the request"
        if not self._framed:
            return Rejected(rejected, status=status, private_data=data)
        try:
            greeting = self._open(event)
        except OtherVersion as other:
            return Refused(str(other), status=status)
        except BadGreeting:
            # Linux answers like this for causes of its own too, so it is not final.
            cause = event.detail or f"status {status}"
            message = f"the request was turned down, but not by an rdmacm listener ({cause})"
            return Refused(message, status=status, private_data=data)
        data = greeting.private_data
        if greeting.kind == Kind.REJECT:
            reason = f" with {data!r}" if data else ""
            return Rejected(rejected + reason, status=status, private_data=data)
        if greeting.kind == Kind.CHALLENGE and self._ask.key and self._ask.kind in _CHALLENGEABLE:
            return Challenged(Ask(Kind.RESPONSE, b"", self._exchange.next_key))
        # Quoted, so that a peer's words stay text in a log or a terminal.
        words = f"the listener says {data.decode(errors='replace')!r}"
        return (Unauthorized if greeting.kind == Kind.UNAUTHORIZED else Refused)(
            words, status=status
        )

    def _open(self, reply: Event) -> Greeting:
        try:
            return self._exchange.open(decode_greeting(reply.private_data))
        except BadProof:
            raise Unauthorized(_UNPROVEN) from None

    def explain_silence(self) -> str:
        transport_id = self.cm_id.transport_id if self.cm_id else None
        return transport_id.explain_silence() if transport_id else ""

    def close(self) -> None:
        if self.rail:
            self.rail.end(ConnectionClosed("the attempt was given up"))
        elif self.cm_id:
            self.cm_id.close()

    def _finish_step(self, name: str) -> None:
        now = time.monotonic()
        self._steps[name], self._step_began = now - self._step_began, now


def reworded(error: RdmaOSError, message: str) -> RdmaOSError:
    """The same error with another message."""
    other = type(error)(message, error.errno)
    other.__dict__.update(error.__dict__)
    return other
