"""Which fabrics an endpoint's settings stand for."""

import functools
import time

from rdmacm_core.address import AddressLike, is_name
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.transport.nics import Nic, nics_of
from rdmacm_core.transport.registry import DEFAULT_ORDER, Fabric, registry, split_entry
from rdmacm_core.transport.settings import TransportSettings
from rdmacm_core.transport.topology import sysfs_root

NICS_FRESH = 1.0
"""Seconds for which a list of NICs is reused. Making one reads hundreds of files."""

Target = AddressLike | EndpointConfig | None


def fabrics_for(config: EndpointConfig) -> list[Fabric]:
    """In the order in which to try them. Raises `ConfigError` if a named transport has none."""
    entries, backend = config.transports, config.backend
    if entries and len(entries) > 1:
        for entry in entries:
            registry.select([entry], backend, shortcuts=True)
    return registry.select(entries, backend, shortcuts=True)


def named_transports(config: EndpointConfig) -> set[str]:
    """Those that the user asked for by name, which are never passed over in silence."""
    return {split_entry(entry)[0] for entry in config.transports or ()} - {DEFAULT_ORDER}


def is_shortcut(config: EndpointConfig, fabric: Fabric) -> bool:
    """Whether it reaches only this host, and is there only by the default order."""
    return fabric.spec.same_host and fabric.plugin.name not in named_transports(config)


def local_nics(config: EndpointConfig, backend: str | None = None) -> list[Nic]:
    """The active NICs that the config allows, by fabric and then by rank, as they were lately."""
    source = config.source_address
    is_pinned = source and not source.is_wildcard and not is_name(source)
    return [
        nic
        for fabric in fabrics_for(config)
        if backend in (None, fabric.spec.name) and not fabric.transport.why_absent()
        for nic in _recent_nics(fabric, getattr(config, fabric.plugin.name), _moment())
        if config.device in (None, nic.device)
        and not (is_pinned and source and source.host != nic.address.host)
    ]


def _moment() -> object:
    return sysfs_root(), time.monotonic() // NICS_FRESH


@functools.lru_cache(maxsize=32)
def _recent_nics(fabric: Fabric, settings: TransportSettings, moment: object) -> list[Nic]:
    try:
        return nics_of(fabric, settings)
    except OSError:  # Being out of descriptors for a moment must not cost a connection.
        return []


def new_id(
    channel: DirectChannel, config: EndpointConfig, transport: str, backend: str | None
) -> CmId:
    device, settings = config.device, config.settings
    return CmId(channel, transports=transport, backend=backend, device=device, settings=settings)
