"""Closing a connection: linger until the peer has what was sent, then let go."""

import atexit
import logging
import time

from rdmacm_core.endpoint.caretaker import caretaker
from rdmacm_core.endpoint.link import CLOSED_HERE, Link
from rdmacm_core.endpoint.workqueue import Operation
from rdmacm_core.errors import ConnectionClosed, RdmaOSError, Timeout
from rdmacm_core.runtime.service import service

log = logging.getLogger("rdmacm.endpoint")

_lingering: dict[Link, "Closing"] = {}


class Closing:
    def __init__(self, link: Link, farewell: Operation, linger: float) -> None:
        self.farewell = farewell
        self.deadline = time.monotonic() + linger
        self._link = link
        self._linger = linger

    def wait(self) -> None:
        link = self._link
        while not self.farewell.done and (remaining := self.deadline - time.monotonic()) > 0:
            link.turn(self.farewell, remaining)

    def finish(self) -> RdmaOSError | None:
        """End the connection, and return the error if a live peer may lack what was sent."""
        link, farewell = self._link, self.farewell
        _lingering.pop(link, None)
        timed_out = not farewell.done
        link.end(CLOSED_HERE)
        reported, link.reported = link.reported, True
        if (
            not farewell.error
            or (reported and not link.closing)
            or not link.protocol.may_have_lost_data
        ):
            return None
        if timed_out:
            return Timeout(
                f"closing {link}: the peer had not confirmed what was sent after {self._linger:g} s"
            )
        return ConnectionClosed(f"what was sent may not have arrived on {link}: {link.ended}")

    def continue_in_background(self) -> None:
        link = self._link

        def look(_: object = None) -> None:
            if link in _lingering and (self.farewell.done or time.monotonic() >= self.deadline):
                timer.cancel()
                if error := self.finish():
                    log.warning("%s", error)

        def observe(link: Link) -> None:
            look()
            if earlier and link.ended:
                earlier(link)

        with service.lock:
            timer = service.call_later(max(self.deadline - time.monotonic(), 0), look)
            earlier, link.observer = link.observer, observe
            link.used = False
            caretaker.watch(link)
            look()


def begin_close(link: Link, linger: float | None = None) -> Closing | None:
    """None if there is nothing left to do or say, or another caller is closing it."""
    farewell = Operation()
    with link.lock:
        if link.closing or (link.ended and link.reported):
            return None
        if link.protocol.error:
            farewell.cancel(link.protocol.error)
        else:
            link.closing = CLOSED_HERE
            try:
                farewell = link.protocol.begin_close(link.closing)
            except BaseException as error:
                farewell.cancel(link.closing)
                link.broke(error)
            link.changed()
        _lingering[link] = closing = Closing(link, farewell, linger or link.config.linger)
    return closing


def close_in_background(link: Link) -> None:
    if closing := begin_close(link):
        closing.continue_in_background()


def _close_all() -> None:
    """What was sent on a connection that is still open should not be lost with the process."""
    with service.lock:
        links = list(caretaker.links)
    closings = [begin_close(link) or _lingering.get(link) for link in links if link.handed_over]
    for closing in filter(None, closings):
        closing.wait()
        if error := closing.finish():
            log.warning("%s", error)
    for link in links:
        link.abort()


class _AfterExitHandlers:
    """Handlers that were registered before ours run after it, and may still need connections.

    So we close them only when `atexit` lets go of its arguments, having run every handler.
    """

    def __del__(self) -> None:
        _close_all()


atexit.register(id, _AfterExitHandlers())
