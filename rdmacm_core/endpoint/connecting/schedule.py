"""Which paths a client dials and when, and which rails it gives up. No I/O and no clock.

- The rails that are wanted are picked one by one: a path that shares no NIC with those before it,
  and of those the best rank. Among equals, a rail that is up stays.
- A path that is being dialled holds its place, so that no worse one is dialled beside it. One that
  has failed does not, and is dialled again for as long as it would be an improvement.
- So more rails than are wanted may come up, and the worst are then given up.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

P = TypeVar("P")

MAX_DIALS = 16
UNPROVEN_SLOWDOWN = 12
"""How much longer the longest pause is, for a path that has never worked and is hardly missed."""
RESTART_TIME = 3.0
"""Seconds for which a NIC that comes back may refuse, before its listener has taken it up."""
VERDICT_TIME = 2.0
"""Seconds after a stall in which the rails that are really dead are found out."""


class Failure(Enum):
    NOBODY_LISTENS = auto()
    UNKNOWN_CONNECTION = auto()
    OTHER = auto()


@dataclass(eq=False)
class Slot(Generic[P]):
    """A path, and what has become of it."""

    path: P
    rank: int
    local: frozenset[Hashable]
    """What its NIC is known by. Two paths that have any of it in common share that NIC."""
    remote: Hashable
    is_suggested: bool = False
    up_since: float | None = None
    dialled_at: float | None = None
    has_worked: bool = False
    failures: int = 0
    """In a row, and not counting the loss of a rail that had lasted."""
    retry_at: float = 0.0
    was_lost: bool = False
    failure: Failure | None = None
    """That of its last dial, if that has ended since a rail was last up."""
    refusal_counts_from: float = 0.0

    @property
    def is_free(self) -> bool:
        return self.up_since is None and self.dialled_at is None


class Schedule(Generic[P]):
    def __init__(self, limit: int, stagger: float, backoff: float, backoff_max: float) -> None:
        self.slots: list[Slot[P]] = []
        """In the order of preference."""
        self._limit, self._stagger = limit, stagger
        self._backoff, self._backoff_max = max(backoff, 0.001), max(backoff_max, 0.001)
        self._stalled = False
        self._trim_at = 0.0

    @property
    def up(self) -> list[Slot[P]]:
        return [slot for slot in self.slots if slot.up_since is not None]

    # What has happened

    def on_dial(self, slot: Slot[P], now: float) -> None:
        slot.dialled_at = now

    def on_up(self, slot: Slot[P], now: float) -> None:
        slot.up_since, slot.dialled_at, slot.has_worked = now, None, True
        slot.was_lost, slot.refusal_counts_from = False, 0.0

    def on_failure(self, slot: Slot[P], failure: Failure, now: float) -> None:
        if failure is not Failure.NOBODY_LISTENS:
            slot.refusal_counts_from = math.inf
        elif slot.refusal_counts_from == math.inf:
            slot.refusal_counts_from = now + RESTART_TIME
        slot.dialled_at, slot.failure = None, failure
        self._back_off(slot, now)

    def on_loss(self, slot: Slot[P], now: float) -> None:
        """A rail is dialled again at once, unless it flaps.

        The last one waits no longer each time: it may only have met an export that was revoked.
        """
        assert slot.up_since is not None
        steady_at, slot.up_since, slot.was_lost = slot.up_since + self._backoff, None, True
        if now > steady_at or not self.up:
            slot.failures, slot.retry_at = 0, max(now, steady_at)
        else:
            self._back_off(slot, now)
        if not self.up:  # What was known of the others is out of date.
            for other in self.slots:
                other.failure = None
                other.retry_at = min(other.retry_at, slot.retry_at)

    def on_given_up(self, slot: Slot[P]) -> None:
        slot.up_since, slot.failures = None, 0

    def set_stalled(self, stalled: bool, now: float) -> None:
        """Whether the rails that are up have all stopped answering."""
        if stalled != self._stalled:
            self._stalled, self._trim_at = stalled, math.inf if stalled else now + VERDICT_TIME

    def _back_off(self, slot: Slot[P], now: float) -> None:
        is_needless = len(self.up) >= self._limit or (slot.is_suggested and self.up)
        is_unproven = is_needless and not slot.has_worked
        longest = self._backoff_max * (UNPROVEN_SLOWDOWN if is_unproven else 1)
        slot.retry_at = now + min(self._backoff * 2 ** min(slot.failures, 32), longest)
        slot.failures += 1

    # What to do

    def to_dial(self, now: float) -> Slot[P] | None:
        return next((slot for slot in self._wanted(now) if slot.retry_at <= now), None)

    def to_give_up(self, now: float) -> list[Slot[P]]:
        up = self.up
        if len(up) <= self._limit or now < self._trim_at:
            return []
        kept = self._pick(up)
        return [slot for slot in up if slot not in kept]

    def peer_is_gone(self, now: float) -> bool:
        """No rail is up, the paths that have worked say so, and no other is likely to say more."""
        worked = [slot for slot in self.slots if slot.has_worked]
        if self.up:
            return False
        if any(slot.failure is Failure.UNKNOWN_CONNECTION for slot in worked):
            return True
        return all(
            slot.failure is Failure.NOBODY_LISTENS and now >= slot.refusal_counts_from
            for slot in worked
        ) and all(
            slot.failure or (slot.dialled_at is not None and now >= slot.dialled_at + self._stagger)
            for slot in self.slots
        )

    def next_due(self, now: float) -> float:
        times = [slot.retry_at for slot in self._wanted(now)]
        times += [it.dialled_at + self._stagger for it in self.slots if it.dialled_at is not None]
        times += [self._trim_at] * (len(self.up) > self._limit)
        return min((time for time in times if time > now), default=math.inf)

    def _wanted(self, now: float) -> list[Slot[P]]:
        if sum(slot.dialled_at is not None for slot in self.slots) >= MAX_DIALS:
            return []
        silent = self.up if self._stalled else []
        others = [slot for slot in self.slots if slot not in silent]
        is_served = bool(self.up) and not silent
        likely = self._pick([it for it in others if self._is_likely(it, is_served, now)], silent)
        worth_a_try = others if len(likely) < self._limit else self._pick(others, silent)
        return [slot for slot in dict.fromkeys([*likely, *worth_a_try]) if slot.is_free]

    def _is_likely(self, slot: Slot[P], is_served: bool, now: float) -> bool:
        if slot.up_since is not None:
            return True
        if slot.failures:
            return False
        is_slow = slot.dialled_at is not None and now >= slot.dialled_at + self._stagger
        return not is_slow or (is_served and not slot.was_lost)

    def _pick(self, slots: Sequence[Slot[P]], taken: Sequence[Slot[P]] = ()) -> list[Slot[P]]:
        """The first rail was not paired, and may have the NICs of two pairs. Then it has to go."""
        choices = [self._pick_in_turn(slots, taken, conserve) for conserve in (True, False)]
        return min(choices, key=lambda choice: choice[0])[1]

    def _pick_in_turn(
        self, slots: Sequence[Slot[P]], taken: Sequence[Slot[P]], conserve: bool
    ) -> tuple[int, list[Slot[P]]]:
        """Returns how many NICs they share, and the slots."""
        left, picked, sharing = list(slots), list[Slot[P]](), 0
        remotes = {slot.remote for slot in taken}
        locals_ = {name for slot in taken for name in slot.local}

        def cost(slot: Slot[P]) -> tuple[int, ...]:
            shared = (slot.remote in remotes) + (not locals_.isdisjoint(slot.local))
            is_new = conserve and slot.up_since is None
            return (
                shared,
                slot.rank,
                is_new,
                slot.failures * (slot.up_since is None),
                conserve and slot.is_free,
            )

        while left and len(picked) < self._limit:
            left.remove(best := min(left, key=cost))
            sharing += cost(best)[0]
            picked.append(best)
            remotes.add(best.remote)
            locals_.update(best.local)
        return sharing, picked
