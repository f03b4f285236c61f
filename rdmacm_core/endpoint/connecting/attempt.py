"""A client's try at one path."""

import errno
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from rdmacm_core.address import Address, source_for
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.id import CmId, Event
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.connecting.paths import Path, setbacks
from rdmacm_core.endpoint.fabrics import new_id
from rdmacm_core.endpoint.greeting import (
    PROVEN,
    BadGreeting,
    Greeting,
    Kind,
    OtherVersion,
    decode_greeting,
    room_for_user,
)
from rdmacm_core.endpoint.proofs import BadProof, Exchange, Session
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.seats import Seat
from rdmacm_core.errors import (
    ConnectionClosed,
    RdmaOSError,
    Refused,
    Rejected,
    Unauthorized,
    Unreachable,
)
from rdmacm_core.events import checked_private_data
from rdmacm_core.transport.contract import NotMine

_RESOLVE_TIMEOUT = 10.0
_SLOW_FAILURE = 0.2
"""Seconds. A quicker failure is cheaper to meet again than to be wrong about."""
_CHALLENGEABLE = Kind.REQUEST, Kind.KNOCK
_NO_ANSWER = Greeting(Kind.ACCEPT)
_UNPROVEN = "the listener did not prove that it knows the secret"


@dataclass(slots=True)
class Ask:
    """What an attempt's request is to say."""

    kind: Kind
    data: bytes
    key: bytes = field(repr=False)
    """What it proves, or nothing."""


class Challenged(Exception):
    """The listener has proved itself and said yes, and wants this in response."""

    def __init__(self, response: Ask) -> None:
        super().__init__()
        self.response = response


