"""What a listener knows of the ids that it has spawned."""

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rdmacm_core.cm.id import CmId

MAX_BACKLOG = 1024
"""Linux's ceiling, which also stands in for a backlog of zero."""


class Children:
    def __init__(self, backlog: int) -> None:
        self.backlog = backlog if 0 < backlog < MAX_BACKLOG else MAX_BACKLOG
        self.undelivered: set[CmId] = set()
        """Those whose CONNECT_REQUEST is still queued. As on Linux, these fill the backlog."""
        self.pending: weakref.WeakSet[CmId] = weakref.WeakSet()
        self.accepted: weakref.WeakSet[CmId] = weakref.WeakSet()

    @property
    def full(self) -> bool:
        return len(self.undelivered) >= self.backlog

    def arrived(self, child: "CmId") -> None:
        self.undelivered.add(child)
        self.pending.add(child)

    def delivered(self, child: "CmId") -> None:
        self.undelivered.discard(child)

    def accept(self, child: "CmId") -> None:
        self.pending.discard(child)
        self.accepted.add(child)

    def forget(self, child: "CmId") -> None:
        self.undelivered.discard(child)
        self.pending.discard(child)
        self.accepted.discard(child)
