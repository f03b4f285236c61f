"""The arguments of a transfer: pairs of regions, and spans of them. None needs a connection."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from rdmacm_core.endpoint.memory import Region, RemoteRegion
from rdmacm_core.errors import InvalidArgument
from rdmacm_core.verbs import BufferLike

Regions = Region | Sequence[Region]
RemoteRegions = RemoteRegion | Sequence[RemoteRegion]
Spans = Iterable[Sequence[int]] | BufferLike
"""N x (local offset, remote offset, length), or with the pair's index first: a list or an array."""

MAX_SPANS = 1 << 24

_SHAPE = "spans are N x (local offset, remote offset, length), or N x 4, in integers"
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")


def pair_up(
    call: str, local: Regions, remote: RemoteRegions, whole: bool
) -> list[tuple[Region, RemoteRegion]]:
    listed = isinstance(local, list | tuple)
    ours: Any = local if listed else [local]
    theirs: Any = remote if isinstance(remote, list | tuple) else [remote]
    if len(ours) != len(theirs):
        raise InvalidArgument(
            f"{call} pairs {len(ours)} local regions with {len(theirs)} remote ones, so pair "
            f"{min(len(ours), len(theirs))} lacks a side"
        )
    pairs = list(zip(ours, theirs, strict=True))
    for index, (one, other) in enumerate(pairs):
        where = f" in pair {index}" * listed
        if not isinstance(one, Region):
            raise TypeError(f"expected a Region from register{where}, not {type(one).__name__}")
        if not isinstance(other, RemoteRegion):
            raise TypeError(
                f"{call} takes a RemoteRegion second{where}, not {type(other).__name__}"
            )
        if whole and len(one) != other.length:
            raise InvalidArgument(
                f"{call} needs equal lengths, and{where} local has {len(one)} bytes while remote "
                f"has {other.length}: slice one of them"
            )
    return pairs


def cut_pairs(
    pairs: list[tuple[Region, RemoteRegion]], table: memoryview, columns: int
) -> Iterator[tuple[Region, RemoteRegion]]:
    """Each span as a pair of its own."""
    for row, at in enumerate(range(0, len(table), columns)):
        span = table[at : at + columns].tolist()
        *named, offset, remote_offset, length = span
        if min(span) < 0 or (named and named[0] >= len(pairs)):
            raise InvalidArgument(f"span {row} {fault_of(span, pairs)}")
        for local, remote in [pairs[named[0]]] if named else pairs:
            if offset + length > len(local) or remote_offset + length > len(remote):
                raise InvalidArgument(f"span {row} {fault_of(span, pairs)}")
            yield local[offset : offset + length], remote[remote_offset : remote_offset + length]


def fault_of(span: list[int], pairs: list[tuple[Region, RemoteRegion]]) -> str:
    *named, local_offset, remote_offset, length = span
    if named and not 0 <= named[0] < len(pairs):
        return f"names pair {named[0]}, and there are {len(pairs)}"
    for index in named or range(len(pairs)):
        local, remote = pairs[index]
        sides = ("local", local_offset, len(local)), ("remote", remote_offset, len(remote))
        for side, offset, size in sides:
            if min(offset, length) >= 0 and offset + length > size:
                where = f", in pair {index}" * (len(pairs) > 1)
                end = offset + length
                return f"ends at byte {end} of a {side} region of {size} bytes{where}"
    return "has a negative offset or length"


def as_table(spans: Spans) -> tuple[memoryview, int]:
    """The spans as flat 64-bit integers, and how many each has. An array of those is not copied."""
    try:
        table, columns = _flatten(spans)
    except (TypeError, OverflowError) as error:
        raise InvalidArgument(f"{_SHAPE}: {error}") from None
    if len(table) > MAX_SPANS * columns:
        raise InvalidArgument(f"a transfer takes at most {MAX_SPANS} spans")
    return table, columns


def _flatten(spans: Any) -> tuple[memoryview, int]:
    if hasattr(spans, "__dlpack__") and hasattr(spans, "numpy"):
        spans = spans.numpy()
    try:
        view = memoryview(spans)
    except TypeError:
        return _flatten_rows(list(spans))
    shape, code = view.shape or (), view.format.lstrip(_NATIVE_ORDER)
    if not view.nbytes:
        return memoryview(array("q")), 3
    if not (shape[1:] in ((3,), (4,)) or (len(shape) == 1 and shape[0] % 3 == 0)):
        raise TypeError(f"this array has shape {shape}")
    if len(code) != 1 or code not in "bBhHiIlLqQ":
        raise TypeError(f"this array's items have format {view.format!r}")
    columns = shape[1] if len(shape) == 2 else 3
    raw = view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
    if view.itemsize == 8 and code.islower():
        return raw.cast("q"), columns
    sized = {1: "b", 2: "h", 4: "i", 8: "q"}[view.itemsize]
    items = array(sized if code.islower() else sized.upper(), raw.tobytes())
    return memoryview(array("q", items)), columns


def _flatten_rows(rows: list[Sequence[int]]) -> tuple[memoryview, int]:
    columns = len(rows[0]) if rows else 3
    try:
        if columns in (3, 4) and set(map(len, rows)) <= {columns}:
            return memoryview(array("q", chain.from_iterable(rows))), columns
    except (TypeError, OverflowError):
        pass  # Go through them again, one at a time, to name the row.
    for index, row in enumerate(rows):
        try:
            if len(array("q", row)) != columns or columns not in (3, 4):
                raise TypeError("each needs three numbers, or each four")
        except (TypeError, OverflowError) as error:
            raise TypeError(f"span {index}: {error}") from None
    raise TypeError("they changed while they were read")
