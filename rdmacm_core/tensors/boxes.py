"""Rectangular parts of a tensor, and where their bytes lie."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

Box = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension. A scalar's box is (), which holds one element."""


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, extent) for extent in shape)


def extents(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def lies_within(box: Box, shape: Sequence[int]) -> bool:
    return len(box) == len(shape) and all(
        0 <= start <= stop <= extent for (start, stop), extent in zip(box, shape, strict=True)
    )


def intersect(one: Box, other: Box) -> Box | None:
    """None if they have no element in common."""
    common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))
    return common if all(start < stop for start, stop in common) else None


def subtract(box: Box, inner: Box) -> Iterator[Box]:
    """Boxes that hold, once each, the elements of `box` that lie outside `inner`."""
    for axis, ((start, stop), (low, high)) in enumerate(zip(box, inner, strict=True)):
        for side in (start, low), (high, stop):
            if side[0] < side[1]:
                yield (*inner[:axis], side, *box[axis + 1 :])


def runs(inner: Box, target: Box, source: Box, itemsize: int) -> Iterator[tuple[int, int, int]]:
    """The target offset, source offset and length of each run of bytes that `inner` has in both.

    `target` and `source` each lie in memory by themselves, in C order.
    """
    last = len(inner) - 1  # A run takes in this axis and all behind it.
    while last > 0 and inner[last] == target[last] == source[last]:
        last -= 1
    last = max(last, 0)
    length = math.prod(extents(inner[last:])) * itemsize
    for ours, theirs in zip(
        _offsets(inner, target, last, itemsize),
        _offsets(inner, source, last, itemsize),
        strict=True,
    ):
        yield ours, theirs, length


def _offsets(inner: Box, outer: Box, axes: int, itemsize: int) -> Iterator[int]:
    """Where in `outer` each index of the first `axes` axes of `inner` begins."""
    sizes = extents(outer)
    steps = []
    for axis, (start, stop) in enumerate(inner):
        stride = math.prod(sizes[axis + 1 :]) * itemsize
        first = (start - outer[axis][0]) * stride
        steps.append(range(first, first + (stop - start if axis < axes else 1) * stride, stride))
    return map(sum, product(*steps))
