"""Where an id's events go: into a queue, to a callback at once, or in line for a handler.

Invariants:
- `service.lock` guards every sink.
- A sink keeps its ids alive, and has no event of an id that has left it.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from rdmacm_core.cm.event import AnyId, EventOf
from rdmacm_core.cm.states import State
from rdmacm_core.errors import InvalidState
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import Bell, deadline_after, inherited
from rdmacm_core.runtime.workers import Pool

log = logging.getLogger("rdmacm.cm")

E = TypeVar("E", bound=EventOf[Any])


class Sink(Generic[E]):
    hears_lapsed_requests = False
    """As on Linux, a user is told nothing about a child that they have not yet accepted."""

    def __init__(self) -> None:
        self.events: deque[E] = deque()
        self._ids: set[AnyId] = set()
        self._requests: dict[AnyId, int] = {}

    def add(self, cm_id: AnyId) -> None:
        self._ids.add(cm_id)

    def remove(self, cm_id: AnyId) -> Sequence[E]:
        """Forget an id, and return the events of it and its requests that were still queued."""
        self._ids.discard(cm_id)
        theirs = [event for event in self.events if cm_id in (event.id, event.listen_id)]
        if theirs:
            self.events = deque(e for e in self.events if cm_id not in (e.id, e.listen_id))
            for event in theirs:
                self._count_request(event, -1)
        self._changed()
        return theirs

    def put(self, event: E) -> None:
        self.events.append(event)
        self._count_request(event, +1)
        self._changed()

    def queued_requests(self, listener: AnyId) -> int:
        """How many of its requests are not yet fetched. As on Linux, these fill the backlog."""
        return self._requests.get(listener, 0)

    def close(self) -> None:
        for cm_id in list(self._ids):
            cm_id.close()

    def _pop(self) -> E:
        event = self.events.popleft()
        self._count_request(event, -1)
        return event

    def _count_request(self, event: E, change: int) -> None:
        listener = event.listen_id
        if listener is not None and (count := self._requests.pop(listener, 0) + change):
            self._requests[listener] = count

    def _changed(self) -> None:
        pass


class QueueSink(Sink[E]):
    """Keeps events until a thread or a task fetches them."""

    def __init__(self) -> None:
        super().__init__()
        self.closed = False
        self._bell = Bell()
        self._generation = service.generation

    def add(self, cm_id: AnyId) -> None:
        self._check_open()
        super().add(cm_id)

    def fileno(self) -> int:
        self._check_open()
        return self._bell.fileno()

    def get(self, deadline: float) -> E | None:
        """The next event, or None at the deadline. Call it without the lock."""
        while (event := self._take()) is None:
            self._bell.wait(self._has_news, deadline)
            if self._is_late(deadline):
                break
        return event

    async def get_async(self, deadline: float) -> E | None:
        while (event := self._take()) is None:
            await self._bell.wait_async(self._has_news, deadline)
            if self._is_late(deadline):
                break
        return event

    def close(self) -> None:
        if self._generation == service.generation:
            self.closed = True
            super().close()
            self._bell.ring()
            self._bell.close()

    def _has_news(self) -> bool:
        return bool(self.events) or self.closed

    def _is_late(self, deadline: float) -> bool:
        return not self._has_news() and deadline <= deadline_after(0)

    def _take(self) -> E | None:
        with service.lock:
            self._check_open()
            if not self.events:
                return None
            event = self._pop()
            self._bell.set_readable(bool(self.events))
            return event

    def _check_open(self) -> None:
        if self._generation != service.generation:
            raise inherited("event channel")
        if self.closed:
            raise InvalidState("the event channel is closed")

    def _changed(self) -> None:
        self._bell.set_readable(bool(self.events))
        if self.events:
            self._bell.ring()


class PrivateSink(QueueSink[E]):
    """Serves the one id that waits in its own calls."""

    def remove(self, cm_id: AnyId) -> Sequence[E]:
        self.closed = True
        self._bell.ring()
        return super().remove(cm_id)

    def _check_open(self) -> None:
        if self.closed:
            raise InvalidState("the id was closed or migrated during the call")
        super()._check_open()


class DirectSink(Sink[E]):
    """Calls back at once, and so never has an event queued."""

    hears_lapsed_requests = True

    def __init__(self, callback: Callable[[E], object]) -> None:
        super().__init__()
        self.callback = callback

    def remove(self, cm_id: AnyId) -> Sequence[E]:
        self._ids.discard(cm_id)
        return ()

    def put(self, event: E) -> None:
        self.callback(event)


_handler_thread = Pool("rdmacm-handler", 1)
_handled: set["HandlerSink[Any]"] = set()
"""The handlers that have ids. No user holds such a sink, so this keeps it alive."""


class HandlerSink(Sink[E]):
    """Calls a handler on the handler thread, with no lock held."""

    def __init__(self, handler: Callable[[E], object]) -> None:
        super().__init__()
        self._handler = handler

    def add(self, cm_id: AnyId) -> None:
        super().add(cm_id)
        _handled.add(self)

    def put(self, event: E) -> None:
        super().put(event)
        _handler_thread.submit(self._handle_next)

    def _changed(self) -> None:
        if not self._ids:
            _handled.discard(self)

    def _handle_next(self) -> None:
        with service.lock:
            if not self.events:
                return
            event = self._pop()
        try:
            self._handler(event)
        except Exception:
            log.exception("the handler of %r raised on %s", event.id, event.type.name)
            if event.id.state is State.REQUEST_PENDING:
                event.id.close()


class Channel(Generic[E]):
    """A sink that a user holds. What only an id may do with it is behind `sink_of`."""

    _sink: Sink[E]

    def close(self) -> None:
        """Close every id that is on the channel now."""
        with service.lock:
            self._sink.close()


def sink_of(channel: Channel[E]) -> Sink[E]:
    if not isinstance(channel, Channel):
        raise TypeError(f"{channel!r} is not an EventChannel or a DirectChannel")
    return channel._sink
