"""How a transport describes itself to `rdmacm devices` and `rdmacm doctor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rdmacm_core.address import Address
from rdmacm_core.verbs import Capabilities


@dataclass(frozen=True, slots=True, kw_only=True)
class GidInfo:
    index: int
    gid: str
    type: str
    """"ib", "roce-v1" or "roce-v2"."""
    interface: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class PortInfo:
    number: int = 1
    active: bool = True
    mtu: int | None = None
    interface: str | None = None
    addresses: Sequence[Address] = ()
    gids: Sequence[GidInfo] = ()
    lid: int | None = None
    pkeys: Sequence[int] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceInfo:
    name: str
    capabilities: Capabilities
    ports: Sequence[PortInfo] = ()


@dataclass(frozen=True, slots=True)
class Finding:
    """One result of a check. A "problem" stops a device or the backend from working."""

    level: Literal["ok", "warning", "problem"]
    check: str
    """What was looked at, such as "library", "memlock" or "port 4791"."""
    message: str
    remedy: str = ""
