"""Which fabrics an endpoint's settings stand for."""

from collections.abc import Sequence

from rdmacm_core.address import AddressLike
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.transport.registry import Fabric, registry

Target = AddressLike | EndpointConfig | None


def fabrics_for(config: EndpointConfig) -> list[Fabric]:
    """In the order in which to try them. Raises `ConfigError` if a named transport has none."""
    for name in config.transports or ():
        registry.select([name], config.backend)
    return registry.select(config.transports, config.backend)


def backends_by_transport(fabrics: Sequence[Fabric]) -> dict[str, str | None]:
    """Each transport's backend, or None where an id is to choose between its two."""
    backends: dict[str, str | None] = {}
    for fabric in fabrics:
        name = fabric.plugin.name
        backends[name] = None if name in backends else fabric.spec.name
    return backends


def new_id(
    channel: DirectChannel, config: EndpointConfig, transport: str, backend: str | None
) -> CmId:
    device, settings = config.device, config.settings
    return CmId(channel, transports=transport, backend=backend, device=device, settings=settings)
