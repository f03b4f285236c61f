"""Turns any contiguous buffer into a flat view of bytes, and finds its address."""

from pickle import PickleBuffer
from typing import Any

import _cffi_backend

from rdmacm_core.errors import InvalidArgument

# Python 3.11 has no type for "supports the buffer protocol or DLPack".
BufferLike = Any

_ffi = _cffi_backend.FFI()
_UINTPTR = _ffi.typeof("uintptr_t")


def as_bytes(buffer: BufferLike, *, writable: bool = False) -> memoryview:
    """View a buffer's bytes without copying. The view keeps it alive and unresizable."""
    if type(buffer) is bytearray or (type(buffer) is bytes and not writable):
        return memoryview(buffer)
    try:
        view = _flatten(buffer) if type(buffer) is memoryview else PickleBuffer(buffer).raw()
    except TypeError:
        if not hasattr(buffer, "__dlpack__"):
            raise TypeError(
                f"expected bytes, an array or another buffer, not {type(buffer).__name__}"
            ) from None
        from rdmacm_core.verbs.dlpack import view_tensor

        view = view_tensor(buffer)
    except BufferError:
        raise InvalidArgument(
            "the buffer is strided; make it contiguous first, as numpy.ascontiguousarray does"
        ) from None
    except ValueError as error:
        raise InvalidArgument(f"the buffer cannot be used: {error}") from error
    if writable and view.readonly:
        raise InvalidArgument("the buffer is read-only, and this call would write to it")
    return view


def _flatten(view: memoryview) -> memoryview:
    # Never hold an export of a memoryview: before 3.13, collecting a cycle with both crashes.
    if view.c_contiguous:
        return view.cast("B") if view.nbytes else memoryview(bytearray())
    whole = PickleBuffer(view.obj).raw()
    if not view.f_contiguous or len(whole) != view.nbytes:
        raise BufferError
    return whole.toreadonly() if view.readonly else whole


def address_of(view: memoryview) -> int:
    """The address of a view's first byte, valid while the view lives."""
    return int(_ffi.cast(_UINTPTR, _ffi.from_buffer(view)))
