"""Shared memory's half of a CmId: a Unix socket, on which the two sides exchange their rings.

The client sends a request with its ring, and the listener answers with its own or rejects. From
then on the engine has the socket, to wake the peer and to hear of its end.
"""

import errno
import functools
import logging
import os
import socket
from contextlib import ExitStack, closing, suppress

from rdmacm_core import ConfigError, InvalidArgument, RdmaOSError
from rdmacm_core.soft import Acceptor, BadHandshake, SoftDevice, SoftDomain
from rdmacm_core.transport import (
    Address,
    ConnParam,
    EventType,
    IdOwner,
    NotMine,
    Option,
    PortLease,
    PortSpace,
    PortTable,
    TransportId,
    route_source,
    service,
)
from rdmacm_core.verbs import ProtectionDomain, QpInit, QueuePair
from rdmacm_shm import greeting, sockets
from rdmacm_shm.engine import MAX_READ_DEPTH, ShmQueuePair
from rdmacm_shm.greeting import Greeting, Kind
from rdmacm_shm.netlink import is_local

log = logging.getLogger("rdmacm.shm")

REQUEST_TIMEOUT = 10.0
"""Seconds that a listener waits for the request of a peer that has connected."""
_LOOPBACK = {socket.AF_INET: Address("127.0.0.1"), socket.AF_INET6: Address("::1")}


