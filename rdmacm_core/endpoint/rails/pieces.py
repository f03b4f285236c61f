"""Checks a transfer's spans, and gives those that make up any range of its bytes."""

import errno
import operator
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import accumulate, chain

from rdmacm_core.endpoint.memory import Region, Registration, RemoteRegion
from rdmacm_core.endpoint.rails.frames import Key
from rdmacm_core.endpoint.transfer import Spans, as_table, fault_of
from rdmacm_core.errors import InvalidArgument

Pairs = list[tuple[Region, RemoteRegion]]


class Plan:
    """Spans that apply to every pair are cut across all pairs at once, so they stay N x 3."""

    def __init__(self, pairs: Pairs, spans: Spans | None) -> None:
        self._pairs = pairs
        self._table = array("q")
        if spans is None:
            rows = ((index, 0, 0, len(local)) for index, (local, _) in enumerate(pairs))
            self._table.extend(chain.from_iterable(rows))
            self._columns = 4
        else:
            table, self._columns = as_table(spans)
            self._table.frombytes(table.cast("B"))
            self._check()
        self._ends = list(accumulate(self._column(-1), initial=0))
        self._copies = len(pairs) if self._columns == 3 else 1
        self.size = self._ends[-1] * self._copies

    def uses(self, registration: Registration) -> bool:
        return any(local._registration is registration for local, _ in self._pairs)

    def cut(
        self, start: int, size: int, keys: Mapping[int, Key], writes: bool
    ) -> tuple[list[Region], list[RemoteRegion], memoryview | None]:
        """The arguments of a transfer on the rail with these keys. None if there are no spans."""
        low, high, columns = start // self._copies, (start + size) // self._copies, self._columns
        if low == high:
            return [], [], None
        first, last = bisect_right(self._ends, low) - 1, bisect_left(self._ends, high)
        rows = self._table[first * columns : last * columns]
        skipped = low - self._ends[first]
        rows[columns - 3] += skipped
        rows[columns - 2] += skipped
        rows[columns - 1] -= skipped
        rows[-1] -= self._ends[last] - high
        pairs = self._pairs
        if columns == 4 and len(pairs) > 1:
            used = {index: place for place, index in enumerate(set(rows[::4]))}
            rows[::4] = array("q", map(used.__getitem__, rows[::4]))
            pairs = [pairs[index] for index in used]
        remotes = [_on_rail(remote, keys[remote.rkey], writes) for _, remote in pairs]
        shaped = memoryview(rows).cast("B").cast("q", (last - first, columns))
        return [local for local, _ in pairs], remotes, shaped

    def _column(self, index: int) -> "array[int]":
        return self._table[index % self._columns :: self._columns]

    def _check(self) -> None:
        """No Python code runs for each span, unless one is bad and has to be found."""
        if self._table and not self._fits(self._table):
            columns = self._columns
            rows = range(1, len(self._table) // columns + 1)
            row = bisect_left(rows, True, key=lambda n: not self._fits(self._table[: n * columns]))
            span = self._table[row * columns : (row + 1) * columns].tolist()
            raise InvalidArgument(f"span {row} {fault_of(span, self._pairs)}")

    def _fits(self, table: "array[int]") -> bool:
        columns = self._columns
        if min(table) < 0 or (columns == 4 and max(table[::4]) >= len(self._pairs)):
            return False
        for side in 0, 1:
            sizes = [len(pair[side]) for pair in self._pairs]
            ends = map(
                operator.add, table[columns - 3 + side :: columns], table[columns - 1 :: columns]
            )
            if columns == 4:
                if any(map(operator.gt, ends, map(sizes.__getitem__, table[::4]))):
                    return False
            elif sizes and max(ends) > min(sizes):
                return False
        return True


def _on_rail(token: RemoteRegion, key: Key, writes: bool) -> RemoteRegion:
    if not (key.writable if writes else key.readable):
        verb = "written" if writes else "read"
        raise InvalidArgument(f"the peer does not let that region be {verb}", errno.EACCES)
    if token.address + token.length > key.length:
        raise InvalidArgument("the token reaches past the end of the peer's region", errno.EACCES)
    return RemoteRegion(key.address + token.address, key.rkey, token.length)
