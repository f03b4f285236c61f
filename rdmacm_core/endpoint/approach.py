"""One client's way in: all its attempts, from the first request until it commits to one."""

import contextlib
import errno
import time
from typing import TYPE_CHECKING

from rdmacm_core.cm.events import Event
from rdmacm_core.cm.id import CmId
from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.caretaker import caretaker
from rdmacm_core.endpoint.link import Link
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.errors import ConnectionClosed, InvalidState, RdmaError, RdmaOSError, Timeout
from rdmacm_core.events import checked_private_data
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.verbs import BufferLike

if TYPE_CHECKING:
    from rdmacm_core.endpoint.reception import Reception

MAX_ATTEMPTS = 16


def turn_down(cm_id: CmId, data: bytes) -> None:
    with contextlib.suppress(OSError):  # The client may have gone already.
        cm_id.reject(data[: cm_id.private_data_limit("reject")])
    cm_id.close()


def unavailable(reason: str, framed: bool) -> bytes:
    return wire.Greeting(wire.Kind.UNAVAILABLE, reason.encode()[:100]).encode() if framed else b""


_ANOTHER_HAS_WON = unavailable("another attempt has won", True)


class Approach:
    """Guarded by the service lock."""

    winner: Link | None = None
    error: RdmaError | None = None
    answered = False
    claimed = False
    """The user holds it as a Request, so its connection is not for the listener's queue."""

    def __init__(
        self, reception: "Reception", event: Event, greeting: wire.Greeting | None
    ) -> None:
        first = event.id
        assert first.peer_address and first.local_address and first.device
        self._reception = reception
        self.greeting = greeting
        self.private_data = greeting.private_data if greeting else event.private_data
        self.peer_address = first.peer_address.on(first.transport)
        self.local_address = first.local_address.on(first.transport)
        self.transport, self.backend = first.transport or "", first.backend or ""
        capabilities, framed = first.device.capabilities, greeting is not None
        self.limits = {
            call: first.private_data_limit(call) - wire.overhead(call, capabilities) * framed
            for call in ("accept", "reject")
        }
        self.requests: dict[CmId, tuple[Event, wire.Greeting | None]] = {first: (event, greeting)}
        self.attempts = 1
        self._links: list[Link] = []
        self._terms: tuple[bytes, Domain | None] | None = None
        self._timer: Timer | None = None
        self.arrived_at = self.accepted_at = time.monotonic()

    @property
    def settled(self) -> bool:
        return bool(self.winner or self.error)

    def add(self, event: Event, greeting: wire.Greeting) -> None:
        """Another attempt of the same client."""
        self.attempts += 1
        self.requests[event.id] = event, greeting
        if self._terms:
            service.call_soon(self._answer_requests)

    def lapsed(self, cm_id: CmId) -> None:
        if self.requests.pop(cm_id, None):
            cm_id.close()
            self._check_hope(ConnectionClosed(f"the client at {self.peer_address} gave up"))

    def accept(self, data: BufferLike, domain: Domain | None) -> None:
        self._terms = self._checked_answer("accept", data), domain
        self.answered = True
        if not self.settled:
            self.accepted_at = time.monotonic()
            self._reception.handshakes[self] = None
            self.expire_after(self._reception.config.handshake_timeout)
            self._answer_requests()

    def reject(self, data: BufferLike) -> None:
        data = self._checked_answer("reject", data)
        self.answered = True
        reply = wire.Greeting(wire.Kind.REJECT, data).encode() if self.greeting else data
        self._settle(InvalidState("the request was rejected"), reply)

    def refuse(self, reason: str, error: RdmaError | None = None) -> None:
        self._settle(error or InvalidState(reason), unavailable(reason, bool(self.greeting)))

    def expire_after(self, seconds: float) -> None:
        """Give the client this long, from when it was accepted, to commit."""
        if self._timer:
            self._timer.cancel()
        delay = self.accepted_at + seconds - time.monotonic()
        self._timer = service.call_later(delay, self._expire)

    def _expire(self) -> None:
        error = Timeout(f"the client at {self.peer_address} did not finish its handshake in time")
        self.refuse("it timed out", error)

    def _checked_answer(self, call: str, data: BufferLike) -> bytes:
        if self.answered:
            raise InvalidState("the request has been answered already")
        return checked_private_data(
            data, self.limits[call], call, f"{self.backend} {self.transport}"
        )

    def _answer_requests(self) -> None:
        while self._terms and self.requests and not self.settled:
            cm_id, (event, greeting) = self.requests.popitem()
            self._reception.requests.pop(cm_id, None)
            try:
                self._open(cm_id, event, greeting, *self._terms)
            except (RdmaError, MemoryError) as error:
                turn_down(cm_id, unavailable("it cannot set up a connection", bool(greeting)))
                self._reception.complain(self, error)
                self._check_hope(
                    error
                    if isinstance(error, RdmaError)
                    else RdmaOSError("no memory", errno.ENOMEM)
                )

    def _open(
        self,
        cm_id: CmId,
        event: Event,
        greeting: wire.Greeting | None,
        data: bytes,
        domain: Domain | None,
    ) -> None:
        link = Link(cm_id, self._reception.config, domain)
        try:
            asked = event.param
            link.meet(greeting or event.private_data, asked.initiator_depth)
            link.setup["create_qp"] = time.monotonic() - self.accepted_at
            cm_id.accept(
                link.greeting(wire.Kind.ACCEPT, data),
                responder_resources=min(link.depths[0], asked.responder_resources),
                initiator_depth=min(link.depths[1], asked.initiator_depth),
            )
        except BaseException as error:
            link.end(ConnectionClosed(str(error)))
            raise
        self._links.append(link)
        link.observer = self._observe
        if link.protocol.ready:
            self._observe(link)
        else:
            caretaker.watch(link)

    def _observe(self, link: Link) -> None:
        if self.settled:
            return
        if link.protocol.ready:
            self._links.remove(link)
            self.winner, link.observer = link, None
            link.setup = {"request": self.accepted_at - self.arrived_at, **link.setup}
            link.setup["handshake"] = time.monotonic() - self.accepted_at - link.setup["create_qp"]
            self._settle(None, _ANOTHER_HAS_WON)
        elif link.ended:
            self._links.remove(link)
            self._check_hope(link.worded(link.ended))

    def _check_hope(self, error: RdmaError) -> None:
        if not self.requests and not self._links:
            self._settle(error, b"")

    def _settle(self, error: RdmaError | None, reply: bytes) -> None:
        if self.error or (error and self.winner):
            return
        self.error = error
        if self._timer:
            self._timer.cancel()
        while self.requests:
            cm_id, _ = self.requests.popitem()
            self._reception.requests.pop(cm_id, None)
            turn_down(cm_id, reply)
        while self._links:
            self._links.pop().end(ConnectionClosed("the client did not commit to it"))
        self._reception.settled(self, reply)
