"""numpy's arrays and torch's tensors behind one face. A program that holds one has imported it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.verbs import BufferLike


class Array(ABC):
    dtype: str
    """By the name that both libraries use, such as "bfloat16"."""
    shape: tuple[int, ...]
    itemsize: int
    nbytes: int
    identity: Hashable
    """Equal for two views of the same elements, for as long as either lives."""
    flat: bool
    """Its memory is its elements in C order, and nothing else."""
    writable: bool
    on_gpu = False

    @abstractmethod
    def buffer(self) -> BufferLike:
        """The memory of a flat array, to register."""

    @abstractmethod
    def save(self, memory: memoryview) -> None:
        """Copy the elements there, in C order."""

    @abstractmethod
    def load(self, memory: memoryview) -> None:
        """The reverse of `save`."""

    @abstractmethod
    def note_write(self) -> None:
        """Call it before `buffer` is written behind the library's back."""


def wrap(value: Any) -> Array:
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _TorchTensor(torch, value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _NumpyArray(numpy, value)
    raise TypeError(f"is a {type(value).__name__}, and neither a torch tensor nor a numpy array")


def _repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether it is a broadcast, whose elements share memory."""
    return 0 in strides and any(n > 1 and not step for n, step in zip(shape, strides, strict=True))


class _NumpyArray(Array):
    def __init__(self, numpy: Any, value: Any) -> None:
        if value.dtype.hasobject:
            raise InvalidArgument("holds Python objects; convert it to a plain dtype")
        if hasattr(value, "mask"):
            raise InvalidArgument("is a masked array; give its data and its mask separately")
        self._numpy = numpy
        self._array = array = numpy.asarray(value)
        self.dtype, self.shape = str(array.dtype), array.shape
        self.itemsize, self.nbytes = array.itemsize, array.nbytes
        self.identity = array.ctypes.data, self.dtype, self.shape, array.strides
        self.flat = array.flags.c_contiguous
        self.writable = (
            isinstance(value, numpy.ndarray)
            and array.flags.writeable
            and not _repeats(self.shape, array.strides)
        )

    def buffer(self) -> BufferLike:
        return self._array.reshape(-1).view("u1")

    def save(self, memory: memoryview) -> None:
        self._laid_over(memory)[...] = self._array

    def load(self, memory: memoryview) -> None:
        self._array[...] = self._laid_over(memory)

    def note_write(self) -> None:
        pass

    def _laid_over(self, memory: memoryview) -> Any:
        return self._numpy.ndarray(self.shape, self._array.dtype, memory)


class _TorchTensor(Array):
    def __init__(self, torch: Any, tensor: Any) -> None:
        wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise InvalidArgument("is sparse, quantized, nested or a wrapper; give plain tensors")
        if tensor.is_meta:
            raise InvalidArgument("is on the meta device, so it has no memory; see to_empty")
        self._torch = torch
        self._tensor = tensor = tensor.detach()
        self.dtype, self.shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
        self.itemsize, self.nbytes = tensor.itemsize, tensor.nbytes
        self._lazy = tensor.is_conj(), tensor.is_neg()
        place = tensor.device, tensor.data_ptr()
        self.identity = place, self.dtype, self.shape, tensor.stride(), self._lazy
        self.on_gpu = tensor.is_cuda
        reachable = tensor.is_cpu or tensor.is_cuda
        self.flat = reachable and tensor.is_contiguous() and not any(self._lazy)
        self.writable = not _repeats(self.shape, tensor.stride())

    def buffer(self) -> BufferLike:
        return self._tensor.as_strided([self._tensor.numel()], [1]).view(self._torch.uint8)

    def save(self, memory: memoryview) -> None:
        with self._torch.inference_mode():
            ours = self._copyable()
            self._laid_over(memory, ours.dtype).copy_(ours)

    def load(self, memory: memoryview) -> None:
        with self._torch.inference_mode():
            ours = self._copyable()
            ours.copy_(self._laid_over(memory, ours.dtype))

    def note_write(self) -> None:
        self._torch.autograd.graph.increment_version(self._tensor)

    def _copyable(self) -> Any:
        """As integers, since torch cannot copy all of its narrow dtypes."""
        if any(self._lazy) or self.itemsize > 8:
            return self._tensor
        return self._tensor.view(getattr(self._torch, f"int{8 * self.itemsize}"))

    def _laid_over(self, memory: memoryview, dtype: Any) -> Any:
        return self._torch.frombuffer(memory, dtype=dtype).view(self.shape)


def wait_for_gpus(arrays: list[Array]) -> None:
    """Let the kernels that were launched finish, since an adapter does not queue behind them."""
    on_gpu = [array for array in arrays if isinstance(array, _TorchTensor) and array.on_gpu]
    for device in {array._tensor.device for array in on_gpu}:
        sys.modules["torch"].cuda.synchronize(device)
