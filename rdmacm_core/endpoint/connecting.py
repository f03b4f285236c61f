"""Making a connection: a staggered race of addresses and transports, with retries.

- A round has one attempt for each address and transport, all with one nonce, so that a listener
  sees one client. The next starts after `connect_stagger`, or as soon as one fails.
- The first attempt that is accepted commits, and no other ever does.
- With a secret and a Domain, an attempt starts with a knock, so that the listener has proved itself
  before a queue pair of ours can reach that memory.
- A listener drops a client that is slow to commit, and the two may cross. So a connection whose
  handshake was slow is confirmed by a flush before it is returned, and made again if it is dead.
  A quick one is spared that round trip.
- A Connector never waits, so that blocking and asyncio code can share it. Until `release`, it
  owns all that it has made, and `close` leaves nothing.
"""

import errno
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from rdmacm_core.address import Address, is_name, look_up, look_up_local
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.events import Event
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.endpoint.attempt import Ask, Attempt, Challenged, reworded
from rdmacm_core.endpoint.connection import Connection
from rdmacm_core.endpoint.fabrics import Target, backends_by_transport, fabrics_for
from rdmacm_core.endpoint.greeting import MAX_ATTEMPTS, NONCE_SIZE, RACING, Kind
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.proofs import Session
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.rails.bundle import Bundle
from rdmacm_core.endpoint.rails.connection import BundledConnection
from rdmacm_core.endpoint.shortage import as_rdma_error
from rdmacm_core.errors import (
    ConfigError,
    DeviceRemoved,
    InvalidArgument,
    RdmaOSError,
    Refused,
    Rejected,
    Timeout,
    Unauthorized,
    Unreachable,
)
from rdmacm_core.events import EventType
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import Bell, deadline_after
from rdmacm_core.transport.contract import NotMine
from rdmacm_core.transport.registry import note_fallback
from rdmacm_core.verbs import BufferLike, as_bytes

log = logging.getLogger("rdmacm.endpoint")

SLOW_HANDSHAKE = 0.25
"""Seconds. No listener drops a client within 1 s, unless its `handshake_timeout` says so."""
MAX_RECONNECTS = 8
JOIN_TIMEOUT = 3.0
"""A further rail is dialled afresh after this long, before its transport backs off by itself."""

_KEPT_TYPES = (Refused, Timeout, DeviceRemoved, InvalidArgument)

News = Event | tuple[Address, Future[list[Address]]]


class Join(NamedTuple):
    """A further rail's path, and the key of its connection."""

    address: Address
    key: bytes


