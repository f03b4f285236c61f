"""The soft iWARP backend: one device that stands for every IP interface."""

from collections.abc import Sequence
from typing import Any

from rdmacm_core.soft import MAX_SGE
from rdmacm_core.transport import (
    Capabilities,
    DeviceInfo,
    Finding,
    IdOwner,
    PortInfo,
    PortTable,
    Transport,
    TransportId,
    interface_addresses,
)
from rdmacm_iwarp.soft import port_mapper
from rdmacm_iwarp.soft.engine import IwarpDevice
from rdmacm_iwarp.soft.id import IwarpId
from rdmacm_iwarp.soft.startup import MAX_READ_DEPTH

# MPA allows 508 beside IRD and ORD, but more than this breaks Linux's handshake.
_PRIVATE_DATA = 251


class SoftIwarp(Transport):
    """iWARP over ordinary TCP sockets, with no device."""

    binds_wildcard = True
    capabilities = Capabilities(
        read=True,
        write=True,
        shared_receive_queues=True,
        send_with_invalidate=True,
        memory_windows=True,
        solicited_events=True,
        async_events=True,
        external_qp=True,
        ipv6=True,
        active_sends_first=True,
        autonomous=True,
        movable_regions=True,
        max_connect_data=_PRIVATE_DATA,
        max_accept_data=_PRIVATE_DATA,
        max_reject_data=_PRIVATE_DATA,
        max_read_depth=MAX_READ_DEPTH,
        max_sge=MAX_SGE,
        max_read_sge=MAX_SGE,
        max_transfer_size=1 << 31,
    )

    def __init__(self) -> None:
        self._device = IwarpDevice("soft-iwarp", self.capabilities)
        self._ports = PortTable()

    def create_id(self, owner: IdOwner) -> TransportId:
        return IwarpId(owner, self._device, self._ports)

    def devices(self, settings: Any) -> Sequence[DeviceInfo]:
        ports = [
            PortInfo(number=number, interface=name, addresses=addresses)
            for number, (name, addresses) in enumerate(interface_addresses().items(), 1)
        ]
        return [DeviceInfo(name=self._device.name, capabilities=self.capabilities, ports=ports)]

    def diagnose(self, settings: Any) -> Sequence[Finding]:
        if interface_addresses():
            return [
                Finding("ok", "interfaces", "it needs only a TCP socket"),
                port_mapper.diagnose(settings.port_mapper),
            ]
        remedy = "bring one up: ip link set lo up"
        return [Finding("problem", "interfaces", "no interface has an IP address", remedy)]
