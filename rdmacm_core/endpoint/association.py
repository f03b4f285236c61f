"""An association: all that one connection is made of. A Messenger, its rails and its memory.

- Its state only moves forward, and only here. `cause` is set when it leaves OPEN, and never again.
- Messages and transfers are the Messenger's business, and need no lock of ours. All else needs the
  service lock, which the methods that a connection calls take for themselves.
- The Messenger may end at any time, on any thread. `refresh` then ends the association, and is
  called both by the service and by whichever caller sees the end first. No call raises the end
  before that, so a call that has raised touches no memory.
- It ends with its first rail, unless that has been up and both ends allow others.
"""

import copy
import errno
import logging
import os
import time
from collections.abc import Callable
from enum import IntEnum

from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.failover import Headcount, SilenceWatch
from rdmacm_core.endpoint.failures import call_error
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.orphans import Orphans
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.reach import Reach
from rdmacm_core.endpoint.stats import History
from rdmacm_core.errors import ConnectionClosed, PeerClosed, RdmaOSError, Timeout
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import Failure, Operation
from rdmacm_core.messaging.messenger import Messenger, error_for
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.runtime.waiting import deadline_after, inherited

log = logging.getLogger("rdmacm.endpoint")
_abnormal_ends = ThrottledLog(log)

GRACE = 1.0
"""Seconds that a call which timed out or was interrupted waits for the peer to let go."""

_CLOSED_HERE = ConnectionClosed("it was closed from this side", errno.EPIPE)

live: set["Association"] = set()
"""Every association that has not ended. This keeps them alive."""


class State(IntEnum):
    CONNECTING = 0
    OPEN = 1
    """The user has it."""
    CLOSING = 2
    ENDED = 3
    """Everything but the messages that are left to read has been let go."""


