"""A listener's handshake with one client, from its first request until it commits or fails.

A client that races fabrics makes several attempts, each of which arrives as an id of its own.

- The application sees one request, and every attempt gets the same answer.
- An attempt is a bare id until it is accepted, and a Rail from then on. The first Rail that
  becomes ready, with the right proof, wins, and all other attempts are ended.
- A request's proof may be a recording, and a Rail in a Domain can reach all of that at once. So
  with both a secret and a Domain, the request is challenged, and only its response gets a Rail.
- The state changes only here. It reaches one of its final values once, and `on_finish` is then
  called. By that time the handshake holds nothing but the winner.
- The service lock guards it, and nothing here waits.
"""

import contextlib
import time
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from rdmacm_core.address import Address
from rdmacm_core.cm.id import CmId, Event
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.greeting import (
    PATHS,
    RAILS,
    Greeting,
    Kind,
    no_because,
    room_for_paths,
    room_for_user,
)
from rdmacm_core.endpoint.proofs import BadProof, Exchange, Session
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.seats import Seat
from rdmacm_core.endpoint.shortage import as_rdma_error
from rdmacm_core.endpoint.suggestions import encode_suggestions, suggest
from rdmacm_core.errors import ConnectionClosed, InvalidState, RdmaError, Unauthorized
from rdmacm_core.runtime.service import service

_ANOTHER_HAS_WON = no_because("another attempt has won")


class HandshakeState(Enum):
    PENDING = auto()
    """The request has not been answered."""
    ACCEPTING = auto()
    """It is accepted, and the client has yet to commit."""
    ESTABLISHED = auto()
    REJECTED = auto()
    """The application said no."""
    REFUSED = auto()
    """The listener said no."""
    FAILED = auto()
    """The client left or stalled, or its connection could not be set up."""

    __hash__ = object.__hash__  # Enum's own is written in Python.


class Arrival(NamedTuple):
    """An attempt that has not been answered. Raw framing has no exchange."""

    event: Event
    exchange: Exchange | None

    def encode(self, reply: Greeting) -> bytes:
        if self.exchange:
            return self.exchange.seal(reply)
        return reply.private_data if reply.kind in (Kind.ACCEPT, Kind.REJECT) else b""

    def turn_down(self, reply: Greeting) -> None:
        turn_down(self.event.id, self.encode(reply))


