# mypy: allow-untyped-calls
"""Dask distributed over `rdma://`. Dask finds `RdmaBackend` by its entry point.

A Dask message is a list of frames, and travels as one or two of ours. The first holds a manifest
and the headers. The second is gathered straight from the arrays, and scattered into a fresh buffer
for each, so that each is aligned and can be freed alone. Tiny arrays ride along in the first.
"""

import asyncio
import functools
import logging
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta
from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import (
    BaseListener,
    Comm,
    CommClosedError,
    Connector,
    FatalCommClosedError,
)
from distributed.comm.tcp import BaseTCPBackend
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.protocol.utils import host_array
from distributed.utils import ensure_memoryview, get_ip

from rdmacm_core import ConfigError, EndpointConfig, RdmaError, Unauthorized, aio
from rdmacm_core.transport.units import LONGEST_DURATION

__all__ = ["RdmaBackend"]

log = logging.getLogger("rdmacm.dask")

_SETTINGS = "distributed.comm.rdma"
_COUNT = struct.Struct("<Q")
_ENTRY = struct.Struct("<QB")
"""A manifest is a count, then for each frame its size and one of these places."""
_HEADER, _NEW_BUFFER, _SAME_BUFFER = range(3)
_SMALL = 16 << 10
_LARGEST = 1 << 40
_CLOSE_PATIENCE = 10.0


def _url(host: str, port: int) -> str:
    # A connection may end up on a GID, whose brackets Dask could not parse.
    return f"rdma://{unparse_host_port(host.replace('[', '').replace(']', ''), port)}"


def _settings() -> dict[str, Any]:
    """Keywords for `listen` and `connect`: our own table, over what Dask's settings imply."""
    given = dask.config.get(_SETTINGS, None) or {}
    if not isinstance(given, dict) or {"address", "framing", "config"} & given.keys():
        raise ConfigError(f"{_SETTINGS} must be a table of settings, without address and framing")
    shared = ("socket-backlog", "timeouts.connect", "timeouts.tcp")
    implied = _implied(*(dask.config.get(f"distributed.comm.{key}") for key in shared))
    return {"config": implied, **given}


@functools.lru_cache(maxsize=8)
def _implied(backlog: int, connect_timeout: str, dead_after: str) -> EndpointConfig:
    patience, silence = _seconds(connect_timeout), _seconds(dead_after)
    return EndpointConfig(
        backlog=backlog,
        max_handshakes=backlog,
        connect_timeout=patience,
        handshake_timeout=patience,
        keepalive=silence / 3,
        keepalive_timeout=silence * 2 / 3,
        max_message_size=_LARGEST,
    )


def _seconds(timeout: str | float | None) -> float:
    """Dask's users write "never" as a huge number, as 0 or as null."""
    return min(parse_timedelta(timeout) or LONGEST_DURATION, LONGEST_DURATION)


def _refuse_encryption(location: str, arguments: dict[str, Any]) -> None:
    if arguments.get("require_encryption"):
        raise RuntimeError(
            "encryption required by Dask configuration, but RDMA does not encrypt: "
            f"refusing rdma://{location}; use tls://"
        )


def _facing_scheduler(handler: object) -> str | None:
    """For a worker's handler, the local address that leads to its scheduler.

    Dask gives this as `default_host` only to TCP and TLS. Without it, a worker that listens on the
    wildcard would advertise the default route's address, which is seldom on the RDMA network.
    """
    scheduler = getattr(getattr(handler, "__self__", None), "scheduler", None)
    address = getattr(scheduler, "address", None)
    if isinstance(address, str) and address.startswith("rdma://"):
        return str(get_ip(parse_host_port(address)[0]))
    return None


def _pack(frames: Sequence[Any]) -> tuple[bytearray, list[memoryview]]:
    """The manifest with the headers behind it, and the other frames."""
    manifest = bytearray(_COUNT.pack(len(frames)))
    headers, payload = bytearray(), []
    previous = None
    for frame in frames:
        view = memoryview(frame)
        if not view.c_contiguous:  # A pickle may hold a buffer in Fortran order, as its raw bytes.
            view = ensure_memoryview(view)
        owner = view.obj
        if type(owner) is bytes and len(owner) <= _SMALL:
            place = _HEADER
            headers += view
        else:
            # Shards of one array must arrive side by side, or Dask would copy them to join them.
            place = _SAME_BUFFER if owner is previous else _NEW_BUFFER
            payload.append(view)
        previous = owner
        manifest += _ENTRY.pack(view.nbytes, place)
    return manifest + headers, payload


def _size(views: Sequence[memoryview]) -> int:
    return sum(view.nbytes for view in views)


def _unpack(first: memoryview) -> tuple[list[memoryview], list[memoryview]]:
    """The frames, and the buffers behind them that the second message has yet to fill."""
    end = _COUNT.size + _COUNT.unpack_from(first)[0] * _ENTRY.size
    entries = list(_ENTRY.iter_unpack(first[_COUNT.size : end]))
    sizes = [0]
    for size, place in entries:
        if place == _NEW_BUFFER:
            sizes.append(0)
        sizes[0 if place == _HEADER else -1] += size
    payload = sum(sizes[1:])
    rides_along = payload <= _SMALL
    if not entries or len(first) != end + sizes[0] + payload * rides_along or payload > _LARGEST:
        raise EOFError("the message does not match its manifest")
    buffers = [host_array(size) for size in sizes[1:]]
    uncut = [first[end:], *buffers]
    frames, current = [], 0
    for size, place in entries:
        current += place == _NEW_BUFFER
        index = 0 if place == _HEADER else current
        frames.append(uncut[index][:size])
        uncut[index] = uncut[index][size:]
    if not rides_along:
        return frames, buffers
    rest = uncut[0]
    for buffer in buffers:
        buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]
    return frames, []