class Connector:
    """Call `step` until it gives a rail, waiting between on `bell` for `has_news` or `wake_at`."""

    def __init__(
        self,
        config: EndpointConfig,
        timeout: float | None,
        data: BufferLike,
        domain: Domain | None,
        *,
        join: Join | None = None,
        ping: bool = False,
        on_news: Callable[[], object] | None = None,
    ) -> None:
        """With `join`, it tries that path alone and once, for a further rail of a connection."""
        if not config.addresses:
            raise ConfigError("connect needs an address: give a URL, or set address in the config")
        for address in config.addresses:
            if not address.port and not address.opaque:
                raise ConfigError(f"{address.host} has no port: write it as host:port")
        self.bell = Bell()
        self.session: Session | None = None
        """That of the rail that `step` gave, with message framing."""
        self.in_doubt = False
        """The listener may have dropped the rail that `step` gave: flush it, and `recover`."""
        self._config, self._domain = config, domain
        self._addresses = (join.address,) if join else config.addresses
        self._ring = on_news or self.bell.ring
        data = data if type(data) is bytes else bytes(as_bytes(data))
        if join:
            self._ask = Ask(Kind.JOIN, data, join.key)
        else:
            secret = next(iter(config.load_secrets()), b"")
            kind = Kind.PING if ping else Kind.KNOCK if secret and domain else Kind.REQUEST
            self._ask = Ask(kind, data, secret)
        self._timeout = config.connect_timeout if timeout is None else timeout
        self._deadline = deadline_after(self._timeout)
        fabrics = fabrics_for(config)
        absent = {fabric: why for fabric in fabrics if (why := fabric.transport.why_absent())}
        # If all are absent they are asked anyway, since their refusals say more.
        self._absent = absent if len(absent) < len(fabrics) else {}
        self._backends = backends_by_transport([f for f in fabrics if f not in self._absent])
        self._news: deque[News] = deque()
        self._channel = DirectChannel(self._hear)
        self._running: list[Attempt] = []
        self._winner: Attempt | None = None
        self._retries_left = 0 if join else config.connect_retries
        self._backoff = config.retry_backoff
        self._reconnects_left = MAX_RECONNECTS
        self._sent_any = False
        self._new_round(0)

    def has_news(self) -> bool:
        return bool(self._news)

    @property
    def wake_at(self) -> float:
        return min(self._deadline, self._next_start) if self._may_start else self._deadline

    @property
    def time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def step(self) -> Rail | None:
        """Do all that can be done now. Returns the connection, or raises why there is none."""
        with service.lock:
            while True:
                now = time.monotonic()
                if self._news:
                    if rail := self._on_news(self._news.popleft()):
                        return rail
                elif now >= self._deadline:
                    raise self._timed_out()
                elif self._may_start and now >= self._next_start:
                    self._start(self._waiting.popleft())
                elif self._waiting or self._running or self._looking_up:
                    return None
                elif not self._retry(now):
                    raise self._failure()

    def recover(self, error: RdmaOSError) -> bool:
        """After a failed flush: True to `step` again, and False if the rail is good after all."""
        winner = self._winner
        assert winner and winner.rail
        if winner.rail.heard:  # The peer's application had it, and has been quick to close it.
            return False
        self.close()
        if not isinstance(error, Timeout | DeviceRemoved):
            error = Unreachable("the listener dropped the handshake", errno.ECONNRESET)
        log.info("%s failed: %s", winner, error)
        if self._reconnects_left and self.time_left:
            self._reconnects_left -= 1
            self._new_round(0)
        else:
            self._waiting.clear()
            self._causes.append((str(winner), error))
        return True

    def release(self) -> None:
        """The rail that `step` gave is the caller's from now on."""
        self._winner = None

    def close(self) -> None:
        """End every attempt, but for one that was released."""
        with service.lock:
            self._close_losers()
            if self._winner and self._winner.rail:
                self._winner.rail.abort()
            self._winner = None

    def _new_round(self, start_at: float) -> None:
        self._nonce = os.urandom(NONCE_SIZE)
        self._waiting: deque[Attempt | Address] = deque(self._addresses)
        self._looking_up: Address | None = None
        self._source = self._config.source_address
        self._sources = [self._source] if self._source else []
        if self._source and is_name(self._source):
            self._waiting.appendleft(self._source)
        self._causes: list[tuple[str, RdmaOSError]] = []
        self._passed_over: list[tuple[str, RdmaOSError]] = []
        self._racing, self._requests_sent = False, 0
        self._next_start = start_at
        self._round_began = max(start_at, time.monotonic())
        self._channel.callback = self._hear

    @property
    def _may_start(self) -> bool:
        # With no nonce to tell them apart, a raw listener would see each attempt as a client.
        one_at_a_time = self._running and self._config.framing == "raw"
        return bool(self._waiting) and not self._looking_up and not one_at_a_time

    def _hear(self, news: News) -> None:
        self._news.append(news)
        self._ring()

    def _start(self, next: Attempt | Address) -> None:
        if isinstance(next, Attempt):
            self._running.append(next)
            self._next_start = time.monotonic() + self._config.connect_stagger
            self._advance(next, None)
        elif is_name(next):
            self._looking_up = next
            find = look_up_local if next is self._source else look_up
            service.run_blocking(lambda: find(next), lambda found: self._hear((next, found)))
        else:
            self._queue([next])

    def _queue(self, addresses: Sequence[Address]) -> None:
        attempts = [
            Attempt(self._config, self._ask, address, transport, backend)
            for address in addresses
            for transport, backend in self._backends.items()
            if address.transport in (None, transport)
        ]
        self._waiting.extendleft(reversed(attempts))

    def _on_news(self, news: News) -> Rail | None:
        if not isinstance(news, Event):
            self._on_lookup(*news)
            return None
        for attempt in self._running:
            if attempt.cm_id is news.id:
                return self._advance(attempt, news)
        return None

    def _on_lookup(self, name: Address, found: Future[list[Address]]) -> None:
        if name is not self._looking_up:  # It is from an earlier round.
            return
        self._looking_up = None
        if name is self._source:
            self._sources = found.result()
            return
        try:
            self._queue([address.on(name.transport) for address in found.result()])
        except RdmaOSError as error:
            self._causes.append((name.host, error))

    def _advance(self, attempt: Attempt, event: Event | None) -> Rail | None:
        """Take an attempt's first step, or the one that an event allows."""
        try:
            if event is None:
                attempt.resolve_addr(self._channel, self._sources)
            elif event.type is EventType.ADDR_RESOLVED:
                attempt.resolve_route()
            elif event.type is EventType.ROUTE_RESOLVED:
                self._racing |= bool(self._waiting) or len(self._running) > 1
                number = self._requests_sent % MAX_ATTEMPTS + 1
                attempt.request(self._domain, self._nonce, number, RACING * self._racing)
                self._requests_sent += 1
                self._sent_any = True
            elif event.type is EventType.ESTABLISHED:
                return self._win(attempt, attempt.commit(event))
            elif event.type is not EventType.ADDR_CHANGE:
                raise attempt.error_for(event)
        except Challenged as challenge:
            self._drop(attempt)
            self._waiting.appendleft(attempt.again(challenge.response))
        except Unauthorized as refusal:
            raise reworded(refusal, f"cannot connect by {attempt}: {refusal}") from None
        except (OSError, MemoryError) as raised:
            error = as_rdma_error(raised)
            misuse = event and isinstance(error, InvalidArgument) and not self._sent_any
            if misuse or isinstance(error, Rejected) or not isinstance(error, RdmaOSError):
                raise
            self._lose(attempt, error, attempt.claimed if event else not isinstance(error, NotMine))
        return None

    def _win(self, attempt: Attempt, rail: Rail) -> Rail:
        self._winner, self.session = attempt, attempt.session
        self._running.remove(attempt)
        # The end may have been reported right behind the start.
        later = [n for n in self._news if isinstance(n, Event) and n.id is attempt.cm_id]
        for event in later:
            rail.on_cm_event(event)
        slow = time.monotonic() - self._round_began > SLOW_HANDSHAKE
        ending = bool(rail.refresh() or later)
        self.in_doubt = self._config.framing == "message" and (slow or ending)
        note_fallback(attempt.fabric, [*self._absent.items(), *self._passed_over])
        self._close_losers()
        rail.hand_over()
        return rail

    def _lose(self, attempt: Attempt, error: RdmaOSError, claimed: bool) -> None:
        (self._causes if claimed else self._passed_over).append((str(attempt), error))
        log.debug("%s failed: %s", attempt, error)
        self._drop(attempt)

    def _drop(self, attempt: Attempt) -> None:
        attempt.close()
        self._running.remove(attempt)
        self._next_start = 0

    def _close_losers(self) -> None:
        self._looking_up = None
        while self._running:
            self._running[-1].close()
            self._running.pop()
        self._news.clear()
        self._channel.callback = _ignore

    def _retry(self, now: float) -> bool:
        hopeless = all(isinstance(error, ValueError) for _, error in self._causes)
        if not self._retries_left or hopeless or now + self._backoff >= self._deadline:
            return False
        log.info("%s; trying again in %g s", self._failure(), self._backoff)
        self._retries_left -= 1
        self._new_round(now + self._backoff)
        self._backoff = min(2 * self._backoff, self._config.retry_backoff_max)
        return True

    def _timed_out(self) -> RdmaOSError:
        silent = Timeout(f"no answer within {self._timeout:g} s")
        for attempt in self._running:
            advice = f" ({text})" if (text := attempt.explain_silence()) else ""
            self._causes.append((str(attempt), Timeout(f"{silent}{advice}")))
        if self._looking_up:
            self._causes.append((f"looking up {self._looking_up.host!r}", silent))
        return Timeout(str(self._failure()) if self._causes else f"cannot connect: {silent}")

    def _failure(self) -> RdmaOSError:
        absent = [
            (str(fabric), NotMine(why))
            for fabric, why in self._absent.items()
            if fabric.plugin.name not in self._backends
        ]
        causes = self._causes or self._passed_over or absent
        # A transport that the user named is never passed over in silence.
        in_full = self._config.transports or not self._causes
        shown = [*self._causes, *self._passed_over, *absent] if in_full else self._causes
        details = "; ".join(f"{attempt}: {error}" for attempt, error in shown)
        targets = ", ".join(str(address.on(None)) for address in self._addresses)
        message = f"cannot connect to {targets}: {details}"
        errors = [error for _, error in causes]
        if len({type(error) for error in errors}) == 1 and type(errors[0]) in _KEPT_TYPES:
            return reworded(errors[0], message)
        return Unreachable(message, errors[0].errno if len(errors) == 1 else None)


