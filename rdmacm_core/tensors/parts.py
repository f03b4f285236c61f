"""What one process holds of each tensor of a model: all of it, or one box."""

import math
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.tensors import boxes
from rdmacm_core.tensors.arrays import Array, wrap
from rdmacm_core.tensors.boxes import Box


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """A plain tensor or array that is part of a larger one. A DTensor says this by itself."""

    local: Any
    """The elements that this process holds."""
    shape: Sequence[int]
    """The shape of the whole."""
    start: Sequence[int]
    """The index in the whole of the first element of `local`."""


class Part(NamedTuple):
    array: Array
    shape: tuple[int, ...]
    box: Box | None
    """None if the array has no bytes."""


def parts_of(tensors: Mapping[str, Any]) -> dict[str, Part]:
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"expected a mapping of names to tensors, such as a state_dict(), not a "
            f"{type(tensors).__name__}"
        )
    parts = {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, not {name!r}")
        try:
            parts[name] = _part(value)
        except (TypeError, InvalidArgument) as error:
            raise type(error)(f"tensor {name!r} {error}") from None
    return parts


def _part(value: Any) -> Part:
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed and isinstance(value, distributed.DTensor):
        value = _shard_of(value)
        if not value.local.numel():  # torch gives these no index, or one outside the whole.
            return Part(wrap(value.local), tuple(value.shape), None)
    if not isinstance(value, Shard):
        array = wrap(value)
        return Part(array, array.shape, boxes.whole(array.shape) if array.nbytes else None)
    array, shape = wrap(value.local), tuple(map(operator.index, value.shape))
    start = tuple(map(operator.index, value.start))
    box = tuple((first, first + n) for first, n in zip(start, array.shape, strict=False))
    if len(start) != len(array.shape) or not boxes.lies_within(box, shape):
        raise InvalidArgument(f"has a shard of shape {array.shape} at {start}, outside {shape}")
    return Part(array, shape, box if array.nbytes else None)


def _shard_of(dtensor: Any) -> Shard:
    if any(placement.is_partial() for placement in dtensor.placements):
        raise InvalidArgument("is a partial sum; redistribute it first")
    if not _is_one_box(dtensor):
        raise InvalidArgument("has a strided shard that is not one block; redistribute it first")
    (chunk,) = dtensor.__create_chunk_list__()  # As torch.distributed.checkpoint asks.
    local = dtensor.to_local()
    local = local.wait() if hasattr(local, "wait") else local  # A collective may be filling it.
    if local.numel() and local.shape != chunk.sizes:
        raise InvalidArgument(f"has a shard of shape {tuple(local.shape)}, against its placements")
    return Shard(local, dtensor.shape, chunk.offsets)


def _is_one_box(dtensor: Any) -> bool:
    """FSDP2 over tensor parallelism strides its shards, and the later cuts undo that if even."""
    cuts = list(zip(dtensor.placements, dtensor.device_mesh.shape, strict=True))
    for index, (placement, count) in enumerate(cuts):
        if (factor := getattr(placement, "split_factor", 1)) > 1:
            axis = placement.dim
            later = [n for other, n in cuts[index + 1 :] if getattr(other, "dim", None) == axis]
            if factor != math.prod(later) or dtensor.shape[axis] % (factor * count):
                return False
    return True
