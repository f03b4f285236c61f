"""What each check is handed: the means to make ids and connections, all closed when it ends."""

import ipaddress
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import rdmacm_core as rdma
from rdmacm_core import Address, CmId, EventChannel, EventType, PortSpace, aio
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.testing.processes import Peer, Task, eventually
from rdmacm_core.testing.side import C, Inbox, Side
from rdmacm_core.testing.target import Target

T = TypeVar("T")
L = TypeVar("L", rdma.Listener, aio.Listener)

RAILS: dict[str, dict[str, Any]] = {
    "one_rail": {},
    "two_rails": {"rails": 2},
    "reconnect": {"reconnect": True},
}
"""The settings with which each check of connections is run."""
_NOT_SETTINGS = "domain", "private_data", "timeout"


def _has_two_rails(connection: rdma.Connection) -> bool:
    return connection.closed or sum(rail.up for rail in connection.rails) == 2


class Rig(ExitStack):
    def __init__(self, target: Target, rails: str = "one_rail") -> None:
        super().__init__()
        self.target, self.rails = target, rails
        self._listeners: dict[Address, tuple[Address, ...]] = {}
        self.patience = target.patience
        self.quiet = target.patience / 400
        """How long to watch for what must not happen."""
        self.config = self.new_config()
        with self.new_id() as probe:
            probe.bind_addr(self.new_address())
            assert probe.device is not None, f"{target.url} must name one device's address"
            assert probe.transport is not None
            self.capabilities = probe.device.capabilities
            self.transport, self.backend = probe.transport, probe.backend
        self.large = min(target.large, self.capabilities.max_transfer_size)
        """The size of a large work request."""

    def own(self, thing: C) -> C:
        self.callback(thing.close)
        return thing

    def start(self, call: Callable[[], T]) -> Task[T]:
        return Task(call, 2 * self.patience)

    def fork(self, run: Callable[[Peer], object]) -> Peer:
        return self.own(Peer(run, self.patience))

    def eventually(self, condition: Callable[[], object]) -> bool:
        return eventually(condition, self.patience)

    def pause(self) -> None:
        """Give another thread the time to reach its wait."""
        time.sleep(self.quiet)

    @contextmanager
    def promptly(self, what: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        spent = time.monotonic() - start
        assert spent < self.patience / 3, f"{what} took {spent:.1f} s"

    def new_config(self, url: str | None = None, **settings: Any) -> EndpointConfig:
        url = (url or self.target.url).replace("{}", secrets.token_hex(4))
        return resolve(url, None, settings)

    def new_address(self, url: str | None = None) -> Address:
        return self.new_config(url).addresses[0]

    def vacant_address(self, port_space: PortSpace = PortSpace.TCP) -> Address:
        """An address that is bound, so that the host answers, but where nobody listens."""
        return self.bound(port_space=port_space).address

    # CmId and verbs.

    def id_options(self) -> dict[str, Any]:
        names = "transports", "backend", "device", "settings"
        return {name: getattr(self.config, name) for name in names}

    def new_id(self, channel: EventChannel | None = None, **options: Any) -> CmId:
        """An id that the rig does not hold on to."""
        return CmId(channel, **self.id_options(), **options)

    def side(self, **options: Any) -> Side:
        channel = self.own(EventChannel())
        return Side(self, self.new_id(channel, **options), Inbox(channel))

    def bound(self, url: str | None = None, **options: Any) -> Side:
        side = self.side(**options)
        side.id.bind_addr(self.new_address(url))
        return side

    def listening(self, url: str | None = None, backlog: int = 0, **options: Any) -> Side:
        side = self.bound(url, **options)
        side.id.listen(backlog)
        return side

    def ready(self, destination: Address, **options: Any) -> Side:
        """An id with a route and a QP."""
        return self.side(**options).resolve(destination).create_qp()

    def requested(self, listener: Side | None = None, **param: Any) -> tuple[Side, Side]:
        """A client that is connecting, and the child, with a QP, that has yet to answer it."""
        listener = listener or self.listening()
        client = self.ready(listener.address)
        client.id.connect(**param)
        return client, listener.take_request()[0].create_qp()

    def establish(self, client: Side, server: Side, **param: Any) -> tuple[Side, Side]:
        server.id.accept(**param)
        client.expect(EventType.ESTABLISHED)
        server.expect(EventType.ESTABLISHED)
        return client, server

    def pair(self, listener: Side | None = None, **param: Any) -> tuple[Side, Side]:
        """A client and a server, connected. Have the client send first: iWARP may demand it."""
        return self.establish(*self.requested(listener, **param))

    def as_received(self, private_data: bytes, field: int) -> bytes:
        exact = self.capabilities.exact_private_data
        return private_data if exact else private_data.ljust(field, b"\0")

    # Endpoints.

    @property
    def second_url(self) -> str | None:
        url, first = self.target.url, self.config.addresses[0]
        if self.target.second_url or "{}" in url:
            return self.target.second_url or url
        if first.is_loopback and first.family == socket.AF_INET:
            return url.replace(first.host, str(ipaddress.ip_address(first.host) + 1))
        return None

    def listener_config(self, url: str | None = None, **settings: Any) -> EndpointConfig:
        config = self.new_config(url, **self._settings(settings, handshake_timeout=self.patience))
        if config.rails == 1 or url:
            return config
        return config.replace(address=[*config.addresses, self.new_address(self.second_url)])

    def note_listener(self, listener: L) -> L:
        """A client that is sent to its first address gets them all."""
        self._listeners[listener.addresses[0]] = listener.addresses
        return listener

    def client_config(self, address: Address, **settings: Any) -> EndpointConfig:
        settings = self._settings(settings, connect_timeout=self.patience)
        config = resolve(str(address), self.config, settings)
        addresses = self._listeners.get(address, ())
        return config.replace(address=addresses) if config.rails > 1 and addresses else config

    def _settings(self, given: dict[str, Any], **defaults: Any) -> dict[str, Any]:
        rails = {} if given.get("framing") == "raw" else RAILS[self.rails]
        patience = {"failover_timeout": self.patience / 5} if rails else {}
        return {"linger": self.patience} | defaults | rails | patience | given

    def listen(self, url: str | None = None, **settings: Any) -> rdma.Listener:
        options = {name: settings.pop(name) for name in _NOT_SETTINGS if name in settings}
        config = self.listener_config(url, **settings)
        return self.note_listener(self.own(rdma.listen(config, **options)))

    def connect(self, address: Address, **settings: Any) -> rdma.Connection:
        options = {name: settings.pop(name) for name in _NOT_SETTINGS if name in settings}
        return self.adopt(rdma.connect(self.client_config(address, **settings), **options))

    def await_rails(self, *connections: rdma.Connection) -> None:
        """With two rails, wait until both are up."""
        for connection in connections if self.rails == "two_rails" else ():
            joined = self.eventually(partial(_has_two_rails, connection))
            assert joined, f"no second rail has joined: {connection.rails}"

    def accept(self, listener: rdma.Listener) -> rdma.Connection:
        return self.adopt(listener.accept(timeout=self.patience))

    def adopt(self, connection: rdma.Connection) -> rdma.Connection:
        self.callback(connection.abort)
        return connection

    def connect_to(
        self, listener: rdma.Listener, **settings: Any
    ) -> tuple[rdma.Connection, rdma.Connection]:
        accepting = self.start(lambda: self.accept(listener))
        return self.connect(listener.addresses[0], **settings), accepting.result()

    def connections(self, **settings: Any) -> tuple[rdma.Connection, rdma.Connection]:
        """A client's connection and the server's, both in this process."""
        pair = self.connect_to(self.listen(**settings), **settings)
        self.await_rails(*pair)
        return pair

    def remote(
        self, run: Callable[[rdma.Connection, Peer], object], **settings: Any
    ) -> tuple[rdma.Connection, Peer]:
        """The server's end of a connection whose client is `run`, in another process."""
        listener = self.listen(**settings)
        address = listener.addresses[0]
        peer = self.fork(lambda parent: run(self.connect(address, **settings), parent))
        try:
            self.await_rails(server := self.accept(listener))
            return server, peer
        except rdma.Timeout:
            peer.hear()  # The client's own error says more.
            raise
