"""Walks a message that lies in several buffers, and allocates room for one that is arriving."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence

from rdmacm_core.verbs import BufferLike, as_bytes

Buffers = BufferLike | Sequence[BufferLike]

_SEQUENCES = (list, tuple)

SMALL_PART = 128 * 1024
"""Neighbouring parts below this size are copied together, which is cheaper than a key for each."""
_LONGEST_RUN = 512 * 1024  # Such a copy stays in the cache.
_KEPT_RUNS = 4


def parts_of(buffers: Buffers, *, writable: bool = False) -> list[memoryview]:
    if isinstance(buffers, _SEQUENCES):
        return [as_bytes(buffer, writable=writable) for buffer in buffers]
    return [as_bytes(buffers, writable=writable)]


def scatter(source: memoryview | bytearray, parts: Sequence[memoryview]) -> None:
    """Copy all of `source` into the start of `parts`."""
    rest = memoryview(source)
    for part in parts:
        size = min(len(part), len(rest))
        part[:size] = rest[:size]
        rest = rest[size:]


def gather(parts: Sequence[memoryview], destination: memoryview) -> None:
    """Copy all of `parts` into the start of `destination`."""
    at = 0
    for part in parts:
        destination[at : at + len(part)] = part
        at += len(part)


class Staging:
    """Memory for runs of small parts. It is used again, since fresh pages cost more than a copy."""

    def __init__(self) -> None:
        self._free: list[memoryview] = []

    def take(self) -> memoryview:
        return self._free.pop() if self._free else untouched(_LONGEST_RUN)

    def give_back(self, run: memoryview | None) -> None:
        if run is not None and len(self._free) < _KEPT_RUNS:
            self._free.append(run)

    def clear(self) -> None:
        self._free.clear()


class Cursor:
    def __init__(self, parts: Sequence[memoryview], size: int) -> None:
        self._parts = [part for part in reversed(parts) if part]
        self.remaining = size

    def take(self, size: int) -> list[memoryview]:
        """The next `size` bytes, or all that remain."""
        size = min(size, self.remaining)
        taken = []
        while size:
            taken.append(self._take_from_one(size))
            size -= len(taken[-1])
        return taken

    def take_window(self, limit: int) -> list[memoryview]:
        """Up to `limit` bytes: a piece of one large part, or a run of small ones."""
        limit = min(limit, self.remaining)
        taken = [self._take_from_one(limit)]
        limit = min(limit, _LONGEST_RUN) - len(taken[0])
        while limit > 0 and len(taken[0]) < SMALL_PART and len(self._parts[-1]) < SMALL_PART:
            taken.append(self._take_from_one(limit))
            limit -= len(taken[-1])
        return taken

    def _take_from_one(self, size: int) -> memoryview:
        part = self._parts.pop()
        if len(part) > size:
            self._parts.append(part[size:])
            part = part[:size]
        self.remaining -= len(part)
        return part


def untouched(size: int) -> memoryview:
    """Zeros, of which only what is written becomes resident."""
    try:
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    except OSError as error:
        raise MemoryError from error


def uninitialised(size: int) -> bytearray:
    """A bytearray that costs no memory until it is written. Clear each piece before it is used."""
    return _allocator()(None, size)


def clear(view: memoryview) -> None:
    ctypes.memset((ctypes.c_char * len(view)).from_buffer(view), 0, len(view))


@functools.cache
def _allocator() -> Callable[[None, int], bytearray]:
    # bytearray(n) would touch every page, with the GIL held, on the strength of a peer's claim.
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)
    return prototype(("PyByteArray_FromStringAndSize", ctypes.pythonapi))
