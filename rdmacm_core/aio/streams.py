"""asyncio's four calls for streams, with a URL or a config in place of a host and a port."""

import asyncio
from collections.abc import Awaitable, Callable
from ssl import SSLContext, create_default_context
from typing import Any, TypeVar

from rdmacm_core.address import AddressLike
from rdmacm_core.aio.endpoints import connect, listen
from rdmacm_core.aio.stream_sender import LARGEST_MESSAGE
from rdmacm_core.aio.stream_server import Server as Server
from rdmacm_core.aio.stream_tls import TlsProtocol
from rdmacm_core.aio.stream_transport import StreamTransport
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.errors import InvalidArgument

_Target = AddressLike | EndpointConfig | None
_Protocol = TypeVar("_Protocol", bound=asyncio.BaseProtocol)
_LIMIT = 64 << 10
_RECEIVE_LIMIT = 4 << 20
"""About what Linux lets a TCP socket hold."""
_LARGEST_BACKLOG = (1 << 31) - 1


class _Reader(asyncio.StreamReader):
    """Raises an error after the bytes that came before it, which asyncio's throws away."""

    _waiter: object

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._error: Any = None

    def exception(self) -> Any:
        return self._error

    def set_exception(self, exc: Exception) -> None:
        self._error = exc
        if self._waiter:
            super().set_exception(exc)

    def _wait_for_data(self, func_name: str) -> Any:
        if self._error:
            raise self._error
        return super()._wait_for_data(func_name)  # type: ignore[misc]


async def open_connection(
    target: _Target = None, *, limit: int = _LIMIT, **options: Any
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect, and return a reader and a writer, as `asyncio.open_connection` does.

    `limit` is the reader's. The other keywords, and the errors, are those of `create_connection`.
    """
    reader = _Reader(limit)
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
) -> Server:
    """Return a `Server` that calls back with each client's reader and writer, as asyncio's does.

    `limit` is the readers'. The other keywords, and the errors, are those of `create_server`.
    """
    return await create_server(
        lambda: asyncio.StreamReaderProtocol(_Reader(limit), client_connected_cb),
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
        secured = TlsProtocol(loop, protocol, waiter=(handshake := loop.create_future()), **tls)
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
) -> Server:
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
        return TlsProtocol(loop, protocol_factory(), waiter=None, server_side=True, **tls)  # type: ignore[arg-type]

    settings = _settings(target, config, overrides)
    # The server answers requests itself, and so its handshakes count against the backlog.
    backlog = min(settings.backlog + settings.max_handshakes, _LARGEST_BACKLOG)
    listener = await listen(settings, backlog=backlog)
    server = Server(listener, secured if tls else protocol_factory, settings)
    if start_serving:
        await server.start_serving()
    return server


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
    """The keywords for `TlsProtocol`, or none for a stream in the clear."""
    for name, value in options.items():
        if value is not None and not context:
            raise InvalidArgument(f"{name} has a meaning only with ssl")
        if value is not None and name.endswith("timeout") and value <= 0:
            raise InvalidArgument(f"{name} must be more than 0, not {value}")
    return {"sslcontext": context, **options} if context else {}
