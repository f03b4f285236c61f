"""A connection's counters, and its rails."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from rdmacm_core.address import Address
from rdmacm_core.endpoint.rail import Rail

MAX_PATHS = 64
"""That a connection remembers, beside those that are in use."""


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


class _Path:
    def __init__(self, rail: Rail) -> None:
        self.latest = rail
        self.open: list[Rail] = []
        self.bytes_sent = self.bytes_received = 0
        """By its rails that have ended."""

    def info(self) -> RailInfo:
        rail, statuses = self.latest, [rail.queues.status() for rail in self.open]
        return RailInfo(
            transport=rail.transport,
            backend=rail.backend,
            device=rail.device.name,
            local_address=rail.local_address,
            peer_address=rail.peer_address,
            up=any(rail.up for rail in self.open),
            bytes_sent=self.bytes_sent + sum(it.bytes_sent for it in statuses),
            bytes_received=self.bytes_received + sum(it.bytes_received for it in statuses),
        )


class History:
    """The paths that a connection has used, with the service lock."""

    def __init__(self) -> None:
        self._paths: dict[Hashable, _Path] = {}
        self._of_rail: dict[Rail, _Path] = {}
        self._past_retransmits: int | None = None

    def add(self, rail: Rail) -> None:
        """It has come up."""
        key = rail.path or (rail.transport, rail.ends[0].host, rail.ends[1].host)
        path = self._of_rail[rail] = self._paths.setdefault(key, _Path(rail))
        path.latest = rail
        path.open.append(rail)
        if len(self._paths) > MAX_PATHS:
            for unused in [key for key, it in self._paths.items() if not it.open][:-MAX_PATHS]:
                del self._paths[unused]

    def note_end(self, rail: Rail) -> None:
        if path := self._of_rail.pop(rail, None):
            status = rail.queues.status()
            path.open.remove(rail)
            path.bytes_sent += status.bytes_sent
            path.bytes_received += status.bytes_received
            self._past_retransmits = _sum_known([self._past_retransmits, rail.retransmits()])

    def infos(self) -> tuple[RailInfo, ...]:
        return tuple(path.info() for path in self._paths.values())

    def retransmits(self) -> int | None:
        return _sum_known([self._past_retransmits, *(it.retransmits() for it in self._of_rail)])


def _sum_known(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
