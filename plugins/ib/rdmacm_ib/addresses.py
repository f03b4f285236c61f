"""AF_IB addresses: a GID and a port, written `gid:[fe80::2:c903:1:1]:7471`."""

import socket

from rdmacm_core import ConfigError
from rdmacm_core.transport import Address

_PREFIX = "gid:"


def gid_text(gid: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET6, gid)


def gid_address(gid: bytes | str, port: int = 0) -> Address:
    """The address of a GID, given as 16 bytes or as text. `::` is the wildcard."""
    try:
        text = gid_text(socket.inet_pton(socket.AF_INET6, gid) if isinstance(gid, str) else gid)
    except (OSError, ValueError):
        raise ConfigError(f"{gid!r} is not a GID such as fe80::2:c903:1:1") from None
    if not 0 <= port <= 65535:
        raise ConfigError(f"port {port!r} of GID {text} must be a number from 0 to 65535")
    return Address(f"{_PREFIX}[{text}]", port, "ib", opaque=True)


def gid_of(address: Address) -> bytes | None:
    """The GID of an AF_IB address, and None for any other kind."""
    if not (address.opaque and address.host.startswith(_PREFIX)):
        return None
    return socket.inet_pton(socket.AF_INET6, address.host[len(_PREFIX) + 1 : -1])


def parse_address(text: str) -> Address | None:
    """Read what follows `ib://`. All else, even port 7471 of a host named gid, is not ours."""
    if not text.startswith(_PREFIX) or text[len(_PREFIX) :].isdigit():
        return None
    gid, bracket, rest = text.removeprefix(_PREFIX + "[").partition("]")
    port = rest[1:]
    has_port = rest[:1] == ":" and port.isascii() and port.isdigit() and len(port) < 6
    if not bracket or (rest and not has_port):
        raise ConfigError(f"{text!r} is not a GID address such as gid:[fe80::2:c903:1:1]:7471")
    return gid_address(gid, int(port or 0))
