"""A connection's counters."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot. Bytes are the application's, without headers."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    bytes_read: int
    bytes_written: int
    credit_waits: int
    """How often a send had to wait for the peer to take earlier ones."""
    retransmits: int | None
    """Packets sent again, or None where the backend cannot tell."""
    setup: Mapping[str, float]
    """Seconds that each step of making the connection took, in order."""
