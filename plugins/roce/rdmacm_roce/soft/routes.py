"""What RoCE takes from IP: GIDs, and the source address and MTU of a route."""

import errno
import socket
from typing import NamedTuple

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import Address

ROCE_PORT = 4791

_MTUS = (4096, 2048, 1024, 512, 256)
_OVERHEAD = 96  # What Linux keeps free for headers, so that both sides choose alike.
_MAPPED = bytes(10) + b"\xff\xff"
_MTU_OPTION = {socket.AF_INET: (socket.IPPROTO_IP, 14), socket.AF_INET6: (socket.IPPROTO_IPV6, 24)}


class Route(NamedTuple):
    source: Address
    mtu: int
    """The largest RoCE MTU that it carries, in bytes."""


def gid_for(address: Address) -> bytes:
    packed = address.packed
    return _MAPPED + packed if len(packed) == 4 else packed


def ip_of(gid: bytes) -> Address:
    if gid.startswith(_MAPPED):
        return Address(socket.inet_ntop(socket.AF_INET, gid[12:]))
    return Address(socket.inet_ntop(socket.AF_INET6, gid))


def roce_mtu(ip_mtu: int) -> int | None:
    return next((mtu for mtu in _MTUS if mtu + _OVERHEAD <= ip_mtu), None)


def route_to(destination: Address, source: Address | None = None) -> Route:
    """Ask the routing table. Nothing is sent."""
    try:
        with socket.socket(destination.family, socket.SOCK_DGRAM) as probe:
            if source:
                probe.bind(source.with_port(0).sockaddr)
            probe.connect(destination.with_port(ROCE_PORT).sockaddr)
            source = Address.from_sockaddr(probe.getsockname()).with_port(0)
            ip_mtu = probe.getsockopt(*_MTU_OPTION[destination.family])
    except OSError as error:
        origin = f" from {source.host}" if source else ""
        raise RdmaOSError(
            f"cannot find a route to {destination.host}{origin}: {error.strerror}",
            error.errno or errno.ENETUNREACH,
        ) from error
    if (mtu := roce_mtu(ip_mtu)) is None:
        raise RdmaOSError(
            f"the route to {destination.host} has an MTU of {ip_mtu}, "
            f"and RoCE needs at least {_MTUS[-1] + _OVERHEAD}",
            errno.EINVAL,
        )
    return Route(source, mtu)
