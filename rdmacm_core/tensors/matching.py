"""Compares a subscriber's tensors with those published, and finds who has each element."""

from collections.abc import Sequence
from typing import NamedTuple

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.tensors import boxes
from rdmacm_core.tensors.boxes import Box
from rdmacm_core.tensors.formats import Entry, Manifest
from rdmacm_core.tensors.parts import Part


class Piece(NamedTuple):
    """The elements `wanted`, out of the shard `held` at `offset` in one publisher's snapshot."""

    publisher: int
    offset: int
    held: Box
    wanted: Box


class Need(NamedTuple):
    """The pieces that fill a box, each element once. Tensors that are published tied have one."""

    box: Box
    itemsize: int
    pieces: tuple[Piece, ...]


def match(
    parts: dict[str, Part], manifests: Sequence[Manifest], strict: bool
) -> dict[Need, list[str]]:
    """The names that each need is for. Raises `InvalidArgument`, naming a tensor that differs."""
    published: dict[str, list[tuple[int, Entry]]] = {}
    for publisher, manifest in enumerate(manifests):
        for name, entry in manifest.items():
            published.setdefault(name, []).append((publisher, entry))
    _refuse_any([name for name in parts if name not in published], "is not published")
    if strict:
        missing = [name for name in published if name not in parts]
        _refuse_any(missing, "is published, but missing here; strict=False allows that")
    needs: dict[Need, list[str]] = {}
    for name, part in parts.items():
        for _, entry in published[name]:
            _compare(name, "shape", part.shape, entry.shape)
            _compare(name, "dtype", part.array.dtype, entry.dtype)
        if part.box is not None:
            need = Need(part.box, part.array.itemsize, _cover(name, part.box, published[name]))
            needs.setdefault(need, []).append(name)
    return needs


def _refuse_any(names: list[str], fault: str) -> None:
    if names:
        others = f" (like {len(names) - 1} more)" * (len(names) > 1)
        raise InvalidArgument(f"tensor {names[0]!r}{others} {fault}")


def _compare(name: str, what: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise InvalidArgument(
            f"tensor {name!r} has {what} {ours!r} here, but is published with {theirs!r}"
        )


def _cover(name: str, box: Box, entries: list[tuple[int, Entry]]) -> tuple[Piece, ...]:
    """Each element comes from the first publisher that has it."""
    pieces, lacking = [], [box]
    for publisher, entry in entries:
        if entry.box is None:
            continue
        gaps, lacking = lacking, []
        for gap in gaps:
            if (common := boxes.intersect(gap, entry.box)) is None:
                lacking.append(gap)
            else:
                pieces.append(Piece(publisher, entry.offset, entry.box, common))
                lacking += boxes.subtract(gap, common)
    if lacking:
        index = ", ".join(f"{start}:{stop}" for start, stop in lacking[0])
        raise InvalidArgument(
            f"no publisher has [{index}] of tensor {name!r}; give the handle of every rank"
        )
    return tuple(pieces)
