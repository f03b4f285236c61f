"""The client's side of joining: it dials what the `Schedule` asks for, on the service thread.

- A slot is free, or has a race, or has a rail that has committed and may be up.
- What the association reports is only noted at once. Acting on it is left to `_step`, since the
  report may come from inside one of our own calls.
- A connection that has its rails, on the best fabric in sight, has no timer here.
"""

import errno
import logging
import math
import time
from typing import NamedTuple

from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.connecting.attempt import Ask
from rdmacm_core.endpoint.connecting.paths import Path
from rdmacm_core.endpoint.connecting.race import Plan, Race
from rdmacm_core.endpoint.connecting.schedule import Failure, Schedule, Slot
from rdmacm_core.endpoint.connecting.survey import Survey
from rdmacm_core.endpoint.greeting import Kind
from rdmacm_core.endpoint.join_request import Join
from rdmacm_core.endpoint.proofs import Session
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.seats import ADAPTER, Seat
from rdmacm_core.errors import ConnectionClosed, RdmaError, Timeout
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog

log = logging.getLogger("rdmacm.rails")
_disagreements = ThrottledLog(log)

FIRST_PATIENCE = 3.0
"""Seconds after which a rail is dialled afresh, before its transport backs off by itself.

It doubles with each failure, up to `connect_timeout`, or a busy host would never get its rails.
"""
FIRST_SURVEY_PAUSE, LONGEST_SURVEY_PAUSE = 1.0, 60.0
"""Seconds between looks for new NICs, while a connection could use them. The pause doubles."""
MAX_CAUSES_TOLD = 8

_NOT_AGREED = "the listener has neither rails nor reconnect"


def start_dialing(association: Association, session: Session, first: Path) -> None:
    """For a client's new connection, with the service lock. It ends with the connection."""
    config = association.config
    if association.ended:
        return
    if association.rejoins:
        _Dialer(association, session, first)
    elif config.rails > 1:
        association.want_rails(config.rails, lambda: _NOT_AGREED)
    elif config.reconnect:
        _disagreements.warning("%s cannot reconnect: %s", association, _NOT_AGREED)


class _Dial(NamedTuple):
    race: Race
    deadline: float


