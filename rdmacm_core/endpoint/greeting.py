"""The greeting that heads a connection's private data; see docs/internals/handshake.md."""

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
NONCE_SIZE = REQUEST_PROOF_SIZE = 8
REPLY_NONCE_SIZE = PROOF_SIZE = 16

LARGEST_MESSAGE = (1 << _MESSAGE_LIMIT_BITS) - 1
LARGEST_SLOT = (1 << 24) - 1
SMALLEST_SLOT = 64
MAX_ATTEMPTS = 16
"""With one nonce."""

# Feature bits:
TAKES_WRITES = 1
SERVES_READS = 2
RACING = 4
"""Other attempts with this nonce may come."""
_HAS_PROBE_TARGET = 8
RAILS = 16
"""The connection may have further rails. It has them if both greetings say so."""
PROVEN = 32
"""A proof ends the greeting."""
PATHS = 64
"""A request asks for the listener's paths, and an accept has them."""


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
    """1 was version 1's request. Its listeners refuse any other at once, which is what we want."""

    ACCEPT = 2
    REJECT = 3
    """The application's own no."""
    UNAVAILABLE = 4
    """The listener's no, with its reason as text. Every version can read it."""
    UNAUTHORIZED = 5
    """The two ends have no secret in common. It says why, as text."""
    CHALLENGE = 6
    """The listener's yes, which it will repeat to a RESPONSE."""
    UNKNOWN = 7
    """The listener has no such connection to join."""

    REQUEST = 8
    KNOCK = 9
    """A request that asks for a challenge, and offers no queue pair."""
    PING = 10
    """A request that the listener answers by itself."""
    RESPONSE = 11
    """A request again, under the key of its challenge."""
    FOLLOW = 12
    """An attempt on a path that an accept has suggested, under that accept's key."""
    JOIN = 13
    """A further rail of a connection, under the connection's key."""


_KINDS = frozenset(Kind)
_OFFERS = frozenset(kind for kind in Kind if kind >= Kind.REQUEST) - {Kind.KNOCK} | {Kind.ACCEPT}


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
    number: int = 1
    """From 1 to 16: which attempt of its nonce a request is, or the most rails of an accept."""
    paths: bytes = b""
    proof: bytes = b""
    version: int = VERSION

    @property
    def is_request(self) -> bool:
        return self.kind >= Kind.REQUEST

    def encode(self) -> bytes:
        kind, data, features, credits, slot, limit, nonce, probe, number, paths, proof, version = (
            self
        )
        sizes = min(slot, LARGEST_SLOT) << _MESSAGE_LIMIT_BITS | min(limit, LARGEST_MESSAGE)
        body = nonce + data
        if probe:
            features, body = features | _HAS_PROBE_TARGET, body + _PROBE_TARGET.pack(*probe)
        if paths:
            features, body = features | PATHS, body + len(paths).to_bytes() + paths
        head = _HEAD.pack(
            MAGIC, version, number - 1 << 4 | kind, features, len(data), credits, sizes
        )
        return head + body + proof


def decode_greeting(data: bytes) -> Greeting:
    """Read private data, which the fabric may have padded. Raises `BadGreeting`."""
    if len(data) < _HEAD.size or not data.startswith(MAGIC):
        raise BadGreeting('the peer does not use message framing; for it, set framing="raw"')
    _, version, number_and_kind, features, length, credits, sizes = _HEAD.unpack_from(data)
    number, kind = (number_and_kind >> 4) + 1, number_and_kind & 15
    is_request = kind >= Kind.REQUEST
    # A request offers its newest version, and the reply picks one.
    if version < VERSION or (version > VERSION and not is_request and kind != Kind.UNAVAILABLE):
        raise OtherVersion(version)
    slot_size, limit = divmod(sizes, 1 << _MESSAGE_LIMIT_BITS)
    if kind in _OFFERS and (credits < 2 or slot_size < SMALLEST_SLOT):
        raise BadGreeting(f"the peer offers too little: {credits} receives of {slot_size} bytes")

    has_paths = not is_request and features & PATHS
    reply_nonce_size = REPLY_NONCE_SIZE if features & (PROVEN | PATHS) else 0
    data_at = _HEAD.size + (NONCE_SIZE if is_request else reply_nonce_size)
    target_at = data_at + length
    paths_at = target_at + (_PROBE_TARGET.size if features & _HAS_PROBE_TARGET else 0)
    proof_at = paths_at + (1 + int.from_bytes(data[paths_at : paths_at + 1]) if has_paths else 0)
    proof_size = REQUEST_PROOF_SIZE if is_request else PROOF_SIZE
    end = proof_at + (proof_size if features & PROVEN else 0)
    paths = data[paths_at + 1 : proof_at]
    if end > len(data) or kind not in _KINDS or (has_paths and not paths):
        raise BadGreeting("the peer's greeting is malformed")
    target = _PROBE_TARGET.unpack_from(data, target_at) if paths_at > target_at else None
    if target and (target[0] + 1) >> 64:
        raise BadGreeting("the peer's probe target wraps")
    nonce, body, proof = data[_HEAD.size : data_at], data[data_at:target_at], data[proof_at:end]
    offer = features, credits, slot_size, limit
    return Greeting(kind, body, *offer, nonce, target, number, paths, proof, version)


def no_because(reason: str, kind: Kind = Kind.UNAVAILABLE) -> Greeting:
    """The reply with which a listener turns a client down."""
    return Greeting(kind, reason.encode()[:_LONGEST_REASON])


def refusal(reason: str, framed: bool, kind: Kind = Kind.UNAVAILABLE) -> bytes:
    """That reply as private data. Raw framing has none."""
    return no_because(reason, kind).encode() if framed else b""


def room_for_user(call: str, capabilities: Capabilities, framed: bool, proven: bool = False) -> int:
    """How many bytes of the private data of "connect", "accept" or "reject" are the user's."""
    room: int = getattr(capabilities, f"max_{call}_data")
    if not framed:
        return room
    room -= _HEAD.size + _PROBE_TARGET.size * (capabilities.needs_probe_target and call != "reject")
    if call == "connect":
        return room - NONCE_SIZE - REQUEST_PROOF_SIZE * proven
    return room - (REPLY_NONCE_SIZE + PROOF_SIZE) * proven


def room_for_paths(capabilities: Capabilities, proven: bool, private_data: bytes) -> int:
    """How many bytes of paths fit in an accept beside the user's data, which comes first."""
    room = room_for_user("accept", capabilities, True, proven) - len(private_data)
    return min(room - 1 - (0 if proven else REPLY_NONCE_SIZE), 255)
