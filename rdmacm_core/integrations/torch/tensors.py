"""Tensors as bytes, and torch's reductions on bytes.

Memory is reached by its address. `Tensor.numpy` would forbid resizing the storage for good, which
FSDP needs, and an in-place call on the user's tensor would involve autograd.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rdmacm_core.integrations.torch.peers import Combine

Tensor = Any

_OPERATIONS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def check_dense(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            raise ValueError(
                f"rdmacm takes dense CPU tensors here, not {tensor.layout} on {tensor.device}"
            )


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}"


class Staging:
    """Gives the bytes of one call's tensors. Those that are not plain memory get a copy."""

    def __init__(self) -> None:
        self._outputs: list[tuple[Tensor, Tensor]] = []

    def input(self, tensor: Tensor) -> memoryview:
        return _bytes_of(tensor if _is_plain(tensor) else _copy(tensor))

    def output(self, tensor: Tensor) -> memoryview:
        """The bytes have the tensor's values, and `write_back` gives it theirs."""
        if _is_plain(tensor):
            return _bytes_of(tensor)
        copy = _copy(tensor)
        self._outputs.append((tensor, copy))
        return _bytes_of(copy)

    def spare(self, tensor: Tensor) -> memoryview:
        """The bytes of a copy that is thrown away."""
        return _bytes_of(_copy(tensor))

    def write_back(self) -> None:
        for tensor, copy in self._outputs:
            with torch.inference_mode():
                tensor.data.copy_(copy)


def _copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode():
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        copy.copy_(tensor)
    return copy


def _is_plain(tensor: Tensor) -> bool:
    """A subclass that wraps another tensor has no address."""
    lazy = tensor.is_conj() or tensor.is_neg()
    return bool(tensor.is_contiguous() and not lazy and tensor.data_ptr())


def _bytes_of(tensor: Tensor) -> memoryview:
    if not (size := tensor.nbytes):
        return memoryview(bytearray())
    memory = _array_type(size).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


@functools.lru_cache(maxsize=256)
def _array_type(size: int) -> Any:
    return ctypes.c_ubyte * size


class Reduction(NamedTuple):
    name: str
    dtype: Any
    combine: Combine
    factor: Any = None

    def prepare(self, data: memoryview) -> None:
        """Apply PREMUL_SUM's factor to this rank's input."""
        if self.factor is not None and data:
            torch.frombuffer(data, dtype=self.dtype).mul_(self.factor)

    def conclude(self, data: memoryview, ranks: int) -> None:
        """Turn the sum into AVG's mean."""
        if self.name == "avg" and data:
            torch.frombuffer(data, dtype=self.dtype).div_(ranks)


def reduction_for(op: Any, dtype: Any) -> Reduction:
    """Raises `ValueError` if torch cannot apply the `ReduceOp` to the dtype."""
    reduction = _reduction(op.op, dtype)
    return reduction._replace(factor=op.factor) if reduction.name == "premul_sum" else reduction


@functools.cache
def _reduction(kind: Any, dtype: Any) -> Reduction:
    def combine(ours: memoryview, theirs: memoryview) -> None:
        total = torch.frombuffer(ours, dtype=dtype)
        operation(total, torch.frombuffer(theirs, dtype=dtype), out=total)

    scales = kind in (dist.ReduceOp.AVG, dist.ReduceOp.PREMUL_SUM)
    try:
        operation = _OPERATIONS[kind.name]
        # Found out now, since an error half way through a collective ends the group.
        sample = memoryview(bytearray(dtype.itemsize))
        combine(sample, sample)
        if scales:
            torch.frombuffer(sample, dtype=dtype).div_(1)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"cannot use ReduceOp.{kind.name} with {dtype}") from error
    return Reduction(kind.name.lower(), dtype, combine)
