"""The message protocol's frames, version 1. All are big-endian; see docs/protocol.md."""

import struct

HEADER = struct.Struct("!QIBxH")
"""Starts every SEND: a size, a word, its kind and credits returned. With the kind any earlier, or
the header any shorter, Wireshark takes our frames for broken RPC-over-RDMA."""
WINDOW = struct.Struct("!QII")
"""Address, key and length."""

# These take a credit:
DATA, BEGIN, MORE, OFFER, ABORT = 1, 2, 3, 4, 5
# These do not, since each is bounded by the protocol itself:
COMMIT, CREDIT, GRANT, WRITTEN, CLOSE = 16, 17, 18, 19, 20

MAX_WINDOWS = 2
"""GRANTs that may be unanswered at once."""
SPARE_SLOTS = 8
"""Receives beyond the credits: two each for CREDIT, GRANT and WRITTEN, then COMMIT and CLOSE."""


def next_offer(number: int) -> int:
    """OFFERs count from 1, and pass over 0 when they wrap."""
    return number % 0xFFFFFFFF + 1


class Violation(Exception):
    """The peer broke the protocol."""
