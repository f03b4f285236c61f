"""MPA request and reply frames (RFC 5044, 7.1), with the control words of RFC 6581."""

import functools
import struct
from typing import NamedTuple

from rdmacm_core.soft import BadHandshake

_HEADER = struct.Struct("!16sBBH")
_KEYS = {False: b"MPA ID Req Frame", True: b"MPA ID Rep Frame"}
_MARKERS, _CRC, _REJECT, _ENHANCED = 0x80, 0x40, 0x20, 0x10
_PEER_TO_PEER = 1 << 31
# Where each ready-to-receive flag lies in the IRD and ORD words together.
_READY_FLAGS = {"send": 1 << 30, "write": 1 << 15, "read": 1 << 14}

HEADER_SIZE = _HEADER.size
MAX_PRIVATE_DATA = 512
NO_DEPTH = 0x3FFF
"""An IRD or ORD that the sender leaves to the application."""


class MpaError(BadHandshake):
    """The peer broke the rules of MPA start-up, or wants what we cannot give."""

    def __init__(self, message: str, terminate_code: int | None = None) -> None:
        super().__init__(message)
        self.terminate_code = terminate_code
        """What to tell a peer that already counts itself connected (RFC 6581, 8)."""


class Enhancement(NamedTuple):
    ird: int
    ord: int
    peer_to_peer: bool = False
    ready: tuple[str, ...] = ()


class Frame(NamedTuple):
    is_reply: bool
    revision: int
    crc: bool = False
    private_data: bytes = b""
    enhancement: Enhancement | None = None
    reject: bool = False
    markers: bool = False


def encode(frame: Frame) -> bytes:
    flags = _MARKERS * frame.markers | _CRC * frame.crc | _REJECT * frame.reject
    body = frame.private_data
    if extra := frame.enhancement:
        flags |= _ENHANCED
        body = _push_enhancement(extra) + body
    return _HEADER.pack(_KEYS[frame.is_reply], flags, frame.revision, len(body)) + body


def missing(data: bytes, is_reply: bool) -> int:
    """How many more bytes the frame that starts with `data` needs, as far as is known."""
    if not _KEYS[is_reply].startswith(data[:16]):
        raise MpaError(f"the peer does not speak iWARP: it began with {data[:16]!r}")
    if len(data) < HEADER_SIZE:
        return HEADER_SIZE - len(data)
    length = int.from_bytes(data[18:20])
    if length > MAX_PRIVATE_DATA:
        raise MpaError(f"{length} bytes of private data are above MPA's {MAX_PRIVATE_DATA}")
    return HEADER_SIZE + length - len(data)


def decode(data: bytes, is_reply: bool) -> Frame:
    revision, crc, extra, reject, markers = _pull_start(
        data[: HEADER_SIZE + 4], len(data), is_reply
    )
    body = data[HEADER_SIZE + 4 if extra else HEADER_SIZE :]
    return Frame(is_reply, revision, crc, body, extra, reject, markers)


# Nearly every frame that a process sees starts in one of a few ways, so these two remember.


@functools.lru_cache(maxsize=64)
def _push_enhancement(extra: Enhancement) -> bytes:
    words = extra.ird << 16 | extra.ord | _PEER_TO_PEER * extra.peer_to_peer
    for name in extra.ready:
        words |= _READY_FLAGS[name]
    return words.to_bytes(4)


@functools.lru_cache(maxsize=64)
def _pull_start(
    start: bytes, size: int, is_reply: bool
) -> tuple[int, bool, Enhancement | None, bool, bool]:
    """The fields of a frame of `size` bytes, from its header and the four bytes behind that."""
    if size < HEADER_SIZE or len(start) + missing(start, is_reply) != size:
        raise MpaError("the MPA frame's length field disagrees with its size")
    _, flags, revision, length = _HEADER.unpack_from(start)
    if revision not in (1, 2):
        raise MpaError(f"MPA revision {revision} is neither 1 nor 2")
    extra = None
    if revision == 2 and flags & _ENHANCED:
        if length < 4:
            raise MpaError("an enhanced MPA frame lacks its IRD and ORD")
        words = int.from_bytes(start[HEADER_SIZE:])
        ready = tuple(name for name, flag in _READY_FLAGS.items() if words & flag)
        extra = Enhancement(words >> 16 & NO_DEPTH, words & NO_DEPTH, words >= _PEER_TO_PEER, ready)
    reject = is_reply and bool(flags & _REJECT)
    return revision, bool(flags & _CRC), extra, reject, bool(flags & _MARKERS)
