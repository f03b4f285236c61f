"""The warning that a connection runs on a soft backend while this host has an active adapter."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.fabrics import fabrics_for, local_nics
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.transport.nics import Nic
from rdmacm_core.transport.registry import Fabric
from rdmacm_core.transport.topology import sysfs_root

log = logging.getLogger("rdmacm.endpoint")

LOOK_INTERVAL = 10.0
"""Seconds before a host whose adapters were all down is looked at again."""

WhyIdle = Callable[[Sequence[Nic]], str]
"""Says why an adapter, given as its addresses, was not used."""

_next_look: dict[object, float] = {}


def warn_of_idle_adapters(config: EndpointConfig, rail: Rail, why_idle: WhyIdle) -> None:
    """It warns once. Adapters that the config rules out, or ranks lower, are not idle."""
    if rail.backend != "soft" or config.device:
        return
    passed_over = []
    for fabric in fabrics_for(config):
        if (fabric.plugin.name, fabric.spec.name) == (rail.transport, rail.backend):
            if fabric.spec.same_host:
                return
            break
        if fabric.spec.name == "kernel" and not fabric.transport.why_absent():
            passed_over.append(fabric)
    if not passed_over:
        return
    key, now = (sysfs_root(), *map(str, passed_over)), time.monotonic()
    if now < _next_look.get(key, 0):
        return
    causes = []
    with suppress(OSError):  # A process that is out of descriptors still has its connection.
        causes = [cause for fabric in passed_over for cause in _causes(config, fabric, why_idle)]
    _next_look[key] = math.inf if causes else now + LOOK_INTERVAL
    if causes:
        log.warning("%s leaves this host's adapters idle: %s", rail, "; ".join(causes))


def _causes(config: EndpointConfig, fabric: Fabric, why_idle: WhyIdle) -> Iterator[str]:
    settings = getattr(config, fabric.plugin.name)
    if not (devices := fabric.transport.devices(settings)):  # There are some, but none opens.
        findings = fabric.transport.diagnose(settings)
        yield from (finding.message for finding in findings if finding.level == "problem")
    adapters = local_nics(config, "kernel")
    for device in devices:
        if any(port.active for port in device.ports):
            nics = [nic for nic in adapters if nic.device == device.name]
            why = why_idle(nics) if nics else "it has no address that the settings allow"
            yield f"{device.name}: {why}"
