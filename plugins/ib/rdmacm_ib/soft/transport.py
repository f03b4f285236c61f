"""The soft backend as the core sees it."""

from collections.abc import Sequence

from rdmacm_core import RdmaError
from rdmacm_core.transport import (
    Address,
    DeviceInfo,
    Finding,
    GidInfo,
    IdOwner,
    PortInfo,
    Transport,
    service,
)
from rdmacm_ib.addresses import gid_address, gid_text
from rdmacm_ib.config import IbConfig
from rdmacm_ib.soft.directory import check_private
from rdmacm_ib.soft.id import SoftIbId
from rdmacm_ib.soft.node import SOFT_IB, node_for

_LOOPBACK = (Address("127.0.0.1"), Address("::1"))


class SoftIb(Transport):
    """InfiniBand between the processes of one machine, on a subnet of Unix sockets."""

    capabilities = SOFT_IB
    binds_wildcard = True

    def create_id(self, owner: IdOwner) -> SoftIbId:
        return SoftIbId(owner, self)

    def devices(self, settings: IbConfig) -> Sequence[DeviceInfo]:
        with service.lock:
            node = node_for(settings.subnet, settings.adapter)
            member = node.member
        ip_addresses = [*map(Address, node.addresses), *_LOOPBACK]
        ports = [
            PortInfo(
                number=number,
                active=number not in member.down,
                mtu=member.mtu,
                addresses=[*(ip_addresses if number == 1 else ()), gid_address(member.gid(number))],
                gids=[GidInfo(index=0, gid=gid_text(member.gid(number)), type="ib")],
                lid=member.lid + number - 1,
                pkeys=tuple(member.pkeys),
            )
            for number in range(1, member.ports + 1)
        ]
        return [DeviceInfo(name=node.adapter.name, capabilities=SOFT_IB, ports=ports)]

    def diagnose(self, settings: IbConfig) -> Sequence[Finding]:
        try:
            with service.lock:
                directory = node_for(settings.subnet, settings.adapter).directory
            check_private(directory.root)
        except RdmaError as error:
            return [Finding("problem", "subnet", str(error))]
        message = f"it joins your processes through {directory.folder!r}, and reaches no hardware"
        return [Finding("ok", "subnet", message)]
