"""torch's reductions, on bytes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rdmacm_core.integrations.torch.tensors import Tensor, bytes_of

_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.Tensor.add_,
    "AVG": torch.Tensor.add_,
    "PREMUL_SUM": torch.Tensor.add_,
    "PRODUCT": torch.Tensor.mul_,
    "MIN": lambda ours, theirs: torch.minimum(ours, theirs, out=ours),
    "MAX": lambda ours, theirs: torch.maximum(ours, theirs, out=ours),
    "BAND": torch.Tensor.bitwise_and_,
    "BOR": torch.Tensor.bitwise_or_,
    "BXOR": torch.Tensor.bitwise_xor_,
}


class Reduction(NamedTuple):
    name: str
    dtype: Any
    operation: Callable[[Tensor, Tensor], Tensor]
    ranks: int
    factor: Any = None

    def premultiply(self, data: memoryview) -> None:
        """Apply PREMUL_SUM's factor, which is this rank's own, to its input."""
        if self.factor is not None:
            _elements(data, self.dtype).mul_(self.factor)

    def begin(self, data: memoryview) -> "Total":
        return _Mean(self, data) if self.name == "avg" else Total(self, data)


class Total:
    """Turns this rank's values, in place, into the reduction of all ranks' values."""

    def __init__(self, reduction: Reduction, data: memoryview) -> None:
        self.partial = data
        self._reduction = reduction
        self._result = self._running = _elements(data, reduction.dtype)

    def merge(self, offset: int, partial: memoryview) -> None:
        theirs = _elements(partial, self._running.dtype)
        self._reduction.operation(self._running_beside(theirs, offset), theirs)

    add = merge

    def conclude(self) -> None:
        pass

    def is_ambiguous(self) -> bool:
        """Which NaN or zero comes out depends on the operands' order, and on the processor.

        So does the rounding of a complex product. Nothing else does.
        """
        dtype = self._reduction.dtype
        if not dtype.is_floating_point:
            return bool(dtype.is_complex)
        has_nan = not self._result.equal(self._result)
        return has_nan or self._reduction.name in ("min", "max")

    def _running_beside(self, theirs: Tensor, offset: int) -> Tensor:
        if theirs.numel() == self._running.numel():
            return self._running
        return self._running.narrow(0, offset // theirs.itemsize, len(theirs))


class _Mean(Total):
    """Adds in at least float32, and scaled down by a power of two, so that it cannot overflow."""

    def __init__(self, reduction: Reduction, data: memoryview) -> None:
        super().__init__(reduction, data)
        self._scale = 0.5 ** (reduction.ranks - 1).bit_length()
        wide = torch.promote_types(reduction.dtype, torch.float32)
        self._running = self._result.to(wide).mul_(self._scale)
        self.partial = bytes_of(self._running)

    def add(self, offset: int, values: memoryview) -> None:
        theirs = _elements(values, self._reduction.dtype)
        self._running_beside(theirs, offset).add_(theirs, alpha=self._scale)

    def conclude(self) -> None:
        torch.div(self._running, self._reduction.ranks * self._scale, out=self._result)


def reduction_for(op: Any, dtype: Any, ranks: int) -> Reduction:
    """Raises `ValueError` if torch cannot apply the `ReduceOp` to the dtype."""
    reduction = _reduction(op.op, dtype, ranks)
    return reduction._replace(factor=op.factor) if reduction.name == "premul_sum" else reduction


@functools.cache
def _reduction(kind: Any, dtype: Any, ranks: int) -> Reduction:
    try:
        operation = _OPERATIONS[kind.name]
        # torch's complex addition would let an infinite part make the other part NaN.
        computed = dtype.to_real() if operation is torch.Tensor.add_ else dtype
        # Found out now, since an error half way through a collective ends the group.
        sample = _elements(memoryview(bytearray(dtype.itemsize)), computed)
        operation(sample, sample)
        if kind in (dist.ReduceOp.AVG, dist.ReduceOp.PREMUL_SUM):
            sample.div_(1)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"cannot use ReduceOp.{kind.name} with {dtype}") from error
    return Reduction(kind.name.lower(), computed, operation, ranks)


def _elements(data: memoryview, dtype: Any) -> Tensor:
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype)
