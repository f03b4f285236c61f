"""Tensors as bytes.

Memory is reached by its address. `Tensor.numpy` would forbid resizing the storage for good, which
FSDP needs, and an in-place call on the user's tensor would involve autograd.
"""

import ctypes
import functools
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch

Tensor = Any


def check_dense(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            raise ValueError(
                f"rdmacm takes dense CPU tensors here, not {tensor.layout} on {tensor.device}"
            )


@functools.cache
def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} {name_of(tensor.dtype)}"


def read(tensor: Tensor) -> memoryview:
    """A tensor's values, which must not be written to."""
    return bytes_of(tensor) if _is_plain(tensor) else copy_of(tensor)


def copy_of(tensor: Tensor) -> memoryview:
    return bytes_of(_copy(tensor))


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor."""
    if not (size := tensor.nbytes):
        return memoryview(bytearray())
    memory = _array_type(size).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


class Outputs:
    """Bytes for one call to write, which its tensors have after `write_back` or a `with` block.

    They are the tensors' own memory if all of that is plain and none of it shared. Otherwise they
    are copies, which are written back in order.
    """

    def __init__(self, tensors: Sequence[Tensor], reduced_in_place: bool = False) -> None:
        self._reduced_in_place = reduced_in_place
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._direct: list[memoryview] = []
        if all(map(_is_plain, tensors)):
            self.data = self._direct = list(map(bytes_of, tensors))
            if len(tensors) == 1 or all(a[1] <= b[0] for a, b in pairwise(self._spans)):
                return
            self._spans = []
        make = _copy if reduced_in_place else _blank
        self._copies = [(tensor, make(tensor)) for tensor in tensors]
        self.data = [bytes_of(copy) for _, copy in self._copies]

    def apart(self, source: memoryview, destination: memoryview | None = None) -> memoryview:
        """An input, or a copy if writing could change it. It may lie exactly where it is to go."""
        if not source:
            return source
        start, end = span = _span(source)
        before = bisect_left(self._spans, (end, 0))
        if not before or self._spans[before - 1][1] <= start:
            return source
        if destination and _span(destination) == span:
            return source
        return memoryview(bytearray(source))

    def write_back(self) -> None:
        for tensor, copy in self._copies:
            with torch.inference_mode():
                if 0 in tensor.stride():
                    self._write_expanded(tensor, copy)
                else:
                    tensor.data.copy_(copy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        if kind is None:
            self.write_back()

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int]]:
        return sorted(_span(data) for data in self._direct if data)

    def _write_expanded(self, tensor: Tensor, copy: Tensor) -> None:
        first = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor.data[first].copy_(copy[first])
        # A reduction may round equal values apart, since it adds each share in its own order.
        if not self._reduced_in_place and copy_of(tensor) != bytes_of(copy):
            raise RuntimeError("an expanded tensor cannot hold values that differ")


def _blank(tensor: Tensor) -> Tensor:
    with torch.inference_mode():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode():
        copy = _blank(tensor)
        copy.copy_(tensor)
    return copy


def _is_plain(tensor: Tensor) -> bool:
    """A subclass that wraps another tensor has no address."""
    lazy = tensor.is_conj() or tensor.is_neg()
    return bool(tensor.is_contiguous() and not lazy and tensor.data_ptr()) or not tensor.numel()


def _span(data: memoryview) -> tuple[int, int]:
    start = ctypes.addressof(ctypes.c_char.from_buffer(data))
    return start, start + len(data)


@functools.lru_cache(maxsize=256)
def _array_type(size: int) -> Any:
    return ctypes.c_ubyte * size