class _Dialer:
    def __init__(self, association: Association, session: Session, first: Path) -> None:
        self._association, self._session = association, session
        self._config = config = association.config
        self._limit = min(config.rails, session.rails)
        pauses = config.connect_stagger, config.retry_backoff, config.retry_backoff_max
        self._schedule = Schedule[Path](self._limit, *pauses)
        self._dials: dict[Slot[Path], _Dial] = {}
        self._rails: dict[Slot[Path], tuple[Rail, float]] = {}
        """With the time by which each has to be up."""
        self._causes: dict[Slot[Path], str] = {}
        self._last_number = 0
        self._survey_at, self._survey_pause = 0.0, FIRST_SURVEY_PAUSE
        self._outranked: list[Slot[Path]] = []
        self._timer: Timer | None = None
        self._step_is_due = False
        rail = association.first
        self._survey = Survey(config, first, rail.local_address, self._survey_soon)
        self._survey.first.has_worked = True
        self._schedule.slots.append(self._survey.first)
        self._schedule.on_dial(self._survey.first, time.monotonic())
        self._rails[self._survey.first] = rail, math.inf
        self._survey.learn(session.paths)
        association.at_end.append(self._close)
        association.observe(self._on_change)
        association.want_rails(self._limit, self._why_missing)
        self._on_change()

    def _close(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._dials:
            self._dials.popitem()[1].race.close()
        self._rails.clear()

    def _why_missing(self) -> str:
        slots = [slot for slot in self._schedule.slots if slot.up_since is None]
        causes = [
            f"{slot.path.fabric} to {slot.path.address.on(None)}: {cause}"
            for slot in slots
            if (cause := self._causes.get(slot, "" if slot.is_free else "no answer yet"))
        ]
        return "; ".join(causes[:MAX_CAUSES_TOLD]) or "there is no other path to the peer"

    # What has happened

    def _on_change(self) -> None:
        if self._association.ended:
            return
        now, schedule = time.monotonic(), self._schedule
        for slot, (rail, _) in list(self._rails.items()):
            if rail.ended:
                del self._rails[slot]
                if slot.up_since is None:
                    self._fail(slot, rail.ended, Failure.OTHER)
                else:
                    schedule.on_loss(slot, now)
                    self._survey_at, self._survey_pause = 0.0, FIRST_SURVEY_PAUSE
            elif rail.up and slot.up_since is None:
                # Messages stay on their rail until it ends, however good another is.
                if all(slot.rank < other.rank for other in schedule.up):
                    self._outranked = schedule.up
                self._rails[slot] = rail, math.inf
                self._causes.pop(slot, None)
                schedule.on_up(slot, now)
        schedule.set_stalled(self._association.stalled, now)
        self._step_soon()

    def _fail(self, slot: Slot[Path], error: Exception, failure: Failure) -> None:
        level = logging.DEBUG if slot.failures else logging.INFO
        log.log(level, "no rail over %s to %s: %s", slot.path.fabric, slot.path.address, error)
        self._causes[slot] = str(error)
        self._schedule.on_failure(slot, failure, time.monotonic())

    def _survey_soon(self) -> None:
        self._survey_at = 0.0
        self._step_soon()

    def _step_soon(self) -> None:
        if not self._step_is_due:
            self._step_is_due = True
            service.call_soon(self._step)

    # What to do

    def _step(self) -> None:
        self._step_is_due, association = False, self._association
        # The listener knows the connection once its first rail is up.
        if association.ended or not (association.first.up or association.first.ended):
            return
        for slot in list(self._dials):
            self._advance(slot)
        self._end_rails(now := time.monotonic())
        if association.ended:
            return
        if now >= self._survey_at:
            self._look_for_paths(now)
        if self._schedule.peer_is_gone(now):
            gone = ConnectionClosed(f"the peer is gone: {self._why_missing()}", errno.ECONNRESET)
            return association.end(gone)
        while not association.ended and (free := self._schedule.to_dial(now)):
            self._dial(free, now)
        self._set_timer(now)

    def _end_rails(self, now: float) -> None:
        for rail, deadline in list(self._rails.values()):
            if now >= deadline:
                rail.end(Timeout("the listener did not confirm the rail in time"))
        outranked, self._outranked = self._outranked, []
        up = self._schedule.up
        outranked = [slot for slot in outranked if any(it.rank < slot.rank for it in up)]
        for slot in dict.fromkeys([*self._schedule.to_give_up(now), *outranked]):
            if slot.up_since is not None and slot in self._rails:
                self._schedule.on_given_up(slot)
                self._rails.pop(slot)[0].end(ConnectionClosed("a better path has come up"))

    def _look_for_paths(self, now: float) -> None:
        slots = self._schedule.slots = self._survey.update(self._schedule.slots)
        self._causes = {slot: cause for slot, cause in self._causes.items() if slot in slots}
        self._survey_at = now + self._survey_pause
        self._survey_pause = min(2 * self._survey_pause, LONGEST_SURVEY_PAUSE)

    def _dial(self, slot: Slot[Path], now: float) -> None:
        self._last_number += 1
        seat = Seat(self._config, None, self._association, self._last_number)
        ask = Ask(Kind.JOIN, Join(self._session.id, seat.number).encode(), self._session.key)
        deadline = now + self._patience_with(slot)
        plan = Plan(seat, ask, [slot.path], [slot.path.fabric], False, True, deadline)
        self._dials[slot] = _Dial(Race(plan, 0, False, self._step_soon), deadline)
        self._schedule.on_dial(slot, now)
        self._advance(slot)

    def _patience_with(self, slot: Slot[Path]) -> float:
        return min(FIRST_PATIENCE * (1 << min(slot.failures, 32)), self._config.connect_timeout)

    def _advance(self, slot: Slot[Path]) -> None:
        if slot not in self._dials:  # The connection has just ended.
            return
        race, deadline = self._dials[slot]
        error: Exception | None = None
        failure = Failure.OTHER
        try:
            winner = race.step()
        except (RdmaError, OSError) as raised:
            winner, error = None, raised
        if not self._dials.get(slot):
            return
        if winner:
            assert winner.rail
            del self._dials[slot]
            self._rails[slot] = winner.rail, time.monotonic() + self._patience_with(slot)
            self._survey.learn(winner.answer.paths)
            return self._on_change()
        if not error and race.is_over and race.started:
            attempt = race.started[-1]
            error = attempt.error
            failure = Failure.NOBODY_LISTENS if attempt.found_nobody else failure
            failure = Failure.UNKNOWN_CONNECTION if attempt.refusal == Kind.UNKNOWN else failure
        if error or race.is_over or time.monotonic() >= deadline:
            self._dials.pop(slot).race.close()
            self._fail(slot, error or Timeout("no answer"), failure)
            self._step_soon()

    def _set_timer(self, now: float) -> None:
        if self._timer:
            self._timer.cancel()
        up = self._schedule.up
        is_soft = any(slot.rank != ADAPTER for slot in up) and self._survey.may_find_adapters
        times = [self._survey_at if len(up) < self._limit or is_soft else math.inf]
        times += [dial.deadline for dial in self._dials.values()]
        times += [deadline for _, deadline in self._rails.values()]
        due = min(self._schedule.next_due(now), *times)
        is_needed = due < math.inf and not self._association.ended
        self._timer = service.call_later(due - now, self._step) if is_needed else None
