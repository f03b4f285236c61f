"""asyncio's four calls for streams, with a URL or a config in place of a host and a port."""

import asyncio
import sys
from asyncio.sslproto import (
    SSLProtocol,  # Private, but `start_tls` under uvloop takes only its own.
)
from collections.abc import Awaitable, Callable
from ssl import SSLContext, create_default_context
from typing import Any, TypeVar

from rdmacm_core.address import Address, AddressLike
from rdmacm_core.aio.connection import Connection
from rdmacm_core.aio.endpoints import Listener, connect, listen
from rdmacm_core.aio.stream_transport import LARGEST_MESSAGE, StreamTransport
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaError

_Target = AddressLike | EndpointConfig | None
_Protocol = TypeVar("_Protocol", bound=asyncio.BaseProtocol)
_LIMIT = 64 << 10
_RECEIVE_LIMIT = 4 << 20
"""About what Linux lets a TCP socket hold."""


async def open_connection(
    target: _Target = None, *, limit: int = _LIMIT, **options: Any
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect, and return a reader and a writer, as `asyncio.open_connection` does.

    `limit` is the reader's. The other keywords, and the errors, are those of `create_connection`.
    """
    reader = asyncio.StreamReader(limit)
    transport, protocol = await create_connection(
        lambda: asyncio.StreamReaderProtocol(reader), target, **options
    )
    return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


async def start_server(
    client_connected_cb: Callable[
        [asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None] | None
    ],
    target: _Target = None,
    *,
    limit: int = _LIMIT,
    **options: Any,
) -> "Server":
    """Return a `Server` that calls back with each client's reader and writer, as asyncio's does.

    `limit` is the readers'. The other keywords, and the errors, are those of `create_server`.
    """
    return await create_server(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(limit), client_connected_cb),
        target,
        **options,
    )


async def create_connection(
    protocol_factory: Callable[[], _Protocol],
    target: _Target = None,
    *,
    ssl: SSLContext | bool | None = None,
    server_hostname: str | None = None,
    ssl_handshake_timeout: float | None = None,
    ssl_shutdown_timeout: float | None = None,
    config: EndpointConfig | None = None,
    **overrides: Any,
) -> tuple[asyncio.Transport, _Protocol]:
    """Connect, and return a transport and its protocol, as the event loop's method does.

    `ssl` is a context, or True for the default one. The server's certificate must be for
    `server_hostname`, which defaults to the target's host. Further keywords override settings.
    Raises what `connect` raises, or `ssl.SSLError` if the TLS handshake fails.
    """
    settings = _settings(target, config, overrides)
    if ssl and server_hostname is None:
        hosts = {address.host for address in settings.addresses}
        if len(hosts) != 1:
            raise InvalidArgument("unless there is one host, ssl needs a server_hostname")
        server_hostname = hosts.pop().partition("%")[0]
    if ssl is True:
        ssl = create_default_context()
        ssl.check_hostname = bool(server_hostname)
    if ssl and ssl.check_hostname and not server_hostname:
        raise InvalidArgument("a context that checks host names needs a server_hostname")
    tls = _tls_options(
        ssl,
        server_hostname=server_hostname,
        ssl_handshake_timeout=ssl_handshake_timeout,
        ssl_shutdown_timeout=ssl_shutdown_timeout,
    )
    conn = await connect(settings)
    transport = None
    try:
        protocol = protocol_factory()
        if not tls:
            transport = StreamTransport(conn, protocol, settings.linger)
            transport.start()
            return transport, protocol
        loop = asyncio.get_running_loop()
        secured = SSLProtocol(loop, protocol, waiter=(handshake := loop.create_future()), **tls)
        outer: Any = secured._app_transport
        transport = StreamTransport(conn, secured, settings.linger)
        transport.start()
        await handshake
        return outer, protocol
    except BaseException:
        (transport or conn).abort()
        raise


async def create_server(
    protocol_factory: Callable[[], asyncio.BaseProtocol],
    target: _Target = None,
    *,
    ssl: SSLContext | None = None,
    ssl_handshake_timeout: float | None = None,
    ssl_shutdown_timeout: float | None = None,
    start_serving: bool = True,
    config: EndpointConfig | None = None,
    **overrides: Any,
) -> "Server":
    """Return a `Server` that gives each client a new protocol, as the event loop's method does.

    With an `ssl` context, a protocol hears only of clients that have completed the TLS handshake.
    Further keywords, such as `backlog`, override settings. Raises what `listen` raises.
    """
    if not isinstance(ssl, SSLContext | None):
        raise TypeError("a server's ssl must be an SSLContext or None")
    tls = _tls_options(
        ssl, ssl_handshake_timeout=ssl_handshake_timeout, ssl_shutdown_timeout=ssl_shutdown_timeout
    )
    loop = asyncio.get_running_loop()

    def secured() -> asyncio.BaseProtocol:
        return SSLProtocol(loop, protocol_factory(), waiter=None, server_side=True, **tls)  # type: ignore[arg-type]

    settings = _settings(target, config, overrides)
    server = Server(await listen(settings), secured if tls else protocol_factory, settings.linger)
    if start_serving:
        await server.start_serving()
    return server


class Server(asyncio.AbstractServer):
    """What `start_server` and `create_server` return. It is used as an `asyncio.Server` is."""

    sockets: tuple[()] = ()
    """There are none. `addresses` and `port` say where it listens."""

    def __init__(
        self,
        listener: Listener,
        protocol_factory: Callable[[], asyncio.BaseProtocol],
        linger: float,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._protocol_factory = protocol_factory
        self._linger = linger
        self._accepting: asyncio.Task[None] | None = None
        self._clients: set[StreamTransport] = set()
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
        """Stop listening. The clients that are connected stay so."""
        self._closed.set()
        self._listener.close()

    def close_clients(self) -> None:
        """Close each client's transport, once it has sent what was written."""
        for client in self._clients:
            client.close()

    def abort_clients(self) -> None:
        """End each client's connection at once."""
        for client in self._clients:
            client.abort()

    async def wait_closed(self) -> None:
        """Wait for `close` and, as asyncio does from Python 3.12, for the clients to end."""
        await self._closed.wait()
        if self._accepting:
            await asyncio.wait([self._accepting])
        if sys.version_info >= (3, 12):
            await self._no_clients.wait()

    async def _accept_all(self) -> None:
        try:
            async for conn in self._listener:
                self._serve(conn)
        except RdmaError as error:
            self._report("a stream server accepts no more clients", error)
        finally:
            self.close()

    def _serve(self, conn: Connection) -> None:
        try:
            client = StreamTransport(conn, self._protocol_factory(), self._linger, self._forget)
        except Exception as error:
            conn.abort()
            return self._report("a stream server's protocol factory raised an exception", error)
        self._clients.add(client)
        self._no_clients.clear()
        client.start()

    def _forget(self, client: StreamTransport) -> None:
        self._clients.remove(client)
        if not self._clients:
            self._no_clients.set()

    def _report(self, message: str, error: Exception) -> None:
        self._loop.call_exception_handler({"message": message, "exception": error})


def _settings(
    target: _Target, config: EndpointConfig | None, overrides: dict[str, Any]
) -> EndpointConfig:
    settings = resolve(target, config, overrides)
    if settings.framing != "message":
        raise InvalidArgument("a stream needs message framing, for its flow control")
    given = "receive_limit" in settings.model_fields_set
    limits = {
        "max_message_size": LARGEST_MESSAGE,
        "receive_limit": settings.receive_limit if given else _RECEIVE_LIMIT,
    }
    return resolve(settings, None, limits)


def _tls_options(context: SSLContext | bool | None, **options: Any) -> dict[str, Any]:
    """The keywords for `SSLProtocol`, or none for a stream in the clear."""
    for name, value in options.items():
        if value is not None and not context:
            raise InvalidArgument(f"{name} has a meaning only with ssl")
        if value is not None and name.endswith("timeout") and value <= 0:
            raise InvalidArgument(f"{name} must be more than 0, not {value}")
    return {"sslcontext": context, **options} if context else {}
