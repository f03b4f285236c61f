"""How a transport describes itself to `rdmacm devices` and `rdmacm doctor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rdmacm_core.address import Address
from rdmacm_core.verbs import Capabilities


@dataclass(frozen=True, slots=True, kw_only=True)
class GidInfo:
    """One entry of a port's GID table.

    `index` is its place in the table. `gid` is written as an IPv6 address, and on RoCE
    `interface` names the network interface that it belongs to.
    """

    index: int
    gid: str
    type: str
    """"ib", "roce-v1" or "roce-v2"."""
    interface: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class PortInfo:
    """One port of a device, with the addresses that an id can bind there.

    `number` counts from 1, `active` says that the link is up, and `mtu` is in bytes. `interface`
    and `addresses` are its network interface and IP addresses. `gids`, `lid` and `pkeys` are its
    tables, where the fabric has them.
    """

    number: int = 1
    active: bool = True
    mtu: int | None = None
    interface: str | None = None
    addresses: Sequence[Address] = ()
    gids: Sequence[GidInfo] = ()
    lid: int | None = None
    pkeys: Sequence[int] = ()
    native_address: Address | None = None
    """An address of the fabric's own that reaches the port with no IP, such as its GID."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceInfo:
    """A device as it is listed. Its `name` is what the `device` setting takes.

    `capabilities` are those of this very device, and `ports` describes each of its ports.
    """

    name: str
    capabilities: Capabilities
    ports: Sequence[PortInfo] = ()
    transport: str = ""
    """`get_devices` fills this in, and `backend` too, so a plugin need not."""
    backend: str = ""
    """Either "kernel" or "soft"."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One result of a check. A "problem" stops a device or the backend from working."""

    level: Literal["ok", "warning", "problem"]
    """How serious it is."""
    check: str
    """What was looked at, such as "library", "memlock" or "port 4791"."""
    message: str
    """What was found."""
    remedy: str = ""
    """What the user can do about it."""
