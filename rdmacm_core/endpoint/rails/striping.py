"""Measures how fast each rail carries bytes, and shares work out so that all finish together."""

import math
from collections.abc import Sequence

SLICE = 0.01
"""Seconds of work in one piece."""
DEPTH = 3
"""Slices that a rail is given ahead. They bound a cancel, and what a failure repeats."""
SMALLEST_PIECE = 16 << 10
LARGEST_PIECE = 32 << 20
MAX_PIECES = 128
"""Under way on one rail in one direction."""

_TRIAL = 64 << 10
_HALF_LIFE = 0.1


class Meter:
    """One direction of one rail. Its speed is bytes done over the time that it had work."""

    def __init__(self) -> None:
        self.speed = _TRIAL / SLICE
        self.latency = 0.0
        self.queued = 0
        self._pieces = 0
        self._bytes = self._seconds = 0.0
        self._busy_since = 0.0
        self._sampled_at = -math.inf

    @property
    def has_room(self) -> bool:
        ahead = self.speed * (DEPTH * SLICE + self.latency)
        return self._pieces < MAX_PIECES and self.queued < min(ahead, DEPTH * LARGEST_PIECE)

    @property
    def slice(self) -> int:
        return int(min(max(self.speed * SLICE, SMALLEST_PIECE), LARGEST_PIECE))

    def time_for(self, size: int) -> float:
        """When `size` more bytes would be done, from now."""
        return self.latency + (self.queued + size) / self.speed

    def is_due_a_trial(self, now: float) -> bool:
        """A rail that seems too slow to use is tried again, in a hundredth of the time at most."""
        return not self._pieces and now - self._sampled_at > max(1, 100 * _TRIAL / self.speed)

    def start(self, size: int, now: float) -> None:
        if not self._pieces:
            self._busy_since = now
        self._pieces += 1
        self.queued += size

    def finish(self, size: int, now: float) -> None:
        kept = max(0.5 ** ((now - self._sampled_at) / _HALF_LIFE), 0.25)
        self._bytes = self._bytes * kept + size
        self._seconds = self._seconds * kept + now - self._busy_since
        self._busy_since = self._sampled_at = now
        self.speed = max(self._bytes, 1) / max(self._seconds, 1e-6)
        self.forget(size)

    def forget(self, size: int) -> None:
        """The piece is over, but says nothing of the speed."""
        self._pieces -= 1
        self.queued -= size


def next_piece(meters: Sequence[Meter], remaining: int, now: float) -> tuple[int, int] | None:
    """Which of the rails takes how many of the remaining bytes. None if it is better to wait."""
    for index, meter in enumerate(meters):
        if remaining >= SMALLEST_PIECE and meter.is_due_a_trial(now):
            return index, min(remaining, _TRIAL)
    order = sorted(range(len(meters)), key=lambda index: meters[index].time_for(0))
    if remaining >= 2 * _TRIAL:
        end = _common_end([meters[index] for index in order], remaining)
        for index in order:
            meter = meters[index]
            share = int((end - meter.time_for(0)) * meter.speed)
            if meter.has_room and share >= SMALLEST_PIECE:
                return index, _without_crumb(min(share, meter.slice), remaining)
    index = min(order, key=lambda index: meters[index].time_for(remaining))
    meter = meters[index]
    return (index, _without_crumb(meter.slice, remaining)) if meter.has_room else None


def _common_end(by_wait: Sequence[Meter], size: int) -> float:
    """When all rails would be done, if those that are free soon enough shared `size` bytes."""
    end, speed, work = math.inf, 0.0, float(size)
    for meter in by_wait:
        if meter.time_for(0) >= end:
            break
        speed += meter.speed
        work += meter.time_for(0) * meter.speed
        end = work / speed
    return end


def _without_crumb(size: int, remaining: int) -> int:
    return remaining if remaining - size < SMALLEST_PIECE else size
