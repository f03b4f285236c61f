"""Gives an adapter memory of each kind: the host's, a dma-buf's and a GPU's."""

import errno
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from rdmacm_core.errors import RdmaOSError, Unsupported
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.library import failure, pinning_failure
from rdmacm_core.kernel.pages import warn_if_children_would_crash
from rdmacm_core.verbs import Access
from rdmacm_core.verbs.buffers import address_of
from rdmacm_core.verbs.device_memory import DeviceMemory, GpuMemory

if TYPE_CHECKING:
    from rdmacm_core.kernel.device import KernelDevice

_LOCAL_WRITE, _RELAXED = int(Access.LOCAL_WRITE), int(Access.RELAXED_ORDERING)
_PINS_FOR_WRITING = int(Access.LOCAL_WRITE | Access.MW_BIND)


class Pin(NamedTuple):
    mr: Any
    deregister: Callable[[Any], int]
    keep: object
    """What must live until it is deregistered."""


def pin(device: "KernelDevice", pd: Any, memory: memoryview | DeviceMemory, flags: int) -> Pin:
    if isinstance(memory, memoryview):
        return _pin_view(device, pd, memory, flags)
    device.capabilities.require("device_memory", device.name)
    if isinstance(memory, GpuMemory):
        return _pin_on_gpu(device, pd, memory, flags)
    return Pin(_register_dmabuf(device, pd, memory, flags), device.verbs.ibv_dereg_mr, None)


def _register(device: "KernelDevice", pd: Any, address: int, length: int, flags: int) -> Any:
    pointer = ffi.cast("void *", address)
    if flags & _RELAXED:  # In older releases only this call drops the flag for an older kernel.
        return device.verbs.ibv_reg_mr_iova2(pd, pointer, length, address, flags)
    return device.verbs.ibv_reg_mr(pd, pointer, length, flags)


def _pin_view(device: "KernelDevice", pd: Any, view: memoryview, flags: int) -> Pin:
    warn_if_children_would_crash(device.verbs, view)
    if mr := _register(device, pd, address_of(view), len(view), flags):
        return Pin(mr, device.verbs.ibv_dereg_mr, view[:])  # The caller cannot release this view.
    error = pinning_failure(f"register {len(view)} bytes on {device.name}")
    if error.errno == errno.EFAULT and flags & _PINS_FOR_WRITING:
        raise RdmaOSError(
            f"{error}; Linux lets an adapter read a shared mapping of a file, but not write to it, "
            "so ask only for reading, or use memory that is anonymous or in /dev/shm",
            errno.EFAULT,
        )
    raise error


def _register_dmabuf(device: "KernelDevice", pd: Any, memory: DeviceMemory, flags: int) -> Any:
    if not (register := device.verbs.ibv_reg_dmabuf_mr):
        raise Unsupported("libibverbs is too old for dma-buf, which came with rdma-core 34")
    with memory.dmabuf() as (fd, offset):
        if not (mr := register(pd, offset, memory.length, memory.address, fd, flags)):
            raise failure(f"register {memory.length} bytes of a dma-buf on {device.name}")
    return mr


def _register_on_gpu(device: "KernelDevice", pd: Any, memory: GpuMemory, flags: int) -> Any:
    """As NCCL does: a dma-buf if that works, and else the address, for nvidia-peermem to pin."""
    try:
        return _register_dmabuf(device, pd, memory, flags)
    except RdmaOSError as error:
        if mr := _register(device, pd, memory.address, memory.length, flags):
            return mr
        second = failure("register it by its address")
        raise type(error)(
            f"device {device.name} cannot reach this GPU memory. A dma-buf needs Linux 5.12, CUDA "
            f"11.7 and NVIDIA's open kernel modules ({error}). Without one, load nvidia-peermem "
            f"({second}). Either way the GPU must have GPUDirect RDMA",
            error.errno,
        ) from None


def _pin_on_gpu(device: "KernelDevice", pd: Any, memory: GpuMemory, flags: int) -> Pin:
    """native/gpus.c says why completions must know of it."""
    owner, calls = memory.owner, memory.gpu.flush_calls
    mr = _register_on_gpu(device, pd, memory, flags)
    if not (calls and flags & _LOCAL_WRITE):
        return Pin(mr, device.verbs.ibv_dereg_mr, owner)
    gpu = ffi.new("struct kernel_gpu *", [ffi.cast("void *", pointer) for pointer in calls])
    if result := lib.kernel_gpus_add(device.gpus, gpu):
        device.verbs.ibv_dereg_mr(mr)
        raise failure(f"register the memory of one more GPU on {device.name}", result)

    def deregister(mr: Any) -> int:
        code = device.verbs.ibv_dereg_mr(mr)
        lib.kernel_gpus_remove(device.gpus, gpu.context)
        return int(code)

    return Pin(mr, deregister, owner)
