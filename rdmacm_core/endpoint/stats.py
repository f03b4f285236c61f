"""A connection's counters, and its rails."""

from collections.abc import Mapping
from dataclasses import dataclass

from rdmacm_core.address import Address


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot of a connection's counters. Bytes are the application's, without headers.

    `messages_sent`, `messages_received`, `bytes_sent` and `bytes_received` count messages.
    `bytes_read` and `bytes_written` count our own READs and WRITEs, and not the peer's.
    """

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


@dataclass(frozen=True, slots=True, kw_only=True)
class RailInfo:
    """A snapshot of one path of a connection, from `Connection.rails`.

    `transport`, `backend`, `device`, `local_address` and `peer_address` are as on a connection.
    """

    transport: str
    backend: str
    device: str
    local_address: Address
    peer_address: Address
    up: bool
    """Whether the connection is using it."""
    bytes_sent: int
    """The bytes of our messages and our WRITEs that went this way."""
    bytes_received: int
    """The bytes of the peer's messages and of our READs that came this way."""
