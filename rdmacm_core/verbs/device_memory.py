"""Memory that the CPU cannot address, such as a GPU's. An adapter reaches it through a dma-buf."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
from collections.abc import Iterator
from typing import Any

from rdmacm_core.errors import InvalidArgument, RdmaOSError, Unsupported

# From cuda.h.
_SYNC_MEMOPS, _DEVICE_ORDINAL = 6, 9
_DMA_BUF_FD = 1
_NOT_SUPPORTED = 801


class DeviceMemory:
    """Part of a dma-buf. It has a descriptor of its own until `close`, which regions outlive."""

    fd = -1
    readonly = False
    owner: object = None
    """What keeps the memory allocated, for as long as a region needs it."""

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
        self.length, self.offset, self.address = length, offset, address
        try:
            self.fd = os.dup(fd)
        except (OSError, OverflowError) as error:
            raise InvalidArgument(f"cannot use descriptor {fd} as a dma-buf: {error}") from None

    def __len__(self) -> int:
        return self.length

    def close(self) -> None:
        if (fd := self.__dict__.pop("fd", None)) is not None:
            os.close(fd)

    __del__ = close


def is_on_gpu(buffer: Any) -> bool:
    # torch refuses to describe a tensor that requires a gradient.
    return getattr(buffer, "is_cuda", False) or hasattr(buffer, "__cuda_array_interface__")


def export_from_gpu(array: Any, *, writable: bool) -> DeviceMemory:
    """Return the bytes of a contiguous CUDA tensor or array, under their own address."""
    source = array.detach() if getattr(array, "requires_grad", False) else array
    described = source.__cuda_array_interface__
    shape, (address, readonly) = described["shape"], described["data"]
    length = int(described["typestr"][2:].partition("[")[0])
    if readonly and writable:
        raise InvalidArgument("the array is read-only, and this access would write it")
    if not math.prod(shape):
        raise InvalidArgument("the array is empty, so it has no memory on the GPU to register")
    strides = described.get("strides") or [None] * len(shape)
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and stride not in (None, length):
            raise InvalidArgument("the array is strided; make it contiguous first")
        length *= extent
    offset = address % mmap.PAGESIZE
    pages = -(-(offset + length) // mmap.PAGESIZE) * mmap.PAGESIZE
    fd = _driver(os.environ.get("RDMACM_LIBCUDA", "libcuda.so.1")).export(address, pages)
    try:
        memory = DeviceMemory(fd, length, offset, address)
    finally:
        os.close(fd)
    memory.readonly, memory.owner = readonly, source
    return memory


class _Driver:
    """NVIDIA's driver library. Whoever allocated the memory has initialised it."""

    def __init__(self, file: str) -> None:
        try:
            self._library = ctypes.CDLL(file)
        except OSError as error:
            raise Unsupported(f"cannot load NVIDIA's driver library: {error}") from None
        if not hasattr(self._library, "cuMemGetHandleForAddressRange"):
            raise Unsupported(f"{file} is too old for dma-buf, which came with CUDA 11.7")

    def export(self, address: int, size: int) -> int:
        """A descriptor for `size` bytes from the start of the page that holds `address`."""
        pointer, fd, on = ctypes.c_uint64(address), ctypes.c_int(), ctypes.c_uint(1)
        with self._context_of(pointer):
            # A synchronous copy must be in place when it returns. Mapped memory refuses the flag.
            self._library.cuPointerSetAttribute(ctypes.byref(on), _SYNC_MEMOPS, pointer)
            pages = ctypes.c_uint64(address - address % mmap.PAGESIZE), ctypes.c_size_t(size)
            kind = _DMA_BUF_FD, ctypes.c_uint64(0)
            self._call("cuMemGetHandleForAddressRange", ctypes.byref(fd), *pages, *kind)
        return fd.value

    @contextlib.contextmanager
    def _context_of(self, pointer: ctypes.c_uint64) -> Iterator[None]:
        """The calling thread may have no context, or another GPU's."""
        ordinal, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
        self._call("cuPointerGetAttribute", ctypes.byref(ordinal), _DEVICE_ORDINAL, pointer)
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        with contextlib.ExitStack() as undo:
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            undo.callback(self._library.cuDevicePrimaryCtxRelease_v2, device)
            self._call("cuCtxPushCurrent_v2", context)
            undo.callback(self._library.cuCtxPopCurrent_v2, ctypes.byref(context))
            yield

    def _call(self, function: str, *arguments: object) -> None:
        if not (code := getattr(self._library, function)(*arguments)):
            return
        name = ctypes.c_char_p(b"an unknown error")
        self._library.cuGetErrorName(code, ctypes.byref(name))
        raise (Unsupported if code == _NOT_SUPPORTED else RdmaOSError)(
            f"cannot export GPU memory: {function} gave {os.fsdecode(name.value or b'')} ({code}); "
            "dma-buf needs Linux 5.12, NVIDIA's open kernel modules, a GPU with GPUDirect RDMA, "
            "and memory that is not managed"
        )


_driver = functools.cache(_Driver)
