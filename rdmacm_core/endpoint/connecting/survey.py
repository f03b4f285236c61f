"""The paths that a connection's rails could take, by all that its client knows of the two hosts."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from rdmacm_core.address import Address, is_name, look_up
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.connecting.paths import (
    Path,
    is_this_host,
    paths_to,
    read_suggestions,
    why_pinned,
)
from rdmacm_core.endpoint.connecting.schedule import Slot
from rdmacm_core.endpoint.fabrics import fabrics_for, local_nics
from rdmacm_core.endpoint.seats import rank_of
from rdmacm_core.endpoint.suggestions import MAX_SUGGESTIONS, Suggestion
from rdmacm_core.errors import RdmaError
from rdmacm_core.runtime.service import service
from rdmacm_core.transport.nics import Nic


class Survey:
    """`on_news` is called, with the service lock, when it has learnt of another address."""

    def __init__(
        self, config: EndpointConfig, first: Path, local: Address, on_news: Callable[[], object]
    ) -> None:
        """`local` is where the first rail has set out."""
        self._config, self._peer, self._on_news = config, first.address, on_news
        self._given = [address for address in config.addresses if not is_name(address)]
        self._suggested: list[Suggestion] = []
        self._last_list = b""
        nics = [
            it for it in local_nics(config, first.fabric.spec.name) if it.address.host == local.host
        ]
        self.first = _slot(first, None if local.is_loopback else next(iter(nics), None))
        for name in filter(is_name, config.addresses):
            service.run_blocking(partial(look_up, name), partial(self._on_lookup, name))

    @property
    def may_find_adapters(self) -> bool:
        """Whether both hosts have some."""
        fabrics = (it for it in fabrics_for(self._config) if it.spec.name == "kernel")
        theirs = any(each.backend == "kernel" for each in self._suggested)
        return theirs and not all(fabric.transport.why_absent() for fabric in fabrics)

    def learn(self, listed: bytes) -> None:
        """From a listener's list, which may have been cut short in an earlier answer."""
        config = self._config
        # A URL that names a transport pins one rail, and leaves others to be found.
        is_pinned = config.source or config.device or (config.rails == 1 and why_pinned(config))
        if listed and listed != self._last_list and not is_pinned:
            self._last_list, fresh = listed, read_suggestions(config, listed, self._peer)
            # The longer list has the truer order of ranks.
            lists = sorted([fresh, self._suggested], key=len, reverse=True)
            merged = {(it, it.address.transport): it for each in lists for it in each}
            self._suggested = list(merged.values())[:MAX_SUGGESTIONS]
            self._on_news()

    def update(self, old: Sequence[Slot[Path]]) -> list[Slot[Path]]:
        """A slot for each path that there is now, best first, and for those that have been used."""
        known = {_identity(slot): slot for slot in old}
        slots: dict[Hashable, Slot[Path]] = {}
        for path in self._paths():
            slot = _slot(path, path.nic)
            slot.is_suggested = path.address not in self._given
            if path.nic or not any(it.path[:2] == path[:2] and it.local for it in old):
                slots.setdefault(_identity(slot), known.get(_identity(slot), slot))
        used = {key: slot for key, slot in known.items() if slot.has_worked or not slot.is_free}
        return list((slots | used).values())

    def _paths(self) -> list[Path]:
        config = self._config
        paired = paths_to(config, [*(each.address for each in self._suggested), *self._given])
        paths = [*paired, *self._by_route(paired)]
        # An address belongs to one backend of a transport.
        claimed = {(it.fabric.plugin.name, it.address) for it in paths if it.is_adapter}
        is_near = is_this_host(config, self._peer)
        paths = [
            it._replace(nic=None) if config.source or it.address.is_loopback else it
            for it in paths
            if (it.is_adapter or (it.fabric.plugin.name, it.address) not in claimed)
            and (is_near or not it.fabric.spec.same_host or it.fabric is self.first.path.fabric)
        ]
        if len(config.addresses) > 1:  # Whoever lists addresses means those.
            paths.sort(key=lambda path: path.address not in self._given)
        return paths

    def _by_route(self, paired: Sequence[Path]) -> Iterator[Path]:
        """A soft backend may reach what none of its NICs seems to, now or later."""
        known = {path[:2] for path in paired}
        for address in self._given:
            for fabric in fabrics_for(self._config):
                path = Path(fabric, address)
                fits = address.transport in (None, fabric.plugin.name) and not path.is_adapter
                if fits and path[:2] not in known and not fabric.transport.why_absent():
                    yield path

    def _on_lookup(self, name: Address, found: Future[list[Address]]) -> None:
        with suppress(RdmaError):  # Then it gives no path.
            self._given += [address.on(name.transport) for address in found.result()]
            self._on_news()


def _slot(path: Path, nic: Nic | None) -> Slot[Path]:
    names: set[Hashable] = {nic.address.host} if nic else set()
    if nic and path.is_adapter:  # A port has a GID beside its IP addresses.
        names.add((nic.device, nic.port))
    return Slot(path, rank_of(path.fabric.spec), frozenset(names), path.address.host)


def _identity(slot: Slot[Path]) -> Hashable:
    return slot.path.fabric, slot.path.address, slot.local