class Attempt:
    """Its steps follow its id's events, in the order of the methods here. None of them waits."""

    _exchange: Exchange

    def __init__(self, config: EndpointConfig, ask: Ask, path: Path) -> None:
        self.config, self.ask, self.path = config, ask, path
        self.cm_id: CmId | None = None
        self.association: Association | None = None
        self.rail: Rail | None = None
        self.session: Session | None = None
        self.answer = _NO_ANSWER
        """The listener's, once it has come. With raw framing it has only the private data."""
        self.error: RdmaOSError | None = None
        self.device = path.nic.device if path.nic else ""
        """The name of the one that it sets out from, once that is known."""
        self.claimed = False
        """Its fabric has taken the address as its own."""
        self.found_nobody = False
        """The peer's host has said that nothing listens there."""
        self.refusal: int | None = None
        """The kind of the greeting with which the listener has turned it down."""
        self.is_routed = self.is_ending = self.was_passed_over = False
        self.is_awaited = True
        self.fallbacks: Sequence[Attempt] = ()
        """Those that start only if it fails."""
        self._framed = config.framing == "message"
        self._led_by: Attempt | None = None
        self._steps: dict[str, float] = {}
        self._began = self._ended = self._step_began = 0.0
        self._depth = 0

    def __str__(self) -> str:
        return f"{self.path.fabric} to {self.path.address.on(None)}"

    def again(self, ask: Ask) -> "Attempt":
        """A new attempt on the same path, which takes this one's place."""
        other = Attempt(self.config, ask, self.path)
        other.fallbacks, other.is_awaited, self.is_awaited = self.fallbacks, self.is_awaited, False
        return other

    def follow(self, path: Path) -> "Attempt":
        """An attempt on a path that this one's answer has suggested."""
        other = Attempt(self.config, Ask(Kind.FOLLOW, b"", self._exchange.next_key), path)
        other._led_by = self
        return other

    def resolve_addr(self, channel: DirectChannel, sources: list[Address]) -> None:
        fabric, address, nic = self.path
        source = nic.address if nic else source_for([address], sources) if sources else None
        self._began = self._step_began = time.monotonic()
        self.cm_id = cm_id = new_id(channel, self.config, fabric.plugin.name, fabric.spec.name)
        try:
            cm_id.resolve_addr(address, source=source, timeout=_RESOLVE_TIMEOUT)
        except NotMine:
            self.was_passed_over = True
            raise
        self.claimed = cm_id.backend is not None
        if device := cm_id.device:
            self.device = device.name

    def resolve_route(self) -> None:
        assert self.cm_id and self.cm_id.device
        self._finish_step("resolve_addr")
        self.claimed, self.device = True, self.cm_id.device.name
        self.cm_id.resolve_route(_RESOLVE_TIMEOUT)

    def request(self, seat: Seat, nonce: bytes, number: int, features: int) -> None:
        cm_id, kind, data, key = self.cm_id, self.ask.kind, self.ask.data, self.ask.key
        assert cm_id and cm_id.device
        self._finish_step("resolve_route")
        self.is_routed = True
        if data:
            limit = room_for_user("connect", cm_id.device.capabilities, self._framed, bool(key))
            checked_private_data(
                data, limit, "connect", f"{self.path.fabric}{' with a secret' * bool(key)}"
            )
        if kind is Kind.KNOCK:  # Whoever answers must find nothing behind this queue pair.
            cm_id.create_qp(max_send_wr=1, max_recv_wr=1)
        else:
            self.association, self.rail = seat.take(cm_id, initiator=True)
        self._finish_step("create_qp")
        if self._framed:
            offer = self.rail.greeting(kind) if self.rail else Greeting(kind)
            features |= offer.features | PROVEN * bool(key)
            offer = offer._replace(private_data=data, nonce=nonce, number=number, features=features)
            self._exchange = Exchange(offer, key)
            data = self._exchange.sent
        responder_resources, initiator_depth = self.rail.depths if self.rail else (None, None)
        cm_id.connect(
            data, responder_resources=responder_resources, initiator_depth=initiator_depth
        )

    def read_answer(self, established: Event) -> None:
        self._finish_step("handshake")
        self._depth = established.param.initiator_depth
        if not self._framed:
            self.answer = Greeting(Kind.ACCEPT, established.private_data)
            return
        try:
            self.answer = self._open(established)
        except BadGreeting as error:
            if self.ask.key:
                raise Unauthorized(f"{_UNPROVEN}: {error}") from None
            raise Unreachable(str(error), errno.EPROTO) from None
        if self.answer.kind != Kind.ACCEPT or not self.rail:
            raise Unreachable("the peer accepted without a greeting of its own", errno.EPROTO)

    def commit(self) -> Rail:
        """Make this attempt the connection."""
        rail, answer = self.rail, self.answer
        assert rail and self.association
        rail.setup = self._steps
        if self._led_by:
            first = self._led_by.answer
            answer = answer._replace(private_data=first.private_data, paths=first.paths)
        if self._framed:
            self.session = Session(self._exchange, answer.number, answer.paths)
            rail.meet(answer, self._depth)
            self.association.commit(rail, self._exchange.commit)
        else:
            rail.meet(answer.private_data, self._depth)
            self.association.commit(rail)
        if self.path.is_adapter:
            setbacks.forgive(*self._setback)
        return rail

    def error_for(self, event: Event) -> RdmaOSError | Challenged:
        """What an event of failure means. Only `Rejected` and `Unauthorized` are final."""
        assert self.cm_id
        error, self.was_passed_over = event.to_error(""), self.cm_id.backend is None
        if not isinstance(error, Rejected):
            self.found_nobody = isinstance(error, Refused)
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
        data, self.refusal = greeting.private_data, greeting.kind
        if greeting.kind == Kind.REJECT:
            reason = f" with {data!r}" if data else ""
            return Rejected(rejected + reason, status=status, private_data=data)
        if greeting.kind == Kind.CHALLENGE and self.ask.key and self.ask.kind in _CHALLENGEABLE:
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

    def note_failure(self, error: RdmaOSError) -> None:
        self.error, self._ended = error, time.monotonic()

    @property
    def was_in_vain(self) -> bool:
        """Whether it is an adapter's, and has been waited for at some length."""
        took = (self._ended or time.monotonic()) - self._began
        return self.path.is_adapter and self.is_awaited and took > _SLOW_FAILURE

    def remember_setback(self) -> None:
        setbacks.note(*self._setback)

    def has_failed_lately(self) -> bool:
        return self.path.is_adapter and setbacks.has(*self._setback)

    @property
    def _setback(self) -> tuple[str, Address, str]:
        return self.device, self.path.address, (self._led_by or self).path.address.host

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
