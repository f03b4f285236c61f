"""Making a connection: a staggered race of addresses and fabrics, with retries.

A Dialer never waits. Its caller calls `step`, then waits on `bell` until `has_news` or `wake_at`.
"""

import errno
import logging
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from rdmacm_core.address import Address, is_name, look_up
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.dispatch import Choice
from rdmacm_core.cm.events import Event
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.fabrics import choices_for, readable
from rdmacm_core.endpoint.framed import Framed
from rdmacm_core.endpoint.link import Link
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.errors import (
    ConfigError,
    ConnectionClosed,
    DeviceRemoved,
    InvalidArgument,
    RdmaOSError,
    Refused,
    Rejected,
    Timeout,
    Unreachable,
)
from rdmacm_core.events import EventType, checked_private_data
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import Bell, deadline_after
from rdmacm_core.transport.contract import NotMine
from rdmacm_core.transport.registry import note_fallback
from rdmacm_core.verbs import BufferLike, as_bytes

log = logging.getLogger("rdmacm.endpoint")

_RESOLVE_TIMEOUT = 10.0


@dataclass(slots=True, eq=False)
class Attempt:
    address: Address
    choice: Choice
    cm_id: CmId | None = None
    link: Link | None = None
    step_began: float = 0.0
    steps: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        claimed = self.cm_id and self.cm_id.backend
        name = self.choice.fabrics[0].plugin.name
        return f"{f'{claimed} ' if claimed else ''}{name} to {self.address.on(None)}"

    def finish_step(self, name: str) -> None:
        now = time.monotonic()
        self.steps[name], self.step_began = now - self.step_began, now

    def close(self) -> None:
        if self.link:
            self.link.end(ConnectionClosed("the attempt was given up"))
        elif self.cm_id:
            self.cm_id.close()


