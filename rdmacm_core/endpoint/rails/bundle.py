"""The rails of one connection, and the turn that drives them by the machine's decisions.

- Only turns touch the machine, the carriers and the dialer. Callers use the mailbox.
- A rail belongs to the bundle from `adopt` on. The service lock guards the set of them, so that
  `end` works at once from any thread: when it returns, no rail touches memory.
- A rail that is given up is ended with no word to the peer. Only the end of the whole bundle aborts
  its rails, and that is how the peer tells the two apart.
- All rails share a Domain, the program's or ours, so that a rail which returns finds its regions
  still registered.
"""

import copy
import errno
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from rdmacm_core.endpoint.exiting import before_rails
from rdmacm_core.endpoint.memory import Registrar, Registration
from rdmacm_core.endpoint.rail import GRACE, Rail
from rdmacm_core.endpoint.rails import tokens
from rdmacm_core.endpoint.rails.carrier import Carrier
from rdmacm_core.endpoint.rails.dialer import Dialer, StartDial
from rdmacm_core.endpoint.rails.frames import SECRET_SIZE, Hello, Key
from rdmacm_core.endpoint.rails.ledger import Ledger, name_of
from rdmacm_core.endpoint.rails.machine import CLOSED_HERE, Job, Machine, Piece
from rdmacm_core.endpoint.rails.mailbox import Mailbox, Order, Ticket
from rdmacm_core.endpoint.rails.turns import Turns
from rdmacm_core.endpoint.rails.waiting import Steps, run
from rdmacm_core.endpoint.shortage import as_rdma_error
from rdmacm_core.errors import (
    ConnectionClosed,
    InvalidState,
    PeerClosed,
    RdmaOSError,
    Timeout,
    Unsupported,
)
from rdmacm_core.messaging import _native
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.runtime.waiting import deadline_after

log = logging.getLogger("rdmacm.rails")
_warnings = ThrottledLog(log)

live_bundles: set["Bundle"] = set()
os.register_at_fork(after_in_child=live_bundles.clear)