class Handshake:
    def __init__(
        self,
        config: EndpointConfig,
        request: Event,
        exchange: Exchange | None,
        on_finish: Callable[["Handshake"], None],
        roots: Iterable[CmId] = (),
    ) -> None:
        """`roots` are the listener's ids, whose addresses it may suggest."""
        first = request.id
        local, peer, device = first.local_address, first.peer_address, first.device
        assert local and peer and device
        self.state = HandshakeState.PENDING
        self.greeting = exchange.request if exchange else None
        self.private_data = (self.greeting or request).private_data
        self.transport, self.backend = first.transport or "", first.backend or ""
        self.attempts = 0
        self.keys: list[bytes] = []
        """Those that our answers have given, under which further attempts may come."""
        self.winner: Association | None = None
        self.session: Session | None = None
        """The winner's, with message framing."""
        self.error: RdmaError | None = None
        """Why it finished with no winner."""
        self.last_word: Greeting | None = None
        """The reply for attempts that come after the finish. With none, they start afresh."""
        self.arrived_at = self.accepted_at = time.monotonic()
        self._config, self._capabilities = config, device.capabilities
        self._local, self._peer = local, peer
        self._on_finish, self._roots = on_finish, roots
        self._proven = bool(exchange and exchange.proven)
        self._requests: dict[CmId, Arrival] = {}
        self._rails: dict[Rail, tuple[Association, Exchange | None]] = {}
        self._responses_due = 0
        self._answer = b""
        self._seat = Seat(config)
        self.add_attempt(Arrival(request, exchange))

    @property
    def local_address(self) -> Address:
        return self._local.on(self.transport)

    @property
    def peer_address(self) -> Address:
        return self._peer.on(self.transport)

    @property
    def finished(self) -> bool:
        return self.winner is not None or self.error is not None

    def private_data_limit(self, call: str) -> int:
        return room_for_user(call, self._capabilities, self.greeting is not None, self._proven)

    def add_attempt(self, arrival: Arrival) -> None:
        """Take over a requesting id. Its `context` leads here until it is answered."""
        self.attempts += 1
        if arrival.exchange and arrival.exchange.request.kind == Kind.RESPONSE:
            self._responses_due -= 1
        self._requests[arrival.event.id] = arrival
        arrival.event.id.context = self
        if self.state is HandshakeState.ACCEPTING:
            service.call_soon(self._accept_requests)

    def drop_attempt(self, cm_id: CmId) -> None:
        """The client has withdrawn a request that we had not answered."""
        if self._requests.pop(cm_id, None):
            cm_id.close()
            self._fail_if_last(ConnectionClosed(f"the client at {self.peer_address} gave up"))

    def accept(self, private_data: bytes, seat: Seat) -> None:
        self.state, self.accepted_at = HandshakeState.ACCEPTING, time.monotonic()
        self._answer, self._seat = private_data, seat
        self._accept_requests()

    def reject(self, private_data: bytes) -> None:
        reply = Greeting(Kind.REJECT, private_data)
        self._finish(HandshakeState.REJECTED, InvalidState("the request was rejected"), reply)

    def refuse(self, reason: str, error: RdmaError | None = None) -> None:
        """Turn the client down with `reason`. `error` is for a caller that waits on our side."""
        self._finish(HandshakeState.REFUSED, error or InvalidState(reason), no_because(reason))

    def time_out(self, error: RdmaError) -> None:
        """Drop the client, unless it has committed and we have only been slow to look."""
        for rail in list(self._rails):
            self._on_rail_change(rail)
        self._finish(HandshakeState.FAILED, error, no_because("it timed out"))

    def _accept_requests(self) -> None:
        while self._requests:
            cm_id, arrival = self._requests.popitem()
            cm_id.context = None
            if arrival.exchange and self._must_challenge(arrival.exchange):
                arrival.turn_down(Greeting(Kind.CHALLENGE))
                self.keys.append(arrival.exchange.next_key)
                self._responses_due += 1
                continue
            try:
                rail = self._accept(arrival)
            except BaseException as raised:
                arrival.turn_down(no_because("it cannot set up a connection"))
                error = as_rdma_error(raised)
                self._fail_if_last(error or ConnectionClosed("accepting it was interrupted"))
                if error is None:
                    raise
            else:
                self._on_rail_change(rail)

    def _must_challenge(self, exchange: Exchange) -> bool:
        if exchange.request.kind == Kind.REQUEST:
            return exchange.proven and self._seat.domain is not None
        return exchange.request.kind == Kind.KNOCK

    def _accept(self, arrival: Arrival) -> Rail:
        cm_id, asked, exchange = arrival.event.id, arrival.event.param, arrival.exchange
        association, rail = self._seat.take(cm_id, initiator=False)
        try:
            # Only the first attempt need bring the client's data.
            offer = exchange and exchange.request._replace(private_data=self.private_data)
            rail.meet(offer or arrival.event.private_data, asked.initiator_depth)
            rail.setup["request"] = self.accepted_at - self.arrived_at
            rail.setup["create_qp"] = time.monotonic() - self.accepted_at
            answer = self._complete(rail.greeting(Kind.ACCEPT), arrival)
            cm_id.accept(
                arrival.encode(answer),
                responder_resources=min(rail.depths[0], asked.responder_resources),
                initiator_depth=min(rail.depths[1], asked.initiator_depth),
            )
            if exchange and answer.paths:
                self.keys.append(exchange.next_key)
            rail.observe(self._on_rail_change)
            self._rails[rail] = association, exchange
        except BaseException as error:
            rail.end(ConnectionClosed(str(error)))
            raise
        return rail

    def _complete(self, answer: Greeting, arrival: Arrival) -> Greeting:
        exchange, cm_id, config = arrival.exchange, arrival.event.id, self._config
        assert cm_id.device
        # A client that follows a suggestion has had the data with it.
        data = b"" if exchange and exchange.request.kind == Kind.FOLLOW else self._answer
        paths = b""
        if exchange and exchange.request.features & PATHS:
            suggested = suggest(config, self._roots, cm_id, bool(answer.features & RAILS))
            room = room_for_paths(cm_id.device.capabilities, exchange.proven, data)
            paths = encode_suggestions(suggested, room)
        return answer._replace(private_data=data, number=config.rails, paths=paths)

    def _on_rail_change(self, rail: Rail) -> None:
        ready = rail in self._rails and rail.ready  # Asking may itself bring us here.
        if rail not in self._rails:
            return
        if ready:
            self._on_commit(rail, *self._rails.pop(rail))
        elif ended := rail.ended:
            del self._rails[rail]
            message = f"the handshake with {self.peer_address} failed: {ended}"
            self._fail_if_last(type(ended)(message, ended.errno))

    def _on_commit(self, rail: Rail, association: Association, exchange: Exchange | None) -> None:
        if exchange:
            try:
                exchange.take_commit(rail.proof)
            except BadProof:
                error = Unauthorized("the client did not prove that it knows the secret")
                rail.end(error)
                return self._fail_if_last(error, HandshakeState.REFUSED)
            self.session = Session(exchange, self._config.rails)
        try:
            association.admit(rail)
        except (RdmaError, OSError, MemoryError) as raised:
            failure = as_rdma_error(raised) or ConnectionClosed(str(raised))
            rail.end(ConnectionClosed(str(failure)))
            return self._fail_if_last(failure)
        self.winner = association
        rail.setup["handshake"] = time.monotonic() - self.accepted_at - rail.setup["create_qp"]
        self._finish(HandshakeState.ESTABLISHED, None, _ANOTHER_HAS_WON)

    def _fail_if_last(
        self, error: RdmaError, state: HandshakeState = HandshakeState.FAILED
    ) -> None:
        if not self._requests and not self._rails and self._responses_due <= 0:
            self._finish(state, error, None)

    def _finish(
        self, state: HandshakeState, error: RdmaError | None, last_word: Greeting | None
    ) -> None:
        if self.state not in (HandshakeState.PENDING, HandshakeState.ACCEPTING):
            return
        self.state, self.error, self.last_word = state, error, last_word
        while last_word and self._requests:
            self._requests.popitem()[1].turn_down(last_word)
        while self._rails:
            self._rails.popitem()[0].end(ConnectionClosed("the client did not commit to it"))
        self._on_finish(self)


def turn_down(cm_id: CmId, reply: bytes) -> None:
    """Reject a requesting id, and close it."""
    cm_id.context = None
    with contextlib.suppress(RdmaError):  # The client may have gone already.
        cm_id.reject(reply[: cm_id.private_data_limit("reject")])
    cm_id.close()
