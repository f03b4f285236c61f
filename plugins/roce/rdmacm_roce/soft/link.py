"""UDP port 4791 on one local address, as the link of an IB engine."""

import errno
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import Address
from rdmacm_ib.engine import Link, Port, engine_api
from rdmacm_roce.soft._native import lib
from rdmacm_roce.soft.routes import ROCE_PORT, ip_of

WANTED_BUFFER = 4 << 20

# Linux's option numbers, where the socket module lacks them.
_IP_MTU_DISCOVER, _IP_RECVERR, _IP_RECVTTL, _IP_MULTICAST_ALL = 10, 11, 12, 49
_IPV6_MTU_DISCOVER, _IPV6_RECVERR = 23, 25
_NEVER_FRAGMENT = 2
_UDP_NO_CHECK6_RX, _UDP_SEGMENT, _UDP_GRO = 102, 103, 104

_OPTIONS = {
    socket.AF_INET: [
        # On a socket that is never connected, this also makes the IP id known to the ICRC.
        (socket.IPPROTO_IP, _IP_MTU_DISCOVER, _NEVER_FRAGMENT),
        (socket.IPPROTO_IP, _IP_RECVERR, 1),
        (socket.IPPROTO_IP, socket.IP_RECVTOS, 1),
        (socket.IPPROTO_IP, _IP_RECVTTL, 1),
        (socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 64),
        (socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0),
    ],
    socket.AF_INET6: [
        (socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER, _NEVER_FRAGMENT),
        (socket.IPPROTO_IPV6, _IPV6_RECVERR, 1),
        (socket.IPPROTO_IPV6, socket.IPV6_RECVTCLASS, 1),
        (socket.IPPROTO_IPV6, socket.IPV6_RECVHOPLIMIT, 1),
        # RoCE devices leave the UDP checksum 0, which IPv6 otherwise refuses.
        (socket.IPPROTO_UDP, _UDP_NO_CHECK6_RX, 1),
    ],
}


class PortTaken(RdmaOSError):
    default_errno = errno.EADDRINUSE


def port_taken_advice(host: str) -> tuple[str, str]:
    """Who is likely to have the port, and what to do about it."""
    if Path("/sys/module/rdma_rxe").exists():
        return (
            "the kernel's rdma_rxe module, which takes it on every address",
            "use its device with backend=kernel, unload the module, or use a network namespace",
        )
    return (
        "another process that uses soft RoCE, since only one can have an address "
        f"(`ss -ulpn sport = {ROCE_PORT}` names it)",
        f"use a local address other than {host}"
        + (" (any 127.x.y.z will do)" if host.startswith("127.") else "")
        + ", end that process, or use iwarp://, which has no such limit",
    )


def new_socket(family: socket.AddressFamily) -> socket.socket:
    """Unbound, with all that RoCE needs of it."""
    sock = socket.socket(family, socket.SOCK_DGRAM)
    try:
        for option in _OPTIONS[family]:
            sock.setsockopt(*option)
        for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            sock.setsockopt(socket.SOL_SOCKET, buffer, WANTED_BUFFER)
    except OSError:
        sock.close()
        raise
    with suppress(OSError):
        sock.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
    return sock


def can_segment(sock: socket.socket) -> bool:
    try:
        sock.setsockopt(socket.IPPROTO_UDP, _UDP_SEGMENT, 0)
    except OSError:
        return False
    return True


class UdpLink(Link):
    """It binds with no reuse option, so that the bind is the lock on the address."""

    def __init__(self, address: Address) -> None:
        self.address = address.with_port(ROCE_PORT)
        self._native: Any = None

    def open(self, ports: Sequence[Port]) -> Any:
        sockaddr = self.address.sockaddr
        try:
            with new_socket(self.address.family) as sock:
                sock.bind(sockaddr)  # Multicast then leaves by this address's interface too.
                self._native = lib.roce_link_new(
                    engine_api(),
                    sock.fileno(),
                    ports[0].gid,
                    sockaddr[3] if len(sockaddr) == 4 else 0,
                    sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF),
                    can_segment(sock),
                )
                if not self._native:
                    raise OSError(errno.ENOMEM, "no memory, or an IB plugin of another version")
                sock.detach()
        except OSError as error:
            what = f"soft RoCE cannot open UDP port {ROCE_PORT} on {self.address.host}"
            if error.errno == errno.EADDRINUSE:
                owner, remedy = port_taken_advice(self.address.host)
                raise PortTaken(f"{what}: it is taken, probably by {owner}; {remedy}") from error
            raise RdmaOSError(f"{what}: {error.strerror}", error.errno) from error
        return self._native

    def closed(self) -> None:
        self._native = None

    def stop_segmenting(self) -> None:
        """Do without GSO until the link closes."""
        if self._native:
            lib.roce_link_stop_segmenting(self._native)

    def join(self, gid: bytes) -> None:
        group = ip_of(gid)
        try:
            if socket.AF_INET6 in (group.family, self.address.family):
                raise OSError(errno.EOPNOTSUPP, "as in Linux, RoCEv2 multicast is for IPv4 only")
            with new_socket(socket.AF_INET) as sock:
                # Unlike an adapter's address, a group is shared: each socket gets a copy.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind((group.host, ROCE_PORT))
                membership = group.packed + self.address.packed
                sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
                if code := lib.roce_link_join(self._native, sock.fileno(), gid):
                    raise OSError(code, os.strerror(code))
                sock.detach()
        except OSError as error:
            raise RdmaOSError(
                f"cannot join {group.host} on {self.address.host}: {error.strerror}", error.errno
            ) from error

    def leave(self, gid: bytes) -> None:
        lib.roce_link_leave(self._native, gid)
