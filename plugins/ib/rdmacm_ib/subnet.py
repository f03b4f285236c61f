"""The description of a soft subnet: what a subnet manager's configuration would hold."""

import ipaddress
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rdmacm_core import ConfigError
from rdmacm_core.transport import TransportSettings

FULL_MEMBER = 0x8000
"""The top bit of a P_Key. The other fifteen name the partition."""
ALL = "*"

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,31}$")]
Member = Annotated[str, Field(pattern=r"^(\*|[A-Za-z0-9][A-Za-z0-9_.-]{0,31})$")]
Mtu = Literal[256, 512, 1024, 2048, 4096]


def _unicast(text: str) -> str:
    address = ipaddress.ip_address(text)
    if address.is_multicast or address.is_unspecified or "%" in text:
        raise ConfigError("must be a unicast address with no zone")
    return str(address)


def _prefix(text: str) -> str:
    address = ipaddress.IPv6Address(text)
    if any(address.packed[8:]) or address.is_multicast or address.is_unspecified:
        raise ConfigError("must be the first 64 bits of a GID, such as fe80::")
    return str(address)


def _partition_key(pkey: int) -> int:
    if pkey == FULL_MEMBER:
        raise ConfigError("must name a partition in its low 15 bits")
    return pkey


PKey = Annotated[int, Field(ge=1, le=0xFFFF), AfterValidator(_partition_key)]


class SubnetAdapter(TransportSettings):
    """An adapter. The process whose `ib.adapter` setting has its name runs it."""

    name: Member
    """With "*", the entry stands for each adapter that has none of its own."""
    ports: int = Field(default=2, ge=1, le=4)
    """How many ports it has."""
    mtu: Mtu = 4096
    """The MTU of each port, in bytes."""
    rate: Literal[10, 20, 40, 56, 100, 200, 400] = 100
    """Gb/s, as path records report it. Nothing is slowed down."""
    addresses: tuple[Annotated[str, AfterValidator(_unicast)], ...] = ()
    """IP addresses that lead to this adapter, as with IPoIB. No interface needs to have them."""


class Partition(TransportSettings):
    """Its members can talk to each other, unless both are limited."""

    pkey: PKey
    """The membership bit plays no part here."""
    full: tuple[Member, ...] = ()
    """Names of adapters, or "*" for all that `limited` does not name."""
    limited: tuple[Member, ...] = ()
    """Names of adapters, or "*" for all that `full` does not name."""
    sl: int = Field(default=0, ge=0, le=15)
    """The service level of its paths."""
    mtu: Mtu = 4096
    """The largest MTU of its paths, in bytes."""

    def key_of(self, adapter: str | None) -> int | None:
        """The P_Key that an adapter holds, or None if it is no member."""
        for name in (adapter, ALL):
            if name in self.full:
                return self.pkey | FULL_MEMBER
            if name in self.limited:
                return self.pkey & ~FULL_MEMBER
        return None


class Subnet(TransportSettings):
    """An InfiniBand subnet between this user's processes on this machine."""

    name: Name = "default"
    """Processes that give the same name are on the same subnet."""
    prefix: Annotated[str, AfterValidator(_prefix)] = "fe80::"
    """The first 64 bits of each GID."""
    packet_life: int = Field(default=14, ge=0, le=30)
    """A packet lives for at most 4.096 us x 2**n. ACK timeouts follow from it."""
    adapters: tuple[SubnetAdapter, ...] = ()
    """The adapters that differ from the default."""
    partitions: tuple[Partition, ...] = Field(default=(), max_length=128)
    """With none, each endpoint holds the P_Key that its `ib.pkey` names, by default 0xffff."""

    @model_validator(mode="after")
    def _check_unique(self) -> Self:
        for what, values in (
            ("adapter", [adapter.name for adapter in self.adapters]),
            ("address", [address for adapter in self.adapters for address in adapter.addresses]),
            ("partition", [f"{each.pkey | FULL_MEMBER:#06x}" for each in self.partitions]),
        ):
            if repeated := sorted({value for value in values if values.count(value) > 1}):
                raise ConfigError(f"{what} {repeated[0]} is given twice")
        if any(adapter.name == ALL and adapter.addresses for adapter in self.adapters):
            raise ConfigError('an address belongs to one adapter, so "*" cannot have any')
        return self

    def adapter(self, name: str | None) -> SubnetAdapter:
        """Return the entry of that name, else the one for "*", else the default."""
        by_name = {adapter.name: adapter for adapter in self.adapters}
        return by_name.get(name or ALL) or by_name.get(ALL) or SubnetAdapter(name=ALL)

    def partition(self, pkey: int) -> Partition | None:
        """Return the partition that a P_Key names, whatever its membership bit, or None."""
        same = (each for each in self.partitions if not (each.pkey ^ pkey) & ~FULL_MEMBER)
        return next(same, None)
