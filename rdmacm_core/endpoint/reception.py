"""A listener's work: admitting requests within its limits, and queueing finished connections.

It never waits, and the service lock guards it.
"""

import copy
import functools
import ipaddress
import logging
from collections import OrderedDict, deque
from collections.abc import Sequence

from rdmacm_core.address import Address
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.events import Event
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.approach import MAX_ATTEMPTS, Approach, turn_down, unavailable
from rdmacm_core.endpoint.binding import open_roots
from rdmacm_core.endpoint.checks import check_listener
from rdmacm_core.endpoint.closing import abort
from rdmacm_core.endpoint.link import Link
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.errors import DeviceRemoved, InvalidState, RdmaOSError
from rdmacm_core.events import EventType
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import Bell, inherited

log = logging.getLogger("rdmacm.endpoint")

MAX_REMEMBERED_NONCES = 4096
CROWDED_HANDSHAKE_TIMEOUT = 1.0
"""Seconds that the oldest handshake gets while others wait for its place."""


class Reception:
    def __init__(
        self,
        config: EndpointConfig,
        addresses: Sequence[Address],
        data: bytes,
        domain: Domain | None,
    ) -> None:
        self.config, self.data, self.domain = config, data, domain
        self.bell = Bell()
        self.requests: dict[CmId, Approach] = {}
        self.handshakes: dict[Approach, None] = {}
        self._undecided: dict[Approach, None] = {}
        self._held: set[Approach] = set()
        self._ready: deque[Link] = deque()
        self._connections: set[Link] = set()
        self._racing: dict[bytes, Approach] = {}
        self._answers: OrderedDict[bytes, bytes] = OrderedDict()
        """What to tell the late attempts of clients that are settled."""
        self._error: RdmaOSError | None = None
        self._complained: set[str] = set()
        self._generation = service.generation
        with service.lock:
            self.roots = open_roots(config, addresses, DirectChannel(self._on_event))
            try:
                check_listener(config, self.roots, data)
            except BaseException:
                self.close()
                raise

    def check_open(self) -> None:
        if self._generation != service.generation:
            raise inherited("listener")
        if self._error:
            raise copy.copy(self._error)

    @property
    def closed(self) -> bool:
        return self._error is not None

    def has_request(self) -> bool:
        return bool(self._undecided or self._error)

    def has_connection(self) -> bool:
        """Whether `next_connection` has anything to do."""
        may_start = self._undecided and len(self.handshakes) < self.config.max_handshakes
        return bool(self._ready or may_start or self._error)

    def next_request(self) -> Approach | None:
        with service.lock:
            self.check_open()
            approach = next(iter(self._undecided), None)
            if approach:
                del self._undecided[approach]
                approach.claimed = True
                self._held.add(approach)
                self._changed()
            return approach

    def next_connection(self) -> Link | None:
        """Start on the requests that wait, and return a connection if one has finished."""
        with service.lock:
            self.check_open()
            while self._undecided and not self._ready and self._make_room():
                approach = next(iter(self._undecided))
                del self._undecided[approach]
                self.accept(approach, self.data, self.domain)
            link = self._ready.popleft() if self._ready else None
            self._changed()
            if link:
                link.hand_over()
            return link

    def accept(self, approach: Approach, data: object, domain: Domain | None) -> None:
        if not approach.answered and self._at_connection_limit():
            approach.refuse("it has too many connections")
        approach.accept(data, domain)

    def _make_room(self) -> bool:
        if len(self.handshakes) < self.config.max_handshakes:
            return True
        timeout = min(self.config.handshake_timeout, CROWDED_HANDSHAKE_TIMEOUT)
        next(iter(self.handshakes)).expire_after(timeout)
        return False

    def _at_connection_limit(self) -> bool:
        limit = self.config.max_connections
        return limit is not None and len(self._connections) + len(self.handshakes) >= limit

    def settled(self, approach: Approach, reply: bytes) -> None:
        self._undecided.pop(approach, None)
        self.handshakes.pop(approach, None)
        self._held.discard(approach)
        greeting = approach.greeting
        # With no reply, all its attempts so far have failed, and a later one starts afresh.
        if greeting and self._racing.pop(greeting.nonce, None) and reply:
            self._answers[greeting.nonce] = reply
            if len(self._answers) > MAX_REMEMBERED_NONCES:
                self._answers.popitem(last=False)
        if link := approach.winner:
            if self.config.max_connections is not None and not link.ended:
                self._connections.add(link)
                link.observer = self._on_connection_change
            if not approach.claimed:
                self._ready.append(link)
        else:
            log.debug("no connection with %s: %s", approach.peer_address, approach.error)
        self._changed()

    def complain(self, approach: Approach, error: BaseException) -> None:
        """A failure on our own side must not raise from `accept`, so log each kind once."""
        kind = f"{type(error).__name__} {getattr(error, 'errno', '')}"
        level = logging.DEBUG if kind in self._complained else logging.WARNING
        self._complained.add(kind)
        log.log(level, "cannot accept %s: %s", approach.peer_address, error)

    def _on_connection_change(self, link: Link) -> None:
        if link.ended:
            self._connections.discard(link)

    def _changed(self) -> None:
        if self._undecided:
            self._make_room()
        self.bell.set_readable(self.has_connection())
        self.bell.ring()

    def _on_event(self, event: Event) -> None:
        if event.type is EventType.CONNECT_REQUEST:
            if (reply := self._admit(event)) is not None:
                service.call_soon(functools.partial(turn_down, event.id, reply))
        elif event.type is EventType.DEVICE_REMOVAL and event.id in self.roots:
            service.call_soon(functools.partial(self._on_removal, event.id))
        elif event.type is not EventType.ADDR_CHANGE and (
            approach := self.requests.pop(event.id, None)
        ):
            service.call_soon(functools.partial(approach.lapsed, event.id))

    def _admit(self, event: Event) -> bytes | None:
        """None if the request is taken in, else the private data to turn it down with."""
        config, greeting = self.config, None
        framed = config.framing == "message"
        if not self._allows(event.id.peer_address):
            log.debug("%s is not in the allow-list", event.id.peer_address)
            return unavailable("this address is not allowed", framed)
        if framed:
            try:
                greeting = wire.decode_greeting(event.private_data)
                if greeting.kind != wire.Kind.REQUEST:
                    raise wire.Violation("its greeting is not a request")
            except wire.Violation as violation:
                log.debug("turning down %s: %s", event.id.peer_address, violation)
                return unavailable(f"it needs message framing, version {wire.VERSION}", True)
            if greeting.nonce in self._answers:
                return self._answers[greeting.nonce]
            if known := self._racing.get(greeting.nonce):
                if known.attempts >= MAX_ATTEMPTS:
                    return unavailable("it has seen too many attempts", True)
                self.requests[event.id] = known
                known.add(event, greeting)
                return None
        if len(self._undecided) + len(self._held) + len(self._ready) >= config.backlog:
            return unavailable("its backlog is full", framed)
        if self._at_connection_limit():
            return unavailable("it has too many connections", framed)
        approach = self.requests[event.id] = Approach(self, event, greeting)
        self._undecided[approach] = None
        if greeting and greeting.features & wire.RACING:
            self._racing[greeting.nonce] = approach
        self._changed()
        return None

    def _allows(self, peer: Address | None) -> bool:
        if self.config.allow is None:
            return True
        if peer is None or not peer.packed:
            return False
        address = ipaddress.ip_address(peer.packed)
        return any(address in network for network in self.config.allow)

    def _on_removal(self, root: CmId) -> None:
        if root in self.roots:
            error = DeviceRemoved(f"the device under the listener at {root.local_address} is gone")
            log.warning("%s", error)
            self.roots.remove(root)
            root.close()
            if not self.roots:
                self.close(error)

    def close(self, error: RdmaOSError | None = None) -> None:
        if self._generation != service.generation:
            return
        with service.lock:
            self._error = self._error or error or InvalidState("the listener is closed")
            # Those that the user has accepted are theirs, and finish their handshakes.
            unfinished = [*self._undecided, *self._held, *self.handshakes]
            for approach in unfinished:
                if not (approach.claimed and approach.answered):
                    approach.refuse("it has closed", self._error)
            while self._ready:
                abort(self._ready.popleft())
            while self.roots:
                self.roots.pop().close()
            self._changed()
            if error is None:
                self.bell.close()
