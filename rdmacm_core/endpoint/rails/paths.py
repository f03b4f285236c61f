"""Which path a client dials next, and when. No I/O and no clock.

A path is an address with a transport. Two rails to one address probably share a NIC, so that is a
last resort: it is dialled only when every free address has failed, and gives way when one returns.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

A = TypeVar("A", bound=Hashable)


@dataclass(eq=False)
class Path(Generic[A]):
    address: A
    transport: str
    rail: int | None = None
    """The rail that is on it, or is being dialled."""
    up_since: float | None = None
    failures: int = 0
    retry_at: float = 0.0


class Paths(Generic[A]):
    def __init__(self, backoff: float, backoff_max: float) -> None:
        self.limit = 1
        """How many rails the two ends allow."""
        self._backoff, self._backoff_max = max(backoff, 0.001), max(backoff_max, 0.001)
        self._paths: dict[tuple[A, str], Path[A]] = {}
        self._next_rail = 1

    def add(self, address: A, transport: str) -> Path[A]:
        return self._paths.setdefault((address, transport), Path(address, transport))

    def to_dial(self, now: float, *, stalled: bool) -> Path[A] | None:
        """A path to dial now, with its new rail's number. `stalled`: no rail answers."""
        for path in self._wanted(stalled):
            if path.retry_at <= now:
                path.rail = self._next_rail
                self._next_rail += 1
                return path
        return None

    def next_due(self, *, stalled: bool) -> float:
        return min((path.retry_at for path in self._wanted(stalled)), default=math.inf)

    def up(self, rail: int, now: float) -> None:
        for path in self._with(rail):
            path.up_since = now

    def lost(self, rail: int, now: float) -> None:
        """The rail has failed, or could not be made. One that flaps is left for longer."""
        for path in self._with(rail):
            if path.up_since is not None:
                path.failures = 0 if now - path.up_since > self._backoff else path.failures
            delay = min(self._backoff * 2 ** min(path.failures, 32), self._backoff_max)
            path.rail, path.up_since, path.retry_at = None, None, now + delay
            path.failures += 1

    def surplus(self) -> list[int]:
        """If more rails are up than allowed, all of them, the one that is least missed first."""
        up = [path for path in self._paths.values() if path.up_since is not None]
        if len(up) <= self.limit:
            return []
        sharing = Counter(path.address for path in up)
        up.sort(key=lambda path: (sharing[path.address], path.up_since), reverse=True)
        return [path.rail for path in up if path.rail is not None]

    def _with(self, rail: int) -> Iterable[Path[A]]:
        return [path for path in self._paths.values() if path.rail == rail]

    def _wanted(self, stalled: bool) -> list[Path[A]]:
        paths = self._paths.values()
        # A path that has failed before may take long to fail again, so it holds no place.
        placed = [
            path
            for path in paths
            if path.rail is not None and (path.up_since is not None or not path.failures)
        ]
        taken = {path.address for path in placed}
        free = sorted((path for path in paths if path.rail is None), key=lambda p: p.failures)
        fresh = [path for path in free if path.address not in taken]
        if stalled:
            return free
        if len(taken) >= self.limit:
            return []
        if len(placed) >= self.limit or any(not path.failures for path in fresh):
            return fresh
        return fresh + [path for path in free if path.address in taken]
