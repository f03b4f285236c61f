"""Tells a rail that has fallen silent from a peer or a host that is merely busy.

No rail is given up on the clock alone. It takes a witness: another rail on which the peer has
answered several probes, one after the other, while a probe on this one went unanswered. A peer that
is paused or starved answers on no rail, and so loses none.
"""

import math
from collections import deque
from collections.abc import Iterable

PROBE_BUSY = 0.1
"""Seconds without a sign of life before a rail is probed, while something depends on it."""
PROBE_IDLE = 1.0
PATIENCE = 0.35
"""How long after the unanswered probe a witness's last probe must have been sent."""
TESTIMONIES = 3


class Pulse:
    """The signs of life of one rail. It has at most one probe under way."""

    def __init__(self, now: float) -> None:
        self.heard_at = now
        self.doubted_since: float | None = None
        """When the rail was probed, if nothing at all has come since."""
        self.round_trip = math.inf
        """The least of the last few, since the others include time in queues."""
        self._probed_at: float | None = None
        self._answered: deque[float] = deque([-math.inf] * TESTIMONIES, TESTIMONIES)
        self._round_trips: deque[float] = deque(maxlen=8)

    @property
    def last_answered(self) -> float:
        """When the last probe that has been answered was sent."""
        return self._answered[-1]

    @property
    def is_probing(self) -> bool:
        return self._probed_at is not None

    def hear(self, now: float) -> None:
        self.heard_at, self.doubted_since = now, None

    def probe(self, now: float) -> None:
        self._probed_at = now

    def doubt(self, now: float) -> None:
        self.doubted_since = now

    def answer(self, now: float) -> None:
        if self._probed_at is not None:
            self._answered.append(self._probed_at)
            self._round_trips.append(now - self._probed_at)
            self.round_trip, self._probed_at = min(self._round_trips), None

    def is_silent(self, others: Iterable["Pulse"]) -> bool:
        if (since := self.doubted_since) is None:
            return False
        patience = PATIENCE + 2 * min(self._round_trips, default=PATIENCE)
        return any(
            other._answered[0] >= since and other._answered[-1] >= since + patience
            for other in others
        )
