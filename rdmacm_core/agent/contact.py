"""How to reach one agent, and be let in."""

import hashlib
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from rdmacm_core.address import Address
from rdmacm_core.config import EndpointConfig
from rdmacm_core.transport.interfaces import interface_addresses
from rdmacm_core.transport.registry import registry

SECRET_SIZE = 32
ID_SIZE = 8
MAX_ADDRESSES = 64


@dataclass(frozen=True)
class Contact:
    secret: bytes = field(repr=False)
    """Drawn afresh by each agent, so it also tells an agent from its successor at one address."""
    addresses: tuple[Address, ...] = ()

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(b"rdmacm agent id" + self.secret).digest()[:ID_SIZE].hex()

    def __str__(self) -> str:
        return f"agent {self.id}" + "".join(f" at {address}" for address in self.addresses[:1])

    def dialled_with(self, config: EndpointConfig) -> EndpointConfig:
        """The settings for a connection to it. Our own `transports` hold, if we have any."""
        usable = [each for each in self.addresses if each.transport in (None, *registry.names())]
        addresses = usable or list(self.addresses)
        if not config.transports:
            return config.replace(address=addresses, secret=self.secret.hex())
        addresses = [each if each.opaque else each.on(None) for each in addresses]
        return config.replace(
            address=addresses, transports=config.transports, secret=self.secret.hex()
        )


def advertised(config: EndpointConfig, listening: Iterable[Address]) -> tuple[Address, ...]:
    """Where others find a listener. Its transports are named only if they are not the defaults."""
    found = {}
    for address in listening:
        transport = address.transport if config.transports or address.opaque else None
        for each in _of_this_host(address) if address.is_wildcard else [address]:
            found[each, transport] = each.on(transport)
    return tuple(found.values())[:MAX_ADDRESSES]


def _of_this_host(wildcard: Address) -> Iterator[Address]:
    """Loopback is a last resort, since on another host it leads to the wrong place."""
    ours = [
        address
        for addresses in interface_addresses().values()
        for address in addresses
        if wildcard.family in (address.family, socket.AF_INET6) and not address.is_link_local
    ]
    for address in [each for each in ours if not each.is_loopback] or ours:
        yield address.with_port(wildcard.port)
