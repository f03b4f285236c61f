"""Reads `[scheme://]address[?key=value&...]`, and the other ways to give an address."""

import re
import socket
from urllib.parse import unquote, unquote_plus

from rdmacm_core.address import Address
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import DEFAULT_ORDER, registry
from rdmacm_core.transport.settings import quoted
from rdmacm_core.transport.spelling import from_json, split_list

_NO_SECRET = (
    "A secret cannot go in a URL, which logs and process lists show; use secret_file or "
    "RDMACM_SECRET"
)

Query = list[tuple[str, str]]


def parse_scheme(text: str) -> str | None:
    """The installed transport that `text` names, in any letter case, or None for the defaults."""
    if (name := text.strip()).lower() == DEFAULT_ORDER:
        return None
    return registry.plugin(name if name in registry.names() else name.lower()).name


def parse_targets(value: object) -> tuple[tuple[Address, ...], Query]:
    """One target or several, in a list or in one text, and all of their settings."""
    text = items = from_json(value)
    if isinstance(text, str):
        # A query or a plugin's address has commas of its own.
        if "://" in text or "?" in text:
            items = re.split(r"[\s,]+(?=[\w-]+://)", text.strip())
        else:
            items = split_list(re.sub(r"(:\d+)\s+(?=[^\s,])", r"\1,", text))
    elif not isinstance(items, list | tuple) or any(isinstance(each, int) for each in items):
        items = [items]  # A number among them is the port of (host, port).
    parsed = [parse_target(each) for each in items]
    if isinstance(text, str) and parsed[-1][0].port:
        for written, (address, _) in zip(items, parsed, strict=True):
            if not address.port and not address.opaque and not re.search(r":[0*]\s*$", written):
                raise ConfigError(f"{address.host} has no port in {quoted(text)}; give it its own")
    once = {(address, address.transport): address for address, _ in parsed}
    return tuple(once.values()), list(dict.fromkeys(pair for _, some in parsed for pair in some))


def parse_target(target: object) -> tuple[Address, Query]:
    """An address, whose `transport` is set if a scheme names one, and the settings after it."""
    match target:
        case str():
            return _parse_url(target.strip())
        case Address():
            address = target if target.opaque else Address.checked(target.host, target.port)
            return address.on(parse_scheme(target.transport or DEFAULT_ORDER)), []
        case tuple([str(host), int(port)]):
            return Address.checked(host, port), []
        case tuple([str(host), int(port), int(), int(scope)]) if bool not in map(type, target):
            zone = f"%{_interfaces().get(scope, scope)}" if scope and "%" not in host else ""
            return Address.checked(host + zone, port), []
    raise ConfigError(f"{quoted(target)} is not a URL or an address such as 'storage-1:7471'")


def _parse_url(url: str) -> tuple[Address, Query]:
    if not url:
        raise ConfigError("the address is empty; '*:PORT' listens on every interface")
    # First, so that no other complaint quotes it.
    if re.search(r"[?&;,/#]\s*secret\s*=", unquote(url), re.IGNORECASE):
        raise ConfigError(_NO_SECRET)
    if not re.sub("[\t\xa0]", "", url).isprintable():
        raise ConfigError(f"{quoted(url)} holds a character that cannot be printed")
    location, _, query = url.partition("?")
    scheme, separator, rest = location.partition("://")
    name = parse_scheme(scheme) if separator else None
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
    if "@" in text:
        raise ConfigError(f"an address has no user name or password. {_NO_SECRET}")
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
    return unquote(key), value if "[" in value else unquote_plus(value)


def _interfaces() -> dict[int, str]:
    return dict(socket.if_nameindex())
