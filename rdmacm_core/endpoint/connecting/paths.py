"""A client's paths: those that a listener's suggestions give it, and those that failed lately."""

import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from rdmacm_core.address import Address
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.fabrics import fabrics_for, local_nics
from rdmacm_core.endpoint.suggestions import Suggestion, decode_suggestions, outranks
from rdmacm_core.transport.nics import Nic, pair_nics
from rdmacm_core.transport.registry import Fabric
from rdmacm_core.transport.topology import Place, gpu_place, process_place
from rdmacm_core.verbs.cuda import latest_gpu_address

MAX_FOLLOWED, MAX_FOLLOWED_ON_A_FABRIC = 6, 3

SETBACK_TIME = 60.0
MAX_SETBACKS = 4096
PEERS_OF_A_DEAD_ADAPTER = 3
"""An adapter that stays silent to this many peers in a row is not waited for with any."""


class Path(NamedTuple):
    fabric: Fabric
    address: Address
    nic: Nic | None = None
    """Where it sets out. With none, the `source` setting or the route decides."""

    @property
    def is_adapter(self) -> bool:
        return self.fabric.spec.name == "kernel"


def why_pinned(config: EndpointConfig) -> str:
    """What keeps a client from moving to a path that is suggested, if anything does."""
    if config.framing == "raw":
        return "raw framing has no way to learn of other paths"
    if config.source or config.device:
        return f"the setting {'source' if config.source else 'device'} pins the path"
    if all(address.transport for address in config.addresses):
        return "the URL names a transport, which pins the path"
    return ""


def read_suggestions(config: EndpointConfig, data: bytes, peer: Address) -> list[Suggestion]:
    """A list from `peer`, less what the config rules out and what would lead back to this host."""
    fabrics = fabrics_for(config)
    suggestions = decode_suggestions(data, {fabric.plugin.name for fabric in fabrics})
    if is_this_host(config, peer):
        return suggestions
    return [each for each in suggestions if not is_this_host(config, each.address)]


def is_this_host(config: EndpointConfig, address: Address) -> bool:
    return address.is_loopback or any(it.address.host == address.host for it in local_nics(config))


def paths_to(
    config: EndpointConfig, addresses: Sequence[Address], backend: str | None = None
) -> list[Path]:
    """From our NICs to those of the addresses that they reach, best first."""
    fabrics = {str(fabric): fabric for fabric in fabrics_for(config)}
    return [
        Path(fabrics[f"{nic.backend} {nic.address.transport}"], remote, nic)
        for nic, remote in pair_nics(local_nics(config, backend), addresses, _home())
    ]


def _home() -> Place:
    """The GPU whose memory this process has registered last, or else its NUMA node."""
    gpu = latest_gpu_address()
    return gpu_place(gpu) if gpu else process_place()


def better_paths(config: EndpointConfig, suggested: Sequence[Suggestion], used: CmId) -> list[Path]:
    """The few paths between two adapters that are worth a try in place of the one in use."""
    addresses = [each.address for each in suggested if each.backend == "kernel"]
    adapters, taken, better = local_nics(config, "kernel"), Counter[Fabric](), []
    for path in paths_to(config, addresses, "kernel"):
        assert path.nic
        if outranks(config, path.nic, used, adapters):
            taken[path.fabric] += 1
            better += [path] * (taken[path.fabric] <= MAX_FOLLOWED_ON_A_FABRIC)
    return better[:MAX_FOLLOWED]


class Setbacks:
    """The adapters' paths that have lately kept a client waiting in vain, with the service lock.

    A path is remembered with the peer on whose word it was tried, so one peer cannot spoil it for
    connections to another.
    """

    def __init__(self) -> None:
        self._paths: OrderedDict[tuple[str, Address, str], float] = OrderedDict()
        self._silent_to: dict[str, dict[str, float]] = {}
        """For each adapter, the last few peers since it has worked."""

    def note(self, device: str, address: Address, peer: str) -> None:
        until = time.monotonic() + SETBACK_TIME
        self._paths[device, address, peer] = until
        self._paths.move_to_end((device, address, peer))
        if len(self._paths) > MAX_SETBACKS:
            self._paths.popitem(last=False)
        others = [it for it in self._silent_to.get(device, {}).items() if it[0] != peer]
        self._silent_to[device] = dict([*others, (peer, until)][-PEERS_OF_A_DEAD_ADAPTER:])

    def forgive(self, device: str, address: Address, peer: str) -> None:
        self._paths.pop((device, address, peer), None)
        self._silent_to.pop(device, None)

    def has(self, device: str, address: Address, peer: str) -> bool:
        now = time.monotonic()
        peers = sum(until > now for until in self._silent_to.get(device, {}).values())
        return self._paths.get((device, address, peer), 0) > now or peers >= PEERS_OF_A_DEAD_ADAPTER


setbacks = Setbacks()
