"""Why a listener's connection does not use an adapter of its host."""

import math
import time
from collections.abc import Iterable, Sequence
from functools import partial

from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.fabrics import NICS_FRESH, fabrics_for
from rdmacm_core.endpoint.greeting import PATHS, Greeting
from rdmacm_core.endpoint.idle_adapters import warn_of_idle_adapters
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.suggestions import listening_on
from rdmacm_core.transport.nics import Nic


class IdleWatch:
    """Warns for one listener. On a host with no adapter it looks only now and then."""

    def __init__(self, config: EndpointConfig) -> None:
        self._config = config
        self._no_adapter_until = -math.inf

    def on_connection(self, rail: Rail, request: Greeting | None, roots: Iterable[CmId]) -> None:
        if (now := time.monotonic()) < self._no_adapter_until:
            return
        kernels = [it for it in fabrics_for(self._config) if it.spec.name == "kernel"]
        if all(fabric.transport.why_absent() for fabric in kernels):
            self._no_adapter_until = now + NICS_FRESH
        else:
            warn_of_idle_adapters(self._config, rail, partial(_why_idle, request, roots))


def _why_idle(request: Greeting | None, roots: Iterable[CmId], nics: Sequence[Nic]) -> str:
    if not any(any(listening_on(nic, roots)) for nic in nics):
        return "the listener's addresses do not include it"
    if not request or not request.features & PATHS:
        return "the client has no adapter, or has pinned its path"
    return "the client did not come by it, and its log says why"
