"""How one set of tensors is filled: what is registered, which spans are read, and what is copied.

A plan is made once and serves every version that is laid out alike. It holds its tensors' memory,
so their addresses cannot come to mean other tensors.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rdmacm_core.endpoint.memory import Region
from rdmacm_core.errors import InvalidArgument, RdmaOSError
from rdmacm_core.tensors import boxes, formats
from rdmacm_core.tensors.arrays import Array, wait_for_gpus
from rdmacm_core.tensors.matching import Need
from rdmacm_core.tensors.parts import Part
from rdmacm_core.verbs import BufferLike

BATCH_BYTES = 32 << 20
"""A reader shows its progress between batches, since a claim cannot overtake a transfer."""
BATCH_SPANS = 1 << 16


class Batch(NamedTuple):
    """One transfer from one publisher."""

    regions: list[Region]
    spans: memoryview


class _Staged(NamedTuple):
    """A tensor that is read into host memory, and copied from there."""

    name: str
    array: Array
    memory: memoryview


class Plan:
    def __init__(
        self,
        register: Callable[[BufferLike], Region],
        parts: dict[str, Part],
        needs: dict[Need, list[str]],
        publishers: int,
        reaches_gpu: bool,
    ) -> None:
        self._register = register
        self._arrays = [part.array for part in parts.values()]
        self._regions: list[Region] = []
        self._staged: list[_Staged] = []
        self.in_place: list[Array] = []
        try:
            places = self._place(parts, needs, reaches_gpu)
            spans: list[list[Iterable[tuple[Region, int, int, int]]]]
            spans = [[] for _ in range(publishers)]
            for need, (region, start) in places.items():
                for piece in need.pieces:
                    runs = boxes.runs(piece.wanted, need.box, piece.held, need.itemsize)
                    spans[piece.publisher].append(_shifted(runs, region, start, piece.offset))
            self.batches = [list(_batches(each)) for each in spans]
            """Those of each publisher."""
        except BaseException:
            self.close()
            raise

    def begin(self) -> None:
        wait_for_gpus(self.in_place)
        for each in self.in_place:
            each.note_write()

    def check_ties(self) -> None:
        """Tensors that are tied here, and were published apart, must have come out equal."""
        first: dict[object, _Staged] = {}
        for staged in self._staged:
            twin = first.setdefault(staged.array.identity, staged)
            if twin is not staged and bytes(twin.memory) != bytes(staged.memory):
                raise InvalidArgument(
                    f"tensors {twin.name!r} and {staged.name!r} are tied here, but are published "
                    "with different values"
                )

    def finish(self) -> None:
        for staged in self._staged:
            staged.array.load(staged.memory)

    def close(self) -> None:
        while self._regions:
            self._regions.pop().close()

    def _place(
        self, parts: dict[str, Part], needs: dict[Need, list[str]], reaches_gpu: bool
    ) -> dict[Need, tuple[Region, int]]:
        """The region and the offset to which each need is read."""
        distinct = {
            need: {parts[name].array.identity: name for name in names}
            for need, names in needs.items()
        }
        uses = Counter(identity for each in distinct.values() for identity in each)
        places, starts, end = {}, {}, 0
        for need, names in distinct.items():
            target = parts[needs[need][0]].array
            alone = len(names) == 1 and uses[target.identity] == 1
            if alone and (region := self._register_in_place(target, reaches_gpu)):
                places[need] = region, 0
            else:
                starts[need], end = end, formats.aligned(end + target.nbytes)
        if starts:
            memory = formats.allocate(end)
            self._regions.append(staging := self._register(memory))
            for need, start in starts.items():
                places[need] = staging, start
                for name in distinct[need].values():
                    target = parts[name].array
                    self._staged.append(_Staged(name, target, memory[start:][: target.nbytes]))
        return places

    def _register_in_place(self, target: Array, reaches_gpu: bool) -> Region | None:
        if not target.flat or (target.on_gpu and not reaches_gpu):
            return None
        try:
            self._regions.append(self._register(target.buffer()))
        except RdmaOSError:
            if target.on_gpu:  # The driver will not export this memory.
                return None
            raise
        self.in_place.append(target)
        return self._regions[-1]


def _shifted(
    runs: Iterable[tuple[int, int, int]], region: Region, start: int, offset: int
) -> Iterator[tuple[Region, int, int, int]]:
    return ((region, start + ours, offset + theirs, length) for ours, theirs, length in runs)


def _batches(pieces: Iterable[Iterable[tuple[Region, int, int, int]]]) -> Iterator[Batch]:
    pairs: dict[Region, int] = {}
    rows, room = array("q"), BATCH_BYTES
    for piece in pieces:
        for region, ours, theirs, length in piece:
            while length:
                if not room or len(rows) == 4 * BATCH_SPANS:
                    yield _batch(pairs, rows)
                    pairs, rows, room = {}, array("q"), BATCH_BYTES
                size = min(length, room)
                rows.extend((pairs.setdefault(region, len(pairs)), ours, theirs, size))
                ours, theirs, length, room = ours + size, theirs + size, length - size, room - size
    if rows:
        yield _batch(pairs, rows)


def _batch(pairs: Iterable[Region], rows: "array[int]") -> Batch:
    return Batch(list(pairs), memoryview(rows.tobytes()).cast("q", (len(rows) // 4, 4)))
