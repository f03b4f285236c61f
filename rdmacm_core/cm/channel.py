"""The channels that a user gives to `CmId`."""

import math
from collections.abc import Callable
from typing import Self

from rdmacm_core.cm.id import Event
from rdmacm_core.cm.sinks import Channel, DirectSink, QueueSink
from rdmacm_core.errors import InvalidState, Timeout
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after


class BaseChannel(Channel[Event]):
    """All of a channel but `get`, which the blocking and the asyncio one each have in their way."""

    _sink: QueueSink[Event]

    def __init__(self) -> None:
        self._sink = QueueSink()

    def fileno(self) -> int:
        """A descriptor that is readable while events are queued."""
        with service.lock:
            return self._sink.fileno()

    def close(self) -> None:
        """Close the channel and every id on it, and wake all who wait."""
        super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            return arrived(await self._sink.get_async(math.inf), None)
        except InvalidState:
            if self._sink.closed:
                raise StopAsyncIteration from None
            raise


class EventChannel(BaseChannel):
    """Events of any number of ids, in order. Use `get`, `fileno` or `async for`."""

    @signals.deferring
    def get(self, timeout: float | None = None) -> Event:
        """The next event. Raises `Timeout`, or `InvalidState` once the channel is closed."""
        return arrived(self._sink.get(deadline_after(timeout)), timeout)


class DirectChannel(Channel[Event]):
    """A channel with no queue: it hands each event to `callback` the moment that it happens.

    This is for frameworks that cannot afford a hand-over between threads. The callback runs on
    whichever thread has the news, inside the transport's own call and with `service.lock` held.
    It may read an id's attributes, but must not block, raise or call an id's methods: leave those
    to `service.call_soon`. Unlike other channels, it also hears when a request that is not yet
    accepted lapses. `backlog` limits nothing here, because no request is ever queued.
    """

    _sink: DirectSink[Event]

    def __init__(self, callback: Callable[[Event], object]) -> None:
        self._sink = DirectSink(callback)

    @property
    def callback(self) -> Callable[[Event], object]:
        """What is called with each event. You may replace it."""
        return self._sink.callback

    @callback.setter
    def callback(self, callback: Callable[[Event], object]) -> None:
        self._sink.callback = callback


def arrived(event: Event | None, timeout: float | None) -> Event:
    """The event that a wait brought, or else `Timeout`."""
    if event is None:
        raise Timeout(f"no event came within {timeout:g} s")
    return event
