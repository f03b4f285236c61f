"""Memory that the CPU cannot address: part of a dma-buf, or of an allocation on a GPU."""

import copy
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from rdmacm_core.errors import InvalidArgument, InvalidState
from rdmacm_core.verbs.buffers import byte_range
from rdmacm_core.verbs.cuda import Gpu, gpu_of
from rdmacm_core.verbs.order import require_c_order
from rdmacm_core.verbs.torch_storage import hold_memory, is_tensor


class _Descriptor:
    """Our own for one dma-buf, however many regions lie in it."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        weakref.finalize(self, os.close, self.fd).atexit = False


_descriptors = weakref.WeakValueDictionary[tuple[int, ...], _Descriptor]()


def _descriptor_of(fd: int) -> _Descriptor:
    try:
        status = os.fstat(fd)
        identity = status.st_dev, status.st_ino
        return _descriptors.get(identity) or _descriptors.setdefault(identity, _Descriptor(fd))
    except (OSError, OverflowError) as error:
        raise InvalidArgument(f"cannot use descriptor {fd} as a dma-buf: {error}") from None


class DeviceMemory:
    """`length` bytes of a dma-buf, which requests name by `address`. Slice it by bytes."""

    readonly = False
    owner: object = None
    """What a region must hold to keep the memory allocated."""
    _descriptor: _Descriptor | None = None

    def __init__(self, fd: int, length: int, offset: int = 0, address: int | None = None) -> None:
        address = offset if address is None else address
        if not all(isinstance(number, int) for number in (fd, length, offset, address)):
            raise TypeError("a dma-buf's descriptor, length, offset and address are integers")
        if length < 1 or min(offset, address) < 0 or (max(offset, address) + length) >> 64:
            raise InvalidArgument(
                "a dma-buf's length must be at least 1, and its offset and address must be from 0 "
                "and leave room for the length within 64 bits"
            )
        if (address - offset) % mmap.PAGESIZE:
            raise InvalidArgument(
                f"address {address:#x} and offset {offset:#x} must lie at the same place in a page"
            )
        self.address, self.length = address, length
        self._origin = address - offset
        self._descriptor = _descriptor_of(fd)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: slice) -> Self:
        part = copy.copy(self)
        start, part.length = byte_range(index, self.length)
        part.address += start
        return part

    @contextmanager
    def dmabuf(self) -> Iterator[tuple[int, int]]:
        """A descriptor that is good inside the block, and the offset of our first byte in it."""
        if (descriptor := self._descriptor) is None:
            raise InvalidState("the region is closed")
        yield descriptor.fd, self.address - self._origin

    def witness(self) -> "DeviceMemory":
        """Return a byte on the same device. Once a READ of it is answered, earlier WRITEs are in.

        We can allocate nothing beside a bare dma-buf, so there it is the first byte.
        """
        return self[:1]

    def close(self) -> None:
        """Let go of the memory. Its slices and regions hold it by themselves."""
        self._descriptor = self.owner = None


class _Allocation:
    """Keeps a CUDA array's memory in place for as long as it lives."""

    def __init__(self, address: int, array: object) -> None:
        self.gpu, self._array = gpu_of(address), array
        self.gpu.complete_copies(address)
        hold_memory(array, self)


class GpuMemory(DeviceMemory):
    """CUDA memory under its own address. It becomes a dma-buf only while it is being registered."""

    _allocation: _Allocation | None

    def __init__(self, address: int, length: int, array: object = None) -> None:
        self.address, self.length = address, length
        self.owner = self._allocation = _Allocation(address, array)

    @property
    def gpu(self) -> Gpu:
        """The GPU that it lies on."""
        if self._allocation is None:
            raise InvalidState("the region is closed")
        return self._allocation.gpu

    @contextmanager
    def dmabuf(self) -> Iterator[tuple[int, int]]:
        fd = self.gpu.export(self.address, self.length)
        try:
            yield fd, self.address % mmap.PAGESIZE
        finally:
            os.close(fd)

    def witness(self) -> "GpuMemory":
        return GpuMemory(self.gpu.spare_page, 1)

    def close(self) -> None:
        self.owner = self._allocation = None


def is_on_gpu(buffer: Any) -> bool:
    # torch raises if it is asked to describe a tensor that needs a gradient, or has 8-bit floats.
    return getattr(buffer, "is_cuda", False) or hasattr(buffer, "__cuda_array_interface__")


def export_from_gpu(array: Any, *, writable: bool) -> GpuMemory:
    """Return the bytes of a contiguous CUDA tensor or array, and keep them allocated."""
    describe = _describe_tensor if is_tensor(array) else _describe_array
    address, shape, strides, item_size, readonly = describe(array)
    if readonly and writable:
        raise InvalidArgument("the array is read-only, and this access would write it")
    if not math.prod(shape):
        raise InvalidArgument("the array is empty, so it has no memory on the GPU to register")
    if strides:
        require_c_order(shape, strides, item_size)
    memory = GpuMemory(address, math.prod(shape) * item_size, array)
    memory.readonly = readonly
    return memory


_Description = tuple[int, list[int], list[int] | None, int, bool]


def _describe_array(array: Any) -> _Description:
    described = array.__cuda_array_interface__
    address, readonly = described["data"]
    kind, count = described["typestr"][1], int(described["typestr"][2:].partition("[")[0])
    item_size = 4 * count if kind == "U" else count
    return address, described["shape"], described.get("strides"), item_size, readonly


def _describe_tensor(tensor: Any) -> _Description:
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgument(
            "the tensor's values are not those in its memory; pass "
            "tensor.resolve_conj().resolve_neg()"
        )
    try:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return tensor.data_ptr(), list(tensor.shape), strides, size, False
    except RuntimeError as error:
        raise InvalidArgument(f"the tensor cannot be shared: {error}") from error
