"""Which snapshot a publisher overwrites next.

Claims are only wishes: a reader whose snapshot is taken away gets an error and starts again. They
are what lets a slow reader finish beside a publisher that never pauses.
"""

from collections.abc import Collection

from rdmacm_core.tensors.formats import CLAIM

SILENT_AFTER = 3.0
"""Seconds without progress after which a reader's claim gives way to those of others."""
FORGOTTEN_AFTER = 60.0


class Retention:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._first_seen: dict[tuple[int, ...], float] = {}

    def choose(self, versions: Collection[int], cells: bytes, now: float) -> int | None:
        """The version to overwrite, or None to make one more snapshot. Never the newest."""
        claims = filter(any, CLAIM.iter_unpack(cells))
        self._first_seen = {claim: self._first_seen.get(claim, now) for claim in claims}
        silence = dict.fromkeys(sorted(versions)[:-1], FORGOTTEN_AFTER)
        for (*wanted, _), since in self._first_seen.items():
            for version in silence.keys() & wanted:
                silence[version] = min(silence[version], now - since)
        quietest = max(silence, key=silence.__getitem__, default=None)
        if quietest is not None and silence[quietest] >= FORGOTTEN_AFTER:
            return quietest
        if quietest is None or len(versions) < self._limit:
            return None
        # Of live readers, those who began last start again, so that the others are sure to finish.
        return quietest if silence[quietest] >= SILENT_AFTER else max(silence)
