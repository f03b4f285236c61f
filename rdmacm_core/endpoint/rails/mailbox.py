"""All that passes between a program's calls and the turns of its bundle.

Calls leave their messages and orders here, and take what the turns have left. Use it only in a
section of `signals`. Its lock is never held across a wait, a large copy or the service lock.
"""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rdmacm_core.endpoint.rails.machine import Job, Machine
from rdmacm_core.endpoint.rails.ordering import MESSAGE_COST
from rdmacm_core.endpoint.rails.pieces import Plan
from rdmacm_core.endpoint.rails.turns import Turns
from rdmacm_core.endpoint.rails.waiting import Sleepers, Steps, wait_for
from rdmacm_core.errors import RdmaOSError

SEND_BUFFER = 1 << 20
"""A send waits while this much of earlier messages is on no rail yet."""


class Ticket:
    """Something that a caller waits for. It is settled when it is done, or the bundle has ended."""

    def __init__(self, message: bytes = b"") -> None:
        self.message = message
        self.done = self.settled = False
        self.sleepers = Sleepers()

    def wait(self, deadline: float) -> Steps[bool]:
        return wait_for(self.sleepers, lambda: self.settled, deadline)


@dataclass(eq=False, kw_only=True)
class Order(Job):
    """A transfer. It is `held` while a `Transfer` has it and has not seen it end."""

    plan: Plan
    held: bool
    ticket: Ticket = field(default_factory=Ticket)


@dataclass(slots=True)
class Message:
    parts: list[memoryview]
    size: int
    counted: bool = False


