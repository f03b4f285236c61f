"""What there is: the devices, and the live ids, as Linux's `rdma resource show cm_id` has them."""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

from rdmacm_core.address import Address
from rdmacm_core.cm.choice import Choice, SettingsByName
from rdmacm_core.cm.id import live_ids
from rdmacm_core.cm.states import State
from rdmacm_core.events import PortSpace
from rdmacm_core.runtime.service import service
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.reports import DeviceInfo


def get_devices(
    transports: str | Sequence[str] | None = None,
    backend: str | None = None,
    settings: SettingsByName | None = None,
) -> list[DeviceInfo]:
    """Describe the usable devices, hardware first, and claim none of them: `rdma_get_devices`.

    The arguments narrow the list as they narrow a `CmId`'s choice, except that by default every
    installed transport is asked. Raises `ConfigError` for an unknown transport or backend.
    """
    names = [transports] if isinstance(transports, str) else transports
    fabrics = registry.select(names or [plugin.name for plugin in registry.plugins()], backend)
    choice = Choice(fabrics, True, PortSpace.TCP, None, settings)
    return [
        dataclasses.replace(device, transport=fabric.plugin.name, backend=fabric.spec.name)
        for fabric in sorted(fabrics, key=lambda fabric: fabric.spec.name != "kernel")
        for device in fabric.transport.devices(choice.settings_for(fabric))
    ]


class Resource(NamedTuple):
    """One row of `resources()`. What an id does not have yet is None.

    `state`, `port_space`, `transport`, `backend`, `local_address` and `peer_address` are the id's
    own. `device` is the name of its device, and `qp_num` the number of its QP.
    """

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
        for number, cm_id in live_ids():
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
