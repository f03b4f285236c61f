"""Who is at an address. The host's own addresses are shared, so there the port decides."""

import errno
import socket
from typing import NamedTuple

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import Address, NotMine, interface_addresses
from rdmacm_ib.addresses import gid_address, gid_of
from rdmacm_ib.soft.directory import Claim, Member, guid_of
from rdmacm_ib.soft.node import Node, address_key
from rdmacm_ib.subnet import FULL_MEMBER

ANY_GID = gid_address(bytes(16)).host
_WILDCARDS = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}


class Target(NamedTuple):
    member: Member
    port: int | None
    """The port that the address names, if it names one."""
    pkeys: list[int]
    """Those of the listener, or with no listener those of the adapter."""


def is_host_address(address: Address) -> bool:
    if address.is_loopback:
        return True
    ours = (each for addresses in interface_addresses().values() for each in addresses)
    return any(each.packed == address.packed for each in ours)


def locate(node: Node, destination: Address, service_id: int, own_pkeys: list[int]) -> Target:
    """Find the adapter that a destination leads to, as ARP over IPoIB would, or raise NotMine."""
    node.check_readable()
    directory, gid = node.directory, gid_of(destination)
    guid: int | None = None
    if gid:
        guid = guid_of(gid)
    elif destination.host in node.addresses:
        guid = node.member.guid
    elif owners := directory.claims(address_key(destination.host)):
        guid = owners[0].guid
    elif not is_host_address(destination):
        raise _absent(node, destination)
    hosts = [destination.host]
    hosts += [ANY_GID, *_WILDCARDS.values()] if gid else [_WILDCARDS[destination.family]]
    claims = directory.claims(f"{service_id:x}")
    claim = next((c for c in claims if c.host in hosts and guid in (None, c.guid)), None)
    if claim is None and guid is None:
        # Nobody listens, and our own CM can say so as well as any.
        return Target(node.member, None, [key | FULL_MEMBER for key in own_pkeys])
    guid = claim.guid if claim else guid
    member = node.look_up(guid or 0)
    if member is None or (gid and not member.port_of(gid)):
        raise _absent(node, destination)
    return Target(member, member.port_of(gid) if gid else None, (claim or member).pkeys)


def publish(node: Node, service_id: int, claims: list[Claim]) -> None:
    """Enter what a bound id holds, unless another adapter holds it already."""
    directory, key = node.directory, f"{service_id:x}"
    with directory.locked():
        listed = directory.claims(key)
        for other in listed:
            for claim in claims:
                if other.guid != claim.guid and (code := _clash(node, claim.host, other.host)):
                    holder = directory.member(other.guid)
                    raise RdmaOSError(
                        f"{Address(other.host, service_id & 0xFFFF)} is in use on the soft subnet"
                        + (f", by process {holder.pid}" if holder else ""),
                        code,
                    )
        directory.set_claims(key, listed + claims)


def withdraw(node: Node, service_id: int, claims: list[Claim]) -> None:
    directory, key = node.directory, f"{service_id:x}"

    def remove() -> None:
        listed = directory.claims(key)
        for claim in claims:
            if claim in listed:
                listed.remove(claim)
        directory.set_claims(key, listed)

    directory.when_free(remove)


def _clash(node: Node, ours: str, theirs: str) -> int:
    """Linux's errno if two adapters cannot both have these hosts on one port, else 0."""
    first, second = Address(ours), Address(theirs)
    if first.family == socket.AF_UNSPEC or first.family != second.family:
        return 0
    if ours in node.addresses or node.directory.claims(address_key(theirs)):
        return 0
    if first.is_wildcard or second.is_wildcard:
        return errno.EADDRINUSE if ours == theirs else errno.EADDRNOTAVAIL
    return errno.EADDRINUSE if first.packed == second.packed else 0


def _absent(node: Node, destination: Address) -> NotMine:
    return NotMine(
        f"no running adapter of subnet {node.subnet.name!r} has {destination.host}; "
        "soft InfiniBand reaches only your own processes on this machine",
        errno.EHOSTUNREACH,
    )
