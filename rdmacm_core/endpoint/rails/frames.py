"""What the two ends of a connection with rails tell each other. See docs/internals/protocol.md.

Each frame is one message of a rail, and all fields are big-endian.
"""

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

SECRET_SIZE = 16
MAX_KEYS = 64
"""Handles in one ASK, and so keys in one KEYS."""

HEADER = struct.Struct("!B3xIQQ")
_HELLO = struct.Struct(f"!QB{SECRET_SIZE}s")
_JOIN = struct.Struct(f"!{SECRET_SIZE}sQ")
_HANDLE = struct.Struct("!I")
_KEY = struct.Struct("!IIQQ??")


class Violation(Exception):
    """The peer broke the protocol of rails."""


class Kind(IntEnum):
    HELLO = 1
    MORE = 2
    """A fragment of a message that goes on. The word is the fragment's number."""
    LAST = 3
    """The fragment that ends a message."""
    ACK = 4
    PING = 5
    PONG = 6
    FENCE = 7
    """The sender has shut the rail that the word names, and asks the same of the receiver."""
    FENCED = 8
    ASK = 9
    KEYS = 10
    CLOSE = 11
    """The word says how many fragments came without a gap, whichever rail acknowledges them."""
    ABORT = 12


FRAGMENTS = Kind.MORE, Kind.LAST
_KINDS = {kind.value: kind for kind in Kind}


class Frame(NamedTuple):
    kind: Kind
    acked: int
    """Fragments that came on this rail since the last frame that went back on it."""
    consumed: int
    """The cost of all messages that the sender's program has taken."""
    word: int
    body: memoryview


class Hello(NamedTuple):
    window: int
    rails: int
    secret: bytes

    def encode(self) -> bytes:
        return _HELLO.pack(*self)


class Join(NamedTuple):
    """The private data of a request for a further rail."""

    secret: bytes
    rail: int

    def encode(self) -> bytes:
        return _JOIN.pack(*self)


class Key(NamedTuple):
    """How one rail reaches an exported region. With neither access, there is no such region."""

    handle: int
    rkey: int = 0
    address: int = 0
    length: int = 0
    readable: bool = False
    writable: bool = False


def decode(data: bytes | bytearray) -> Frame:
    view = memoryview(data)
    try:
        kind, acked, consumed, word = HEADER.unpack_from(view)
        return Frame(_KINDS[kind], acked, consumed, word, view[HEADER.size :])
    except (struct.error, KeyError):
        raise Violation("a frame is cut short, or of an unknown kind") from None


def fragment_size(head: bytes | bytearray, length: int) -> int:
    """How many of a frame's `length` bytes are a message's."""
    return length - HEADER.size if length > HEADER.size and head[0] in FRAGMENTS else 0


def decode_hello(body: memoryview) -> Hello:
    """Later versions may add fields behind ours."""
    if len(body) < _HELLO.size:
        raise Violation("a HELLO is cut short")
    hello = Hello(*_HELLO.unpack_from(body))
    if not hello.rails:
        raise Violation("a HELLO allows no rail")
    return hello


def decode_join(data: bytes) -> Join | None:
    join = Join(*_JOIN.unpack(data)) if len(data) == _JOIN.size else None
    return join if join and 0 < join.rail < 1 << 63 else None


def encode_handles(handles: Iterable[int]) -> bytes:
    return b"".join(map(_HANDLE.pack, handles))


def decode_handles(body: memoryview) -> list[int]:
    return [handle for (handle,) in _rows(_HANDLE, body)]


def encode_keys(keys: Iterable[Key]) -> bytes:
    return b"".join(_KEY.pack(*key) for key in keys)


def decode_keys(body: memoryview) -> list[Key]:
    keys = [Key(*row) for row in _rows(_KEY, body)]
    if any((key.address + key.length) >> 64 for key in keys):
        raise Violation("a region's addresses wrap")
    return keys


def _rows(row: struct.Struct, body: memoryview) -> Iterable[tuple[Any, ...]]:
    if len(body) % row.size or len(body) > MAX_KEYS * row.size:
        raise Violation(f"a list of keys has {len(body)} bytes")
    return row.iter_unpack(body)
