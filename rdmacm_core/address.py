"""Addresses: IP literals with zones, host names, and whatever a plugin parses itself."""

import errno
import functools
import socket
from dataclasses import dataclass, field
from typing import Any

from rdmacm_core.errors import ConfigError, Unreachable

NAME_TIMEOUT = 10.0
"""Seconds that a call with no timeout of its own waits for a host name."""


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a port. `str()` gives text that `connect` accepts.

    `transport` is the URL scheme to print, and plays no part in equality. An `opaque` host is
    neither an IP address nor a name: only that transport's plugin understands it.
    """

    host: str
    port: int = 0
    transport: str | None = field(default=None, compare=False)
    opaque: bool = False

    @property
    def family(self) -> socket.AddressFamily:
        """AF_INET or AF_INET6 for an IP literal, else AF_UNSPEC."""
        return socket.AF_UNSPEC if self.opaque else _parse_ip(self.host)[0]

    @property
    def packed(self) -> bytes:
        """The 4 or 16 bytes of an IP literal, else nothing."""
        return b"" if self.opaque else _parse_ip(self.host)[1]

    @property
    def is_wildcard(self) -> bool:
        return self.packed in (bytes(4), bytes(16))

    @property
    def is_loopback(self) -> bool:
        packed = self.packed
        return packed[0] == 127 if len(packed) == 4 else packed == bytes(15) + b"\1"

    @property
    def is_link_local(self) -> bool:
        """True for fe80::/10, which is ambiguous without a zone."""
        packed = self.packed
        return len(packed) == 16 and packed[0] == 0xFE and packed[1] & 0xC0 == 0x80

    @property
    def sockaddr(self) -> tuple[Any, ...]:
        """The tuple that the socket module takes, with the zone as an interface index."""
        if self.family != socket.AF_INET6:
            return self.host, self.port
        host, _, zone = self.host.partition("%")
        return host, self.port, 0, _zone_index(zone) if zone else 0

    @classmethod
    def from_sockaddr(cls, sockaddr: tuple[Any, ...]) -> "Address":
        """The reverse of `sockaddr`. An IPv4-mapped address becomes plain IPv4."""
        host = sockaddr[0].partition("%")[0]
        if host.startswith("::ffff:") and "." in host:
            host = host.removeprefix("::ffff:")
        elif len(sockaddr) == 4 and sockaddr[3]:
            host = f"{host}%{socket.if_indextoname(sockaddr[3])}"
        return cls(host, sockaddr[1])

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `host`, `host:port` or `[v6%zone]:port`. A missing port is 0."""
        text = text.strip()
        if text.startswith("["):
            host, bracket, rest = text[1:].partition("]")
            if not bracket or rest[:1] not in ("", ":") or _parse_ip(host)[0] != socket.AF_INET6:
                raise ConfigError(f"{text!r} is not an IPv6 address such as [2001:db8::1]:7471")
            port = rest[1:]
        elif text.count(":") > 1:
            if _parse_ip(text)[0] != socket.AF_INET6:
                raise ConfigError(f"{text!r} is not host:port; an IPv6 address goes in brackets")
            host, port = text, ""
        else:
            host, _, port = (part.strip() for part in text.partition(":"))
        if port and not (port.isascii() and port.isdigit() and len(port) < 6):
            raise ConfigError(f"the port in {text!r} must be a number from 0 to 65535")
        return cls.checked(host, int(port or 0))

    @classmethod
    def checked(cls, host: str, port: int) -> "Address":
        """Validate a host and port from a user. An empty host is the IPv4 wildcard."""
        if not isinstance(port, int) or not 0 <= port <= 65535:
            raise ConfigError(f"port {port!r} of {host!r} must be a number from 0 to 65535")
        if not isinstance(host, str) or not host.isprintable() or set(host) & set(" /?#@[]"):
            raise ConfigError(f"{host!r} is neither an IP address nor a host name")
        family, packed = _parse_ip(host)
        if family == socket.AF_INET6:
            host = socket.inet_ntop(family, packed) + "".join(host.partition("%")[1:])
        address = cls(host or "0.0.0.0", port)
        if address.is_link_local and not host.partition("%")[2]:
            raise ConfigError(
                f"link-local address {host} needs a zone: add the interface, "
                f"as in [{host.rstrip('%')}%eth0]:{port}"
            )
        return address

    def with_port(self, port: int) -> "Address":
        return Address(self.host, port, self.transport, self.opaque)

    def on(self, transport: str | None) -> "Address":
        """The same address, printed as a URL of that transport."""
        return Address(self.host, self.port, transport, self.opaque)

    def __str__(self) -> str:
        scheme = f"{self.transport}://" if self.transport else ""
        if self.opaque:
            text = scheme + self.host.replace("?", "%3F")  # A URL's query would begin there.
            return f"{text}:{self.port}" if self.port else text
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{scheme}{host}:{self.port}"


AddressLike = Address | str | tuple[str, int]


def is_name(address: Address) -> bool:
    return not address.opaque and address.family == socket.AF_UNSPEC


def look_up(address: Address, family: int = socket.AF_UNSPEC) -> list[Address]:
    """The IP addresses of a host name. This blocks and cannot be interrupted."""
    try:
        found = socket.getaddrinfo(address.host, address.port, family, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unreachable(
            f"cannot resolve the name {address.host!r}: {error}", errno.EHOSTUNREACH
        ) from error
    return list(dict.fromkeys(Address.from_sockaddr(entry[4]) for entry in found))


@functools.lru_cache(maxsize=1024)
def _parse_ip(host: str) -> tuple[socket.AddressFamily, bytes]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return family, socket.inet_pton(family, host.partition("%")[0] if ":" in host else host)
    except (OSError, ValueError):
        return socket.AF_UNSPEC, b""


def _zone_index(zone: str) -> int:
    if zone.isascii() and zone.isdigit() and len(zone) < 10:
        return int(zone)
    try:
        return socket.if_nametoindex(zone)
    except OSError:
        names = ", ".join(name for _, name in socket.if_nameindex())
        raise ConfigError(f"zone {zone!r} names no interface; this host has {names}") from None
