"""A connection's one stable descriptor, for users who have a loop of their own."""

import select
from contextlib import suppress

from rdmacm_core.endpoint.link import Link
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import Bell


class Readiness:
    """Readable when the queue has something to poll, or polling has left something for the user."""

    send_blocked = False

    def __init__(self, link: Link) -> None:
        self._link = link
        self._bell = Bell()
        self._epoll = select.epoll()
        self._epoll.register(self._bell.fileno(), select.EPOLLIN)
        if not link.ended:
            self._epoll.register(link.cq.fileno(), select.EPOLLIN)
        link.listeners.append(self.update)
        self.rearm()

    def fileno(self) -> int:
        return self._epoll.fileno()

    def update(self) -> None:
        protocol = self._link.protocol
        unblocked = self.send_blocked and protocol.can_start_send
        news = protocol.inbox or protocol.has_offer or protocol.error or unblocked
        self._bell.set_readable(bool(news))

    def rearm(self) -> None:
        if self._link.registrar.generation != service.generation:
            return  # The descriptors are the parent's too.
        with self._link.lock:
            self.update()
            if not self._link.ended:
                with suppress(OSError):  # The device is going, and `update` will tell of the end.
                    self._link.cq.arm()

    def close(self) -> None:
        with self._link.lock:
            if self.update in self._link.listeners:
                self._link.listeners.remove(self.update)
            self._epoll.close()
            self._bell.close()