class Mailbox:
    def __init__(self, machine: Machine, turns: Turns) -> None:
        self.cause: RdmaOSError | None = None
        """Why calls fail: the first of our own close and whatever ended the bundle."""
        self.counts = Counter[str]()
        self.inbox: deque[Message] = deque()
        self.receivers = Sleepers()
        self.orders: set[Order] = set()
        self._machine, self._turns = machine, turns
        self._lock = threading.RLock()
        self._senders: deque[Ticket] = deque()
        self._tickets: set[Ticket] = set()
        self._finished: dict[Order, None] = {}
        self._offered = self._consumed = 0
        self._descriptor = -1
        self._readable = self._send_refused = False

    # For callers

    def ask(self, request: Callable[[Callable[[], None]], object]) -> Ticket:
        """Have a turn call `request` with what settles the ticket."""
        ticket = Ticket()
        with self._lock:
            if self.cause:
                ticket.settled = True
                return ticket
            self._tickets.add(ticket)
        self._turns.take(partial(request, partial(self.settle, ticket)))
        return ticket

    def offer(self, message: bytes, may_wait: bool) -> Ticket | None:
        """None if the message is accepted. Else its ticket, which is queued if it may wait."""
        ticket = None
        with self._lock:
            if not (self.cause or self._senders) and self._has_room():
                self._accept(message)
            else:
                ticket = Ticket(message)
                ticket.settled = bool(self.cause) or not may_wait
                self.counts["credit_waits"] += not self.cause
                self._send_refused |= not may_wait
                if not ticket.settled:
                    self._senders.append(ticket)
            self._update_descriptor()
        self._turns.take()
        return ticket

    def withdraw(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket in self._senders:
                self._senders.remove(ticket)
            self._tickets.discard(ticket)
            self._update_descriptor()

    def has_news(self) -> bool:
        return bool(self.inbox or self.cause)

    def take(self, capacity: float, into: list[Message]) -> int | None:
        """The next message's size. If it fits, it is moved `into` the caller's list."""
        with self._lock:
            if not self.inbox:
                return None
            message = self.inbox[0]
            if message.size <= capacity:
                into.append(self.inbox.popleft())
                if not message.counted:
                    message.counted = True
                    self._consumed += message.size + MESSAGE_COST
                self._update_descriptor()
        if self._consumed >= self._machine.announce_at:
            self._turns.take()
        return message.size

    def give_back(self, messages: list[Message]) -> None:
        with self._lock:
            self.inbox.extendleft(messages)
            self._update_descriptor()
        self.receivers.wake()

    def start(self, order: Order) -> bool:
        with self._lock:
            if self.cause:
                return False
            self.orders.add(order)
            self._turns.add(partial(self._machine.start, order))
        self._turns.take()
        return True

    def take_finished(self) -> list[Order]:
        with self._lock:
            finished, self._finished = self._finished, {}
            self._update_descriptor()
            return list(finished)

    def unlist(self, order: Order) -> None:
        with self._lock:
            order.held = False
            self._finished.pop(order, None)
            self._update_descriptor()

    def descriptor(self) -> int:
        with self._lock:
            if self._descriptor < 0:
                self._descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
                self._update_descriptor()
            return self._descriptor

    def close_descriptor(self) -> None:
        with self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor = -1

    def refuse_calls(self, cause: RdmaOSError) -> bool:
        """Fail the calls that wait, and all later ones. False if that had been done."""
        with self._lock:
            if self.cause:
                return False
            self.cause = cause
            for ticket in *self._senders, *self._tickets:
                self.settle(ticket, done=False)
            self._senders.clear()
            self._update_descriptor()
            self.receivers.wake()
            return True

    def fail_orders(self, cause: RdmaOSError) -> None:
        """Once no rail touches memory any more."""
        with self._lock:
            for order in list(self.orders):
                self.finish(order, cause)

    # For turns

    def catch_up(self) -> None:
        """Tell the machine what has been consumed, and accept the messages that now have room."""
        self._machine.consume(self._consumed)
        if self._senders or self._send_refused:
            with self._lock:
                while self._senders and self._has_room():
                    self._accept((ticket := self._senders.popleft()).message)
                    self.settle(ticket)
                    self._turns.hand_off()
                self._update_descriptor()
        if self.inbox:
            self.receivers.wake()

    def deliver(self, parts: list[memoryview]) -> None:
        message = Message(parts, sum(map(len, parts)))
        with self._lock:
            self.inbox.append(message)
            self.counts["messages_received"] += 1
            self.counts["bytes_received"] += message.size
            self._update_descriptor()

    def settle(self, ticket: Ticket, done: bool = True) -> None:
        with self._lock:
            if not ticket.settled:
                ticket.done, ticket.settled = done, True
                self._tickets.discard(ticket)
                ticket.sleepers.wake()

    def finish(self, order: Order, error: RdmaOSError | None) -> None:
        with self._lock:
            if order not in self.orders:
                return
            self.orders.remove(order)
            order.error = error
            if not error:
                self.counts["bytes_written" if order.writes else "bytes_read"] += order.size
                if order.notify is not None:
                    self._count_sent(order.notify)
            if order.held:
                self._finished[order] = None
                self._update_descriptor()
            self.settle(order.ticket, done=not error)

    # With the lock

    def _has_room(self) -> bool:
        outbox = self._machine.outbox
        return self._offered < min(outbox.position + SEND_BUFFER, outbox.consumed + outbox.window)

    def _accept(self, message: bytes) -> None:
        self._count_sent(message)
        self._turns.add(partial(self._machine.send, message))
        self._send_refused = False

    def _count_sent(self, message: bytes) -> None:
        self._offered += len(message) + MESSAGE_COST
        self.counts["messages_sent"] += 1
        self.counts["bytes_sent"] += len(message)

    def _update_descriptor(self) -> None:
        if self._descriptor < 0:
            return
        room = self._send_refused and not self._senders and self._has_room()
        readable = self.has_news() or bool(self._finished) or room
        if readable and not self._readable:
            os.eventfd_write(self._descriptor, 1)
        elif self._readable and not readable:
            os.eventfd_read(self._descriptor)
        self._readable = readable
