"""One round of connecting: a staggered race of paths, and the move to a better one.

- All its attempts have one nonce, so that a listener sees one client. The next starts after
  `connect_stagger`, or as soon as one fails.
- The first answer is held, and not committed, while an adapter may yet do better: one that is slow,
  or one that the answer suggests. The first of those to be answered wins. When all have
  failed, or have had their share of the time, the held attempt does.
- Once an answer is held, no failure of another attempt is final. So a bad suggestion costs time
  and nothing else.
- One attempt at most ever commits. Nothing here waits, and the service lock guards it.
"""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from rdmacm_core.address import Address, is_name, look_up, look_up_local
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.id import Event
from rdmacm_core.endpoint.connecting.attempt import Ask, Attempt, Challenged, reworded
from rdmacm_core.endpoint.connecting.idleness import why_client_left_idle
from rdmacm_core.endpoint.connecting.paths import Path, better_paths, read_suggestions, why_pinned
from rdmacm_core.endpoint.fabrics import is_shortcut
from rdmacm_core.endpoint.greeting import MAX_ATTEMPTS, NONCE_SIZE, PATHS, RACING, Kind
from rdmacm_core.endpoint.idle_adapters import warn_of_idle_adapters
from rdmacm_core.endpoint.seats import Seat
from rdmacm_core.endpoint.shortage import as_rdma_error
from rdmacm_core.endpoint.suggestions import Suggestion
from rdmacm_core.errors import (
    ConfigError,
    InvalidArgument,
    RdmaOSError,
    Rejected,
    Timeout,
    Unauthorized,
)
from rdmacm_core.events import EventType
from rdmacm_core.runtime.service import service
from rdmacm_core.transport.registry import Fabric

log = logging.getLogger("rdmacm.endpoint")

ADAPTERS_SHARE = 1 / 3
"""Of the time that is left when the first answer comes."""
LONGEST_HOLD = 5.0
"""Seconds, and well below the time for which a listener waits by default."""

News = Event | tuple[Address, Future[list[Address]]]
Cause = tuple[str, RdmaOSError]


class Plan(NamedTuple):
    """What each round of one call has in common."""

    seat: Seat
    ask: Ask
    targets: Sequence[Address | Path]
    fabrics: Sequence[Fabric]
    """Those on which an address is tried."""
    has_adapter: bool
    """One of those is an adapter's, so that it is worth a warning if another wins."""
    asks_for_paths: bool
    deadline: float


