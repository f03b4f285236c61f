"""InfiniBand on a real adapter, addressed through IPoIB or by GID."""

import errno
import struct
from collections.abc import Collection, Sequence
from dataclasses import replace

from rdmacm_core import ConfigError, InvalidArgument
from rdmacm_core.kernel import KernelTransport, Port
from rdmacm_core.transport import (
    Address,
    ConnParam,
    DeviceInfo,
    IdOwner,
    NotMine,
    PortInfo,
    PortSpace,
)
from rdmacm_ib.addresses import gid_address, gid_of
from rdmacm_ib.config import IbConfig
from rdmacm_ib.kernel_cm import CAPABILITIES, KernelCmId

AF_IB = 27
SOCKADDR_IB = struct.Struct("!2sH4x16sQQ8x")  # Family, P_Key, GID, service id and its mask.

_FAMILY = struct.pack("=H", AF_IB)
_DEFAULT_PKEY = 0xFFFF
_PARTITION = 0x7FFF  # The top bit of a P_Key only tells full members from limited ones.
_WHOLE_SERVICE_ID = (1 << 64) - 1
# Linux reads the start of every request as an IP header, and serves GID addresses only if that
# names no IP version. The application's bytes could, so an empty header goes before them.
_NO_IP_HEADER = bytes(36)


class KernelIb(KernelTransport):
    title = "InfiniBand"
    capabilities = CAPABILITIES

    def create_id(self, owner: IdOwner) -> "KernelIbId":
        return KernelIbId(self, owner)

    def claims(self, port: Port) -> bool:
        return port.node_type == "CA" and port.link_layer == "InfiniBand"

    def interfaces_of(self, port: Port, names: Collection[str]) -> Collection[str]:
        # An IPoIB hardware address has 20 bytes, and ends in the port's GUID.
        guid = (port.gid(0) or b"")[8:].hex(":")
        hardware = {name: port.read_interface(name, "address") for name in names}
        return [name for name, text in hardware.items() if len(text) == 59 and text[36:] == guid]

    def devices(self, settings: IbConfig) -> Sequence[DeviceInfo]:
        return [
            replace(device, ports=list(map(_with_gid_address, device.ports)))
            for device in super().devices(settings)
        ]

    def local_addresses(self, settings: IbConfig) -> Sequence[Address]:
        """With the GIDs, which are all that a host without IPoIB has."""
        gids = [
            gid_address(gid)
            for port in self.ports()
            if port.state == "ACTIVE" and _is_member(port, settings) and (gid := port.gid(0))
        ]
        return [*super().local_addresses(settings), *gids]

    def narrows_sources(self, settings: IbConfig) -> bool:
        return settings.pkey is not None

    def allows(self, port: Port, interface: str, address: Address, settings: IbConfig) -> bool:
        return settings.pkey is None or _same_partition(settings.pkey, _pkey_of(port, interface))

    def source_for(self, destination: Address, device: str | None, settings: IbConfig) -> Address:
        if (target := gid_of(destination)) is None:
            return super().source_for(destination, device, settings)
        usable = [
            (port, gid)
            for port in self.ports()
            if device in (None, port.device) and port.state == "ACTIVE" and (gid := port.gid(0))
        ]
        if not usable:
            raise NotMine(f"{device or 'this host'} has no active InfiniBand port", errno.ENETDOWN)
        _, gid = max(
            usable, key=lambda pair: (_is_member(pair[0], settings), pair[1][:8] == target[:8])
        )
        return gid_address(gid)

    def to_sockaddr(self, address: Address, port_space: PortSpace, settings: IbConfig) -> bytes:
        if (gid := gid_of(address)) is None:
            return super().to_sockaddr(address, port_space, settings)
        service_id = port_space << 16 | address.port
        mask = _WHOLE_SERVICE_ID if address.port else _WHOLE_SERVICE_ID ^ 0xFFFF
        return SOCKADDR_IB.pack(_FAMILY, settings.pkey or _DEFAULT_PKEY, gid, service_id, mask)

    def from_sockaddr(self, sockaddr: bytes) -> Address:
        family, _, gid, service_id, _ = SOCKADDR_IB.unpack_from(sockaddr)
        if family != _FAMILY:
            return super().from_sockaddr(sockaddr)
        return gid_address(gid, service_id & 0xFFFF)


class KernelIbId(KernelCmId):
    def check_source(self, port: Port, address: Address) -> None:
        settings: IbConfig = self.owner.settings
        if settings.pkey is None:
            return
        if address.opaque:
            if _is_member(port, settings):
                return
            offered = [f"{pkey:#06x}" for pkey in port.pkeys()]
        else:
            pkeys = {
                known: (interface, _pkey_of(port, interface))
                for interface, known in self.transport.addresses_of(port)
            }
            if _same_partition(settings.pkey, pkeys.get(address.with_port(0), ("", 0))[1]):
                return
            offered = [f"{pkey:#06x} on {name} ({at.host})" for at, (name, pkey) in pkeys.items()]
        raise ConfigError(
            f"ib.pkey is {settings.pkey:#06x}, and {address.host} is not in that partition; "
            f"{port} has {', '.join(offered) or 'none'}"
        )

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        if self.local_address and self.local_address.opaque != destination.opaque:
            raise InvalidArgument(
                f"source {self.local_address.host} and destination {destination.host} must both "
                "be GIDs, or both IP addresses"
            )
        super().resolve_addr(destination, timeout)

    def explain_silence(self) -> str:
        return "check that its port is active and in the same partition"

    @property
    def _by_gid(self) -> bool:
        return self.local_address is not None and self.local_address.opaque

    def connect(self, param: ConnParam) -> None:
        if self._by_gid:
            param = param._replace(private_data=_NO_IP_HEADER + param.private_data)
        super().connect(param)

    def screen(self, param: ConnParam) -> ConnParam:
        if self._by_gid and param.private_data.startswith(_NO_IP_HEADER):
            return param._replace(private_data=param.private_data[len(_NO_IP_HEADER) :])
        return param


def _with_gid_address(port: PortInfo) -> PortInfo:
    return replace(port, native_address=gid_address(port.gids[0].gid)) if port.gids else port


def _pkey_of(port: Port, interface: str) -> int:
    return int(port.read_interface(interface, "pkey") or "0", 16)


def _same_partition(one: int, other: int) -> bool:
    return one & _PARTITION == other & _PARTITION


def _is_member(port: Port, settings: IbConfig) -> bool:
    wanted = settings.pkey
    return wanted is None or any(_same_partition(wanted, pkey) for pkey in port.pkeys())
