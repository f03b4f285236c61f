"""What a listener holds between a client's request and the application's `accept`.

    request -> pending -> accepting -> established -> the application

- `backlog` bounds what the application owes: pending requests, those that it has taken to look
  at, and established connections. Past it a client is refused at once.
- A request is accepted only when the application asks, and `accept` keeps at most
  `max_handshakes` accepting, and no more than `max_connections` has room for. The others stay
  pending, which costs no QP.
- A handshake is dropped at `handshake_timeout`. It is dropped sooner only when others wait for
  its place and no handshake at all has succeeded for STALL_TIME. Age alone does not tell a peer
  that stalls from one in a burst on a busy machine.
- The service lock guards it, and nothing here waits: callers do, on `bell`.
"""

import copy
import functools
import logging
import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence

from rdmacm_core.address import Address
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.id import CmId, Event
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.greeting import MAX_ATTEMPTS, RACING, Greeting, Kind, refusal
from rdmacm_core.endpoint.listening.admission import Admission, admit_rail
from rdmacm_core.endpoint.listening.binding import Roots
from rdmacm_core.endpoint.listening.handshake import Arrival, Handshake, HandshakeState, turn_down
from rdmacm_core.endpoint.listening.idleness import IdleWatch
from rdmacm_core.endpoint.listening.pings import KNOCK, Pings
from rdmacm_core.endpoint.listening.screening import Screen, TurnedAway, check_address, read_request
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.seats import Seat
from rdmacm_core.errors import DeviceRemoved, InvalidState, RdmaOSError, Timeout, Unauthorized
from rdmacm_core.events import EventType
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.runtime.waiting import Bell, inherited
from rdmacm_core.transport.ports import PORT_TAKEN

log = logging.getLogger("rdmacm.endpoint")

MAX_REMEMBERED_NONCES = 4096
STALL_TIME = 2.0

_TOO_MANY_CONNECTIONS = "it has too many connections"


