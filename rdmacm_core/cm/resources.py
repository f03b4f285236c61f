"""The list of live ids, after Linux's restrack (`rdma resource show cm_id`)."""

import os
from typing import NamedTuple

from rdmacm_core.address import Address
from rdmacm_core.cm.id import live_ids
from rdmacm_core.cm.states import State
from rdmacm_core.events import PortSpace
from rdmacm_core.runtime.service import service


class Resource(NamedTuple):
    number: int
    """Unique among this process's ids."""
    state: State
    port_space: PortSpace
    transport: str | None
    backend: str | None
    device: str | None
    local_address: Address | None
    peer_address: Address | None
    qp_num: int | None
    owner: int
    """The process id."""


def resources() -> list[Resource]:
    """This process's live ids, oldest first. A wildcard is listed once for each device."""
    rows: dict[Resource, None] = {}
    with service.lock:
        for number, cm_id in sorted(live_ids.items()):
            if cm_id._generation != service.generation:
                continue
            for on in cm_id.attachments or (None,):
                row = Resource(
                    number,
                    cm_id.state,
                    cm_id.port_space,
                    on.transport if on else None,
                    on.backend if on else None,
                    on.device.name if on and on.device else None,
                    cm_id.local_address,
                    cm_id.peer_address,
                    cm_id.qp.qp_num if cm_id.qp else None,
                    os.getpid(),
                )
                rows[row] = None
    return list(rows)
