"""The server that `start_server` and `create_server` return.

It takes requests and accepts each in a task of its own, where `Listener.accept` would do both. So
each client has its own context variables. And closing a listener drops the handshakes that it began
itself, of which some have clients that are connected as far as they know, and have written.
"""

import asyncio
import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress

from rdmacm_core.address import Address
from rdmacm_core.aio.endpoints import Listener, Request
from rdmacm_core.aio.stream_transport import StreamTransport
from rdmacm_core.config import EndpointConfig
from rdmacm_core.errors import InvalidState, RdmaError

_Client = weakref.ref[StreamTransport]
"""Weak, since a stream that the program has dropped must close."""
_Handshake = asyncio.Task[StreamTransport | None]


class Server(asyncio.AbstractServer):
    """What `start_server` and `create_server` return. It is used as an `asyncio.Server` is."""

    sockets: tuple[()] = ()
    """There are none. `addresses` and `port` say where it listens."""

    def __init__(
        self,
        listener: Listener,
        protocol_factory: Callable[[], asyncio.BaseProtocol],
        settings: EndpointConfig,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._protocol_factory = protocol_factory
        self._linger = settings.linger
        self._accepting: asyncio.Task[None] | None = None
        self._room_for_handshake = asyncio.Semaphore(settings.max_handshakes)
        self._handshakes: set[_Handshake] = set()
        self._clients: set[_Client] = set()
        self._closed = asyncio.Event()
        self._no_clients = asyncio.Event()
        self._no_clients.set()

    @property
    def addresses(self) -> tuple[Address, ...]:
        """The real addresses, one for each transport that opened."""
        return self._listener.addresses

    @property
    def port(self) -> int:
        """The real port."""
        return self._listener.port

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """Return the loop that the server runs on."""
        return self._loop

    def is_serving(self) -> bool:
        """Return whether it accepts clients."""
        return self._accepting is not None and not self._closed.is_set()

    async def start_serving(self) -> None:
        """Begin to accept clients, unless it does. Raises `InvalidState` once it is closed."""
        if self._closed.is_set():
            raise InvalidState("the server is closed")
        self._accepting = self._accepting or self._loop.create_task(self._accept_all())

    async def serve_forever(self) -> None:
        """Accept clients until this is cancelled, which closes the server, or it is closed.

        Either way it raises `CancelledError`, as asyncio's does.
        """
        await self.start_serving()
        try:
            await self._closed.wait()
        finally:
            self.close()
        raise asyncio.CancelledError

    def close(self) -> None:
        """Stop listening. A client whose `connect` has returned is still served."""
        self._closed.set()
        self._listener.close()
        if self._accepting and not self._loop.is_closed():
            self._accepting.cancel()

    def close_clients(self) -> None:
        """Close each client's transport, once it has sent what was written."""
        self._end_clients(StreamTransport.close)

    def abort_clients(self) -> None:
        """Abort each client's transport."""
        self._end_clients(StreamTransport.abort)

    async def wait_closed(self) -> None:
        """Wait for `close` and, as asyncio does from Python 3.12, for the clients to end."""
        await self._closed.wait()
        if self._accepting:
            await asyncio.wait([self._accepting])
        if sys.version_info >= (3, 12):
            await self._no_clients.wait()

    def _end_clients(self, end: Callable[[StreamTransport], None]) -> None:
        def end_latecomer(handshake: _Handshake) -> None:
            if not handshake.cancelled() and (client := handshake.result()):
                end(client)

        for reference in self._clients:
            if client := reference():
                end(client)
        for handshake in self._handshakes:
            handshake.add_done_callback(end_latecomer)

    async def _accept_all(self) -> None:
        try:
            while True:
                await self._room_for_handshake.acquire()
                self._begin_handshake(await self._listener.get_request())
        except RdmaError as error:
            if not self._closed.is_set():
                self._report("a stream server accepts no more clients", error)
        finally:
            self.close()

    def _begin_handshake(self, request: Request) -> None:
        self._handshakes.add(handshake := self._loop.create_task(self._serve(request)))
        self._no_clients.clear()
        handshake.add_done_callback(self._end_handshake)

    async def _serve(self, request: Request) -> StreamTransport | None:
        try:
            conn = await request.accept()
        except RdmaError:  # The listener has logged it.
            return None
        try:
            client = StreamTransport(conn, self._protocol_factory(), self._linger)
        except Exception as error:
            conn.abort()
            self._report("a stream server's protocol factory raised an exception", error)
            return None
        self._clients.add(reference := weakref.ref(client, self._forget_dropped))
        client.start(on_release=functools.partial(self._forget, reference))
        return client

    def _end_handshake(self, handshake: _Handshake) -> None:
        self._handshakes.remove(handshake)
        self._room_for_handshake.release()
        self._note_if_idle()

    def _forget(self, client: _Client) -> None:
        self._clients.discard(client)
        self._note_if_idle()

    def _forget_dropped(self, client: _Client) -> None:
        """The garbage collector calls this, on any thread."""
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._forget, client)

    def _note_if_idle(self) -> None:
        if not (self._clients or self._handshakes):
            self._no_clients.set()

    def _report(self, message: str, error: Exception) -> None:
        self._loop.call_exception_handler({"message": message, "exception": error})
