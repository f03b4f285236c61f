"""Views the bytes of a CPU tensor that offers DLPack and not the buffer protocol."""

import ctypes
import math
from typing import Any

import _cffi_backend

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.verbs.order import require_c_order
from rdmacm_core.verbs.torch_storage import hold_memory

# Device types whose memory is the host's: plain, pinned by CUDA, pinned by ROCm.
_HOST_MEMORY = (1, 3, 11)
_READ_ONLY, _COPIED, _PADDED = 1, 2, 4

_ffi = _cffi_backend.FFI()
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def view_tensor(source: Any) -> memoryview:
    """A flat view of a contiguous CPU tensor's bytes, which keeps the tensor alive."""
    if hasattr(source, "__dlpack_device__"):
        _require_host_memory(source.__dlpack_device__()[0])
    # torch exports no tensor that needs a gradient. This one has the same memory.
    exported = source.detach() if getattr(source, "requires_grad", False) else source
    capsule = _export(exported)
    tensor, flags = _open(capsule)
    _require_host_memory(tensor.device_type)
    shape = tensor.shape[: tensor.ndim]
    if tensor.strides:
        require_c_order(shape, tensor.strides[: tensor.ndim], 1)
    element_bits = (max(tensor.bits, 8) if flags & _PADDED else tensor.bits) * tensor.lanes
    size = -(-math.prod(shape) * element_bits // 8)
    if size:
        # The capsule is left unconsumed, so it frees the tensor when this closure lets it go.
        start = _ffi.gc(_ffi.cast("char *", tensor.data + tensor.byte_offset), lambda _: capsule)
        hold_memory(source, start, exported)
        view = memoryview(_ffi.buffer(start, size))
    else:
        view = memoryview(bytearray())
    # What is written to a copy would be lost.
    return view.toreadonly() if flags & (_READ_ONLY | _COPIED) else view


def _export(source: Any) -> object:
    try:
        try:
            return source.__dlpack__(max_version=(1, 1), copy=False)
        except TypeError:
            return source.__dlpack__()  # From before DLPack 1.0.
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArgument(f"the tensor cannot be shared: {error}") from error


def _open(capsule: object) -> tuple[_Tensor, int]:
    if _capsule_is(capsule, b"dltensor"):
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    if not _capsule_is(capsule, b"dltensor_versioned"):
        raise InvalidArgument("__dlpack__ did not return a DLPack capsule")
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise InvalidArgument(f"the tensor has DLPack version {managed.major}, and 1 is needed")
    return managed.tensor, managed.flags


def _require_host_memory(device_type: int) -> None:
    if device_type not in _HOST_MEMORY:
        raise InvalidArgument(
            f"the tensor is not in CPU memory (DLPack device type {int(device_type)}); "
            "copy it to the CPU first"
        )
