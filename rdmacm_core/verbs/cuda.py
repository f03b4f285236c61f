"""The few calls of NVIDIA's driver library that RDMA needs. Whoever has GPU memory has started it.

A `Gpu` keeps its primary context alive, and makes it current around each call, since the calling
thread may have no context or another GPU's.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from rdmacm_core.errors import InvalidArgument, RdmaOSError, Unsupported

# From cuda.h.
_SYNC_MEMOPS, _IS_MANAGED, _DEVICE_ORDINAL = 6, 8, 9
_FLUSH_WRITES_OPTIONS, _WRITES_ORDERING = 117, 118
_FLUSH_FROM_HOST, _ORDERED_FOR_OWNER = 1, 100
_DMA_BUF_FD = 1
_NOT_SUPPORTED = 801


class _Driver:
    def __init__(self, file: str) -> None:
        try:
            self.library = ctypes.CDLL(file)
        except OSError as error:
            raise Unsupported(f"cannot load NVIDIA's driver library: {error}") from None
        self.gpus = weakref.WeakValueDictionary[int, Gpu]()

    def call(self, function: str, *arguments: object) -> None:
        if not hasattr(self.library, function):
            raise Unsupported(f"NVIDIA's driver is too old for {function}")
        if code := getattr(self.library, function)(*arguments):
            name = ctypes.c_char_p(b"an unknown error")
            self.library.cuGetErrorName(code, byref(name))
            raise (Unsupported if code == _NOT_SUPPORTED else RdmaOSError)(
                f"{function} gave {os.fsdecode(name.value or b'')} ({code})"
            )

    def number(self, function: str, *arguments: object) -> int:
        """Call a function whose first argument is the place for an `int`."""
        self.call(function, byref(value := c_int()), *arguments)
        return value.value

    @contextlib.contextmanager
    def using(self, context: c_void_p) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(byref(c_void_p()))


_driver = functools.cache(_Driver)
_latest: "list[weakref.ref[Gpu]]" = []
os.register_at_fork(after_in_child=_latest.clear)


class Gpu:
    """One GPU, for as long as any of its memory is registered."""

    def __init__(self, driver: _Driver, ordinal: int) -> None:
        self._driver = driver
        self._device = device = driver.number("cuDeviceGet", ordinal)
        self._context = c_void_p()
        driver.call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._undo = contextlib.ExitStack()
        self._undo.callback(driver.library.cuDevicePrimaryCtxRelease_v2, device)
        weakref.finalize(self, _unless_forked, os.getpid(), self._undo.close).atexit = False

    @functools.cached_property
    def pci_address(self) -> str:
        """As sysfs spells it, such as "0000:3b:00.0"."""
        text = ctypes.create_string_buffer(32)
        self._driver.call("cuDeviceGetPCIBusId", text, len(text), self._device)
        return text.value.decode().lower()

    def export(self, address: int, length: int) -> int:
        """Return a new dma-buf of the pages that these bytes touch."""
        start = address - address % mmap.PAGESIZE
        size = -(-(address + length - start) // mmap.PAGESIZE) * mmap.PAGESIZE
        arguments = c_uint64(start), c_size_t(size), _DMA_BUF_FD, c_uint64(0)
        with self._driver.using(self._context):
            return self._driver.number("cuMemGetHandleForAddressRange", *arguments)

    def complete_copies(self, address: int) -> None:
        """Make each synchronous copy to this allocation return only once its bytes are there."""
        with self._driver.using(self._context):
            # Memory from cuMemMap refuses the flag, and can be registered all the same.
            self._driver.library.cuPointerSetAttribute(
                byref(c_int(1)), _SYNC_MEMOPS, c_uint64(address)
            )

    @functools.cached_property
    def spare_page(self) -> int:
        """The address of a page of zeros that is ours."""
        driver, pointer, size = self._driver, c_uint64(), c_size_t(2 * mmap.PAGESIZE)
        with driver.using(self._context):
            driver.call("cuMemAlloc_v2", byref(pointer), size)
            self._undo.callback(_free, driver, self._context, pointer)
            self.complete_copies(pointer.value)
            driver.call("cuMemsetD8_v2", pointer, 0, size)
        return pointer.value + -pointer.value % mmap.PAGESIZE

    @functools.cached_property
    def flush_calls(self) -> tuple[int, ...] | None:
        """The context, and the functions that push it, flush an adapter's writes and pop it.

        None where the GPU orders those writes by itself, as Hopper does, or cannot flush them.
        """
        attribute = functools.partial(self._driver.number, "cuDeviceGetAttribute")
        try:
            ordering = attribute(_WRITES_ORDERING, self._device)
            options = attribute(_FLUSH_WRITES_OPTIONS, self._device)
        except RdmaOSError:  # Both came with CUDA 11.3.
            return None
        if ordering >= _ORDERED_FOR_OWNER or not options & _FLUSH_FROM_HOST:
            return None
        library = self._driver.library
        push, pop = library.cuCtxPushCurrent_v2, library.cuCtxPopCurrent_v2
        pointers = self._context, push, library.cuFlushGPUDirectRDMAWrites, pop
        return tuple(ctypes.cast(pointer, c_void_p).value or 0 for pointer in pointers)


def gpu_of(address: int) -> Gpu:
    """Return the GPU whose memory is at this address."""
    driver = _driver(os.environ.get("RDMACM_LIBCUDA", "libcuda.so.1"))
    try:
        ordinal = driver.number("cuPointerGetAttribute", _DEVICE_ORDINAL, c_uint64(address))
    except RdmaOSError as error:
        raise InvalidArgument(f"NVIDIA's driver does not know this memory: {error}") from None
    if driver.number("cuPointerGetAttribute", _IS_MANAGED, c_uint64(address)):
        raise InvalidArgument(
            "this is managed memory, which CUDA moves from under an adapter; use an ordinary "
            "allocation on the GPU"
        )
    gpu = driver.gpus.get(ordinal) or driver.gpus.setdefault(ordinal, Gpu(driver, ordinal))
    _latest[:] = [weakref.ref(gpu)]
    return gpu


def latest_gpu_address() -> str | None:
    """The PCI address of the GPU whose memory was registered last, while any of it still is."""
    gpu = _latest[0]() if _latest else None
    return gpu.pci_address if gpu else None


def _free(driver: _Driver, context: c_void_p, pointer: c_uint64) -> None:
    with contextlib.suppress(RdmaOSError), driver.using(context):
        driver.library.cuMemFree_v2(pointer)


def _unless_forked(pid: int, call: Callable[[], object]) -> None:
    if os.getpid() == pid:  # A forked child must not touch its parent's GPU.
        call()