class ShmId(TransportId):
    _bound: socket.socket | None = None
    _lease: PortLease | None = None
    _sock: socket.socket | None = None
    """The one that leads to the peer."""
    _request: Greeting | None = None
    """The peer's, while it is unanswered."""
    _qp: ShmQueuePair | None = None
    _connected = False

    def __init__(self, owner: IdOwner, device: SoftDevice, ports: PortTable) -> None:
        super().__init__(owner)
        self._device, self._ports = device, ports
        self._until_close = ExitStack()
        self._until_answer = ExitStack()

    def bind(self, address: Address) -> None:
        self._check_mine(address, address.is_wildcard)
        with ExitStack() as undo:
            try:
                self._bound, address = sockets.bind(address, self.owner.settings.mode, undo)
            except OSError as error:
                message = f"cannot bind {address.on('shm')}: {error.strerror or error}"
                kind = NotMine if error.errno == errno.EADDRNOTAVAIL else RdmaOSError
                raise kind(message, error.errno or errno.EINVAL) from error
            if not address.opaque:
                self._lease = self._ports.reserve(self.owner, address)
                undo.callback(self._lease.release)
            self._until_close.push(undo.pop_all())
        self.local_address = address.on(None)
        self.device = None if address.is_wildcard else self._device

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        self._check_mine(destination, False)
        if self.local_address and self.local_address.opaque != destination.opaque:
            raise NotMine("a path and an IP address cannot be the two ends of a connection")
        if not self.local_address or self.local_address.is_wildcard:
            port = self.local_address.port if self.local_address else 0
            self.local_address = _source_for(destination).with_port(port)
        self.device, self.peer_address = self._device, destination.on(None)
        self.owner.report(EventType.ADDR_RESOLVED)

    def create_qp(self, pd: ProtectionDomain, init: QpInit) -> QueuePair:
        if not isinstance(pd, SoftDomain):
            raise InvalidArgument("the domain is not from the shm device")
        self._qp = ShmQueuePair(pd, init, self.disconnect)
        return self._qp

    # The client

    def connect(self, param: ConnParam) -> None:
        local, peer, settings = self.local_address, self.peer_address, self.owner.settings
        assert local and peer
        try:
            sock = self._sock = sockets.dial(peer, settings.trusted_users)
            if not local.port:
                port = sockets.take_client_port(sock, "" if local.opaque else local.host)
                self.local_address = local.with_port(port)
            self._greet(Kind.REQUEST, param)
        except OSError as error:
            return self._fail(error)
        service.add_reader(sock.fileno(), functools.partial(self._on_reply, param))
        self._until_answer.callback(service.remove_reader, sock.fileno())
        self._until_answer.callback(service.call_later(settings.reply_timeout, self._expire).cancel)

    def _on_reply(self, asked: ConnParam) -> None:
        assert self._sock
        try:
            with closing(greeting.receive(self._sock, Kind.ACCEPT, Kind.REJECT)) as reply:
                if reply.kind is Kind.REJECT:
                    self._hang_up()
                    why, status = "the peer rejected the request", -errno.ECONNRESET
                    return self.owner.report(EventType.REJECTED, status, reply.param, detail=why)
                agreed = self._start(asked, reply)
        except BlockingIOError:
            return
        except (OSError, EOFError, BadHandshake) as error:
            return self._fail(error)
        self.owner.report(EventType.ESTABLISHED, param=agreed)

    def _expire(self) -> None:
        why = f"no reply within {self.owner.settings.reply_timeout:g} s"
        self._hang_up()
        self.owner.report(EventType.UNREACHABLE, -errno.ETIMEDOUT, detail=why)

    # The listener and its children

    def listen(self, backlog: int) -> None:
        assert self._bound and self.local_address
        if self._lease:
            self._lease.make_exclusive()
        self._bound.listen(socket.SOMAXCONN)
        acceptor = Acceptor(
            self._bound,
            self.local_address.on("shm"),
            lambda sock: functools.partial(greeting.receive, sock, Kind.REQUEST),
            self._offer,
            REQUEST_TIMEOUT,
            log,
        )
        self._until_close.callback(acceptor.close)

    def _offer(self, sock: socket.socket, request: Greeting) -> None:
        def make_child(owner: IdOwner) -> TransportId:
            child = ShmId(owner, self._device, self._ports)
            child._adopt(sock, request, *ends)
            return child

        try:
            ends = self._ends_of(request)
            if not self.owner.offer(make_child, request.param):
                raise BadHandshake("the backlog is full")
        except BadHandshake:
            request.close()
            raise

    def _ends_of(self, request: Greeting) -> tuple[Address, Address]:
        """Our address and the client's. It may claim no more than it could have bound over TCP."""
        ours = self.local_address
        assert ours
        if ours.opaque:
            return ours, ours.with_port(request.source_port)
        local = _own_address(request.destination_host, ours.port)
        any_family = ours.host == "::" and not self.owner.options.get(Option.AFONLY)
        if not (local == ours or any_family or (ours.is_wildcard and ours.family == local.family)):
            raise BadHandshake(f"it asks for {local}")
        return local, _own_address(request.source_host, request.source_port)

    def _adopt(self, sock: socket.socket, request: Greeting, local: Address, peer: Address) -> None:
        self.device, self.local_address, self.peer_address = self._device, local, peer
        self._sock, self._request = sock, request
        self._until_answer.callback(request.close)
        service.add_reader(sock.fileno(), self._on_early_input, lazy=True)
        self._until_answer.callback(service.remove_reader, sock.fileno())

    def _on_early_input(self) -> None:
        """Until our answer, the peer may only wait or go."""
        assert self._sock
        try:
            spoke = self._sock.recv(1)
        except BlockingIOError:
            return
        except OSError:
            spoke = b""
        self._fail(BadHandshake("the peer sent data too soon" if spoke else "the peer gave up"))

    def accept(self, param: ConnParam) -> None:
        assert self._request
        try:
            self._greet(Kind.ACCEPT, param)
            agreed = self._start(param, self._request)
        except OSError as error:
            return self._fail(error)
        self.owner.report(EventType.ESTABLISHED, param=agreed._replace(private_data=b""))

    def reject(self, private_data: bytes) -> None:
        if self._request and self._sock:
            with suppress(OSError):
                greeting.send(self._sock, Kind.REJECT, ConnParam(private_data))
        self._hang_up()

    # Both

    def _greet(self, kind: Kind, param: ConnParam) -> None:
        assert self._sock and self._qp
        ring = self._qp.open_ring()
        try:
            greeting.send(self._sock, kind, param, ring, self.local_address, self.peer_address)
        finally:
            os.close(ring)

    def _start(self, ours: ConnParam, theirs: Greeting) -> ConnParam:
        """Hand the socket to the engine, and return what was agreed."""
        assert self._sock and self._qp and theirs.ring is not None
        ird = min(ours.responder_resources, theirs.param.responder_resources, MAX_READ_DEPTH)
        ord = min(ours.initiator_depth, theirs.param.initiator_depth)
        self._qp.start(self._sock.fileno(), theirs.ring, ird, ord)
        self._connected, self._request = True, None
        self._until_answer.close()
        return ConnParam(theirs.param.private_data, ird, ord)

    def disconnect(self) -> None:
        if self._connected and self._qp:
            self._hang_up()
            self.owner.report(EventType.DISCONNECTED, detail=self._qp.failure)

    def close(self) -> None:
        self.reject(b"")
        self._until_close.close()

    def _fail(self, error: Exception) -> None:
        """End a handshake with the event for its cause."""
        self._hang_up()
        code = getattr(error, "errno", None) or errno.EPROTO
        if code in (errno.ECONNREFUSED, errno.ENOENT) and not isinstance(error, RdmaOSError):
            code, why = errno.ECONNREFUSED, "nobody listens there"
        elif isinstance(error, EOFError) or code in (errno.EAGAIN, errno.ECONNRESET, errno.EPIPE):
            code, why = errno.ECONNRESET, "the peer hung up with no reply: it is full, or has gone"
        else:
            return self.owner.report(EventType.CONNECT_ERROR, -code, detail=str(error))
        self.owner.report(EventType.REJECTED, -code, detail=why, refused=True)

    def _hang_up(self) -> None:
        """End the handshake or the connection, and report nothing."""
        sock, self._sock, self._request, self._connected = self._sock, None, None, False
        self._until_answer.close()
        if sock:
            if self._qp:
                self._qp.stop()
            sock.close()

    def _check_mine(self, address: Address, any_host: bool) -> None:
        if self.owner.port_space is not PortSpace.TCP:
            raise NotMine("shared memory has only the TCP port space")
        if not (address.opaque or any_host or is_local(address)):
            raise NotMine(f"{address.host} is not an address of this host", errno.EADDRNOTAVAIL)


def _source_for(destination: Address) -> Address:
    if destination.opaque:
        return destination.on(None)
    return _LOOPBACK[destination.family] if destination.is_loopback else route_source(destination)


def _own_address(host: str, port: int) -> Address:
    with suppress(ConfigError):
        if is_local(address := Address.checked(host, port)):
            return address
    raise BadHandshake(f"{host!r} is not an address of this host")
