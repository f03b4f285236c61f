"""Addresses: IP literals with zones, host names, and whatever a plugin parses itself."""

import errno
import functools
import logging
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rdmacm_core.errors import ConfigError, Unreachable

NAME_TIMEOUT = 10.0
"""Seconds that a call with no timeout of its own waits for a host name."""

_NAME = re.compile(r"[\w.-]+")
# The resolver reads such a name as C would: 127.0.0.010 is 127.0.0.8, and 10.1.2 is 10.1.0.2.
_NUMERIC_NAME = re.compile(r"(.*\.)?(\d+|0x[0-9a-f]+)\.?", re.IGNORECASE)
_VARIABLE = re.compile(r"[${<]|%\w+%")
_IPV4_MAPPED = bytes(10) + b"\xff\xff"


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a port. `str()` gives text that `connect` accepts.

    `transport` is the URL scheme to print, and plays no part in equality. An `opaque` host is
    neither an IP address nor a name: only that transport's plugin understands it.
    """

    host: str
    """An IP address, with its zone if it has one, or a host name, or a plugin's own text."""
    port: int = 0
    """The port, or 0 for none. A listener takes 0 to mean any that is free."""
    transport: str | None = field(default=None, compare=False)
    opaque: bool = False

    def __post_init__(self) -> None:
        # This is how a dual-stack socket names an IPv4 peer.
        if self.host.startswith("::ffff:") and self.packed.startswith(_IPV4_MAPPED):
            object.__setattr__(self, "host", socket.inet_ntoa(self.packed[12:]))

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
        """True for 0.0.0.0 and ::."""
        return self.packed in (bytes(4), bytes(16))

    @property
    def is_loopback(self) -> bool:
        """True for 127.0.0.0/8 and ::1."""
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
        if len(sockaddr) == 4 and sockaddr[3]:
            host = f"{host}%{socket.if_indextoname(sockaddr[3])}"
        return cls(host, sockaddr[1])

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `host`, `host:port` or `[v6%zone]:port`, or raise `ConfigError`.

        A port that is missing or `*` is 0, and a host that is missing or `*` is the wildcard.
        """
        text = text.strip()
        _refuse_template_or_list(text)
        if text.endswith(":") and not text.endswith("::"):
            raise ConfigError(f"{text!r} lacks its port; for any free one, write {text}0")
        if text.startswith("["):
            host, bracket, rest = text[1:].partition("]")
            if not bracket or rest[:1] not in ("", ":") or _parse_ip(host)[0] != socket.AF_INET6:
                raise ConfigError(f"{text!r} is not an IPv6 address such as [2001:db8::1]:7471")
            port = rest[1:]
        elif text.count(":") > 1:
            _check_bare_ipv6(text)
            host, port = text, ""
        else:
            host, _, port = (part.strip() for part in text.partition(":"))
        port = "" if port == "*" else port
        if port and not (port.isascii() and port.isdigit() and len(port) < 6):
            raise ConfigError(f"the port in {text!r} must be a number from 0 to 65535")
        return cls.checked(host, int(port or 0))

    @classmethod
    def checked(cls, host: str, port: int) -> "Address":
        """Return the address of a host and a port that a user gave, or raise `ConfigError`.

        A host that is empty or `*` is the IPv4 wildcard.
        """
        if not isinstance(port, int) or isinstance(port, bool) or not 0 <= port <= 65535:
            raise ConfigError(f"port {port!r} of {host!r} must be a number from 0 to 65535")
        if not isinstance(host, str) or not host.isprintable() or set(host) & set(" /?#@[]"):
            raise ConfigError(f"{host!r} is neither an IP address nor a host name")
        host = "0.0.0.0" if host in ("", "*") else host
        family, packed = _parse_ip(host)
        if family == socket.AF_INET6:
            host = socket.inet_ntop(family, packed) + "".join(host.partition("%")[1:])
        elif family == socket.AF_UNSPEC:
            _check_name(host)
        address = cls(host, port)
        if address.is_link_local and not host.partition("%")[2]:
            raise ConfigError(
                f"link-local address {host} needs a zone: add the interface, "
                f"as in [{host.rstrip('%')}%eth0]:{port}"
            )
        return address

    def with_port(self, port: int) -> "Address":
        """The same host, with another port."""
        return Address(self.host, port, self.transport, self.opaque)

    def on(self, transport: str | None) -> "Address":
        """The same address, printed as a URL of that transport."""
        if transport == self.transport:
            return self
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
    """The usable IP addresses of a host name. This blocks and cannot be interrupted."""
    try:
        found = socket.getaddrinfo(address.host, address.port, family, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unreachable(
            f"cannot resolve the name {address.host!r}: {error}", errno.EHOSTUNREACH
        ) from error
    flaws = {each: _flaw(each) for each in (Address.from_sockaddr(entry[4]) for entry in found)}
    if usable := [each for each, flaw in flaws.items() if not flaw]:
        return usable
    causes = "; ".join(f"{each.host} {flaw}" for each, flaw in flaws.items())
    raise Unreachable(f"the name {address.host!r} has no usable address: {causes}")


def look_up_local(address: Address, family: int = socket.AF_UNSPEC) -> list[Address]:
    """Like `look_up`, with those first that an interface of this host has."""
    # The others stay, since a soft subnet has addresses that no interface does.
    return sorted(look_up(address, family), key=_can_bind, reverse=True)


def look_up_listening(address: Address) -> list[Address]:
    """Like `look_up_local`, with a warning if the name leads only to loopback by surprise."""
    found = look_up_local(address)
    by_design = re.search("localhost|loopback", address.host, re.IGNORECASE)
    if not by_design and all(each.is_loopback for each in found):
        logging.getLogger("rdmacm.address").warning(
            "%r is the loopback address %s on this host, so no other machine can connect; "
            "listen on *:%d or on an interface's address, or correct /etc/hosts",
            *(address.host, found[0].host, address.port),
        )
    return found


def source_for(peers: Iterable[Address], sources: Sequence[Address]) -> Address:
    """The first of a name's addresses that has the family of one of the peer's."""
    families = {peer.family for peer in peers}
    return next((source for source in sources if source.family in families), sources[0])


def _flaw(address: Address) -> str:
    if address.is_link_local and "%" not in address.host:
        return f"is link-local and needs a zone, as in [{address.host}%eth0]:{address.port}"
    if address.host == "::1" and not _can_bind(address):
        return "is not on this host's loopback interface"
    return ""


def _can_bind(address: Address) -> bool:
    try:
        with socket.socket(address.family, socket.SOCK_DGRAM) as probe:
            probe.bind(address.with_port(0).sockaddr)
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True


def _refuse_template_or_list(text: str) -> None:
    if _VARIABLE.search(text):
        raise ConfigError(f"{text!r} holds a variable that nothing has expanded")
    if "," in text:
        raise ConfigError(f"{text!r} has a comma; give several addresses as a list of host:port")
    if re.search(r"[^:]:\d+[\s;]+\S", text):
        raise ConfigError(f"{text!r} holds several addresses; give them as a list of host:port")


def _check_name(host: str) -> None:
    _refuse_template_or_list(host)
    if host.isascii() and not _NAME.fullmatch(host):
        raise ConfigError(f"{host!r} is neither an IP address nor a host name")
    if _NUMERIC_NAME.fullmatch(host) and host != "0":  # A lone 0 is an idiom for the wildcard.
        raise ConfigError(
            f"{host!r} is not an IPv4 address, which is four numbers from 0 to 255 with no "
            "leading zeros"
        )


def _check_bare_ipv6(text: str) -> None:
    """Refuse IPv6 without brackets, unless it is valid and its last group looks like no port."""
    host, _, last = text.rpartition(":")
    family, packed = _parse_ip(host)
    is_valid = _parse_ip(text)[0] == socket.AF_INET6 and "%" not in host
    if family == socket.AF_INET6 and last.isascii() and last.isdigit():
        is_multicast = packed[0] == 0xFF
        if not is_valid:
            raise ConfigError(f"{text!r} needs brackets, as in [{host}]:{last}")
        if host == "::1" or (int(last) >= 1024 and not is_multicast):
            raise ConfigError(
                f"{text!r} is ambiguous without brackets: write [{host}]:{last} or [{text}]"
            )
    if not is_valid:
        raise ConfigError(f"{text!r} is not host:port; an IPv6 address goes in brackets")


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
