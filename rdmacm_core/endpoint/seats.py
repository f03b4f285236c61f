"""Where an attempt's rail goes: into a new connection, or into one that it joins."""

from typing import NamedTuple

from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.transport.contract import BackendSpec
from rdmacm_core.transport.registry import registry

ADAPTER, SAME_HOST, SOFT = range(3)


def rank_of(backend: BackendSpec) -> int:
    """Lower is better."""
    return ADAPTER if backend.name == "kernel" else SAME_HOST if backend.same_host else SOFT


class Seat(NamedTuple):
    config: EndpointConfig
    domain: Domain | None = None
    joins: Association | None = None
    number: int = 0
    """That of the rail that joins."""

    def take(self, cm_id: CmId, *, initiator: bool) -> tuple[Association, Rail]:
        config = self.config
        association = self.joins or Association(config, self.domain)
        if config.rails == 1 and not config.reconnect:
            return association, association.add_rail(cm_id, initiator=initiator)
        backends = registry.plugin(cm_id.transport or "").backends
        rank = next(rank_of(spec) for spec in backends if spec.name == cm_id.backend)
        rail = association.add_rail(cm_id, initiator=initiator, number=self.number, rank=rank)
        ends = [cm_id.local_address, cm_id.peer_address]
        client, listener = ends if initiator else reversed(ends)
        if client and listener and client.is_loopback:  # There a client may have any address.
            rail.path = cm_id.transport, listener.host
        return association, rail