class Association:
    """Made with the service lock, and given its first rail at once."""

    first: Rail

    def __init__(self, config: EndpointConfig, domain: Domain | None) -> None:
        self.config, self.domain, self.framed = config, domain, config.framing == "message"
        self.state = State.CONNECTING
        self.cause: RdmaOSError | None = None
        """Why calls fail: the first of our own close and whatever ended it."""
        self.ended: RdmaOSError | None = None
        """What ended it, which may have come after our close began."""
        self.lends = False
        """One of its rails is on an adapter, which may be shown the regions of a message."""
        self.rails: list[Rail] = []
        """Those that have not ended, whether or not they are up."""
        self.history = History()
        self.orphans = Orphans()
        self.at_end: list[Callable[[], object]] = []
        """Called with the service lock, last first."""
        self._ending = self._reported = False
        self._headcount: Headcount | None = None
        self._silence: SilenceWatch | None = None
        self._observer: Callable[[], object] | None = None
        self._on_flushed: Callable[[], object] | None = None
        self.messenger = Messenger(config, self._on_notice)
        self.native = self.messenger.native
        try:
            self.reach = Reach(domain)
        except BaseException:
            self.messenger.close()
            raise
        live.add(self)

    def __str__(self) -> str:
        has_met = hasattr(self, "first") and self.first.transport
        return self.first.name_as("connection") if has_met else "the connection attempt"

    @property
    def inherited(self) -> bool:
        return self.reach.registrar.generation != service.generation

    @property
    def rejoins(self) -> bool:
        return self.first.rejoins

    @property
    def stalled(self) -> bool:
        """Whether no rail answers, so that spare paths are worth a try."""
        return bool(self._silence and self._silence.stalled)

    # Rails, with the service lock

    def add_rail(self, cm_id: CmId, *, initiator: bool, number: int = 0, rank: int = 0) -> Rail:
        """Messages take the rail of the lowest rank. If the first fails, we have ended."""
        assert cm_id.device
        try:
            if self.ended:
                raise self.worded(self.ended)
            rail = Rail(self, cm_id, self.reach.pd_on(cm_id.device), initiator, number, rank)
        except BaseException:
            if not number:
                self.end(ConnectionClosed("its queues could not be made"))
            raise
        self.rails.append(rail)
        self.lends |= not rail.queues.movable
        if not number:
            self.first = rail
            self.reach.extend(rail.pd)
        return rail

    def commit(self, rail: Rail, proof: bytes = b"") -> None:
        """For a client: tell the listener that this attempt is the one."""
        if self.framed:
            self._open_rail(rail, lambda: rail.queues.native.commit(proof))
        else:
            self.admit(rail)

    def admit(self, rail: Rail) -> None:
        """For a listener that has checked the client's proof."""
        self._open_rail(rail, rail.queues.native.admit)

    def want_rails(self, count: int, why: Callable[[], str]) -> None:
        """It should have that many, and `why` tells what keeps them away."""
        if not self.ended:
            self._count_heads().want(count, why, sum(rail.up for rail in self.rails))

    def observe(self, callback: Callable[[], object]) -> None:
        """Have this called in place of an earlier one: for rails, for `stalled`, and at the end."""
        self._observer = callback

    def hand_over(self) -> None:
        """The user has the connection from now on."""
        if self.state is State.CONNECTING:
            self.state = State.OPEN
            self.native.set_receive_limit(self.config.receive_limit)
            self.first.keep_alive()
            log.debug("%s is open", self)

    def start_flush(self, on_flushed: Callable[[], object]) -> Operation:
        """A flush that nobody waits on. Unless it is done at once, that is called when it is."""
        flush = self.native.start(_native.OPERATION_FLUSH, None, _native.PATIENCE_NONE)
        self._on_flushed = on_flushed
        flush.notice_when_done()
        return flush

    def on_rail_up(self, rail: Rail) -> None:
        if self.rejoins:
            if rail.number:
                self.history.add(rail)
            self._count_heads().note(sum(it.up for it in self.rails))
            self._tell_observer()

    def drop_rail(self, rail: Rail, cause: RdmaOSError | None) -> None:
        if self._ending:
            return
        if rail is self.first and not (self.rejoins and rail.queues.status().was_up):
            return self.end(cause)
        was_up, was_lost = rail.up, rail.queues.status().state >= _native.RAIL_LOST
        rail.queues.lose()
        if self.refresh() and self.ended:  # What had come by it was the end.
            return
        self.rails.remove(rail)
        rail.release(cause if cause and not was_lost else rail.explain())
        log.debug("%s has ended: %s", rail, rail.ended)
        self.history.note_end(rail)
        if was_up or rail is self.first:
            self._count_heads().note(sum(it.up for it in self.rails), rail)
        rail.announce_end()
        self._tell_observer()

    def _open_rail(self, rail: Rail, open_it: Callable[[], object]) -> None:
        if not rail.number:
            self.history.add(rail)
        if rail.ended:
            return
        self.reach.extend(rail.pd)
        if self.framed:
            self.reach.serve(self.messenger, rail.pd)
        open_it()
        if rail.number:
            rail.keep_alive()
        rail.refresh()

    def _count_heads(self) -> Headcount:
        if not self._headcount:
            self._headcount = Headcount(self.config, self.messenger, str(self), self.end)
        return self._headcount

    def _watch(self) -> None:
        if not self._silence:
            self._silence = SilenceWatch(self.messenger, self.rails, self._tell_observer)
        self._silence.start()

    def _on_notice(self, notice: int) -> None:
        if notice == _native.NOTICE_WANTS_WATCH:
            self._watch()
        elif notice == _native.NOTICE_DONE:
            self.refresh()  # The notice is ahead of the outcome, and this waits for both.
            self._tell_flusher()
        elif self.first.transport:  # Until it has met the peer, its id's events say more.
            self.refresh()

    def _tell_observer(self) -> None:
        if self._observer:
            self._observer()

    def _tell_flusher(self) -> None:
        on_flushed, self._on_flushed = self._on_flushed, None
        if on_flushed:
            on_flushed()

    # Calls

    def check_open(self) -> None:
        if self.refresh():
            raise self.ending()

    def error(self, failure: Failure, call: str, timeout: float | None) -> RdmaOSError:
        """The error to raise for what the Messenger made of a call."""
        if failure.args[0] in (_native.OUTCOME_ENDED, _native.FAILURE_INHERITED):
            return self.ending()
        return call_error(failure, self, call, timeout, self.framed)

    def ending(self) -> RdmaOSError:
        """The error for a call on a connection that is closing or has ended, now reported."""
        reason = self.refresh()
        assert reason
        self._reported = True
        return self.worded(reason)

    def worded(self, cause: RdmaOSError) -> RdmaOSError:
        if not isinstance(cause, ConnectionClosed):
            return copy.copy(cause)
        return type(cause)(f"{self} has ended: {cause}", cause.errno)

    def recall(self, operation: Operation, patience: float | None = GRACE) -> bool:
        """Cancel, and wait until no memory is in use. False if it took the connection's end.

        What a signal handler raises meanwhile is held back, for GRACE at most.
        """
        deadline, interruption = deadline_after(patience), None
        while True:
            try:
                drained = operation.cancel() or operation.wait(max(deadline - time.monotonic(), 0))
                break
            except Failure:
                raise
            except BaseException as error:
                deadline, interruption = min(deadline, time.monotonic() + GRACE), error
        self.abandon(operation)
        if interruption:
            raise interruption
        return drained

    def recall_since(self, operation: Operation, began: float) -> None:
        self.recall(operation, max(began + self.config.linger - time.monotonic(), 0))

    def abandon(self, operation: Operation) -> None:
        """Only the end of the connection takes a posted request back from an adapter."""
        if operation.outcome == _native.OUTCOME_PENDING:
            cause = "a call was given up, and the peer did not let go of its memory in time"
            self.end(ConnectionClosed(cause, errno.ECONNABORTED))
        elif operation.outcome == _native.OUTCOME_ENDED:
            self.refresh()

    # The end

    @property
    def is_settled(self) -> bool:
        """Whether it has ended and a call has said so, which leaves a close nothing to do."""
        return self._reported and self.ended is not None

    @property
    def owes_only_a_goodbye(self) -> bool:
        """Whether the peer has everything, and there is no rail just now to say so."""
        cut_off = self.rejoins and not self.ended and not any(rail.up for rail in self.rails)
        return cut_off and not self.messenger.status().in_doubt

    def begin_close(self, *, abruptly: bool = False) -> Operation | None:
        """None if there is nothing left to do or say, or another caller is closing it."""
        with service.lock:
            self.refresh()
            if self.state is State.CLOSING or self.is_settled:
                return None
            if not self.ended:
                self.state, self.cause = State.CLOSING, _CLOSED_HERE
            kind = _native.OPERATION_CLOSE_ABRUPTLY if abruptly else _native.OPERATION_CLOSE
            return self.native.start(kind, None, _native.PATIENCE_NONE)

    def finish_close(self, linger: float) -> RdmaOSError | None:
        """End it, and return an error if a live peer may lack what was sent or written."""
        with service.lock:
            timed_out = not self.native.has_ended()
            self.end(_CLOSED_HERE)
            self._reported = True
            self.orphans.look()
        if not self.messenger.status().in_doubt or (self._is_foreign_goodbye() and not timed_out):
            return self.orphans.first_error
        if timed_out:
            return Timeout(
                f"closing {self}: the peer had not confirmed what was sent after {linger:g} s"
            )
        return ConnectionClosed(f"what was sent may not have arrived on {self}: {self.ended}")

    def linger_in_background(self, linger: float) -> None:
        """Finish a close that has begun, and log what `finish_close` would have raised."""

        def finish() -> None:
            timer.cancel()
            if finish in self.at_end:
                self.at_end.remove(finish)
            if error := self.finish_close(linger):
                _abnormal_ends.warning("%s", error)

        with service.lock:
            timer = service.call_later(linger, finish)
            if self.refresh() and self.ended:
                return finish()
            self.at_end.append(finish)
            for rail in list(self.rails):
                rail.queues.catch_up()

    def close_in_background(self, *, abruptly: bool = False) -> None:
        if self.begin_close(abruptly=abruptly):
            self.linger_in_background(self.config.linger)

    def abort(self) -> None:
        with service.lock:
            if not self.refresh():
                self.cause = _CLOSED_HERE
                self._announce_abort()
            self._reported = True
            self.end(_CLOSED_HERE)

    def refresh(self) -> RdmaOSError | None:
        """End if the Messenger has ended. Returns `cause`."""
        if not self.ended and self.native.has_ended():
            self.end(None)
        return self.cause

    def end(self, cause: RdmaOSError | None) -> None:
        """Let go of everything, and wake every waiter. An earlier cause than this one stands."""
        with service.lock:
            if self.ended or self._ending:
                return
            self._ending, was_open = True, self.state is State.OPEN
            status = self.messenger.status()
            if not cause or status.state == _native.MESSENGER_ENDED:
                is_done = self.state is State.CLOSING and not status.in_doubt
                cause = error_for(status.cause) or (_CLOSED_HERE if is_done else self._explain())
            self.cause = self.cause or cause  # Before the waiters wake.
            if status.state != _native.MESSENGER_ENDED and self._headcount:
                self._announce_abort()  # Or the peer would wait for a rail to come back.
            rails = list(self.rails)
            try:
                self._release(cause)
            finally:
                self.state, self.ended = State.ENDED, cause
                live.discard(self)
            expected = self.cause is _CLOSED_HERE or isinstance(cause, PeerClosed)
            abnormal = was_open and not expected and not self._is_foreign_goodbye()
            (_abnormal_ends.warning if abnormal else log.debug)("%s has ended: %s", self, cause)
            while self.at_end:
                self.at_end.pop()()
            for rail in rails:
                rail.announce_end()
            self._tell_flusher()
            self._tell_observer()
            self._observer = None

    def _announce_abort(self) -> None:
        self.native.announce_abort()
        for rail in self.rails:
            rail.queues.send_posted()

    def _release(self, cause: RdmaOSError) -> None:
        self.messenger.close()
        for watcher in self._headcount, self._silence:
            if watcher:
                watcher.stop()
        self._headcount = self._silence = None
        while self.rails:
            self.rails.pop().release(cause)
        self.reach.close(self.messenger)

    def _explain(self) -> RdmaOSError:
        for rail in self.rails:
            if len(self.rails) == 1 or rail.queues.status().cause[0]:
                return rail.explain()
        return ConnectionClosed("the peer disconnected, or the fabric failed")

    def _is_foreign_goodbye(self) -> bool:
        """A peer with raw framing has no other goodbye than to disconnect."""
        return not self.framed and not self.first.queues.failure(self.messenger.status().cause)


def _disown_all() -> None:
    """In a forked child: refuse every call, and touch nothing of the parent's."""
    for association in live:
        association.state = State.ENDED
        association.cause = association.ended = inherited("connection")
        association._reported = True
    live.clear()


os.register_at_fork(after_in_child=_disown_all)
