"""The greeting that heads a connection's private data; see docs/internals/protocol.md."""

import struct
from enum import IntEnum
from typing import NamedTuple

from rdmacm_core.verbs import Capabilities

VERSION = 2
MAGIC = b"\xd2\x4d"

# Its sizes have odd widths, as InfiniBand gives only 56 bytes.
_HEAD = struct.Struct("!2sBBBBHQ")
_MESSAGE_LIMIT_BITS = 40
_PROBE_TARGET = struct.Struct("!QI")
_LONGEST_REASON = 100
NONCE_SIZE = 8

LARGEST_MESSAGE = (1 << _MESSAGE_LIMIT_BITS) - 1
LARGEST_SLOT = (1 << 24) - 1
SMALLEST_SLOT = 64

# Feature bits:
TAKES_WRITES = 1
SERVES_READS = 2
RACING = 4
"""Other attempts with this nonce may come."""
_HAS_PROBE_TARGET = 8
RAILS = 16
"""The connection may have further rails. It has them if both greetings say so."""
JOINS = 32
"""The request is for a further rail of a connection that exists."""


class BadGreeting(Exception):
    """The peer's private data is no greeting that we can use."""


class OtherVersion(BadGreeting):
    """The peer speaks a version of the protocol that we do not."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"the peer uses version {version} of the protocol, and we have {VERSION}; "
            "run the same release of rdmacm at both ends"
        )
        self.version = version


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
        return _HEAD.pack(MAGIC, *fields, sizes) + self.nonce + self.private_data + target


def decode_greeting(data: bytes) -> Greeting:
    """Read private data, which the fabric may have padded. Raises `BadGreeting`."""
    if len(data) < _HEAD.size or not data.startswith(MAGIC):
        raise BadGreeting('the peer does not use message framing; for it, set framing="raw"')
    _, version, kind, features, length, credits, sizes = _HEAD.unpack_from(data)
    start = _HEAD.size + NONCE_SIZE * (kind == Kind.REQUEST)
    end, has_target = start + length, bool(features & _HAS_PROBE_TARGET)
    slot_size, limit = divmod(sizes, 1 << _MESSAGE_LIMIT_BITS)
    # A request offers its newest version, and an accept picks one. Any version may say no.
    if (kind == Kind.REQUEST and version < VERSION) or (kind == Kind.ACCEPT and version != VERSION):
        raise OtherVersion(version)
    cut = end + _PROBE_TARGET.size * has_target > len(data)
    if cut or not Kind.REQUEST <= kind <= Kind.UNAVAILABLE:
        raise BadGreeting("the peer's greeting is malformed")
    if kind <= Kind.ACCEPT and (credits < 2 or slot_size < SMALLEST_SLOT):
        raise BadGreeting(f"the peer offers too little: {credits} receives of {slot_size} bytes")
    target = _PROBE_TARGET.unpack_from(data, end) if has_target else None
    if target and (target[0] + 1) >> 64:
        raise BadGreeting("the peer's probe target wraps")
    body, nonce = data[start:end], data[_HEAD.size : start]
    return Greeting(kind, body, features, credits, slot_size, limit, nonce, target, version)


def refusal(reason: str, framed: bool) -> bytes:
    """The private data with which a listener turns a client down. Raw framing has none."""
    if not framed:
        return b""
    return Greeting(Kind.UNAVAILABLE, reason.encode()[:_LONGEST_REASON]).encode()


def room_for_user(call: str, capabilities: Capabilities, framed: bool) -> int:
    """How many bytes of the private data of "connect", "accept" or "reject" are the user's."""
    limit: int = getattr(capabilities, f"max_{call}_data")
    if not framed:
        return limit
    has_target = capabilities.needs_probe_target and call != "reject"
    return limit - _HEAD.size - NONCE_SIZE * (call == "connect") - _PROBE_TARGET.size * has_target
