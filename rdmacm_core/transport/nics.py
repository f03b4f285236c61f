"""This host's NICs, and which of them goes with which of a peer's.

Every host lists its NICs in the order of their PCI addresses, which is their rank. Nodes that are
built alike have NICs of one rank on one switch, so those are paired where subnets do not decide.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rdmacm_core.address import Address
from rdmacm_core.errors import RdmaOSError
from rdmacm_core.transport import topology
from rdmacm_core.transport.interfaces import prefix_lengths, route_source
from rdmacm_core.transport.registry import Fabric
from rdmacm_core.transport.reports import DeviceInfo, PortInfo
from rdmacm_core.transport.topology import Place

Route = Callable[[Address], Address]
"""Gives the local address that leads to a peer's, or raises `RdmaOSError`."""

_ANYWHERE = Place()


class Nic(NamedTuple):
    """One address of an active port, on one fabric."""

    address: Address
    """Its `transport` is set."""
    prefix_length: int
    """That of its subnet. All of a transport's addresses that are not IP count as one subnet."""
    backend: str
    device: str
    port: int
    place: Place = _ANYWHERE
    rate: float | None = None
    """In Gb/s."""

    def shares_subnet_with(self, other: Address) -> bool:
        ours = self.address
        if (ours.opaque, ours.family) != (other.opaque, other.family):
            return False
        differing = int.from_bytes(ours.packed) ^ int.from_bytes(other.packed)
        return differing.bit_length() <= 8 * len(ours.packed) - self.prefix_length


class Pair(NamedTuple):
    local: Nic
    remote: Address


def place_and_rate(backend: str, device: DeviceInfo, port: PortInfo) -> tuple[Place, float | None]:
    """An adapter's own, or those of the interface that a soft backend, rxe or siw runs on."""
    place, rate = _ANYWHERE, None
    if backend == "kernel":
        place = topology.adapter_place(device.name)
        rate = topology.adapter_rate(device.name, port.number)
    if port.interface and not place.pci_path:
        place = topology.interface_place(port.interface)
        rate = topology.interface_rate(port.interface) or rate
    return place, rate


def nics_of(fabric: Fabric, settings: Any) -> list[Nic]:
    """In the order of their rank. Link-local addresses are left out: a peer has other zones."""
    if fabric.transport.why_absent():
        return []
    allowed, prefixes = set(fabric.transport.local_addresses(settings)), prefix_lengths()
    backend, found = fabric.spec.name, []
    for device in fabric.transport.devices(settings):
        for port in device.ports:
            where = device.name, port.number, *place_and_rate(backend, device, port)
            for address in filter(None, [*port.addresses, port.native_address]):
                if port.active and address in allowed and not address.is_link_local:
                    # No interface has a soft subnet's addresses, so theirs is the usual length.
                    prefix = prefixes.get(address, {4: 24, 16: 64, 0: 0}[len(address.packed)])
                    found.append(Nic(address.on(fabric.plugin.name), prefix, backend, *where))
    return sorted(found, key=_rank)


def pair_nics(
    ours: Sequence[Nic],
    theirs: Sequence[Address],
    near: Place = _ANYWHERE,
    route: Route = route_source,
) -> list[Pair]:
    """The paths from our NICs to a peer's addresses, best first, without those that none reaches.

    Both lists are in the order of rank, and `ours` also in that of its fabrics, which is kept.
    Within a fabric, pairs that share no NIC with an earlier one come first, and of those the
    nearest to `near`. An address whose `transport` is set is for that one alone.
    """
    fabrics: dict[tuple[str | None, str], list[Nic]] = {}
    for nic in ours:
        fabrics.setdefault((nic.address.transport, nic.backend), []).append(nic)
    pairs: list[Pair] = []
    for (transport, _), nics in fabrics.items():
        remotes = [each.on(transport) for each in theirs if each.transport in (None, transport)]
        pairs += _spread(list(_match(nics, list(dict.fromkeys(remotes)), route)), near)
    return pairs


def _match(nics: list[Nic], remotes: list[Address], route: Route) -> Iterator[Pair]:
    subnets: dict[tuple[Nic, ...], list[Address]] = {}
    for remote in remotes:
        neighbours = tuple(nic for nic in nics if nic.shares_subnet_with(remote))
        subnets.setdefault(neighbours, []).append(remote)
    elsewhere = subnets.pop((), [])
    for neighbours, addresses in subnets.items():
        yield from _by_rank(neighbours, addresses)
    idle = [nic for nic in nics if not any(nic in neighbours for neighbours in subnets)]
    for family in dict.fromkeys(remote.family for remote in elsewhere if not remote.opaque):
        routed = list(_routed(nics, [it for it in elsewhere if it.family == family], route))
        adapters = [it for it in idle if it.backend == "kernel" and it.address.family == family]
        # In a routed fabric the main table names one adapter for all, and each has its own rule.
        if len({pair.local for pair in routed}) < min(len(routed), len(adapters)):
            yield from _by_rank(adapters, [pair.remote for pair in routed])
        else:
            yield from routed


def _by_rank(nics: Sequence[Nic], remotes: Sequence[Address]) -> Iterator[Pair]:
    for rank in range(max(len(nics), len(remotes))):
        yield Pair(nics[rank % len(nics)], remotes[rank % len(remotes)])


def _routed(nics: list[Nic], remotes: list[Address], route: Route) -> Iterator[Pair]:
    for remote in remotes:
        with suppress(RdmaOSError):
            source = route(remote)
            yield from (Pair(nic, remote) for nic in nics if nic.address == source)


def _spread(pairs: list[Pair], near: Place) -> Iterator[Pair]:
    uses = Counter[object]()

    def cost(pair: Pair) -> tuple[int, bool, int, float]:
        nic = pair.local
        shared = max(uses[nic.device, nic.port], uses[pair.remote])
        # An IP address before the same port's GID, since it also works through a router.
        return shared, nic.address.opaque, topology.distance(nic.place, near), -(nic.rate or 0)

    while pairs:
        best = min(pairs, key=cost)
        pairs.remove(best)
        uses.update([(best.local.device, best.local.port), best.remote])
        yield best


def _rank(nic: Nic) -> tuple[object, ...]:
    # mlx5_10 comes after mlx5_9.
    name = re.sub(r"\d+", lambda number: number[0].zfill(8), nic.device)
    return nic.place.pci_address or "~", name, nic.port