class Race:
    def __init__(
        self, plan: Plan, start_at: float, patient: bool, ring: Callable[[], object]
    ) -> None:
        self.began = max(start_at, time.monotonic())
        self.news: deque[News] = deque()
        self.causes: list[Cause] = []
        self.passed_over: list[Cause] = []
        """Why fabrics did not take an address as theirs."""
        self.was_held_up = False
        """An adapter has kept an answer waiting, in vain."""
        self._plan, self._config, self._patient, self._ring = plan, plan.seat.config, patient, ring
        self._channel = DirectChannel(self._hear)
        self._nonce = os.urandom(NONCE_SIZE)
        self._waiting: deque[Attempt | Address] = deque(
            Attempt(self._config, plan.ask, it) if isinstance(it, Path) else it
            for it in plan.targets
        )
        self._running: list[Attempt] = []
        self._looking_up: Address | None = None
        self._source = self._config.source_address
        self._sources = [self._source] if self._source else []
        if self._source and is_name(self._source):
            self._waiting.appendleft(self._source)
        self._racing = self._sent_any = False
        self._requests_sent = 0
        self._next_start = start_at
        self.started: list[Attempt] = []
        self._held: Attempt | None = None
        self._suggested: list[Suggestion] = []
        self._settle_at = math.inf

    @property
    def is_over(self) -> bool:
        return not (self._waiting or self._running or self._looking_up)

    @property
    def wake_at(self) -> float:
        return min(self._settle_at, self._next_start) if self._may_start else self._settle_at

    def step(self) -> Attempt | None:
        """Do all that can be done now. An attempt that it returns has committed, and is yours."""
        while True:
            now, winner = time.monotonic(), None
            if self.news:
                winner = self._on_news(self.news.popleft())
            elif self._held and (now >= self._settle_at or not self._may_do_better):
                winner = self._advance(self._held, self._win)
            elif self._may_start and self._next_start <= now < self._plan.deadline:
                self._start(self._waiting.popleft())
            else:
                return None
            if winner:
                return winner

    def note_silence(self, silent: Timeout) -> None:
        """The time is up, so add what has not answered to the causes."""
        for attempt in self._running:
            advice = f" ({text})" if (text := attempt.explain_silence()) else ""
            self.causes.append((str(attempt), Timeout(f"{silent}{advice}")))
        if self._looking_up:
            self.causes.append((f"looking up {self._looking_up.host!r}", silent))

    def close(self) -> None:
        self._looking_up, self._held, self._settle_at = None, None, math.inf
        self._waiting.clear()
        self.started.clear()
        while self._running:
            self._running[-1].close()
            self._running.pop()
        self.news.clear()
        self._channel.callback = _ignore

    # Starting attempts

    @property
    def _may_start(self) -> bool:
        # With no nonce to tell them apart, a raw listener would see each attempt as a client.
        one_at_a_time = self._running and self._config.framing == "raw"
        return bool(self._waiting) and not self._looking_up and not one_at_a_time

    def _hear(self, news: News) -> None:
        self.news.append(news)
        self._ring()

    def _start(self, next: Attempt | Address) -> None:
        if isinstance(next, Attempt):
            self._running.append(next)
            self.started.append(next)
            self._next_start = time.monotonic() + self._config.connect_stagger
            self._advance(next, self._resolve)
        elif is_name(next):
            self._looking_up = next
            find = look_up_local if next is self._source else look_up
            service.run_blocking(lambda: find(next), lambda found: self._hear((next, found)))
        else:
            self._queue([next])

    def _queue(self, addresses: Sequence[Address]) -> None:
        attempts = [
            Attempt(self._config, self._plan.ask, Path(fabric, address))
            for address in addresses
            for fabric in self._plan.fabrics
            if address.transport in (None, fabric.plugin.name)
        ]
        self._waiting.extendleft(reversed(attempts))

    def _on_lookup(self, name: Address, found: Future[list[Address]]) -> None:
        if name is not self._looking_up:
            return
        self._looking_up = None
        if name is self._source:
            self._sources = found.result()
            return
        try:
            self._queue([address.on(name.transport) for address in found.result()])
        except RdmaOSError as error:
            self.causes.append((name.host, error))

    def _resolve(self, attempt: Attempt) -> None:
        attempt.resolve_addr(self._channel, self._sources)
        if not attempt.claimed or attempt.ask is not self._plan.ask:
            return
        if self._waiting:
            self._set_aside_twins(attempt)
        if attempt.has_failed_lately():
            attempt.is_awaited, self._next_start = False, 0

    def _set_aside_twins(self, attempt: Attempt) -> None:
        """Take those out of the race that would only reach the same listener again."""
        fabric, address, _ = attempt.path
        later = [it for it in self._waiting if isinstance(it, Attempt) and it.ask is attempt.ask]
        later = [it for it in later if it.path.address == address]
        if is_shortcut(self._config, fabric):  # Unless it fails, it has reached the listener.
            attempt.fallbacks = later
        else:  # An address belongs to one backend of a transport.
            later = [it for it in later if it.path.fabric.plugin is fabric.plugin]
        for other in later:
            self._waiting.remove(other)

    # An attempt's steps

    def _on_news(self, news: News) -> Attempt | None:
        if not isinstance(news, Event):
            self._on_lookup(*news)
            return None
        for attempt in self._running:
            if attempt.cm_id is news.id:
                return self._advance(attempt, lambda attempt: self._on_event(attempt, news))
        return None

    def _on_event(self, attempt: Attempt, event: Event) -> Attempt | None:
        if event.type is EventType.ADDR_RESOLVED:
            attempt.resolve_route()
        elif event.type is EventType.ROUTE_RESOLVED:
            self._request(attempt)
        elif event.type is EventType.ESTABLISHED:
            attempt.read_answer(event)
            return self._on_answer(attempt)
        elif event.type is not EventType.ADDR_CHANGE:
            raise attempt.error_for(event)
        return None

    def _request(self, attempt: Attempt) -> None:
        self._racing |= bool(self._waiting or attempt.fallbacks) or len(self._running) > 1
        asks = self._plan.asks_for_paths and attempt.ask.kind is not Kind.FOLLOW
        features = RACING * self._racing | PATHS * asks
        number = self._requests_sent % MAX_ATTEMPTS + 1
        attempt.request(self._plan.seat, self._nonce, number, features)
        self._requests_sent += 1
        self._sent_any = self._sent_any or not is_shortcut(self._config, attempt.path.fabric)

    def _advance(
        self, attempt: Attempt, step: Callable[[Attempt], Attempt | None]
    ) -> Attempt | None:
        try:
            return step(attempt)
        except Challenged as challenge:
            self._drop(attempt)
            self._waiting.appendleft(attempt.again(challenge.response))
        except (OSError, MemoryError, ConfigError) as raised:
            error = raised if isinstance(raised, ConfigError) else as_rdma_error(raised)
            if error is None or (not self._held and self._is_final(attempt, error)):
                raise
            if isinstance(error, Unauthorized) and not self._held:
                raise reworded(error, f"cannot connect by {attempt}: {error}") from None
            self._lose(
                attempt, error if isinstance(error, RdmaOSError) else InvalidArgument(str(error))
            )
        return None

    def _is_final(self, attempt: Attempt, error: Exception) -> bool:
        misuse = isinstance(error, InvalidArgument) and attempt.is_routed and not self._sent_any
        return misuse or isinstance(error, Rejected) or not isinstance(error, RdmaOSError)

    def _lose(self, attempt: Attempt, error: RdmaOSError) -> None:
        log.debug("%s failed: %s", attempt, error)
        attempt.note_failure(error)
        if attempt is self._held or not is_shortcut(self._config, attempt.path.fabric):
            (self.passed_over if attempt.was_passed_over else self.causes).append(
                (str(attempt), error)
            )
        if attempt is self._held:  # The listener has dropped the handshake, with all its attempts.
            self._note_setbacks()
            return self.close()
        self._drop(attempt)
        if not self._held:
            self._waiting.extendleft(reversed(attempt.fallbacks))

    def _drop(self, attempt: Attempt) -> None:
        attempt.close()
        self._running.remove(attempt)
        self._next_start = 0

    # Answers

    def _on_answer(self, attempt: Attempt) -> Attempt | None:
        if self._held or not self._patient:
            return self._win(attempt)
        if not attempt.answer.paths and len(self._running) == 1:
            return self._win(attempt)
        now = time.monotonic()
        self._held, self._looking_up, self._next_start = attempt, None, 0
        self._settle_at = now + min((self._plan.deadline - now) * ADAPTERS_SHARE, LONGEST_HOLD)
        for other in list(self._running):
            if other is not attempt and not self._is_rival(other, attempt):
                other.is_awaited = False
                self._drop(other)
        responses = [
            it for it in self._waiting if isinstance(it, Attempt) and it.ask.kind is Kind.RESPONSE
        ]
        self._waiting = deque(it for it in responses if self._is_rival(it, attempt))
        if attempt.answer.paths and self._plan.asks_for_paths and not why_pinned(self._config):
            self._follow(attempt)
        return None

    def _is_rival(self, other: Attempt, held: Attempt) -> bool:
        rank = self._plan.fabrics.index
        is_better = other.path.is_adapter and rank(other.path.fabric) < rank(held.path.fabric)
        return is_better and not held.path.is_adapter

    def _follow(self, held: Attempt) -> None:
        assert held.cm_id
        if held.path.address.transport:  # One of several addresses may pin the path too.
            return
        self._suggested = read_suggestions(self._config, held.answer.paths, held.path.address)
        dialled = {it.path[:2] for it in self.started if it.claimed}
        for path in better_paths(self._config, self._suggested, held.cm_id):
            if path[:2] not in dialled and not (follower := held.follow(path)).has_failed_lately():
                self._waiting.append(follower)

    @property
    def _may_do_better(self) -> bool:
        return bool(self._waiting) or any(
            it.is_awaited for it in self._running if it is not self._held
        )

    def _win(self, attempt: Attempt) -> Attempt:
        rail = attempt.commit()
        self._running.remove(attempt)
        # The end may have been reported right behind the start.
        for news in self.news:
            if isinstance(news, Event) and news.id is attempt.cm_id:
                rail.on_cm_event(news)
                attempt.is_ending = True
        if self._patient and len(self.started) > 1:
            self._note_setbacks(attempt)
        if self._plan.has_adapter:
            why_idle = partial(why_client_left_idle, attempt, self.started, self._suggested)
            warn_of_idle_adapters(self._config, rail, why_idle)
        self.close()
        return attempt

    def _note_setbacks(self, winner: Attempt | None = None) -> None:
        """Only now do we know that the peer is up, and that a silence was the path's fault."""
        for attempt in self.started:
            if attempt is not winner and attempt is not self._held and attempt.was_in_vain:
                attempt.remember_setback()
                self.was_held_up = True


def _ignore(event: Event) -> None:
    pass
