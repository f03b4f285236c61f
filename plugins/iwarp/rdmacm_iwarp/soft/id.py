"""Soft iWARP's half of a CmId: a TCP socket, taken through MPA start-up and lent to the engine."""

import contextlib
import errno
import functools
import logging
import socket
from typing import Any

from rdmacm_core import InvalidArgument, InvalidState, RdmaOSError
from rdmacm_core.soft import Acceptor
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
    Timer,
    TransportId,
    route_source,
    service,
)
from rdmacm_core.verbs import (
    Access,
    ProtectionDomain,
    QpAttr,
    QpAttrMask,
    QpInit,
    QpState,
    QueuePair,
)
from rdmacm_iwarp.soft import mpa, startup
from rdmacm_iwarp.soft.connector import Connector
from rdmacm_iwarp.soft.engine import (
    Flow,
    IwarpDevice,
    IwarpDomain,
    IwarpQueuePair,
    start_up_terminate,
)
from rdmacm_iwarp.soft.port_mapper import Responder, belongs_to_iwpmd
from rdmacm_iwarp.soft.reader import FrameReader
from rdmacm_iwarp.soft.sockets import close_gently, open_socket, set_tos

log = logging.getLogger("rdmacm.iwarp")

_FIRST_NUDGE = 0.02
_LAST_NUDGE = 2.0
_ACCESS_AND_PORT = QpAttrMask.STATE | QpAttrMask.ACCESS_FLAGS | QpAttrMask.PORT
_LOOPBACK = {socket.AF_INET: Address("127.0.0.1"), socket.AF_INET6: Address("::1")}


