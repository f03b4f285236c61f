"""The message protocol's formats, version 1. All are big-endian; see docs/protocol.md."""

import struct
from enum import IntEnum
from typing import NamedTuple

from rdmacm_core.verbs import Capabilities

VERSION = 1
MAGIC = b"\xd2\x4d"

# A greeting heads the private data. Its sizes have odd widths, as InfiniBand gives only 56 bytes.
_GREETING = struct.Struct("!2sBBBBHQ")
_MESSAGE_LIMIT_BITS = 40
NONCE_SIZE = 8
_PROBE_TARGET = struct.Struct("!QI")

LARGEST_MESSAGE = (1 << _MESSAGE_LIMIT_BITS) - 1
LARGEST_SLOT = (1 << 24) - 1
SMALLEST_SLOT = 64

HEADER = struct.Struct("!QIBxH")
"""Starts every SEND: a size, a word, its kind and credits returned. With the kind any earlier, or
the header any shorter, Wireshark takes our frames for broken RPC-over-RDMA."""
WINDOW = struct.Struct("!QII")
"""Address, key and length."""

# These take a credit:
DATA, BEGIN, MORE, OFFER, ABORT = 1, 2, 3, 4, 5
# These do not, since each is bounded by the protocol itself:
COMMIT, CREDIT, GRANT, WRITTEN, CLOSE = 16, 17, 18, 19, 20

# Feature bits:
TAKES_WRITES = 1
SERVES_READS = 2
RACING = 4
"""Other attempts with this nonce may come."""
_HAS_PROBE_TARGET = 8

MAX_WINDOWS = 2
"""GRANTs that may be unanswered at once."""
SPARE_SLOTS = 8
"""Receives beyond the credits: two each for CREDIT, GRANT and WRITTEN, then COMMIT and CLOSE."""


def next_offer(number: int) -> int:
    """OFFERs count from 1, and pass over 0 when they wrap."""
    return number % 0xFFFFFFFF + 1


class Violation(Exception):
    """The peer broke the protocol."""


class Kind(IntEnum):
    REQUEST = 1
    ACCEPT = 2
    REJECT = 3
    """The application's own no."""
    UNAVAILABLE = 4
    """The listener's no, with its reason as text."""


class Greeting(NamedTuple):
    kind: int
    private_data: bytes = b""
    features: int = 0
    credits: int = 0
    slot_size: int = 0
    max_message_size: int = 0
    nonce: bytes = b""
    probe_target: tuple[int, int] | None = None
    """The address and key of a byte to READ, in place of nothing."""
    version: int = VERSION

    def encode(self) -> bytes:
        sizes = min(self.slot_size, LARGEST_SLOT) << _MESSAGE_LIMIT_BITS
        sizes |= min(self.max_message_size, LARGEST_MESSAGE)
        target = _PROBE_TARGET.pack(*self.probe_target) if self.probe_target else b""
        features = self.features | _HAS_PROBE_TARGET * bool(target)
        fields = self.version, self.kind, features, len(self.private_data), self.credits
        return _GREETING.pack(MAGIC, *fields, sizes) + self.nonce + self.private_data + target


def overhead(call: str, capabilities: Capabilities) -> int:
    """What a greeting takes of the private data of "connect", "accept" or "reject"."""
    has_target = capabilities.needs_probe_target and call != "reject"
    return _GREETING.size + NONCE_SIZE * (call == "connect") + _PROBE_TARGET.size * has_target


def decode_greeting(data: bytes) -> Greeting:
    """Read private data, which the fabric may have padded."""
    if len(data) < _GREETING.size or not data.startswith(MAGIC):
        raise Violation('the peer does not use message framing; for it, set framing="raw"')
    _, version, kind, features, length, credits, sizes = _GREETING.unpack_from(data)
    start = _GREETING.size + NONCE_SIZE * (kind == Kind.REQUEST)
    end, has_target = start + length, bool(features & _HAS_PROBE_TARGET)
    slot_size, limit = divmod(sizes, 1 << _MESSAGE_LIMIT_BITS)
    # A request offers its newest version, and the reply picks one no newer.
    if not version or (version > VERSION and kind == Kind.ACCEPT):
        raise Violation(f"the peer uses version {version} of the protocol, and we have {VERSION}")
    cut = end + _PROBE_TARGET.size * has_target > len(data)
    if cut or not Kind.REQUEST <= kind <= Kind.UNAVAILABLE:
        raise Violation("the peer's greeting is malformed")
    if kind <= Kind.ACCEPT and (credits < 2 or slot_size < SMALLEST_SLOT):
        raise Violation(f"the peer offers too little: {credits} receives of {slot_size} bytes")
    target = _PROBE_TARGET.unpack_from(data, end) if has_target else None
    if target and (target[0] + 1) >> 64:
        raise Violation("the peer's probe target wraps")
    body, nonce = data[start:end], data[_GREETING.size : start]
    return Greeting(kind, body, features, credits, slot_size, limit, nonce, target, version)
