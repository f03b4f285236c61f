"""The iWARP port mapper's protocol, as rdma-core's iwpmd speaks it on UDP 3935.

An adapter has a TCP stack of its own on the host's address. To keep the two apart, iwpmd moves each
of the adapter's listeners to a free TCP port, which clients have to ask for:

    client                        the listener's host
    REQUEST (the RDMA port)  ->
                             <-   ACCEPT (the TCP port), or REJECT if it has no such listener
    ACK                      ->

Our RDMA ports are TCP ports, so we answer each request with the port that it names. That answer is
right for every process on the host, and so it does not matter which of them gets the request.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from rdmacm_core.transport import Address, Finding, Timer, service
from rdmacm_iwarp.kernel import KernelIwarp

PORT = 3935
RETRY_DELAYS = (0.05, 0.1, 0.35)
"""Seconds that each copy of our request is given."""

_MESSAGE = struct.Struct("!BBHHH8s16s16s")
_ADDRESS_SIZE = 16
_IP_VERSIONS = {4: 4, 16: 6}
_IP_RECVERR, _IPV6_RECVERR = 11, 25


class Kind(IntEnum):
    REQUEST = 0
    ACCEPT = 1
    ACK = 2
    REJECT = 3


class Message(NamedTuple):
    """In a request, the client's address also stands for the one that it is mapped to."""

    kind: Kind
    handle: bytes
    client_host: bytes
    client_port: int
    server_host: bytes
    server_port: int

    def encode(self) -> bytes:
        is_request = self.kind is Kind.REQUEST
        first = self.kind << 4 | _IP_VERSIONS[len(self.server_host)]
        ports = self.client_port * is_request, self.server_port, self.client_port
        data = _MESSAGE.pack(first, 0, *ports, self.handle, self.client_host, self.server_host)
        return data + self.client_host.ljust(_ADDRESS_SIZE, b"\0") * is_request


def decode(data: bytes) -> Message | None:
    """None for what iwpmd would drop too. As there, the protocol's version is not looked at."""
    if len(data) not in (_MESSAGE.size, _MESSAGE.size + _ADDRESS_SIZE):
        return None
    first, _, _, server_port, client_port, handle, client, server = _MESSAGE.unpack_from(data)
    if not (size := {4: 4, 6: 16}.get(first & 0xF)):
        return None
    kind = Kind(first >> 4 & 3)
    return Message(kind, handle, client[:size], client_port, server[:size], server_port)


def belongs_to_iwpmd() -> bool:
    """Whether this host has an iWARP device, whose iwpmd could not start while we held its port."""
    return bool(KernelIwarp().ports(fresh=True))


class Responder:
    """Answers for a listener, so that an adapter's client does not wait 10 s for a mapper."""

    def __init__(self, address: Address, v6_only: bool) -> None:
        with contextlib.ExitStack() as stack:
            self._sock = stack.enter_context(_shared_socket(address.family))
            if address.family == socket.AF_INET6:
                self._sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, v6_only)
            self._sock.bind(address.with_port(PORT).sockaddr)
            service.add_reader(self._sock.fileno(), self._answer)
            stack.pop_all()

    def close(self) -> None:
        service.remove_reader(self._sock.fileno())
        self._sock.close()

    def _answer(self) -> None:
        with contextlib.suppress(OSError):  # The client asks again.
            data, sender = self._sock.recvfrom(2 * _MESSAGE.size)
            if (message := decode(data)) and message.kind is Kind.REQUEST:
                self._sock.sendto(message._replace(kind=Kind.ACCEPT).encode(), sender)


class Query:
    """Asks a peer's mapper. `done` is called later, with the TCP port, or None if none is told."""

    def __init__(self, local: Address, peer: Address, done: Callable[[int | None], None]) -> None:
        self._mapper = peer.with_port(PORT).sockaddr
        self._done = done
        self._delays = iter(RETRY_DELAYS)
        self._timer: Timer | None = None
        self._request = Message(
            Kind.REQUEST, os.urandom(8), local.packed, local.port, peer.packed, peer.port
        )
        with contextlib.ExitStack() as stack:
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            self._sock = sock = stack.enter_context(socket.socket(peer.family, kind))
            # Not connected, since iwpmd may answer from another of its host's addresses. This
            # option still tells us at once when no mapper is there.
            if peer.family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, _IPV6_RECVERR, True)
            else:
                sock.setsockopt(socket.IPPROTO_IP, _IP_RECVERR, True)
            sock.bind(local.with_port(0).sockaddr)
            service.add_reader(sock.fileno(), self._read)
            stack.pop_all()
        self._ask()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._sock.fileno() >= 0:
            service.remove_reader(self._sock.fileno())
            self._sock.close()

    def _ask(self) -> None:
        if (delay := next(self._delays, None)) is None:
            return self._finish(None)
        self._timer = service.call_later(delay, self._ask)
        self._send(self._request)

    def _send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # That is a lost datagram.
            self._sock.sendto(message.encode(), self._mapper)

    def _read(self) -> None:
        try:
            reply = decode(self._sock.recv(2 * _MESSAGE.size))
        except BlockingIOError:
            with contextlib.suppress(BlockingIOError):  # A send may have taken the error's code.
                self._sock.recv(1, socket.MSG_ERRQUEUE)
                self._finish(None)
            return
        except OSError:
            return self._finish(None)
        if reply is None or reply.handle != self._request.handle:
            return
        if reply.kind is Kind.ACCEPT:
            self._send(reply._replace(kind=Kind.ACK))
            # Only the port is taken, so that no answer can send us to another host.
            self._finish(reply.server_port or None)
        elif reply.kind is Kind.REJECT:
            self._finish(None)

    def _finish(self, port: int | None) -> None:
        self.close()
        self._done(port)


def diagnose(enabled: bool) -> Finding:
    check = "port mapper"
    if not enabled:
        message = "it is off, so an adapter's listener cannot be found, and its client waits 10 s"
        return Finding("warning", check, message, "set iwarp.port_mapper = true")
    firewall = (
        f"With an iWARP adapter as the peer, a firewall must let UDP {PORT} through both ways, "
        "and to the adapter also TCP on any port"
    )
    if belongs_to_iwpmd():
        left = f"this host has an iWARP device, so UDP {PORT} is left to iwpmd"
        return Finding("ok", check, f"{left}. {firewall}")
    try:
        with _shared_socket(socket.AF_INET) as sock:
            sock.bind(("0.0.0.0", PORT))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            message = f"UDP {PORT} cannot be bound ({error.strerror}), so adapters wait 10 s for us"
            return Finding("warning", check, message, f"allow this process to bind UDP {PORT}")
        held = f"another program has UDP {PORT}; if it is iwpmd, it answers in our place"
        return Finding("ok", check, f"{held}. {firewall}")
    return Finding("ok", check, f"listeners answer on UDP {PORT}. {firewall}")


def _shared_socket(family: int) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return sock