class AcceptQueue:
    def __init__(
        self,
        config: EndpointConfig,
        addresses: Sequence[Address],
        private_data: bytes,
        domain: Domain | None,
    ) -> None:
        self.private_data, self.domain = private_data, domain
        self.bell = Bell()
        self.outcomes = Counter[HandshakeState]()
        self.unauthorized = 0
        self.connections: set[Association] = set()
        self._screen = Screen(config)
        self._admission = Admission()
        self._pings = Pings(config)
        self._idle_watch = IdleWatch(config)
        self._config = config
        # These two are ordered sets, oldest first.
        self._pending: OrderedDict[Handshake, None] = OrderedDict()
        self._accepting: OrderedDict[Handshake, None] = OrderedDict()
        self._established: deque[Association] = deque()
        self._taken: set[Handshake] = set()
        """The application has these as Requests, and gets their connections from those."""
        self._by_nonce: dict[bytes, Handshake] = {}
        self._last_words: OrderedDict[bytes, Greeting] = OrderedDict()
        self._last_success = -math.inf
        self._timer: Timer | None = None
        self._timer_due = math.inf
        self._error: RdmaOSError | None = None
        self._log = ThrottledLog(log)
        self._generation = service.generation
        channel = DirectChannel(self._on_event)
        open_roots = functools.partial(Roots, config, addresses, private_data, channel)
        try:
            self.roots = service.run_patiently(open_roots)
        except RdmaOSError as error:
            with service.lock:
                if error.errno not in PORT_TAKEN or not self._admission.take_over(addresses):
                    raise
                self.roots = open_roots()  # At once, or a rail would find nobody listening.

    @property
    def closed(self) -> bool:
        return self._error is not None

    @property
    def waiting(self) -> int:
        """How many clients have asked, and have been neither dropped nor handed over."""
        return len({*self._pending, *self._accepting, *self._taken}) + len(self._established)

    def check_open(self) -> None:
        if self._generation != service.generation:
            raise inherited("listener")
        if self._error:
            raise copy.copy(self._error)

    def has_request(self) -> bool:
        """Whether `next_request` would return or raise."""
        return bool(self._pending or self._error)

    def has_connection(self) -> bool:
        """Whether `next_connection` has anything to do."""
        return bool(self._established or self._may_accept() or self._error)

    def next_request(self) -> Handshake | None:
        with service.lock:
            self.check_open()
            if not self._pending:
                return None
            handshake = self._pending.popitem(last=False)[0]
            self._taken.add(handshake)
            self._changed()
            return handshake

    def next_connection(self) -> Association | None:
        """Accept the requests that are pending, and return a connection if one is established."""
        with service.lock:
            self.check_open()
            while not self._established and self._may_accept():
                self.accept(next(iter(self._pending)), self.private_data, self.domain)
            if not self._established:
                return None
            self.bell.set_readable(len(self._established) > 1 or self._may_accept())
            association = self._established.popleft()
            association.hand_over()
            return association

    def accept(self, handshake: Handshake, private_data: bytes, domain: Domain | None) -> None:
        if len(self._accepting) >= self._connections_left():
            handshake.refuse(_TOO_MANY_CONNECTIONS)
        if not handshake.finished:
            self._accepting[handshake] = None
            self._pending.pop(handshake, None)
            try:
                handshake.accept(private_data, Seat(self._config, domain))
            finally:
                self._changed()

    def close(self, error: RdmaOSError | None = None) -> None:
        """Refuse all who wait, but for those that the application has accepted itself."""
        if self._generation != service.generation:
            return
        with service.lock:
            self._error = self._error or error or InvalidState("the listener is closed")
            for handshake in [*self._pending, *(self._taken ^ self._accepting.keys())]:
                handshake.refuse("it has closed", self._error)
            self._pings.close()
            while self._established:
                self._established.popleft().abort()
            self._admission.close(self.roots)
            self._changed()
            if error is None:
                self.bell.close()

    # Admission

    def _on_event(self, event: Event) -> None:
        """This runs inside a transport's call, so what calls back into an id is put off."""
        if event.type is EventType.CONNECT_REQUEST:
            if (reply := self._admit(event)) is not None:
                service.call_soon(functools.partial(turn_down, event.id, reply))
        elif event.type is EventType.DEVICE_REMOVAL and event.id in self.roots:
            service.call_soon(functools.partial(self._on_removal, event.id))
        elif event.type is not EventType.ADDR_CHANGE and (handshake := event.id.context):
            service.call_soon(functools.partial(handshake.drop_attempt, event.id))

    def _admit(self, request: Event) -> bytes | None:
        """None if the request is taken in, else the private data to turn it down with."""
        framed = self._config.framing == "message"
        try:
            check_address(self._config, request.id.peer_address)
            if framed and request.private_data.startswith(KNOCK):
                return refusal("it answers pings, and not rping", framed)
            if framed:
                return self._admit_greeting(request, read_request(request.private_data))
            self._begin(Arrival(request, None))
            return None
        except TurnedAway as no:
            self.outcomes[HandshakeState.REFUSED] += 1
            self.unauthorized += no.kind is Kind.UNAUTHORIZED
            details = (
                request.id.local_address,
                request.id.peer_address,
                no.detail and f" ({no.detail})",
            )
            self._log.warning(f"the listener at %s refused %s: {no.reason}%s", *details)
            return refusal(no.reason, framed, no.kind)

    def _admit_greeting(self, request: Event, greeting: Greeting) -> bytes | None:
        if greeting.kind == Kind.JOIN:
            return admit_rail(request, greeting, self.roots)
        if self._error:  # Its ids are open only for rails that join.
            return refusal("it has closed", True)
        known = self._by_nonce.get(greeting.nonce)
        if greeting.kind in (Kind.RESPONSE, Kind.FOLLOW):
            if not known:  # It is late, or another host has the address that was suggested.
                return refusal("it has no such handshake under way", True)
            arrival = Arrival(request, self._screen.check_proof(greeting, known.keys))
        else:
            arrival = Arrival(request, self._screen.check_secret(greeting))
            if last_word := self._last_words.get(greeting.nonce):
                return arrival.encode(last_word)
            if not known or not greeting.features & RACING:
                self._by_nonce.setdefault(greeting.nonce, self._begin(arrival))
                return None
        if known.attempts >= MAX_ATTEMPTS:
            raise TurnedAway("it has seen too many attempts")
        known.add_attempt(arrival)
        return None

    def _begin(self, arrival: Arrival) -> Handshake:
        request, exchange = arrival
        if exchange and exchange.request.kind == Kind.PING:
            ping = Handshake(self._config, request, exchange, self._on_ping_finish, self.roots)
            self._pings.answer(ping)
            return ping
        if len(self._pending) + len(self._taken) + len(self._established) >= self._config.backlog:
            raise TurnedAway("its backlog is full")
        if self._connections_left() <= 0:
            raise TurnedAway(_TOO_MANY_CONNECTIONS)
        handshake = Handshake(self._config, request, exchange, self._on_finish, self.roots)
        self._pending[handshake] = None
        self._changed()
        return handshake

    def _connections_left(self) -> float:
        return (self._config.max_connections or math.inf) - len(self.connections)

    def _places(self) -> float:
        """How many may be accepting. With no connection left, `accept` refuses the pending."""
        return min(self._config.max_handshakes, max(self._connections_left(), 1))

    def _may_accept(self) -> bool:
        accepting = len(self._accepting)
        return bool(self._pending) and (not accepting or accepting < self._places())

    # Outcomes

    def _on_ping_finish(self, ping: Handshake) -> None:
        self._pings.on_finish(ping)
        self._retire_nonce(ping)

    def _on_finish(self, handshake: Handshake) -> None:
        self.unauthorized += isinstance(handshake.error, Unauthorized)
        self.outcomes[handshake.state] += 1
        if association := handshake.winner:
            self._last_success = time.monotonic()
            self._idle_watch.on_connection(association.first, handshake.greeting, self.roots)
            if not association.ended:
                self.connections.add(association)
                association.at_end.append(functools.partial(self.connections.discard, association))
                if association.rejoins and handshake.session:
                    self._admission.add(association, handshake.session)
            if handshake not in self._taken:
                self._established.append(association)
        else:
            self._report(handshake)
        self._pending.pop(handshake, None)
        self._accepting.pop(handshake, None)
        self._taken.discard(handshake)
        self._retire_nonce(handshake)
        self._changed()

    def _retire_nonce(self, handshake: Handshake) -> None:
        greeting = handshake.greeting
        if not greeting or self._by_nonce.get(greeting.nonce) is not handshake:
            return
        del self._by_nonce[greeting.nonce]
        if greeting.features & RACING and handshake.last_word:
            self._last_words[greeting.nonce] = handshake.last_word
            if len(self._last_words) > MAX_REMEMBERED_NONCES:
                self._last_words.popitem(last=False)

    def _report(self, handshake: Handshake) -> None:
        error = handshake.error
        details = handshake.local_address, handshake.peer_address, error
        if handshake.state is HandshakeState.REJECTED or error is self._error:
            log.info("the listener at %s turned down %s: %s", *details)  # As the application asked.
        elif handshake.state is HandshakeState.REFUSED:
            self._log.warning("the listener at %s refused %s: %s", *details)
        else:
            # One kind for each errno, so that a flood of one does not hide another.
            code = getattr(error, "errno", None)
            suffix = f" (errno {code})" if code else ""
            self._log.warning(f"the listener at %s could not accept %s: %s{suffix}", *details)

    def _on_removal(self, root: CmId) -> None:
        if root in self.roots:
            error = DeviceRemoved(f"the device under the listener at {root.local_address} is gone")
            log.warning("%s", error)
            self.roots.drop(root)
            if not self.roots:
                self.close(error)

    def _changed(self) -> None:
        # The timer is left to fire early, so a steady stream of clients never sets it again.
        due = self._next_drop()
        if due < self._timer_due or (self._error and not self._accepting):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = None, due
            if self._accepting:
                self._timer = service.call_later(due - time.monotonic(), self._drop_overdue)
        self.bell.set_readable(self.has_connection())
        self.bell.ring()

    # Deadlines

    def _next_drop(self) -> float:
        """When the oldest handshake will have had its time."""
        if not self._accepting:
            return math.inf
        began = next(iter(self._accepting)).accepted_at
        due = began + self._config.handshake_timeout
        if len(self._accepting) + bool(self._pending) > self._places():
            return min(due, max(began, self._last_success) + STALL_TIME)
        return due

    def _drop_overdue(self) -> None:
        self._timer, self._timer_due = None, math.inf
        while self._next_drop() <= time.monotonic():
            oldest = next(iter(self._accepting))
            peer = oldest.peer_address
            oldest.time_out(Timeout(f"the client at {peer} did not finish its handshake in time"))
        self._changed()
