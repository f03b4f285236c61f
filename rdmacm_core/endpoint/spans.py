"""Checks the spans of a batched READ or WRITE, with no Python code run for each span."""

import operator
import sys
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.verbs import BufferLike

Spans = Iterable[Sequence[int]] | BufferLike
"""N x (local offset, remote offset, length): a list, or an integer array."""

_SHAPE = "spans are N x (local offset, remote offset, length), in integers"
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")


def checked_spans(spans: Spans, local_size: int, remote_size: int, longest: int) -> "array[int]":
    """A flat copy, so that the caller cannot change it after the check."""
    try:
        table = _flatten(spans)
    except (TypeError, OverflowError) as error:
        raise InvalidArgument(f"{_SHAPE}: {error}") from None
    if not table:
        return table
    lengths = table[2::3]
    if min(table) < 0:
        index = table.index(min(table)) // 3
        raise InvalidArgument(f"span {index} has a negative offset or length")
    if max(lengths) > longest:
        raise InvalidArgument(f"a span of {max(lengths)} bytes is above the limit of {longest}")
    for column, (side, size) in enumerate((("local", local_size), ("remote", remote_size))):
        if max(map(operator.add, table[column::3], lengths)) > size:
            ends = list(map(operator.add, table[column::3], lengths))
            raise InvalidArgument(
                f"span {ends.index(max(ends))} ends at byte {max(ends)} of a {side} region "
                f"of {size} bytes"
            )
    return table


def whole_range(size: int, longest: int) -> "array[int]":
    """The spans that cover a range in one go."""
    starts = range(0, size, longest)
    return array("q", chain.from_iterable((at, at, min(longest, size - at)) for at in starts))


def _flatten(spans: Any) -> "array[int]":
    try:
        view = memoryview(spans)
    except TypeError:
        rows = list(spans)
        if set(map(len, rows)) - {3}:
            raise TypeError("each needs three numbers") from None
        return array("q", chain.from_iterable(rows))
    shape, code = view.shape or (), view.format.lstrip(_NATIVE_ORDER)
    if not view.nbytes:
        return array("q")
    if not (shape[1:] == (3,) or (len(shape) == 1 and shape[0] % 3 == 0)):
        raise TypeError(f"this array has shape {shape}")
    if len(code) != 1 or code not in "bBhHiIlLqQ":
        raise TypeError(f"this array's items have format {view.format!r}")
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[view.itemsize]
    items = array(code if view.format[-1].islower() else code.upper(), view.tobytes())
    return items if items.typecode == "q" else array("q", items)
