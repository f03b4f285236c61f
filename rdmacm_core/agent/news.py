"""What an agent's program has yet to hear: transfers that have ended, and notices."""

import logging
import weakref
from dataclasses import dataclass
from typing import Any

from rdmacm_core.agent.loop import Guard
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.runtime.waiting import Bell

NOTICE_COST = 128
"""What a notice counts for, beyond its bytes."""


@dataclass(frozen=True, slots=True)
class Notice:
    """The `notify` of a peer's transfer, which has finished."""

    data: bytes
    """What the peer gave as `notify`."""
    peer: str
    """The `id` of the agent that sent it."""


class News:
    def __init__(self, guard: Guard, limit: int) -> None:
        self.bell = Bell()
        self.notices_dropped = 0
        self._guard, self._limit = guard, limit
        self._transfers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._notices: list[Notice] = []
        self._cost = 0
        self._closed = False
        self._log = ThrottledLog(logging.getLogger("rdmacm.agent"))

    def ready(self) -> bool:
        """Whether there is any, or will be no more. It needs no lock."""
        return bool(self._transfers or self._notices or self._closed)

    def enlist(self, transfer: object | None) -> None:
        """None is one that the program has dropped."""
        if transfer is not None:
            with self._guard:
                self._transfers[transfer] = None
                self._changed(added=True)

    def unlist(self, transfer: object) -> None:
        with self._guard:
            self._transfers.pop(transfer, None)
            self._changed()

    def add_notice(self, notice: Notice) -> None:
        with self._guard:
            if self._cost < self._limit:
                self._notices.append(notice)
                self._cost += NOTICE_COST + len(notice.data)
                self._changed(added=True)
            else:
                self.notices_dropped += 1
                self._log.warning(
                    "a notice of agent %s was dropped: the unread ones fill receive_limit",
                    notice.peer,
                )

    def take_transfers(self) -> list[Any]:
        with self._guard:
            taken = list(self._transfers)
            self._transfers.clear()
            self._changed()
            return taken

    def take_notices(self) -> list[Notice]:
        with self._guard:
            taken, self._notices, self._cost = self._notices, [], 0
            self._changed()
            return taken

    def fileno(self) -> int:
        with self._guard:
            return -1 if self._closed else self.bell.fileno()

    def close(self) -> None:
        with self._guard:
            self._closed = True
            self._changed(added=True)
            self.bell.close()

    def _changed(self, *, added: bool = False) -> None:
        self.bell.set_readable(self.ready())
        if added:
            with service.lock:
                self.bell.ring()
