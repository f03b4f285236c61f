"""Why a listener's connection does not use an adapter of its host."""

from collections.abc import Iterable, Sequence

from rdmacm_core.cm.id import CmId
from rdmacm_core.endpoint.greeting import PATHS, Greeting
from rdmacm_core.endpoint.suggestions import listening_on
from rdmacm_core.transport.nics import Nic


def why_listener_left_idle(
    request: Greeting | None, roots: Iterable[CmId], nics: Sequence[Nic]
) -> str:
    if not any(any(listening_on(nic, roots)) for nic in nics):
        return "the listener's addresses do not include it"
    if not request or not request.features & PATHS:
        return "the client has no adapter, or has pinned its path"
    return "the client did not come by it, and its log says why"
