"""Listening and connecting for asyncio."""

import asyncio
from collections.abc import Coroutine, Generator
from contextlib import closing
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from rdmacm_core.aio.connection import Connection
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.endpoint.connecting.connector import Connector
from rdmacm_core.endpoint.fabrics import Target
from rdmacm_core.endpoint.listening.accept_queue import AcceptQueue
from rdmacm_core.endpoint.listening.binding import local_addresses, needs_lookup
from rdmacm_core.endpoint.listening.listener import ListenerBase, RequestBase
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.errors import InvalidState
from rdmacm_core.runtime.waiting import deadline_after
from rdmacm_core.verbs import BufferLike, as_bytes


class Request(RequestBase):
    """As `rdmacm_core.Request`."""

    async def accept(
        self,
        private_data: BufferLike | None = None,
        *,
        domain: Domain | None = None,
        timeout: float | None = None,
    ) -> Connection:
        """As `rdmacm_core.Request.accept`. Cancelling it drops the client."""
        deadline = deadline_after(timeout)
        with self._accepting(private_data, domain):
            await self._queue.bell.wait_async(self._is_finished, deadline)
            return Connection(self._finish_accept(timeout))


class Listener(ListenerBase):
    """As `rdmacm_core.Listener`. `async for` yields connections until it is closed."""

    async def accept(self, timeout: float | None = None) -> Connection:
        """As `rdmacm_core.Listener.accept`. Cancelling it loses no client."""
        queue, deadline = self._queue, deadline_after(timeout)
        while (association := queue.next_connection()) is None:
            self._check_time(deadline, timeout)
            await queue.bell.wait_async(queue.has_connection, deadline)
        return Connection(association)

    async def get_request(self, timeout: float | None = None) -> Request:
        """As `rdmacm_core.Listener.get_request`. Cancelling it loses no client."""
        queue, deadline = self._queue, deadline_after(timeout)
        while (handshake := queue.next_request()) is None:
            self._check_time(deadline, timeout)
            await queue.bell.wait_async(queue.has_request, deadline)
        return Request(queue, handshake)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except InvalidState:
            if self.closed:
                raise StopAsyncIteration from None
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()


T = TypeVar("T", Connection, Listener)


class Opening(Coroutine[Any, Any, T], Generic[T]):
    """A coroutine that also works in `async with`, which closes its result."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine: Coroutine[Any, Any, T] = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> T:
        self._opened: T = await self._coroutine
        return self._opened

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._opened.__aexit__(kind, error, traceback)


def listen(
    target: Target = None,
    *,
    config: EndpointConfig | None = None,
    private_data: BufferLike = b"",
    domain: Domain | None = None,
    **overrides: Any,
) -> Opening[Listener]:
    """As `rdmacm_core.listen`. Await it, or use it in `async with`."""

    async def open_listener() -> Listener:
        settings = resolve(target, config, overrides)
        if needs_lookup(settings):
            addresses = await asyncio.to_thread(local_addresses, settings)
        else:
            addresses = local_addresses(settings)
        return Listener(AcceptQueue(settings, addresses, bytes(as_bytes(private_data)), domain))

    return Opening(open_listener())


def connect(
    target: Target = None,
    *,
    config: EndpointConfig | None = None,
    timeout: float | None = None,
    private_data: BufferLike = b"",
    domain: Domain | None = None,
    **overrides: Any,
) -> Opening[Connection]:
    """As `rdmacm_core.connect`. Await it, or use it in `async with`."""

    async def open_connection() -> Connection:
        connector = Connector(resolve(target, config, overrides), timeout, private_data, domain)
        with closing(connector):
            while (association := connector.step()) is None:
                await connector.bell.wait_async(connector.has_news, connector.wake_at)
            return Connection(association)

    return Opening(open_connection())
