"""A READ or WRITE from the call that starts it to its end, which may be before it has a connection.

    waiting -> posted -> ended        or        waiting -> ended

Once it has ended it touches no memory, and its outcome never changes. The agent's guard covers it.
"""

import copy
import errno
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from rdmacm_core.agent.contact import Contact
from rdmacm_core.agent.handle import Handle, grant_of
from rdmacm_core.agent.leases import OwnerClock
from rdmacm_core.agent.loop import Guard
from rdmacm_core.agent.messages import MAX_NOTICE, NOTICE_KIND
from rdmacm_core.endpoint.connection import Connection
from rdmacm_core.endpoint.memory import Domain, locate, parts_of_domain
from rdmacm_core.endpoint.spans import Regions, Spans, as_table, fault_of, pair_up
from rdmacm_core.endpoint.transfer import Transfer
from rdmacm_core.errors import InvalidArgument, RdmaError, RdmaOSError, Timeout
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.verbs import BufferLike, as_bytes

log = ThrottledLog(logging.getLogger("rdmacm.agent"))

Call = Literal["read", "write"]
Handles = Handle | list[Handle] | tuple[Handle, ...]


def time_left(deadline: float) -> float | None:
    """The reverse of `deadline_after`."""
    left = max(deadline - time.monotonic(), 0)
    return None if left > threading.TIMEOUT_MAX else left