class RdmaComm(Comm):
    def __init__(self, conn: aio.Connection, peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._conn = conn
        # Dask's own connect() reads these two by name.
        self._local_addr = _url(conn.local_address.host, conn.local_address.port)
        self._peer_addr = peer_address
        self._closed = False
        self._writing = asyncio.Lock()
        self.max_shard_size = parse_bytes(dask.config.get("distributed.comm.shard"))

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, Any]:
        conn = self._conn
        return {"transport": conn.transport, "backend": conn.backend, "device": conn.device}

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await self._read_frames()
        except (RdmaError, EOFError, struct.error) as error:
            raise self._ended(error) from error
        except BaseException:
            # Half a Dask message may have been taken, so the comm cannot be used again.
            self.abort()
            raise
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            raise self._ended(error) from error

    async def _read_frames(self) -> list[memoryview]:
        self._check_open()
        frames, buffers = _unpack(memoryview(await self._conn.recv()))
        if buffers and await self._conn.recv_into(buffers) != _size(buffers):
            raise EOFError("the message does not match its manifest")
        return frames

    async def write(self, msg: Any, serializers: Any = None, on_error: Any = "message") -> int:
        self._check_open()
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
            frame_split_size=self.max_shard_size,
        )
        first, payload = _pack(frames)
        size = _size(payload)
        async with self._writing:
            try:
                await self._conn.send([first, *payload] if 0 < size <= _SMALL else first)
                if size > _SMALL:
                    await self._conn.send(payload)
            except RdmaError as error:
                if not self._conn.closed:
                    self.abort()
                # Otherwise what the peer sent before it left stays readable.
                raise CommClosedError(f"in {self}: {error}") from error
            except BaseException:
                self.abort()
                raise
        return len(first) + size

    def _check_open(self) -> None:
        if self._closed:
            raise CommClosedError(f"{self} is closed")

    def _ended(self, cause: Exception) -> CommClosedError:
        if not self._closed:  # Or `close` is at work, and may be lingering.
            self.abort()
        return CommClosedError(f"in {self}: {cause}")

    async def close(self) -> None:
        self._closed = True
        try:
            with suppress(RdmaError, TimeoutError):
                # Let a write that is under way finish.
                async with asyncio.timeout(_CLOSE_PATIENCE), self._writing:
                    pass
                await self._conn.close()
        finally:
            if not self._conn.closed:
                self._conn.abort()

    def abort(self) -> None:
        self._closed = True
        self._conn.abort()

    def closed(self) -> bool:
        return self._closed or self._conn.closed


class RdmaConnector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> RdmaComm:
        _refuse_encryption(address, arguments)
        try:
            conn = await aio.connect(parse_host_port(address), **_settings())
        except Unauthorized as error:  # Dask would try again until its timeout.
            raise FatalCommClosedError(f"cannot connect to rdma://{address}: {error}") from error
        except OSError as error:
            raise CommClosedError(f"cannot connect to rdma://{address}: {error}") from error
        return RdmaComm(conn, f"rdma://{address}", deserialize)


class RdmaListener(BaseListener):
    prefix = "rdma://"  # Dask's worker reads this.

    def __init__(
        self,
        location: str,
        handler: Callable[[Comm], Awaitable[None]],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **arguments: Any,
    ) -> None:
        super().__init__()
        _refuse_encryption(location, arguments)
        self._wanted = parse_host_port(location, default_port)
        self._handler = handler
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._default_host = default_host or _facing_scheduler(handler)
        self._listener: aio.Listener | None = None
        self._bound: tuple[str, int] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._listener = listener = await aio.listen(self._wanted, **_settings())
        self._bound = listener.addresses[0].host, listener.port
        self._spawn(self._accept_all(listener))

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept_all(self, listener: aio.Listener) -> None:
        try:
            while True:
                self._spawn(self._serve(await listener.accept()))
        except RdmaError as error:
            if self._listener is listener:
                log.error("%s accepts no more connections: %s", self.listen_address, error)

    async def _serve(self, conn: aio.Connection) -> None:
        if self._listener is None:
            conn.abort()
            return
        peer = _url(conn.peer_address.host, conn.peer_address.port)
        comm = RdmaComm(conn, peer, self._deserialize)
        comm.allow_offload = self._allow_offload
        try:
            await self.on_connection(comm)
        except Exception as error:
            comm.abort()
            log.info("%s did not complete Dask's handshake: %r", peer, error)
            return
        await self._handler(comm)

    def get_host_port(self) -> tuple[str, int]:
        if self._bound is None:
            raise ValueError("the listener has not been started")
        return self._bound

    @property
    def listen_address(self) -> str:
        return _url(*self.get_host_port())

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        return _url(ensure_concrete_host(host, default_host=self._default_host), port)


class RdmaBackend(BaseTCPBackend):
    """Addresses are a host and a port, so Dask's TCP backend knows how to handle them."""

    def get_connector(self) -> RdmaConnector:
        """Return the object with which Dask connects to `rdma://` addresses."""
        return RdmaConnector()

    def get_listener(
        self, loc: str, handle_comm: Any, deserialize: bool, **arguments: Any
    ) -> RdmaListener:
        """Return a listener on `loc`, which gives each new comm to `handle_comm`."""
        return RdmaListener(loc, handle_comm, deserialize, **arguments)
