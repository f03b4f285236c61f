"""What `Connection.rails` shows: an entry for each path, which outlasts the rails on that path."""

import dataclasses

from rdmacm_core.address import Address
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.stats import RailInfo

MAX_LISTED = 64


@dataclasses.dataclass(slots=True)
class Entry:
    info: RailInfo
    rails_up: int = 0
    sent: int = 0
    received: int = 0


class Ledger:
    """Turns write it, and any thread may read it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, Address], Entry] = {}

    def enter(self, rail: Rail) -> Entry:
        """The rail is up from now on. Take one from `rails_up` when it no longer is."""
        info = rail.info()
        entry = self._entries.setdefault((rail.transport, _listener_of(rail)), Entry(info))
        entry.info = info
        entry.rails_up += 1
        if len(self._entries) > MAX_LISTED:
            del self._entries[min(self._entries, key=lambda path: self._entries[path].rails_up)]
        return entry

    def infos(self, *, ended: bool) -> tuple[RailInfo, ...]:
        return tuple(
            dataclasses.replace(
                entry.info,
                up=entry.rails_up > 0 and not ended,
                bytes_sent=entry.sent,
                bytes_received=entry.received,
            )
            for entry in list(self._entries.values())
        )


def name_of(rail: Rail) -> str:
    return f"over {rail.backend} {rail.transport} to {_listener_of(rail)}"


def _listener_of(rail: Rail) -> Address:
    return (rail.peer_address if rail.initiator else rail.local_address).on(None)