def bundle_of(first: Rail) -> Bundle:
    """Start the client's end of a connection on which both ends have agreed to have rails."""
    config = first.config

    def dial(path: Address, data: bytes, on_news: Callable[[], object]) -> Connector:
        timeout = min(config.connect_timeout, JOIN_TIMEOUT)
        join = Join(path, b"")
        return Connector(config, timeout, data, first.domain, join=join, on_news=on_news)

    with service.lock:
        return Bundle(first, dial)


def _ignore(event: Event) -> None:
    pass


@signals.deferring
def connect(
    target: Target = None,
    *,
    config: EndpointConfig | None = None,
    timeout: float | None = None,
    private_data: BufferLike = b"",
    domain: Domain | None = None,
    **overrides: Any,
) -> Connection:
    """Connect to a URL or as a config says. Further keywords override settings.

    `timeout` bounds the whole call, retries included, and defaults to `connect_timeout`. Raises
    `Rejected` if the peer's application says no, `Refused` if nobody listens or the listener is
    full, `Unauthorized` if the secrets differ, `Timeout`, or `Unreachable` with the cause for each
    fabric.
    """
    return _drive(Connector(resolve(target, config, overrides), timeout, private_data, domain))


@signals.deferring
def ping(config: EndpointConfig, timeout: float | None = None) -> Connection:
    """Connect to a listener, which answers by itself. The connection is good only for `flush`."""
    return _drive(
        Connector(config.replace(rails=1, reconnect=False), timeout, b"", None, ping=True)
    )


def _drive(connector: Connector) -> Connection:
    try:
        while True:
            while (rail := connector.step()) is None:
                connector.bell.wait(connector.has_news, connector.wake_at)
            connection = Connection(rail)
            try:
                if connector.in_doubt:
                    with signals.allowed:
                        connection.flush(connector.time_left)
            except RdmaOSError as error:
                if connector.recover(error):
                    continue
            if rail.rails_agreed:
                connection = BundledConnection(bundle_of(rail))
            connector.release()
            return connection
    finally:
        connector.close()
