"""Looks after connections while their users are busy elsewhere.

It takes in messages up to the limit, returns credits and notices the end. To keep out of a user's
way, it watches a connection's descriptor only once that has been left alone for a whole sweep.
Everything here but `postpone` is called with the service lock.
"""

import math
import os
import time
from typing import TYPE_CHECKING

from rdmacm_core.runtime.service import Timer, service

if TYPE_CHECKING:
    from rdmacm_core.endpoint.link import Link

SWEEP_INTERVAL = 0.01


class Caretaker:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.links: set[Link] = set()
        """Every connection that has not ended. This keeps them alive."""
        self._recently_used: set[Link] = set()
        self._watched: dict[Link, int] = {}
        self._timer: Timer | None = None
        self.postpone_after = math.inf
        """From this time on, a caller that waits should call `postpone`."""

    def _after_fork(self) -> None:
        for link in self.links:
            link.disown()
        self._reset()

    def revisit(self, link: "Link") -> None:
        """Look at the connection in the next sweep."""
        self._unwatch(link)
        if link in self.links:
            self._recently_used.add(link)
            if not self._timer:
                self._schedule()

    def postpone(self, link: "Link") -> None:
        """Put off a sweep that would take the GIL from a caller only to find its link in use."""
        with service.lock:
            self.postpone_after = math.inf
            if (timer := self._timer) and self._recently_used == {link}:
                link.start_keepalive()
                self._schedule()
                timer.cancel()
                service._skip_cancelled()

    def _schedule(self) -> None:
        self._timer = service.call_later(SWEEP_INTERVAL, self._sweep)
        self.postpone_after = time.monotonic() + SWEEP_INTERVAL / 2

    def watch(self, link: "Link") -> None:
        if link not in self.links:
            return
        try:
            link.cq.arm()
            if link not in self._watched:
                fd = link.cq.fileno()
                service.add_reader(fd, lambda: self._on_readable(link))
                self._watched[link], link.watched = fd, True
        except OSError:  # Out of descriptors: sweeping needs none.
            self.revisit(link)

    def forget(self, link: "Link") -> None:
        self.links.discard(link)
        self._recently_used.discard(link)
        self._unwatch(link)

    def _unwatch(self, link: "Link") -> None:
        if (fd := self._watched.pop(link, None)) is not None:
            link.watched = False
            service.remove_reader(fd)

    def _on_readable(self, link: "Link") -> None:
        # With nothing to poll it was a READ or WRITE, which the progress thread serves better.
        worked = None if link.used else link.tend()
        if worked is None or (not worked and link.handed_over and not link.closing):
            self.revisit(link)
        elif link in self._watched:
            self.watch(link)
            link.rest()

    def _sweep(self) -> None:
        self._timer, self.postpone_after = None, math.inf
        links, self._recently_used = self._recently_used, set()
        for link in links:
            if link not in self.links:
                continue
            link.start_keepalive()
            if link.used:
                link.used = False
                self.revisit(link)
                continue
            if link.tend() is not None:
                self.watch(link)
            link.rest()


caretaker = Caretaker()
os.register_at_fork(after_in_child=caretaker._after_fork)
