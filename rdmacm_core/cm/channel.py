"""Where events wait for their user: on a channel, or in line for a handler."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

from rdmacm_core.cm.events import Event
from rdmacm_core.cm.states import State
from rdmacm_core.errors import InvalidState, Timeout
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import Bell, deadline_after, inherited
from rdmacm_core.runtime.workers import Pool

if TYPE_CHECKING:
    from rdmacm_core.cm.id import CmId

log = logging.getLogger("rdmacm.cm")


class Sink:
    """A queue of events that keeps its ids alive. Guarded by the service lock."""

    hears_lapsed_requests = False
    """As on Linux, a user is told nothing about a child that they have not yet accepted."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._ids: set[CmId] = set()

    def _add(self, cm_id: "CmId") -> None:
        self._ids.add(cm_id)

    def _remove(self, cm_id: "CmId") -> Sequence[Event]:
        """Forget an id, and return the events of it and its requests that were still queued."""
        self._ids.discard(cm_id)
        if not self._events:
            self._changed()
            return []
        theirs = [event for event in self._events if cm_id in (event.id, event.listen_id)]
        if theirs:
            self._events = deque(e for e in self._events if cm_id not in (e.id, e.listen_id))
        self._changed()
        return theirs

    def _put(self, event: Event) -> None:
        self._events.append(event)
        if event.listen_id is not None:
            event.listen_id._unfetched.add(event.id)
        self._changed()

    def _pop(self) -> Event:
        event = self._events.popleft()
        if event.listen_id is not None:
            event.listen_id._unfetched.discard(event.id)
        return event

    def _changed(self) -> None:
        pass


class BaseChannel(Sink):
    """All of a channel but `get`, which the blocking and the asyncio one each have in their way."""

    def __init__(self) -> None:
        super().__init__()
        self._bell = Bell()
        self._closed = False
        self._generation = service.generation

    def fileno(self) -> int:
        """A descriptor that is readable while events are queued."""
        with service.lock:
            self._check_open()
            return self._bell.fileno()

    def close(self) -> None:
        """Close the channel and every id on it, and wake all who wait."""
        if self._generation != service.generation:
            return
        with service.lock:
            self._closed = True
            for cm_id in list(self._ids):
                cm_id.close()
            self._bell.ring()
            self._bell.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            return await self._get_async(None)
        except InvalidState:
            if self._closed:
                raise StopAsyncIteration from None
            raise

    async def _get_async(self, timeout: float | None) -> Event:
        deadline = deadline_after(timeout)
        while (event := self._take()) is None:
            await self._bell.wait_async(self._has_news, deadline)
            if self._is_late(deadline):
                raise _silence(timeout)
        return event

    def _get(self, deadline: float) -> Event | None:
        """None at the deadline."""
        while (event := self._take()) is None:
            self._bell.wait(self._has_news, deadline)
            if self._is_late(deadline):
                break
        return event

    def _has_news(self) -> bool:
        return bool(self._events) or self._closed

    def _is_late(self, deadline: float) -> bool:
        return not self._has_news() and deadline <= deadline_after(0)

    def _take(self) -> Event | None:
        with service.lock:
            self._check_open()
            if not self._events:
                return None
            event = self._pop()
            self._bell.set_readable(bool(self._events))
            return event

    def _check_open(self) -> None:
        if self._generation != service.generation:
            raise inherited("event channel")
        if self._closed:
            raise InvalidState("the event channel is closed")

    def _add(self, cm_id: "CmId") -> None:
        self._check_open()
        super()._add(cm_id)

    def _changed(self) -> None:
        self._bell.set_readable(bool(self._events))
        if self._events:
            self._bell.ring()


class EventChannel(BaseChannel):
    """Events of any number of ids, in order. Use `get`, `fileno` or `async for`."""

    @signals.deferring
    def get(self, timeout: float | None = None) -> Event:
        """The next event. Raises `Timeout`, or `InvalidState` once the channel is closed."""
        if (event := self._get(deadline_after(timeout))) is None:
            raise _silence(timeout)
        return event


class PrivateChannel(EventChannel):
    """Serves the one id that waits in its own calls."""

    def _remove(self, cm_id: "CmId") -> Sequence[Event]:
        self._closed = True
        self._bell.ring()
        return super()._remove(cm_id)

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidState("the id was closed or migrated during the call")
        super()._check_open()


class DirectChannel(Sink):
    """A channel with no queue: it hands each event to `callback` the moment that it happens.

    This is for frameworks that cannot afford a hand-over between threads. The callback runs on
    whichever thread has the news, inside the transport's own call and with `service.lock` held.
    It may read an id's attributes, but must not block, raise or call an id's methods: leave those
    to `service.call_soon`. Unlike other channels, it also hears when a request that is not yet
    accepted lapses. `backlog` limits nothing here, because no request is ever queued.
    """

    hears_lapsed_requests = True

    def __init__(self, callback: Callable[[Event], object]) -> None:
        super().__init__()
        self.callback = callback

    def close(self) -> None:
        """Close every id that is on the channel now."""
        with service.lock:
            for cm_id in list(self._ids):
                cm_id.close()

    def _remove(self, cm_id: "CmId") -> Sequence[Event]:
        self._ids.discard(cm_id)
        return ()

    def _put(self, event: Event) -> None:
        self.callback(event)


_handler_thread = Pool("rdmacm-handler", 1)
_handled: set["HandlerSink"] = set()


class HandlerSink(Sink):
    """Calls a handler on the handler thread, with no lock held. Its ids live until closed."""

    def __init__(self, handler: Callable[[Event], object]) -> None:
        super().__init__()
        self._handler = handler

    def _put(self, event: Event) -> None:
        super()._put(event)
        _handler_thread.submit(self._handle_next)

    def _add(self, cm_id: "CmId") -> None:
        super()._add(cm_id)
        _handled.add(self)

    def _changed(self) -> None:
        if not self._ids:
            _handled.discard(self)

    def _handle_next(self) -> None:
        with service.lock:
            if not self._events:
                return
            event = self._pop()
        try:
            self._handler(event)
        except Exception:
            log.exception("the handler of %r raised on %s", event.id, event.type.name)
            if event.id.state is State.REQUEST_PENDING:
                event.id.close()


def _silence(timeout: float | None) -> Timeout:
    return Timeout(f"no event came within {timeout:g} s")