class Dialer:
    def __init__(
        self, config: EndpointConfig, timeout: float | None, data: BufferLike, domain: Domain | None
    ) -> None:
        if not config.addresses:
            raise ConfigError("connect needs an address: give a URL, or set address in the config")
        for address in config.addresses:
            if not address.port and not address.opaque:
                raise ConfigError(f"{address.host} has no port: write it as host:port")
        self.bell = Bell()
        self._config, self._domain = config, domain
        self._data = data if type(data) is bytes else bytes(as_bytes(data))
        self._timeout = config.connect_timeout if timeout is None else timeout
        self._deadline = deadline_after(self._timeout)
        self._choices = choices_for(config)
        self._news: deque[Event | tuple[Address, Future[list[Address]]]] = deque()
        self._relay = DirectChannel(self._hear)
        self._running: dict[CmId, Attempt] = {}
        self._retries_left, self._backoff = config.connect_retries, config.retry_backoff
        self._sent_any = False
        self._new_round(0)

    def _new_round(self, start_at: float) -> None:
        self._nonce = os.urandom(wire.NONCE_SIZE)
        self._waiting: deque[Attempt | Address] = deque(self._config.addresses)
        self._looking_up: Address | None = None
        self._source = self._config.source_address
        if self._source and is_name(self._source):
            self._waiting.appendleft(self._source)
        self._causes: list[tuple[str, RdmaOSError]] = []
        self._passed_over: list[tuple[str, RdmaOSError]] = []
        self._racing = False
        self._next_start = start_at

    def has_news(self) -> bool:
        return bool(self._news)

    @property
    def wake_at(self) -> float:
        return min(self._deadline, self._next_start) if self._may_start else self._deadline

    @property
    def _may_start(self) -> bool:
        # With no nonce to tell them apart, a raw listener would see each attempt as a client.
        one_at_a_time = self._running and self._config.framing == "raw"
        return bool(self._waiting) and not self._looking_up and not one_at_a_time

    def step(self) -> Link | None:
        """Do all that can be done now. Returns the connection, or raises why there is none."""
        with service.lock:
            while True:
                now = time.monotonic()
                if self._news:
                    if link := self._on_news(self._news.popleft()):
                        return link
                elif now >= self._deadline:
                    raise self._timed_out()
                elif self._may_start and now >= self._next_start:
                    self._start(self._waiting.popleft())
                elif self._waiting or self._running or self._looking_up:
                    return None
                elif not self._retry(now):
                    raise self._failure()

    def close(self) -> None:
        """Give up every attempt that has not won."""
        with service.lock:
            self._looking_up = None
            self._news.clear()
            while self._running:
                self._running.popitem()[1].close()
            self._relay.callback = _ignore

    def _hear(self, news: Event | tuple[Address, Future[list[Address]]]) -> None:
        self._news.append(news)
        self.bell.ring()

    def _start(self, next: Attempt | Address) -> None:
        if isinstance(next, Attempt):
            self._begin(next)
        elif is_name(next):
            self._looking_up = next
            service.run_blocking(lambda: look_up(next), lambda found: self._hear((next, found)))
        else:
            self._queue([next])

    def _queue(self, addresses: Sequence[Address]) -> None:
        attempts = [
            Attempt(address, choice)
            for address in addresses
            for name, choice in self._choices.items()
            if address.transport in (None, name)
        ]
        self._waiting.extendleft(reversed(attempts))

    def _begin(self, attempt: Attempt) -> None:
        attempt.step_began = now = time.monotonic()
        attempt.cm_id = cm_id = CmId._on(self._relay, attempt.choice)
        self._running[cm_id] = attempt
        self._next_start = now + self._config.connect_stagger
        try:
            cm_id.resolve_addr(attempt.address, source=self._source, timeout=_RESOLVE_TIMEOUT)
        except RdmaOSError as error:
            self._lose(attempt, error, claimed=not isinstance(error, NotMine))

    def _on_news(self, news: Event | tuple[Address, Future[list[Address]]]) -> Link | None:
        if not isinstance(news, Event):
            self._on_lookup(*news)
        elif attempt := self._running.get(news.id):
            try:
                return self._on_event(attempt, news)
            except Rejected:
                raise
            except wire.Violation as violation:
                self._lose(attempt, Unreachable(str(violation), errno.EPROTO))
            except RdmaOSError as error:
                if isinstance(error, InvalidArgument) and not self._sent_any:
                    raise
                self._lose(attempt, error, claimed=news.id.backend is not None)
        return None

    def _on_lookup(self, name: Address, found: Future[list[Address]]) -> None:
        self._looking_up = None
        if name is self._source:
            self._source = found.result()[0]
            return
        try:
            self._queue([address.on(name.transport) for address in found.result()])
        except RdmaOSError as error:
            self._causes.append((name.host, error))

    def _on_event(self, attempt: Attempt, event: Event) -> Link | None:
        if event.type is EventType.ADDR_RESOLVED:
            attempt.finish_step("resolve_addr")
            event.id.resolve_route(_RESOLVE_TIMEOUT)
        elif event.type is EventType.ROUTE_RESOLVED:
            attempt.finish_step("resolve_route")
            self._request(attempt, event.id)
        elif event.type is EventType.ESTABLISHED and attempt.link:
            attempt.finish_step("handshake")
            return self._win(attempt, attempt.link, event)
        elif event.type is not EventType.ADDR_CHANGE:
            raise self._decode_failure(attempt, event)
        return None

    def _request(self, attempt: Attempt, cm_id: CmId) -> None:
        assert cm_id.device
        limit = cm_id.private_data_limit("connect")
        if self._config.framing == "message":
            limit -= wire.overhead("connect", cm_id.device.capabilities)
        checked_private_data(self._data, limit, "connect", f"{cm_id.backend} {cm_id.transport}")
        attempt.link = link = Link(cm_id, self._config, self._domain)
        link.initiator = True
        attempt.finish_step("create_qp")
        self._racing |= bool(self._waiting) or len(self._running) > 1
        self._sent_any = True
        cm_id.connect(
            link.greeting(wire.Kind.REQUEST, self._data, self._nonce, self._racing),
            responder_resources=link.depths[0],
            initiator_depth=link.depths[1],
        )

    def _win(self, attempt: Attempt, link: Link, event: Event) -> Link:
        protocol, depth = link.protocol, event.param.initiator_depth
        if isinstance(protocol, Framed):
            greeting = wire.decode_greeting(event.private_data)
            if greeting.kind != wire.Kind.ACCEPT:
                raise wire.Violation("the peer accepted without a greeting of its own")
            link.meet(greeting, depth)
            protocol.commit()
        else:
            link.meet(event.private_data, depth)
        del self._running[event.id]
        # The end may have been reported right behind the start.
        for later in self._news:
            if isinstance(later, Event) and later.id is event.id:
                link.on_cm_event(later)
        if self._passed_over and event.id._binding:
            note_fallback(event.id._binding.fabric, self._passed_over)
        link.setup = attempt.steps
        link.hand_over()
        return link

    def _decode_failure(self, attempt: Attempt, event: Event) -> RdmaOSError:
        error = event.to_error("")
        if not isinstance(error, Rejected):
            return _reworded(error, str(error).removeprefix(": "))
        data, rejected = (
            event.private_data,
            f"connecting by {attempt}: the peer rejected the request",
        )
        if self._config.framing == "raw":
            return Rejected(rejected, status=event.status, private_data=data)
        try:
            greeting = wire.decode_greeting(data)
        except wire.Violation:
            # Linux answers like this for causes of its own too, so it is not final.
            cause = event.detail or f"status {event.status}"
            message = f"the request was turned down, but not by an rdmacm listener ({cause})"
            return Refused(message, status=event.status, private_data=data)
        if greeting.kind == wire.Kind.REJECT:
            data = greeting.private_data
            reason = f" with {data!r}" if data else ""
            return Rejected(rejected + reason, status=event.status, private_data=data)
        return Refused(f"the listener says {readable(greeting.private_data)}", status=event.status)

    def _lose(self, attempt: Attempt, error: RdmaOSError, *, claimed: bool = True) -> None:
        (self._causes if claimed else self._passed_over).append((str(attempt), error))
        log.debug("%s failed: %s", attempt, error)
        if attempt.cm_id:
            self._running.pop(attempt.cm_id, None)
        attempt.close()
        self._next_start = 0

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
        for attempt in self._running.values():
            hint = attempt.cm_id and attempt.cm_id.transport_id
            advice = f" ({text})" if hint and (text := hint.explain_silence()) else ""
            self._causes.append((str(attempt), Timeout(f"{silent}{advice}")))
        if self._looking_up:
            self._causes.append((f"looking up {self._looking_up.host!r}", silent))
        return Timeout(str(self._failure()) if self._causes else f"cannot connect: {silent}")

    def _failure(self) -> RdmaOSError:
        causes = self._causes or self._passed_over
        targets = ", ".join(str(address.on(None)) for address in self._config.addresses)
        skipped = self._passed_over if self._causes and self._config.transports else []
        details = "; ".join(f"{attempt}: {error}" for attempt, error in [*causes, *skipped])
        message = f"cannot connect to {targets}: {details}"
        errors = [error for _, error in causes]
        if errors and len({type(error) for error in errors}) == 1 and type(errors[0]) in _KEPT:
            return _reworded(errors[0], message)
        return Unreachable(message, errors[0].errno if len(errors) == 1 else None)


_KEPT = (Refused, Timeout, DeviceRemoved, InvalidArgument)


def _reworded(error: RdmaOSError, message: str) -> RdmaOSError:
    reworded = type(error)(message, error.errno)
    reworded.__dict__.update(error.__dict__)
    return reworded


def _ignore(event: Event) -> None:
    pass
