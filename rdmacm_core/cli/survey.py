"""Every backend of every plugin, for the commands that describe this host."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rdmacm_core.config import EndpointConfig
from rdmacm_core.errors import ConfigError
from rdmacm_core.kernel import KernelTransport, sysfs
from rdmacm_core.kernel.diagnosis import why_unclaimed
from rdmacm_core.transport import DeviceInfo, TransportSettings
from rdmacm_core.transport.registry import Fabric, registry


@dataclass(frozen=True)
class Surveyed:
    fabric: Fabric
    settings: TransportSettings
    devices: list[DeviceInfo]
    error: str = ""
    """Why its devices could not be listed."""


def survey(config: EndpointConfig) -> list[Surveyed]:
    """Those that fail to load are left out, and are in `registry.failures`."""
    # The caller reports those failures, so the log need not.
    log = logging.getLogger("rdmacm.plugins")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        return [_look_at(fabric, config) for fabric in _fabrics()]
    finally:
        log.setLevel(level)


def unclaimed(found: Sequence[Surveyed]) -> dict[str, str]:
    """The RDMA devices that Linux has and no transport drives, each with the reason."""
    drivers = [it.fabric.transport for it in found]
    return {
        port.device: why_unclaimed(port)
        for port in sysfs.ports(fresh=True)
        if not any(isinstance(it, KernelTransport) and it.claims(port) for it in drivers)
    }


def _fabrics() -> Iterator[Fabric]:
    for plugin in registry.plugins():
        try:
            yield from registry.select([plugin.name])
        except ConfigError:
            continue


def _look_at(fabric: Fabric, config: EndpointConfig) -> Surveyed:
    settings = config.settings.get(fabric.plugin.name) or TransportSettings()
    try:
        settings = getattr(config, fabric.plugin.name)
        return Surveyed(fabric, settings, list(fabric.transport.devices(settings)))
    except Exception as error:  # One faulty plugin must not hide the others.
        return Surveyed(fabric, settings, [], f"{type(error).__name__}: {error}")
