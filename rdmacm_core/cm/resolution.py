"""One `resolve_addr`, from its call to the moment that a transport has taken it over."""

import errno
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from rdmacm_core.address import (
    NAME_TIMEOUT,
    Address,
    is_name,
    look_up,
    look_up_local,
    source_for,
)
from rdmacm_core.cm.bindings import Bindings
from rdmacm_core.cm.dispatch import Report
from rdmacm_core.cm.states import Lifecycle, State
from rdmacm_core.errors import RdmaError, RdmaOSError
from rdmacm_core.events import EventType
from rdmacm_core.runtime.service import BUSY_PATIENCE, BUSY_PAUSE, service
from rdmacm_core.runtime.waiting import deadline_after, run_interruptibly
from rdmacm_core.transport.contract import NotMine


class Resolution:
    """Looks a name up on a worker, and asks the transports again while they are busy.

    What fails inside `start` is raised. What fails later becomes an ADDR_ERROR, since the caller
    has gone by then.
    """

    def __init__(
        self, bindings: Bindings, life: Lifecycle, source: Address | None, timeout: float
    ) -> None:
        self._bindings, self._life = bindings, life
        self._source = source
        self._timeout, self._deadline = timeout, deadline_after(timeout)
        self._expired = False

    def start(self, peer: Address) -> None:
        if not is_name(peer):
            return self._ask_transports(peer)
        self._timer = service.call_later(self._timeout, partial(self._expire, peer))
        family = self._source.family if self._source else 0
        service.run_blocking(partial(look_up, peer, family), self._on_found)

    def _expire(self, peer: Address) -> None:
        self._expired = True
        self._fail(errno.ETIMEDOUT, f"looking up {peer.host!r} timed out")

    def _on_found(self, found: Future[list[Address]]) -> None:
        self._timer.cancel()
        if not self._expired:
            self._resume(lambda: self._ask_transports(found.result()[0]))

    def _ask_transports(self, peer: Address) -> None:
        if peer.is_wildcard:
            peer = Address("127.0.0.1" if peer.family == socket.AF_INET else "::1", peer.port)
        try:
            self._bindings.resolve(peer, self._source, self._timeout)
        except NotMine as refusal:
            self._fail(refusal.errno, str(refusal))
        except RdmaOSError as error:
            now = time.monotonic()
            if error.errno != errno.EBUSY or now >= self._deadline:
                raise
            self._deadline = min(self._deadline, now + BUSY_PATIENCE)
            again = partial(self._ask_transports, peer)
            service.call_later(BUSY_PAUSE, partial(self._resume, again))

    def _resume(self, step: Callable[[], None]) -> None:
        try:
            if self._life.state is State.ADDR_QUERY:
                step()
        except RdmaError as error:
            self._fail(getattr(error, "errno", errno.EINVAL), str(error))

    def _fail(self, code: int | None, detail: str) -> None:
        status = -(code or errno.ENODEV)
        self._bindings.upcalls.report(Report(EventType.ADDR_ERROR, status, detail=detail))


def look_up_source(name: Address, peer: Address) -> Address:
    """Which of the addresses that a name has on this host suits the peer. It waits."""

    def choose() -> Address:
        sources, peers = look_up_local(name), [peer]
        if is_name(peer) and len(sources) > 1:
            with suppress(RdmaError):  # An ADDR_ERROR will say so.
                peers = look_up(peer)
        return source_for(peers, sources)

    return run_interruptibly(choose, NAME_TIMEOUT, f"looking up {name.host!r}")
