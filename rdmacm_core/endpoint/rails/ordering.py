"""Cuts messages into numbered fragments, and puts them together again once and in order.

- The sender keeps a fragment until the peer has acknowledged it, and sends it again unchanged.
- The receiver takes every fragment at once, so that the frames behind it are never held up.
  What bounds its memory is the window: a message may begin only while the cost of those before it,
  less what the receiver's program has consumed, is below the window.
"""

from collections import OrderedDict, deque
from typing import NamedTuple

from rdmacm_core.endpoint.rails.frames import Violation

SMALLEST_WINDOW = 64 << 10
"""A sender may count on this much before it has heard from the receiver."""
SMALLEST_FRAGMENT = 1024
"""Of those that do not end a message."""
MESSAGE_COST = 256
"""What a message costs beyond its bytes, so that empty ones fill the window too."""


class Fragment(NamedTuple):
    number: int
    data: memoryview
    last: bool
    message: int


class Outbox:
    def __init__(self) -> None:
        self.window = SMALLEST_WINDOW
        self.consumed = 0
        self.added = 0
        """How many messages there have been."""
        self.position = 0
        """The cost of all the messages that have been cut to their end."""
        self.again: deque[Fragment] = deque()
        """Fragments whose rail was lost before they were acknowledged."""
        self._waiting: deque[memoryview] = deque()
        self._offset = 0
        self._next_number = 0
        self._unacked: OrderedDict[int, Fragment] = OrderedDict()

    def add(self, message: bytes) -> None:
        self._waiting.append(memoryview(message))
        self.added += 1

    @property
    def remaining(self) -> int | None:
        """The bytes left of the message whose turn it is, or None if none may be sent."""
        if self._waiting and self.position < self.consumed + self.window:
            return len(self._waiting[0]) - self._offset
        return None

    @property
    def confirmed(self) -> int:
        """How many messages the peer has whole, counted from the first without a gap."""
        for fragment in self._unacked.values():
            return fragment.message
        return self.added - len(self._waiting)

    def cut(self, size: int) -> Fragment:
        message, start = self._waiting[0], self._offset
        last = start + size == len(message)
        index = self.added - len(self._waiting)
        fragment = Fragment(self._next_number, message[start : start + size], last, index)
        self._unacked[fragment.number] = fragment
        self._next_number += 1
        self._offset = 0 if last else start + size
        if last:
            self.position += len(self._waiting.popleft()) + MESSAGE_COST
        return fragment

    def acknowledge(self, fragment: Fragment) -> None:
        del self._unacked[fragment.number]

    def acknowledge_below(self, number: int) -> None:
        self._unacked = OrderedDict(item for item in self._unacked.items() if item[0] >= number)


class Reassembly:
    def __init__(self, window: int, max_message_size: int) -> None:
        self.window = max(window, SMALLEST_WINDOW)
        self.consumed = 0
        self._max_message_size = max_message_size
        self._received = 0
        self.next_number = 0
        self._early: dict[int, tuple[memoryview, bool]] = {}
        self._parts: list[memoryview] = []
        self._size = 0

    def add(self, number: int, data: memoryview, last: bool) -> list[list[memoryview]]:
        """Returns the messages that this fragment completes, each as its parts."""
        if number < self.next_number or number in self._early:
            return []
        if not last and len(data) < SMALLEST_FRAGMENT:
            raise Violation(f"a fragment has only {len(data)} bytes")
        self._received += len(data) + MESSAGE_COST * last
        if self._received - self.consumed > self.window + self._max_message_size + MESSAGE_COST:
            raise Violation("it sent more than the window allows")
        self._early[number] = data, last
        messages = []
        while self.next_number in self._early:
            data, last = self._early.pop(self.next_number)
            self.next_number += 1
            self._parts.append(data)
            self._size += len(data)
            if self._size > self._max_message_size:
                raise Violation(f"a message is above the limit of {self._max_message_size} bytes")
            if last:
                messages.append(self._parts)
                self._parts, self._size = [], 0
        return messages
