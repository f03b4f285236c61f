"""Which fabric an address would get, and why not the others. No connection is made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rdmacm_core import Address, ConfigError
from rdmacm_core.cli.options import id_for
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.connecting.paths import why_pinned
from rdmacm_core.endpoint.fabrics import fabrics_for, is_shortcut, local_nics
from rdmacm_core.transport.registry import Fabric

WORKING = ("chosen", "fallback", "listens")


@dataclass(frozen=True)
class Choice:
    address: str
    fabric: str
    verdict: str
    reason: str


def candidates(config: EndpointConfig) -> list[Fabric]:
    try:
        return fabrics_for(config)
    except ConfigError:
        return []


def choose(config: EndpointConfig, address: Address, installed: Sequence[Fabric]) -> list[Choice]:
    tried = [it for it in candidates(config) if address.transport in (None, it.plugin.name)]
    untried = [it for it in installed if it not in tried]
    verdicts = [
        *_try_each(config, address, tried),
        *((fabric, "passed over", why_untried(fabric, config, address)) for fabric in untried),
    ]
    return [Choice(str(address), str(fabric), *rest) for fabric, *rest in verdicts]


def why_untried(fabric: Fabric, config: EndpointConfig, address: Address | None = None) -> str:
    name = fabric.plugin.name
    if config.backend not in (None, fabric.spec.name):
        return f"the settings ask for the {config.backend} backend"
    if address and address.transport not in (None, name):
        return f"the address asks for {address.transport}"
    if config.transports:
        return f"the settings ask for {', '.join(config.transports)}"
    return f"rdma:// does not try it; name it, as in {name}://"


def _try_each(
    config: EndpointConfig, address: Address, fabrics: Sequence[Fabric]
) -> Iterator[tuple[Fabric, str, str]]:
    verdict = "listens" if address.is_wildcard else "chosen"
    for fabric in fabrics:
        try:
            reason = _probe(fabric, config, address)
        except Exception as error:  # One faulty plugin must not hide the others.
            cause = _own_words(fabric, error)
            if verdict != "chosen" or not (adapters := _adapters(fabric, config)):
                yield fabric, "passed over", cause
            elif pin := why_pinned(config):
                yield fabric, "passed over", f"{cause}; and {pin}"
            else:
                moves = f"a connection moves to {adapters} if the listener is on that fabric too"
                yield fabric, "if offered", f"{cause}; but {moves}"
            continue
        if is_shortcut(config, fabric):
            yield fabric, "shortcut", "for a listener and a client that are both on this host"
        else:
            yield fabric, verdict, reason
            verdict = "listens" if address.is_wildcard else "fallback"


def _probe(fabric: Fabric, config: EndpointConfig, address: Address) -> str:
    """Go as far as a client or a listener would, short of connecting or listening."""
    with id_for(config, transports=[fabric.plugin.name], backend=fabric.spec.name) as id:
        if address.is_wildcard:
            id.bind_addr(address)
            return "it can bind the address"
        id.resolve_addr(address, source=config.source_address)
        id.resolve_route()
        assert id.device is not None and id.local_address is not None
        return f"device {id.device.name}, from {id.local_address.host or 'this host'}"


def _adapters(fabric: Fabric, config: EndpointConfig) -> str:
    """The adapters that a listener's suggestion could lead to, though the address does not."""
    if fabric.spec.name != "kernel":
        return ""
    nics = (it for it in local_nics(config, "kernel") if it.address.transport == fabric.plugin.name)
    return ", ".join(dict.fromkeys(nic.device for nic in nics))


def _own_words(fabric: Fabric, error: Exception) -> str:
    """The backend's reason, without the core's "no fabric serves ..." around it."""
    _, found, reason = str(error).partition(f"({fabric}: ")
    return reason.removesuffix(")") if found else str(error)
