"""Gives an adapter memory of each kind: the host's, a dma-buf's and a GPU's."""

import errno
from collections.abc import Callable
from typing import Any, NamedTuple

from rdmacm_core.errors import RdmaOSError, Unsupported
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.context import Context
from rdmacm_core.kernel.handles import Handle
from rdmacm_core.kernel.library import failure, pinning_failure
from rdmacm_core.kernel.pages import warn_if_children_would_crash
from rdmacm_core.verbs import Access
from rdmacm_core.verbs.buffers import address_of
from rdmacm_core.verbs.device_memory import DeviceMemory, GpuMemory

_LOCAL_WRITE, _RELAXED = int(Access.LOCAL_WRITE), int(Access.RELAXED_ORDERING)
_PINS_FOR_WRITING = int(Access.LOCAL_WRITE | Access.MW_BIND)


class _Pin(NamedTuple):
    mr: Any
    deregister: Callable[[Any], int]
    keep: object
    """What must live until it is deregistered."""


def pin(domain: Handle, memory: memoryview | DeviceMemory, flags: int) -> tuple[Handle, int, int]:
    """Register memory with exactly these flags, and return its handle, lkey and rkey."""
    with domain as pd:
        mr, deregister, keep = _pin(domain.context, pd, memory, flags)
        keys = mr.lkey, mr.rkey
        handle = Handle(domain.context, "region", mr, deregister, (domain,))
        handle.keep = keep
        return handle, *keys


def _pin(context: Context, pd: Any, memory: memoryview | DeviceMemory, flags: int) -> _Pin:
    if isinstance(memory, memoryview):
        return _pin_view(context, pd, memory, flags)
    context.capabilities.require("device_memory", context.name)
    if isinstance(memory, GpuMemory):
        return _pin_on_gpu(context, pd, memory, flags)
    return _Pin(_register_dmabuf(context, pd, memory, flags), context.verbs.ibv_dereg_mr, None)


def _register(context: Context, pd: Any, address: int, length: int, flags: int) -> Any:
    pointer = ffi.cast("void *", address)
    if flags & _RELAXED:  # In older releases only this call drops the flag for an older kernel.
        return context.verbs.ibv_reg_mr_iova2(pd, pointer, length, address, flags)
    return context.verbs.ibv_reg_mr(pd, pointer, length, flags)


def _pin_view(context: Context, pd: Any, view: memoryview, flags: int) -> _Pin:
    warn_if_children_would_crash(context.verbs, view)
    if mr := _register(context, pd, address_of(view), len(view), flags):
        return _Pin(mr, context.verbs.ibv_dereg_mr, view[:])  # The caller cannot release this view.
    step = f"register {len(view)} bytes on {context.name}"
    if ffi.errno == errno.EFAULT and flags & _PINS_FOR_WRITING:
        raise RdmaOSError(
            f"cannot {step}: Linux will not pin this memory for writing. It lets an adapter only "
            "read a shared mapping of a file, so use memory that is anonymous or in /dev/shm",
            errno.EFAULT,
        )
    raise pinning_failure(step)


def _register_dmabuf(context: Context, pd: Any, memory: DeviceMemory, flags: int) -> Any:
    if not (register := context.verbs.ibv_reg_dmabuf_mr):
        raise Unsupported("libibverbs is too old for dma-buf, which came with rdma-core 34")
    with memory.dmabuf() as (fd, offset):
        if not (mr := register(pd, offset, memory.length, memory.address, fd, flags)):
            raise failure(f"register {memory.length} bytes of a dma-buf on {context.name}")
    return mr


def _register_on_gpu(context: Context, pd: Any, memory: GpuMemory, flags: int) -> Any:
    """As NCCL does: a dma-buf if that works, and else the address, for nvidia-peermem to pin."""
    try:
        return _register_dmabuf(context, pd, memory, flags)
    except RdmaOSError as error:
        if mr := _register(context, pd, memory.address, memory.length, flags):
            return mr
        second = failure("register it by its address")
        raise type(error)(
            f"device {context.name} cannot reach this GPU memory. A dma-buf needs Linux 5.12, CUDA "
            f"11.7 and NVIDIA's open kernel modules ({error}). Without one, load nvidia-peermem "
            f"({second}). Either way the GPU must have GPUDirect RDMA",
            error.errno,
        ) from None


def _pin_on_gpu(context: Context, pd: Any, memory: GpuMemory, flags: int) -> _Pin:
    """native/gpus.c says why completions must know of it."""
    owner, calls = memory.owner, memory.gpu.flush_calls
    mr = _register_on_gpu(context, pd, memory, flags)
    if not (calls and flags & _LOCAL_WRITE):
        return _Pin(mr, context.verbs.ibv_dereg_mr, owner)
    gpu = ffi.new("struct kernel_gpu *", [ffi.cast("void *", pointer) for pointer in calls])
    if result := lib.kernel_gpus_add(context.gpus, gpu):
        context.verbs.ibv_dereg_mr(mr)
        raise failure(f"register the memory of one more GPU on {context.name}", result)

    def deregister(mr: Any) -> int:
        code = context.verbs.ibv_dereg_mr(mr)
        lib.kernel_gpus_remove(context.gpus, gpu.context)
        return int(code)

    return _Pin(mr, deregister, owner)
