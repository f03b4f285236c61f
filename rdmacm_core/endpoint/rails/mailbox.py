"""All that passes between a program's threads and the thread of its bundle.

Callers never run the machine, so nothing that interrupts them can leave it half changed. They leave
commands here, and take what the thread has left. `lock` guards it, is taken only where no signal
handler can run, and is never held across a wait, a large copy or the service lock.
"""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from rdmacm_core.endpoint.rails.machine import Job, Machine
from rdmacm_core.endpoint.rails.ordering import MESSAGE_COST
from rdmacm_core.endpoint.rails.pieces import Plan
from rdmacm_core.endpoint.rails.waiting import Sleepers
from rdmacm_core.errors import RdmaOSError
from rdmacm_core.runtime import signals

SEND_BUFFER = 1 << 20
"""A send waits while this much of earlier messages is on no rail yet."""


class Ticket:
    """Something that a caller waits for. It is settled when it is done, or the bundle has ended."""

    def __init__(self, message: bytes = b"") -> None:
        self.message = message
        self.done = self.settled = False
        self.sleepers = Sleepers()

    def is_settled(self) -> bool:
        return self.settled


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
    def __init__(self, machine: Machine) -> None:
        self.cause: RdmaOSError | None = None
        """Why calls fail: the first of our own close and whatever ended the bundle."""
        self.counts = Counter[str]()
        self.inbox: deque[Message] = deque()
        self.receivers = Sleepers()
        self.orders: set[Order] = set()
        self.bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._machine = machine
        self._lock = threading.RLock()
        self._commands: deque[Callable[[], object]] = deque()
        self._rung = False
        self._senders: deque[Ticket] = deque()
        self._tickets: set[Ticket] = set()
        self._finished: dict[Order, None] = {}
        self._offered = self._consumed = 0
        self._descriptor = -1
        self._readable = self._send_refused = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with signals.deferred, self._lock:
            yield
            if self._descriptor >= 0:
                self._update_descriptor()

    # For callers

    def command(self, call: Callable[[], object] | None = None) -> None:
        """Have the thread make the call, or only take a turn."""
        with self._changing():
            self._command(call)

    def ask(self, request: Callable[[Callable[[], None]], object]) -> Ticket:
        """Have the thread call `request` with what settles the ticket."""
        ticket = Ticket()
        with self._changing():
            if self.cause:
                ticket.settled = True
            else:
                self._tickets.add(ticket)
                self._command(partial(request, partial(self.settle, ticket)))
        return ticket

    def offer(self, ticket: Ticket, may_wait: bool) -> None:
        """Accept the ticket's message, or else queue it if it may wait."""
        with self._changing():
            if self.cause:
                ticket.settled = True
            elif not self._senders and self._has_room():
                self._accept(ticket)
            else:
                self.counts["credit_waits"] += 1
                if may_wait:
                    self._senders.append(ticket)
                else:
                    self._send_refused = True

    def withdraw(self, ticket: Ticket) -> None:
        with self._changing():
            if ticket in self._senders:
                self._senders.remove(ticket)
            self._tickets.discard(ticket)

    def has_news(self) -> bool:
        return bool(self.inbox or self.cause)

    def take(self, capacity: float, into: list[Message]) -> int | None:
        """The next message's size. If it fits, it is moved `into` the caller's list."""
        with self._changing():
            if not self.inbox:
                return None
            message = self.inbox[0]
            if message.size <= capacity:
                into.append(self.inbox.popleft())
                if not message.counted:
                    message.counted = True
                    self._consumed += message.size + MESSAGE_COST
                if self._consumed >= self._machine.announce_at:
                    self._command(None)
            return message.size

    def give_back(self, message: Message) -> None:
        with self._changing():
            self.inbox.appendleft(message)
        self.receivers.wake()

    def start(self, order: Order) -> bool:
        with self._changing():
            if not self.cause:
                self.orders.add(order)
                self._command(partial(self._machine.start, order))
            return not self.cause

    def take_finished(self) -> list[Order]:
        with self._changing():
            finished, self._finished = self._finished, {}
            return list(finished)

    def unlist(self, order: Order) -> None:
        with self._changing():
            order.held = False
            self._finished.pop(order, None)

    def descriptor(self) -> int:
        with self._changing():
            if self._descriptor < 0:
                self._descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            return self._descriptor

    def close_descriptor(self) -> None:
        with self._changing():
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor = -1

    def refuse_calls(self, cause: RdmaOSError) -> bool:
        """Fail the calls that wait, and all later ones. False if that had been done."""
        with self._changing():
            if self.cause:
                return False
            self.cause = cause
            for ticket in *self._senders, *self._tickets:
                self.settle(ticket, done=False)
            self._senders.clear()
            self.receivers.wake()
            return True

    def fail_orders(self, cause: RdmaOSError) -> None:
        """Once no rail touches memory any more."""
        with self._changing():
            for order in list(self.orders):
                self.finish(order, cause)

    # For the thread

    def run_commands(self) -> None:
        with self._changing():
            if self._rung:
                os.eventfd_read(self.bell)
            commands, self._commands, self._rung = self._commands, deque(), False
            consumed = self._consumed
        self._machine.consume(consumed)
        for call in commands:
            call()

    def admit_senders(self) -> None:
        with self._changing():
            while self._senders and self._has_room():
                self._accept(self._senders.popleft())

    def deliver(self, parts: list[memoryview]) -> None:
        message = Message(parts, sum(map(len, parts)))
        with self._changing():
            self.inbox.append(message)
            self.counts["messages_received"] += 1
            self.counts["bytes_received"] += message.size

    def settle(self, ticket: Ticket, done: bool = True) -> None:
        with self._lock:
            if not ticket.settled:
                ticket.done, ticket.settled = done, True
                self._tickets.discard(ticket)
                ticket.sleepers.wake()

    def finish(self, order: Order, error: RdmaOSError | None) -> None:
        with self._changing():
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
            self.settle(order.ticket, done=not error)

    def close_bell(self) -> None:
        with self._changing():
            os.close(self.bell)
            self._rung = True  # So that nobody rings it again.
            self._commands = deque(maxlen=0)

    # With the lock

    def _command(self, call: Callable[[], object] | None) -> None:
        if call:
            self._commands.append(call)
        if not self._rung:
            self._rung = True
            os.eventfd_write(self.bell, 1)

    def _has_room(self) -> bool:
        outbox = self._machine.outbox
        return self._offered < min(outbox.position + SEND_BUFFER, outbox.consumed + outbox.window)

    def _accept(self, ticket: Ticket) -> None:
        self._count_sent(ticket.message)
        self._command(partial(self._machine.send, ticket.message))
        self._send_refused = False
        self.settle(ticket)

    def _count_sent(self, message: bytes) -> None:
        self._offered += len(message) + MESSAGE_COST
        self.counts["messages_sent"] += 1
        self.counts["bytes_sent"] += len(message)

    def _update_descriptor(self) -> None:
        room = self._send_refused and not self._senders and self._has_room()
        readable = self.has_news() or bool(self._finished) or room
        if readable and not self._readable:
            os.eventfd_write(self._descriptor, 1)
        elif self._readable and not readable:
            os.eventfd_read(self._descriptor)
        self._readable = readable
