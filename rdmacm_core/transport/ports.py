"""A port space with Linux's rules, for transports that keep their own."""

import errno
import random
import socket
from dataclasses import dataclass

from rdmacm_core.address import Address
from rdmacm_core.errors import RdmaOSError
from rdmacm_core.events import Option
from rdmacm_core.transport.contract import IdOwner

PORT_TAKEN = (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
PORT_ATTEMPTS = 8
"""How many ephemeral ports a listener tries, to find one that is free on every transport."""

_EPHEMERAL = range(32768, 61000)


@dataclass(slots=True, eq=False)
class PortLease:
    """One id's hold on an address."""

    address: Address
    """The address that is held, with its real port."""
    _holders: dict[int, list["PortLease"]]
    _reuse: bool
    _one_family: bool

    def make_exclusive(self) -> None:
        """Call before listening: a listener never shares its address, whatever REUSEADDR says."""
        _check(self, reuse=False)
        self._reuse = False

    def release(self) -> None:
        """Give the address up. A second call does nothing."""
        holders = self._holders.get(self.address.port, [])
        if self in holders:
            holders.remove(self)
            if not holders:
                del self._holders[self.address.port]


class PortTable:
    """The ports that this process's ids hold on one transport, by port space."""

    def __init__(self) -> None:
        self._spaces: dict[int, dict[int, list[PortLease]]] = {}

    def reserve(self, owner: IdOwner, address: Address) -> PortLease:
        """Hold the address, with a free port in place of 0, or raise Linux's errno."""
        holders = self._spaces.setdefault(owner.port_space, {})
        if not address.port:
            address = address.with_port(_free_port(holders))
        one_family = address.family != socket.AF_INET6 or owner.options.get(Option.AFONLY, False)
        lease = PortLease(address, holders, owner.options.get(Option.REUSEADDR, False), one_family)
        _check(lease, lease._reuse)
        holders.setdefault(address.port, []).append(lease)
        return lease


def _free_port(holders: dict[int, list[PortLease]]) -> int:
    start = random.SystemRandom().randrange(len(_EPHEMERAL))
    for step in range(len(_EPHEMERAL)):
        if (port := _EPHEMERAL[(start + step) % len(_EPHEMERAL)]) not in holders:
            return port
    raise RdmaOSError("every ephemeral port is in use", errno.EADDRNOTAVAIL)


def _check(lease: PortLease, reuse: bool) -> None:
    ours = lease.address
    for other in lease._holders.get(ours.port, ()):
        theirs = other.address
        if other is lease or (reuse and other._reuse):
            continue
        if lease._one_family and other._one_family and ours.family != theirs.family:
            continue
        if ours.is_wildcard or theirs.is_wildcard:
            raise RdmaOSError(f"{ours} overlaps {theirs}, which is in use", errno.EADDRNOTAVAIL)
        if ours.host == theirs.host:
            raise RdmaOSError(f"{ours} is in use", errno.EADDRINUSE)
