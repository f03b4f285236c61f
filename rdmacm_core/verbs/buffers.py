"""Turns any contiguous buffer into a flat view of bytes, and finds its address."""

from typing import Any

import _cffi_backend

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.verbs.order import FORTRAN, STRIDED

BufferLike = Any
"""Anything with the buffer protocol or DLPack, for which Python 3.11 has no type."""

_ffi = _cffi_backend.FFI()
_UINTPTR = _ffi.typeof("uintptr_t")
# Sending references tells a peer nothing, and receiving into them crashes the interpreter.
_OBJECTS = "the array holds Python objects; convert it to a plain dtype, or pickle it"


def as_bytes(buffer: BufferLike, *, writable: bool = False) -> memoryview:
    """Return a flat view of a buffer's bytes, without copying.

    The view keeps the memory alive and in place. Raises `TypeError` for what is no buffer, and
    `InvalidArgument` for one that is strided or in Fortran order, holds Python objects, or is
    read-only although `writable` is set.
    """
    if type(buffer) is bytearray or (type(buffer) is bytes and not writable):
        return memoryview(buffer)
    if getattr(getattr(buffer, "dtype", None), "hasobject", False):
        raise InvalidArgument(_OBJECTS)
    try:
        view = _flatten(memoryview(buffer))
    except TypeError:
        if not hasattr(buffer, "__dlpack__"):
            raise TypeError(
                f"expected bytes, an array or another buffer, not {type(buffer).__name__}"
            ) from None
        from rdmacm_core.verbs.dlpack import view_tensor

        view = view_tensor(buffer)
    except BufferError:
        raise InvalidArgument(STRIDED) from None
    except InvalidArgument:
        raise
    except ValueError as error:
        if not hasattr(buffer, "__array_interface__"):
            raise InvalidArgument(f"the buffer cannot be used: {error}") from error
        view = _flatten(memoryview(_as_void(buffer)))
    if writable and view.readonly:
        raise InvalidArgument("the buffer is read-only, and this call would write to it")
    return view


def _as_void(array: Any) -> Any:
    """The same memory with no dtype, for those that have no format: datetime64, bfloat16."""
    return array.view(f"V{array.itemsize}")


def _flatten(view: memoryview) -> memoryview:
    # The names of a format's fields stand between colons.
    if "O" in view.format and "O" in "".join(view.format.split(":")[::2]):
        raise InvalidArgument(_OBJECTS)
    if not view.c_contiguous:
        raise InvalidArgument(FORTRAN if view.f_contiguous else STRIDED)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def byte_range(index: slice, length: int) -> tuple[int, int]:
    """Start and length of a slice. Unlike a list's slice, one that overruns is an error."""
    if not isinstance(index, slice) or index.step not in (None, 1):
        raise InvalidArgument("a region takes a slice of bytes with no step, such as [0:4096]")
    start, stop, _ = index.indices(length)
    if stop < start or any(abs(end or 0) > length for end in (index.start, index.stop)):
        raise InvalidArgument(f"[{index.start}:{index.stop}] is outside a region of {length} bytes")
    return start, stop - start


def address_of(view: memoryview) -> int:
    """Return the address of a view's first byte, which is valid while the view lives."""
    return int(_ffi.cast(_UINTPTR, _ffi.from_buffer(view)))