class IwarpId(TransportId):
    def __init__(self, owner: IdOwner, device: IwarpDevice, ports: PortTable) -> None:
        super().__init__(owner)
        self._device, self._ports = device, ports
        self._sock: socket.socket | None = None
        self._lease: PortLease | None = None
        self._acceptor: Acceptor[bytes] | None = None
        self._responder: Responder | None = None
        self._connector: Connector | None = None
        self._timer: Timer | None = None
        self._flow: Flow | None = None
        self._qp: IwarpQueuePair | None = None
        self._request: mpa.Frame | None = None
        """The peer's request, while it is unanswered."""
        self._connected = self._external_qp = self._silent = False

    def bind(self, address: Address) -> None:
        self._check_mine(address)
        if address.packed.startswith(bytes(10) + b"\xff\xff"):
            raise NotMine("an IPv4-mapped address cannot be bound", errno.EADDRNOTAVAIL)
        if address.port:
            self._lease = self._ports.reserve(self.owner, address)
        sock = self._sock = self._new_socket(address.family)
        # As siw does: a restarted server must not wait for TCP's TIME_WAIT.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(address.port))
        if address.family == socket.AF_INET6:
            only = self.owner.options.get(Option.AFONLY, False)
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, only)
        try:
            sock.bind(address.sockaddr)
        except OSError as error:
            if error.errno == errno.EADDRNOTAVAIL:
                raise NotMine(
                    f"{address.host} is not an address of this host", error.errno
                ) from None
            raise RdmaOSError(
                f"cannot bind TCP {address}: {error.strerror}", error.errno
            ) from error
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        self.local_address = Address(address.host, sock.getsockname()[1])
        self._lease = self._lease or self._ports.reserve(self.owner, self.local_address)
        self.device = None if address.is_wildcard else self._device

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        self._check_mine(destination)
        if self.local_address is None:
            # TCP picks the port in connect: binding first would use up ports much sooner.
            loopback = destination.is_loopback and _LOOPBACK[destination.family]
            self.local_address = loopback or route_source(destination)
        self.device, self.peer_address = self._device, destination.on(None)
        self.owner.report(EventType.ADDR_RESOLVED)

    def listen(self, backlog: int) -> None:
        assert self._sock and self._lease and self.local_address
        self._lease.make_exclusive()
        try:
            self._sock.listen(socket.SOMAXCONN)
        except OSError as error:
            message = f"cannot listen on TCP {self.local_address}: {error.strerror}"
            raise RdmaOSError(message, error.errno) from error
        self._acceptor = Acceptor(
            self._sock,
            self.local_address,
            lambda sock: FrameReader(sock, False).read,
            self._offer,
            self.owner.settings.mpa_timeout,
            log,
        )
        wanted = self.owner.settings.port_mapper and not self.local_address.is_loopback
        if wanted and not belongs_to_iwpmd():
            v6_only = self.owner.options.get(Option.AFONLY, False)
            try:
                self._responder = Responder(self.local_address, v6_only)
            except OSError as error:  # Most likely iwpmd has the port, and then it answers.
                log.info("no port mapper for %s: %s", self.local_address, error.strerror)

    def create_qp(self, pd: ProtectionDomain, init: QpInit) -> QueuePair:
        if not isinstance(pd, IwarpDomain):
            raise InvalidArgument("the domain is not from the soft iWARP device")
        self._qp = IwarpQueuePair(pd, init, self._on_engine_end)
        return self._qp

    def init_qp_attr(self, state: QpState) -> QpAttr:
        """Linux's masks and values, although `modify` needs none of them."""
        if not (self._request or self._connected):
            return QpAttr(_ACCESS_AND_PORT, state, port_num=1)
        if state is QpState.RTS:
            return QpAttr(QpAttrMask.PORT, state, port_num=1)
        return QpAttr(_ACCESS_AND_PORT, state, Access.REMOTE_READ | Access.REMOTE_WRITE, port_num=1)

    def establish(self) -> None:
        """MPA has no third message, so the reply has already done all that there is to do."""

    def _claim_qp(self, qp_num: int) -> None:
        self._qp, self._external_qp = self._device.claim(qp_num, self._on_engine_end), True

    def connect(self, param: ConnParam) -> None:
        local, peer, settings = self.local_address, self.peer_address, self.owner.settings
        assert local and peer
        request = startup.make_request(settings, param)
        data = mpa.encode(request)

        def on_sent(local: Address) -> None:
            self.local_address, self._flow = local, Flow.if_tracing(local, peer, True)
            self._trace(data, received=False)

        self._sock = self._sock or self._new_socket(peer.family)
        if self._qp is None:
            self._claim_qp(param.qp_num)
        sock, self._sock = self._sock, None
        again = (
            self._socket_for_mapped_port if settings.port_mapper and not peer.is_loopback else None
        )
        on_reply = functools.partial(self._on_reply, request, param)
        self._connector = Connector(sock, local, peer, data, again, on_sent, on_reply)
        self._timer = service.call_later(settings.reply_timeout, self._expire)
        self.local_address = self._connector.start()

    def _socket_for_mapped_port(self) -> socket.socket:
        assert self.local_address
        with contextlib.ExitStack() as stack:
            sock = stack.enter_context(self._new_socket(self.local_address.family))
            if self._lease:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                sock.bind(self.local_address.sockaddr)
            stack.pop_all()
        return sock

    def _on_reply(self, request: mpa.Frame, param: ConnParam, data: bytes | Exception) -> None:
        assert self._connector
        if isinstance(data, Exception):
            return self._fail(data)
        self._stop_waiting()
        self._sock, self._connector = self._connector.sock, None
        self._trace(data, received=True)
        try:
            reply = mpa.decode(data, True)
            if reply.reject:
                self._close_socket()
                rejected = startup.received_param(reply)
                why = "the peer rejected the request"
                return self.owner.report(
                    EventType.REJECTED, -errno.ECONNRESET, rejected, detail=why
                )
            terms = startup.conclude(request, param, reply)
            self._start(terms)
        except (mpa.MpaError, OSError) as error:
            if self._sock and (code := getattr(error, "terminate_code", None)):
                with contextlib.suppress(OSError):
                    self._sock.send(start_up_terminate(code), socket.MSG_NOSIGNAL)
            return self._fail(error)
        if terms.ready is None or (self.peer_address and not self.peer_address.is_loopback):
            self._nudge_after(_FIRST_NUDGE)
        event = EventType.CONNECT_RESPONSE if self._external_qp else EventType.ESTABLISHED
        self.owner.report(event, 0, ConnParam(reply.private_data, terms.ird, terms.ord))

    def _nudge_after(self, delay: float) -> None:
        """Linux's siw can overlook an FPDU that follows its reply closely, until another comes.

        Without peer-to-peer start-up, this also lets a server speak first.
        """

        def nudge() -> None:
            if self._qp and self._qp.nudge() and delay < _LAST_NUDGE:
                self._nudge_after(delay * 3)

        self._timer = service.call_later(delay, nudge)

    def _offer(self, sock: socket.socket, data: bytes) -> None:
        request, peer = mpa.decode(data, False), Address.from_sockaddr(sock.getpeername())

        def make_child(owner: IdOwner) -> TransportId:
            child = IwarpId(owner, self._device, self._ports)
            child._adopt(sock, self.local_address if self.device else None, peer, request, data)
            return child

        if request.markers:
            sock.send(mpa.encode(startup.make_reject(request, b"")), socket.MSG_NOSIGNAL)
            raise mpa.MpaError("it demands MPA markers, which are not supported")
        if not self.owner.offer(make_child, startup.received_param(request)):
            raise mpa.MpaError("the backlog is full")

    def _adopt(
        self,
        sock: socket.socket,
        local: Address | None,
        peer: Address,
        request: mpa.Frame,
        data: bytes,
    ) -> None:
        self.local_address = local or Address.from_sockaddr(sock.getsockname())
        self.peer_address = peer
        self.device, self._sock, self._request = self._device, sock, request
        self._flow = Flow.if_tracing(self.local_address, peer, False)
        self._trace(data, received=True)
        service.add_reader(sock.fileno(), self._on_early_input, lazy=True)

    def _on_early_input(self) -> None:
        """Until our reply, the peer may only wait or go."""
        assert self._sock
        try:
            spoke = self._sock.recv(1)
        except BlockingIOError:
            return
        except OSError:
            spoke = b""
        self._fail(mpa.MpaError("the peer sent data too soon" if spoke else "the peer gave up"))

    def accept(self, param: ConnParam) -> None:
        assert self._request
        if self._qp is None:
            self._claim_qp(param.qp_num)
        reply, terms = startup.make_accept(self.owner.settings, self._request, param)
        try:
            self._answer(reply)
            self._start(terms)
        except OSError as error:
            return self._fail(error)
        delay = self.owner.settings.speak_first_after
        if delay is not None and terms.ready is None and self._qp:
            self._timer = service.call_later(delay, self._qp.speak_first)
        self.owner.report(EventType.ESTABLISHED, 0, ConnParam(b"", *terms[2:4]))

    def reject(self, private_data: bytes) -> None:
        if self._connected:  # After CONNECT_RESPONSE, when all that MPA can do is hang up.
            self._hang_up()
        if self._request:
            with contextlib.suppress(OSError):
                self._answer(startup.make_reject(self._request, private_data))
        self._close_socket()

    def _answer(self, reply: mpa.Frame) -> None:
        assert self._sock
        self._request = None
        self._stop_waiting()
        data = mpa.encode(reply)
        self._trace(data, received=False)
        self._sock.send(data, socket.MSG_NOSIGNAL)

    def _start(self, terms: startup.Terms) -> None:
        assert self._sock and self._qp
        self._qp.start(self._sock.fileno(), terms, self._flow)
        self._connected = True

    def disconnect(self) -> None:
        if self._connected and self._qp:
            try:
                self._qp.set_error()
            except InvalidState:  # Another thread is closing it.
                self._on_engine_end()

    def _hang_up(self) -> None:
        """End the connection, and report nothing."""
        self._silent = True
        self.disconnect()

    def _on_engine_end(self) -> None:
        if self._connected and self._sock and self._qp:
            if self._timer:
                self._timer.cancel()
            self._connected, sock, self._sock = False, self._sock, None
            close_gently(sock)
            if not self._silent:
                self.owner.report(EventType.DISCONNECTED, detail=self._qp.failure)

    def set_option(self, option: Option, value: Any) -> None:
        super().set_option(option, value)
        sock = self._connector.sock if self._connector else self._sock
        if option is Option.TOS and sock:
            set_tos(sock, value)

    def close(self) -> None:
        self._hang_up()
        if self._acceptor:
            self._acceptor.close()
        if self._responder:
            self._responder.close()
        if self._sock or self._connector:
            self.reject(b"")
        if self._lease:
            self._lease.release()

    def _check_mine(self, address: Address) -> None:
        if address.opaque or self.owner.port_space is not PortSpace.TCP:
            raise NotMine("iWARP has only IP addresses and the TCP port space")

    def _new_socket(self, family: int) -> socket.socket:
        sock = open_socket(family)
        if (tos := self.owner.options.get(Option.TOS, self.owner.settings.tos)) is not None:
            set_tos(sock, tos)
        return sock

    def _trace(self, data: bytes, *, received: bool) -> None:
        if self._flow:
            self._flow.record(data, received=received)

    def _expire(self) -> None:
        seconds = self.owner.settings.reply_timeout
        self._fail(TimeoutError(errno.ETIMEDOUT, f"no MPA reply within {seconds:g} s"))

    def _fail(self, error: Exception) -> None:
        """End a handshake with the event that Linux gives for its cause."""
        self._close_socket()
        report = self.owner.report
        code = getattr(error, "errno", None)
        if code == errno.ECONNREFUSED:
            report(EventType.REJECTED, -code, detail="nobody listens there", refused=True)
        elif isinstance(error, EOFError) or code in (errno.ECONNRESET, errno.EPIPE):
            detail = (
                "the peer closed TCP with no MPA reply: its listener is full, gone or not iWARP"
            )
            report(EventType.REJECTED, -errno.ECONNRESET, detail=detail, refused=True)
        elif code in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH):
            report(EventType.UNREACHABLE, -code, detail=getattr(error, "strerror", ""))
        else:
            report(EventType.CONNECT_ERROR, -(code or errno.EPROTO), detail=str(error))

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._sock:
            service.remove_reader(self._sock.fileno())
        self._timer = None

    def _close_socket(self) -> None:
        self._stop_waiting()
        closing = self._connector or self._sock
        self._connector = self._sock = self._request = None
        if closing:
            closing.close()
            if self._qp:
                with contextlib.suppress(OSError):  # The user may have closed it.
                    self._qp.set_error()
