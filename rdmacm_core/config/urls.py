"""Reads `[scheme://]address[?key=value&...]`, and the other ways to give an address."""

import re
import socket
from urllib.parse import unquote

from rdmacm_core.address import Address
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.settings import quoted

ANY_TRANSPORT = "rdma"

Query = list[tuple[str, str]]


def transport_name(text: str) -> str:
    """The installed transport that `text` names, in any letter case."""
    name = text.strip()
    return registry.plugin(name if name in registry.names() else name.lower()).name


def parse_target(target: object) -> tuple[Address, Query]:
    """An address, whose `transport` is set if a scheme names one, and the settings after it."""
    if isinstance(target, str):
        return _parse_url(target.strip())
    if isinstance(target, Address):
        address = target if target.opaque else Address.checked(target.host, target.port)
        return address.on(_scheme(target.transport or ANY_TRANSPORT)), []
    if is_socket_address(target) and isinstance(target, tuple):
        host, port, *ipv6 = target
        if ipv6 and ipv6[1] and "%" not in host:
            host = f"{host}%{_interfaces().get(ipv6[1], ipv6[1])}"
        return Address.checked(host, port), []
    raise ConfigError(f"{quoted(target)} is not a URL or an address such as 'storage-1:7471'")


def is_socket_address(value: object) -> bool:
    """True for (host, port), and for IPv6's (host, port, flow, scope)."""
    return (
        isinstance(value, tuple)
        and len(value) in (2, 4)
        and isinstance(value[0], str)
        and all(isinstance(number, int) and not isinstance(number, bool) for number in value[1:])
    )


def _scheme(text: str) -> str | None:
    return None if text.strip().lower() == ANY_TRANSPORT else transport_name(text)


def _parse_url(url: str) -> tuple[Address, Query]:
    if not url:
        raise ConfigError("the address is empty; '*:PORT' listens on every interface")
    if not re.sub("[\t\xa0]", "", url).isprintable():
        raise ConfigError(f"{quoted(url)} holds a character that cannot be printed")
    location, _, query = url.partition("?")
    scheme, separator, rest = location.partition("://")
    name = _scheme(scheme) if separator else None
    address = _parse_own(name, rest) if name else None
    if address is None:
        address = _parse_host_and_port(rest if separator else location)
    return address.on(name), [_parse_setting(item) for item in query.split("&") if item.strip()]


def _parse_own(name: str, text: str) -> Address | None:
    parse = registry.plugin(name).parse_address
    try:
        return parse(text.replace("%3F", "?")) if parse else None
    except ConfigError:
        raise
    except (ValueError, OSError) as error:
        raise ConfigError(f"{quoted(text)} is not an address of {name}: {error}") from error


def _parse_host_and_port(text: str) -> Address:
    text = re.sub(r"(?<=[\w\]]),$|/$", "", text.strip())
    if "/" in text:
        raise ConfigError(f"{quoted(text)} is not host:port, as in rdma://storage-1:7471")
    if text.isdigit():
        raise ConfigError(f"{quoted(text)} has no host; write HOST:{text[:5]}")
    # RFC 6874 writes a zone's "%" as "%25". A zone of digits alone is an index, and is left be.
    address = Address.parse(text)
    host, _, zone = address.host.partition("%")
    if ":" in host and re.match(r"25\D", zone) and zone not in _interfaces().values():
        return Address.checked(f"{host}%{zone[2:]}", address.port)
    return address


def _parse_setting(item: str) -> tuple[str, str]:
    key, equals, value = item.partition("=")
    if not equals:
        raise ConfigError(f"{quoted(item)} in the URL has no value; write key=value")
    # Keep a "%" before digits in a bracketed address: it starts a zone.
    return unquote(key), value if "[" in value else unquote(value.replace("+", " "))


def _interfaces() -> dict[int, str]:
    return dict(socket.if_nameindex())