class Job:
    ended = False
    cancelled = False
    error: RdmaError | None = None
    posted: Transfer | None = None
    owes_outcome = False
    """An error that the program has not seen is logged when the job is dropped."""
    _stopped = False
    _lease_end = math.inf
    _lease_timer: Timer | None = None
    _wait_is_over: threading.Event | None = None

    def __init__(
        self,
        guard: Guard,
        call: Call,
        local: Regions,
        handles: Handles,
        spans: Spans | None,
        notify: BufferLike | None,
    ) -> None:
        listed = isinstance(handles, list | tuple)
        grants = list(map(grant_of, handles if isinstance(handles, list | tuple) else [handles]))
        if not grants:
            raise InvalidArgument(f"{call} needs at least one handle, to know its peer")
        contacts, _, expiries, remotes = zip(*grants, strict=True)
        if contacts.count(contacts[0]) != len(contacts):
            raise InvalidArgument(f"the handles of one {call} must be those of one agent")
        notice = None if notify is None else NOTICE_KIND + as_bytes(notify)
        if notice and len(notice) > len(NOTICE_KIND) + MAX_NOTICE:
            raise InvalidArgument(f"a notice has at most {MAX_NOTICE} bytes", errno.EMSGSIZE)
        self.guard, self.call, self.notifies = guard, call, notice is not None
        self.contact: Contact = contacts[0]
        self.at_end: list[Callable[[Job], object]] = []
        """Called with the guard."""
        self._expires = min(expiries)
        self._request: tuple[Any, ...] = local, remotes if listed else remotes[0], spans, notice

    def __str__(self) -> str:
        return f"the {self.call} {'from' if self.call == 'read' else 'to'} {self.contact}"

    def __del__(self) -> None:
        if self.owes_outcome and self.error and not self.guard.inherited:
            service.call_soon(
                partial(log.warning, "nobody waited for %s: %s", str(self), self.error)
            )

    def hold(self, domain: Domain) -> None:
        """It has to wait. Check it as a connection would, and copy what the caller may change."""
        local, remote, spans, notice = self._request
        pairs = pair_up(self.call, local, remote, whole=spans is None)
        for region, _ in pairs:
            locate(region, parts_of_domain(domain)[:1], sink=self.call == "read")
        if spans is not None:
            spans = _checked(spans, pairs)
        self._request = list(local) if isinstance(local, list) else local, remote, spans, notice
        self._wait_is_over = threading.Event()

    def post(self, connection: Connection, clock: OwnerClock) -> None:
        """If this raises, the job is as it was."""
        self._lease_end = clock.earliest(self._expires)
        if (lease := self._lease_end - time.monotonic()) <= 0:
            return self.end(self._expired())
        local, remote, spans, notice = self._request
        start = connection.start_read if self.call == "read" else connection.start_write
        self.posted, self._request = start(local, remote, spans, notify=notice), ()
        if lease < math.inf:
            self._lease_timer = service.call_later(lease, self.posted.stop)
        if self._wait_is_over:
            self._wait_is_over.set()

    def refresh(self) -> bool:
        """Take up the end of the posted transfer, if it has come. Returns `ended`."""
        with self.guard:
            if not self.ended and self.posted and self.posted.done():
                self._take_outcome(self.posted)
            return self.ended

    def wait(self, deadline: float) -> bool:
        """Returns `ended`. The caller does the connection's work meanwhile."""
        if self.refresh():
            return True
        if self._wait_is_over:
            self._wait_is_over.wait(time_left(deadline))
        if self.posted:
            with suppress(RdmaError):  # `refresh` hears of it too.
                self.posted.wait(time_left(deadline))
        return self.refresh()

    def stop(self) -> None:
        self.owes_outcome = False
        with self.guard:
            if self.refresh():
                return
            self._stopped = True
            if self.posted:
                self.posted.stop()
            else:
                self.end(None, cancelled=True)

    def cancel(self, deadline: float) -> bool:
        """Stop it, wait, and `abandon` it."""
        try:
            self.stop()
            self.wait(deadline)
        finally:
            drained = self.abandon()
        return drained

    def conclude(self, given_up_after: float | None = None) -> None:
        """Raise the error of one that has ended. It may have finished while it was given up."""
        self.owes_outcome = False
        if given_up_after is not None and (self.cancelled or self.error):
            raise Timeout(f"{self} timed out after {given_up_after:g} s")
        if self.cancelled:
            raise RdmaOSError(f"{self} was cancelled", errno.ECANCELED)
        if self.error:
            raise copy.copy(self.error)

    def abandon(self) -> bool:
        """End it now, with its connection if nothing less will do. False if that was so."""
        with self.guard:
            self.stop()
            try:
                if self.posted and not self.ended:
                    self.posted.cancel(0)
            except Timeout:
                return False
            finally:
                self.refresh()
            return True

    def end(self, error: RdmaError | None, *, cancelled: bool = False) -> None:
        """For one that is not posted, or whose posted transfer is done."""
        # A copy has no traceback, which would keep the caller's frames and their buffers.
        self.error, self.cancelled, self.ended = copy.copy(error), cancelled, True
        self._request = ()
        if self._lease_timer:
            self._lease_timer.cancel()
        while self.at_end:
            self.at_end.pop()(self)
        if self._wait_is_over:
            self._wait_is_over.set()

    def _take_outcome(self, posted: Transfer) -> None:
        if posted.cancelled and self._stopped:
            return self.end(None, cancelled=True)
        try:
            posted.wait(0)
        except RdmaOSError as error:
            if not posted.cancelled and not isinstance(error, InvalidArgument):
                return self.end(error)
            if time.monotonic() < self._lease_end:
                return self.end(InvalidArgument(f"{self} failed: {error}", error.errno))
        # We know only that it ended by now, and after the lease the owner may change the bytes.
        self.end(self._expired() if time.monotonic() >= self._lease_end else None)

    def _expired(self) -> RdmaOSError:
        return InvalidArgument(f"{self} failed: its handle has expired", errno.EKEYEXPIRED)


def _checked(spans: Spans, pairs: list[Any]) -> memoryview | list[Any]:
    table, columns = as_table(spans)
    sizes = [(len(local), len(remote)) for local, remote in pairs]
    shortest = min(size for size, _ in sizes), min(size for _, size in sizes)
    for row, span in enumerate(zip(*[iter(table)] * columns, strict=True)):
        *named, ours, theirs, length = span
        if min(span) >= 0 and (not named or named[0] < len(pairs)):
            local, remote = sizes[named[0]] if named else shortest
            if ours + length <= local and theirs + length <= remote:
                continue
        raise InvalidArgument(f"span {row} {fault_of(list(span), pairs)}")
    rows = len(table) // columns
    return memoryview(table.tobytes()).cast("q", (rows, columns)) if rows else []
