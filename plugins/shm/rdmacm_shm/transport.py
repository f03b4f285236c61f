"""The backend: one device that stands for every address of this host."""

from collections.abc import Sequence
from typing import Any

from rdmacm_core.soft import MAX_SGE, SoftDevice, tracing
from rdmacm_core.transport import (
    Capabilities,
    DeviceInfo,
    Finding,
    IdOwner,
    PortTable,
    Transport,
    TransportId,
)
from rdmacm_shm.engine import MAX_READ_DEPTH, check_host
from rdmacm_shm.greeting import MAX_PRIVATE_DATA
from rdmacm_shm.id import ShmId


class SharedMemory(Transport):
    binds_wildcard = True
    capabilities = Capabilities(
        read=True,
        write=True,
        shared_receive_queues=True,
        async_events=True,
        ipv6=True,
        autonomous=True,
        movable_regions=True,
        max_connect_data=MAX_PRIVATE_DATA,
        max_accept_data=MAX_PRIVATE_DATA,
        max_reject_data=MAX_PRIVATE_DATA,
        max_read_depth=MAX_READ_DEPTH,
        max_sge=MAX_SGE,
        max_read_sge=MAX_SGE,
        max_transfer_size=1 << 31,
    )

    def __init__(self) -> None:
        self._device = SoftDevice("shm", self.capabilities)
        self._ports = PortTable()

    def create_id(self, owner: IdOwner) -> TransportId:
        return ShmId(owner, self._device, self._ports)

    def devices(self, settings: Any) -> Sequence[DeviceInfo]:
        return [DeviceInfo(name=self._device.name, capabilities=self.capabilities)]

    def why_absent(self) -> str:
        return "RDMACM_TRACE is set, and shared memory has no packets" if tracing() else ""

    def diagnose(self, settings: Any) -> Sequence[Finding]:
        try:
            check_host(self._device)
        except OSError as error:
            return [Finding("problem", "rings", str(error), "allow memfd_create, and mount /proc")]
        return [Finding("ok", "rings", "it reaches the processes of this host alone")]
