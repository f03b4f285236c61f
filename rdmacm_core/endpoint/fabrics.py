"""Which fabrics an endpoint's settings stand for."""

from rdmacm_core.cm.dispatch import Choice
from rdmacm_core.config import EndpointConfig
from rdmacm_core.events import PortSpace
from rdmacm_core.transport.registry import Fabric, registry


def choices_for(config: EndpointConfig) -> dict[str, Choice]:
    """One choice for each transport, in order, among that transport's backends."""
    by_name: dict[str, list[Fabric]] = {}
    for fabric in registry.select(config.transports, config.backend):
        by_name.setdefault(fabric.plugin.name, []).append(fabric)
    for name in config.transports or ():
        if name not in by_name:
            registry.select([name], config.backend)  # This raises the reason.
    named, settings = config.transports is not None, config.settings
    return {
        name: Choice(fabrics, named, PortSpace.TCP, config.device, settings)
        for name, fabrics in by_name.items()
    }


def readable(text: bytes) -> str:
    """A peer's words, quoted so that they stay text in a log or a terminal."""
    return repr(text.decode(errors="replace"))