class Bundle:
    """Made with the service lock. A client's has `dial`, and a server's makes up the secret."""

    def __init__(self, first: Rail, dial: StartDial | None = None) -> None:
        self.first, self.config = first, first.config
        self.secret = bytes(SECRET_SIZE) if dial else secrets.token_bytes(SECRET_SIZE)
        self.ended: RdmaOSError | None = None
        self.over = Ticket()
        self.close_error: RdmaOSError | None = None
        """What `close` has to raise, until it has."""
        self.at_end: list[Callable[[], object]] = []
        self.rails: dict[int, Rail] = {}
        self.registrar = Registrar("connection")
        self.machine = Machine(
            self,
            Hello(self.config.receive_limit, self.config.rails, self.secret),
            max_message_size=self.config.max_message_size,
            peer_max_message_size=first.peer_max_message_size,
            failover_timeout=self.config.failover_timeout,
        )
        try:
            self.turns = Turns(self._turn, self._fail)
        except OSError as error:
            first.abort()
            raise as_rdma_error(error) or error from None
        self.mailbox = Mailbox(self.machine, self.turns)
        if not first.domain:
            self.at_end.append(first.make_domain().close)
        assert first.domain
        self.owners = self.registrar, first.domain._registrar
        self._dialer = dial and Dialer(first, dial, self.machine, self.turns.hand_off, self.adopt)
        self._carriers: dict[int, Carrier] = {}
        self.ledger = Ledger()
        self._first_entry = self.ledger.enter(first)
        self._retransmits = 0
        self._close_by, self._linger = math.inf, 0.0
        self._warns_at_close = self._lingers = False
        for owner in self.owners:
            owner.stoppers.add(self._stop_using)
        live_bundles.add(self)
        try:
            self.turns.start(self._clean_up)
            self.adopt(first, 0)
        except BaseException:
            self.end(CLOSED_HERE)
            first.abort()
            raise

    def __str__(self) -> str:
        local, peer = self.first.local_address.on(None), self.first.peer_address.on(None)
        return f"the connection of {local} with {peer}"

    @property
    def inherited(self) -> bool:
        return self.registrar.generation != service.generation

    def retransmits(self) -> int | None:
        with service.lock:
            counts = [rail.retransmits() or 0 for rail in self.rails.values()]
            return None if self.first.retransmits() is None else self._retransmits + sum(counts)

    # From any thread

    def adopt(self, rail: Rail, number: int) -> None:
        """Take a rail that is established. If it is unfit, end it and raise why."""
        with service.lock:
            rail.bundled, rail.owners = True, self.owners
            error = self.ended or _unfitness(rail, self.first)
            if number in self.rails:
                error = ConnectionClosed("its number is taken", errno.EPROTO)
            if error:
                rail.end(error)
                raise type(error)(str(error), error.errno)
            rail.hand_over()
            self.rails[number] = rail
            self.turns.hand_off(partial(self._add, rail, number))

    def begin_close(self, linger: float, *, abruptly: bool = False, waits: bool = False) -> None:
        """Unless the caller `waits` to raise `close_error`, that is logged."""
        if self.mailbox.refuse_calls(CLOSED_HERE):
            self._warns_at_close, self._linger = not waits, linger
            self._close_by = time.monotonic() + linger
            self.turns.hand_off(partial(self.machine.close, abruptly=abruptly))

    def close_in_background(self) -> None:
        self.mailbox.close_descriptor()
        self.begin_close(self.config.linger)

    def recall(self, order: Order, why: RdmaOSError, patience: float | None) -> Steps[bool]:
        """Stop it, and wait until no memory is in use. False if that took the bundle's end."""
        try:
            self.turns.take(partial(self.machine.stop, order, why))
            return (yield from order.ticket.wait(deadline_after(patience)))
        finally:
            self.abandon(order)

    def abandon(self, order: Order) -> None:
        if not order.ticket.settled:
            cause = "a call was given up, and the peer did not let go of its memory in time"
            self.end(ConnectionClosed(cause, errno.ECONNABORTED))

    def _stop_using(self, registration: Registration) -> None:
        for order in [o for o in list(self.mailbox.orders) if o.plan.uses(registration)]:
            why = InvalidState(f"a region was closed while the {order.call} was using it")
            run(self.recall(order, why, self.config.linger), self.turns)

    def end(self, cause: RdmaOSError) -> None:
        """Let go of everything, and wake every waiter. An earlier cause than this one stands."""
        with service.lock:
            if self.ended:
                return
            self.ended = cause
            for number in list(self.rails):
                self._let_go(number).abort()
            for owner in self.owners:
                owner.stoppers.discard(self._stop_using)
            self.registrar.close()
            while self.at_end:
                self.at_end.pop()()
            live_bundles.discard(self)
            self.mailbox.refuse_calls(cause)
            self.mailbox.fail_orders(cause)
            self.mailbox.settle(self.over)
            self.turns.stop()
        if self.close_error and self._warns_at_close:
            _warnings.warning("%s", self.close_error)
        elif self.mailbox.cause is not CLOSED_HERE and not isinstance(cause, PeerClosed):
            _warnings.warning("%s has ended: %s", self, cause)

    def _let_go(self, number: int) -> Rail:
        rail = self.rails.pop(number)
        self._retransmits += rail.retransmits() or 0
        return rail

    # Turns

    def _turn(self, tokens: Sequence[int]) -> float:
        for token in tokens:
            if carrier := self._carriers.get(token - 1):
                carrier.has_news = True
        for carrier in list(self._carriers.values()):
            if carrier.has_news:
                self._serve(carrier)
        now, due = time.monotonic(), self._close_by
        if now >= due:
            self._give_up_closing()
        if not (self.ended or self._lingers):
            due = self.machine.advance(now)
        if not (self.ended or self._lingers):
            self.mailbox.catch_up()
            if self._dialer:
                due = min(due, self._dialer.advance(now))
        for carrier in self._carriers.values():
            if carrier.has_news:
                return now
        return min(due, self._close_by)

    def _fail(self, error: BaseException) -> None:
        code = errno.ENOMEM if isinstance(error, MemoryError) else errno.ECONNABORTED
        self.end(ConnectionClosed(f"its rails could not be driven: {error!r}", code))

    def _clean_up(self) -> None:
        if self._dialer:
            self._dialer.close()
        self._carriers.clear()

    def _add(self, rail: Rail, number: int) -> None:
        if not self._lingers:
            carrier = self._carriers[number] = Carrier(rail, number, self.turns.poller)
            carrier.entry = None if number else self._first_entry
            self.machine.add_rail(number, name_of(rail), time.monotonic())

    def _serve(self, carrier: Carrier) -> None:
        carrier.has_news, number, now = False, carrier.number, time.monotonic()
        for piece, error in carrier.ended_pieces():
            if error:
                self.machine.piece_failed(piece, error)
            else:
                self.machine.piece_done(piece, now)
        for frame in carrier.frames():
            self.machine.receive(number, frame, now)
        if cause := carrier.failure:
            aborted = carrier.rail.messenger.status().cause == _native.CAUSE_PEER_ABORTED
            if self._lingers:
                self.end(CLOSED_HERE)
            elif aborted and carrier.entry:
                self.machine.abort(cause)
            elif not self.ended:
                self.machine.lose_rail(number, cause, now)

    def _give_up_closing(self) -> None:
        if self.machine.owes_messages:
            self.close_error = Timeout(
                f"closing {self}: the peer had not confirmed what was sent after {self._linger:g} s"
            )
        self.end(CLOSED_HERE)

    # What the machine asks for

    def send(self, rail: int, header: bytes, body: bytes | memoryview) -> None:
        self._carriers[rail].send(header, body)

    def post(self, piece: Piece, keys: Mapping[int, Key]) -> None:
        assert isinstance(piece.job, Order)
        self._carriers[piece.rail].post(piece, piece.job.plan, keys)

    def shut(self, rail: int, cause: RdmaOSError) -> None:
        lost = self._carriers.pop(rail)  # Its buffers must outlast the rail.
        with service.lock:
            if rail in self.rails:
                self._let_go(rail).end(cause)
        if lost.entry:
            lost.entry.rails_up -= 1
            _warnings.warning("%s has lost its rail %s: %s", self, name_of(lost.rail), cause)
        if self._dialer:
            self._dialer.lost(rail, time.monotonic())

    def key(self, rail: int, handle: int) -> Key:
        carrier = self._carriers[rail]
        try:
            return tokens.key_on(carrier.rail, handle)
        except RdmaOSError as error:
            if isinstance(error, ConnectionClosed):  # The device is gone, and not the region.
                carrier.rail.end(copy.copy(error))
            else:
                _warnings.warning("%s cannot offer a region on %s: %s", self, carrier.rail, error)
            return Key(handle)

    def joined(self, rail: int, hello: Hello) -> None:
        carrier = self._carriers[rail]
        if self._dialer:
            self._dialer.up(rail, hello, time.monotonic())
        if not carrier.entry:
            carrier.entry = self.ledger.enter(carrier.rail)
            log.info("%s has gained the rail %s", self, name_of(carrier.rail))

    def deliver(self, parts: list[memoryview]) -> None:
        self.mailbox.deliver(parts)

    def finished(self, job: Job) -> None:
        assert isinstance(job, Order)
        self.mailbox.finish(job, job.error)

    def concluded(self, cause: RdmaOSError) -> None:
        if cause is CLOSED_HERE:  # Let the CLOSE get there: the peer answers by ending its rails.
            self._lingers, self._close_by = True, min(self._close_by, time.monotonic() + GRACE)
            return
        if self.machine.owes_messages and not isinstance(cause, PeerClosed):
            message = f"what was sent may not have arrived on {self}: {cause}"
            self.close_error = ConnectionClosed(message)
        self.end(cause)


@signals.deferring
def _close_at_exit(crashed: bool) -> None:
    bundles, began = list(live_bundles), time.monotonic()
    for bundle in bundles:
        bundle.begin_close(bundle.config.linger, abruptly=crashed)
    for bundle in bundles:
        run(bundle.over.wait(began + bundle.config.linger), bundle.turns)


before_rails.append(_close_at_exit)


def _unfitness(rail: Rail, first: Rail) -> RdmaOSError | None:
    def abilities(rail: Rail) -> tuple[bool, bool]:
        able = rail.device.capabilities
        return able.write, able.read and rail.peer_serves_reads

    if not rail.rails_agreed:
        return Unsupported("the listener there has no rails")
    if any(need > has for need, has in zip(abilities(first), abilities(rail), strict=True)):
        return Unsupported("it lacks a READ or WRITE that the first rail has")
    return None
