"""A listener's handshake with one client, from its first request until it commits or fails.

A client that races fabrics makes several attempts, each of which arrives as an id of its own.

- The application sees one request, and every attempt gets the same answer.
- An attempt is a bare id until it is accepted, and a Rail from then on. The first Rail that
  becomes ready wins, and all other attempts are ended.
- The state changes only here. It reaches one of its final values once, and `on_finish` is then
  called. By that time the handshake holds nothing but the winner.
- The service lock guards it, and nothing here waits.
"""

import contextlib
import time
from collections.abc import Callable
from enum import Enum, auto

from rdmacm_core.cm.events import Event
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.greeting import Greeting, Kind, refusal, room_for_user
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.shortage import as_rdma_error
from rdmacm_core.errors import ConnectionClosed, InvalidState, RdmaError
from rdmacm_core.runtime.service import service

_ANOTHER_HAS_WON = refusal("another attempt has won", True)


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


class Handshake:
    def __init__(
        self,
        config: EndpointConfig,
        request: Event,
        greeting: Greeting | None,
        on_finish: Callable[["Handshake"], None],
    ) -> None:
        first = request.id
        assert first.peer_address and first.local_address and first.device
        self.state = HandshakeState.PENDING
        self.greeting = greeting
        self.private_data = greeting.private_data if greeting else request.private_data
        self.transport, self.backend = first.transport or "", first.backend or ""
        self.peer_address = first.peer_address.on(self.transport)
        self.local_address = first.local_address.on(self.transport)
        self.attempts = 0
        self.winner: Rail | None = None
        self.error: RdmaError | None = None
        """Why it finished with no winner."""
        self.last_word = b""
        """The reply for attempts that come after the finish. With none, they start afresh."""
        self.arrived_at = self.accepted_at = time.monotonic()
        self._config, self._capabilities = config, first.device.capabilities
        self._on_finish = on_finish
        self._requests: dict[CmId, tuple[Event, Greeting | None]] = {}
        self._rails: list[Rail] = []
        self._answer = b""
        self._domain: Domain | None = None
        self.add_attempt(request, greeting)

    @property
    def finished(self) -> bool:
        return self.winner is not None or self.error is not None

    def private_data_limit(self, call: str) -> int:
        return room_for_user(call, self._capabilities, self.greeting is not None)

    def add_attempt(self, request: Event, greeting: Greeting | None) -> None:
        """Take over a requesting id. Its `context` leads here until it is answered."""
        self.attempts += 1
        self._requests[request.id] = request, greeting
        request.id.context = self
        if self.state is HandshakeState.ACCEPTING:
            service.call_soon(self._accept_requests)

    def drop_attempt(self, cm_id: CmId) -> None:
        """The client has withdrawn a request that we had not answered."""
        if self._requests.pop(cm_id, None):
            cm_id.close()
            self._fail_if_last(ConnectionClosed(f"the client at {self.peer_address} gave up"))

    def accept(self, private_data: bytes, domain: Domain | None) -> None:
        self.state, self.accepted_at = HandshakeState.ACCEPTING, time.monotonic()
        self._answer, self._domain = private_data, domain
        self._accept_requests()

    def reject(self, private_data: bytes) -> None:
        reply = Greeting(Kind.REJECT, private_data).encode() if self.greeting else private_data
        self._finish(HandshakeState.REJECTED, InvalidState("the request was rejected"), reply)

    def refuse(self, reason: str, error: RdmaError | None = None) -> None:
        """Turn the client down with `reason`. `error` is for a caller that waits on our side."""
        reply = refusal(reason, self.greeting is not None)
        self._finish(HandshakeState.REFUSED, error or InvalidState(reason), reply)

    def time_out(self, error: RdmaError) -> None:
        """Drop the client, unless it has committed and we have only been slow to look."""
        for rail in list(self._rails):
            self._on_rail_change(rail)
        reply = refusal("it timed out", self.greeting is not None)
        self._finish(HandshakeState.FAILED, error, reply)

    def _accept_requests(self) -> None:
        while self._requests:
            cm_id, (request, greeting) = self._requests.popitem()
            cm_id.context = None
            try:
                rail = self._accept(request, greeting)
            except BaseException as raised:
                turn_down(cm_id, refusal("it cannot set up a connection", greeting is not None))
                error = as_rdma_error(raised)
                self._fail_if_last(error or ConnectionClosed("accepting it was interrupted"))
                if error is None:
                    raise
            else:
                self._on_rail_change(rail)

    def _accept(self, request: Event, greeting: Greeting | None) -> Rail:
        cm_id, asked = request.id, request.param
        rail = Rail(cm_id, self._config, self._domain)
        try:
            rail.meet(greeting or request.private_data, asked.initiator_depth)
            rail.setup["request"] = self.accepted_at - self.arrived_at
            rail.setup["create_qp"] = time.monotonic() - self.accepted_at
            answer = rail.greeting(Kind.ACCEPT)._replace(private_data=self._answer)
            cm_id.accept(
                answer.encode() if greeting else self._answer,
                responder_resources=min(rail.depths[0], asked.responder_resources),
                initiator_depth=min(rail.depths[1], asked.initiator_depth),
            )
            rail.observe(self._on_rail_change)
            self._rails.append(rail)
        except BaseException as error:
            rail.end(ConnectionClosed(str(error)))
            raise
        return rail

    def _on_rail_change(self, rail: Rail) -> None:
        ready = rail in self._rails and rail.ready  # Asking may itself bring us here.
        if rail not in self._rails:
            return
        if ready:
            self._rails.remove(rail)
            self.winner = rail
            rail.setup["handshake"] = time.monotonic() - self.accepted_at - rail.setup["create_qp"]
            self._finish(HandshakeState.ESTABLISHED, None, _ANOTHER_HAS_WON)
        elif ended := rail.ended:
            self._rails.remove(rail)
            message = f"the handshake with {self.peer_address} failed: {ended}"
            self._fail_if_last(type(ended)(message, ended.errno))

    def _fail_if_last(self, error: RdmaError) -> None:
        if not self._requests and not self._rails:
            self._finish(HandshakeState.FAILED, error, b"")

    def _finish(self, state: HandshakeState, error: RdmaError | None, last_word: bytes) -> None:
        if self.state not in (HandshakeState.PENDING, HandshakeState.ACCEPTING):
            return
        self.state, self.error, self.last_word = state, error, last_word
        while self._requests:
            turn_down(self._requests.popitem()[0], last_word)
        while self._rails:
            self._rails.pop().end(ConnectionClosed("the client did not commit to it"))
        self._on_finish(self)


def turn_down(cm_id: CmId, reply: bytes) -> None:
    """Reject a requesting id, and close it."""
    cm_id.context = None
    with contextlib.suppress(RdmaError):  # The client may have gone already.
        cm_id.reject(reply[: cm_id.private_data_limit("reject")])
    cm_id.close()
