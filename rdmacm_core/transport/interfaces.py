"""This host's IP interfaces and routes."""

import errno
import socket
from collections.abc import Iterator

from rdmacm_core.address import Address
from rdmacm_core.errors import RdmaOSError


def interface_addresses() -> dict[str, list[Address]]:
    """The addresses of each interface that has any. Link-local ones carry their zone."""
    found: dict[str, list[Address]] = {}
    for name, address, _ in _configured():
        found.setdefault(name, []).append(address)
    return found


def prefix_lengths() -> dict[Address, int]:
    """The length of the subnet's prefix, for each of this host's addresses."""
    return {address: length for _, address, length in _configured()}


def _configured() -> Iterator[tuple[str, Address, int]]:
    import ifaddr

    for adapter in ifaddr.get_adapters():
        for entry in adapter.ips:
            sockaddr = (
                (entry.ip, 0) if isinstance(entry.ip, str) else (entry.ip[0], 0, *entry.ip[1:])
            )
            # An alias such as eth0:1 belongs to eth0.
            name = adapter.name.partition(":")[0]
            yield name, Address.from_sockaddr(sockaddr), entry.network_prefix


def route_source(destination: Address) -> Address:
    """The local address that the routing table picks for a destination. Nothing is sent."""
    sockaddr = destination.with_port(destination.port or 9).sockaddr
    try:
        with socket.socket(destination.family, socket.SOCK_DGRAM) as probe:
            probe.connect(sockaddr)
            return Address.from_sockaddr(probe.getsockname()).with_port(0)
    except OSError as error:
        raise RdmaOSError(
            f"cannot find a route to {destination.host}: {error.strerror}",
            error.errno or errno.ENETUNREACH,
        ) from error
