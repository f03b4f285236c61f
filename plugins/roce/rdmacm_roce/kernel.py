"""RoCE on a real adapter, or on Linux's rxe.

Linux picks the GID of a connection itself: the source address's entry of the port's default RoCE
version. So a setting can choose the source address, and otherwise be checked against that choice.
"""

import socket
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rdmacm_core import ConfigError
from rdmacm_core.kernel import KernelTransport, Port
from rdmacm_core.transport import Address, ConnParam, GidInfo, IdOwner
from rdmacm_core.verbs import QpType
from rdmacm_ib import PathRecord
from rdmacm_ib.kernel_cm import CAPABILITIES, KernelCmId
from rdmacm_roce.config import RoceConfig


class KernelRoce(KernelTransport):
    title = "RoCE"
    capabilities = CAPABILITIES

    def create_id(self, owner: IdOwner) -> "KernelRoceId":
        return KernelRoceId(self, owner)

    def claims(self, port: Port) -> bool:
        return port.node_type == "CA" and port.link_layer == "Ethernet"

    def interfaces_of(self, port: Port, names: Collection[str]) -> Collection[str]:
        return dict.fromkeys(entry.interface for entry in self.gids(port) if entry.interface)

    def addresses_of(self, port: Port, settings: Any = None) -> list[tuple[str, Address]]:
        """A name is not enough: a container sees the GIDs of other namespaces' eth0 and net1."""
        found = super().addresses_of(port, settings)
        return [it for it in found if any(_holds(entry, it[1]) for entry in self.gids(port))]

    def narrows_sources(self, settings: RoceConfig) -> bool:
        return settings.gid_index is not None

    def allows(self, port: Port, interface: str, address: Address, settings: RoceConfig) -> bool:
        return settings.gid_index is None or any(
            entry.index == settings.gid_index and _holds(entry, address)
            for entry in self.gids(port)
        )

    def version_of(self, port: Port) -> str:
        """The GID type that Linux uses on the port: as configured, else the newest."""
        configured = Path(port.sysfs, "kernel/config/rdma_cm", port.device, "ports")
        try:
            mode = (configured / str(port.number) / "default_roce_mode").read_text()
        except OSError:
            return max((entry.type for entry in self.gids(port)), default="roce-v2")
        return "roce-v2" if "v2" in mode else "roce-v1"


class KernelRoceId(KernelCmId):
    transport: KernelRoce

    def check_source(self, port: Port, address: Address) -> None:
        settings: RoceConfig = self.owner.settings
        if settings.gid_type is None and settings.gid_index is None:
            return
        self.transport.addresses_of(port)  # Notices new addresses, and so new GIDs.
        table, version = self.transport.gids(port), self.transport.version_of(port)
        used = next((e for e in table if e.type == version and _holds(e, address)), None)
        demands = {"gid_type": version.removeprefix("roce-"), "gid_index": used and used.index}
        for name, actual in demands.items():
            if (demanded := getattr(settings, name)) not in (None, actual):
                raise ConfigError(
                    f"roce.{name} is {demanded}, but from {address.host} Linux uses "
                    f"{_describe(used) if used else version}; {port} has "
                    f"{', '.join(map(_describe, table))}. The version is the port's default, "
                    "which `cma_roce_mode` changes"
                )

    def explain_silence(self) -> str:
        assert self.port
        version = self.transport.version_of(self.port).removeprefix("roce-")
        return (
            f"we speak RoCE {version} and it may speak the other version, have no RoCE device, "
            "or be behind a filter on UDP port 4791"
        )

    def _largest_mtu(self) -> int:
        """The code of the largest path MTU that both the port and the settings allow."""
        assert self.device and self.port
        active = self.device.active_mtu(self.port.number)
        return min(active, (self.owner.settings.mtu or 4096).bit_length() - 8)

    def resolve_route(self, timeout: float) -> None:
        assert self.device and self.port
        wanted = self.owner.settings.mtu
        if not wanted or (mtu := self._largest_mtu()) == self.device.active_mtu(self.port.number):
            super().resolve_route(timeout)
            return
        # The MTU cannot be set by itself. The rest must stay as Linux has it: the port's default
        # TOS and the service level that follows from it keep traffic in the lossless class.
        self.resolve_amended_route(
            timeout, lambda path: PathRecord(**path)._replace(mtu=min(mtu, path["mtu"])).to_bytes()
        )

    def screen(self, param: ConnParam) -> ConnParam:
        # Linux adopts the request's MTU unchecked, and the first large packet is then lost.
        if self.owner.qp_type is QpType.RC and (asked := self.raw.path_mtu) > self._largest_mtu():
            ours = 128 << self._largest_mtu()
            raise ConfigError(
                f"it asks for MTU {128 << asked} and ours is {ours}; set roce.mtu={ours} there"
            )
        return param


def _holds(entry: GidInfo, address: Address) -> bool:
    gid = socket.inet_pton(socket.AF_INET6, entry.gid)
    return gid in (address.packed, bytes(10) + b"\xff\xff" + address.packed)


def _describe(entry: GidInfo) -> str:
    return f"GID {entry.index} ({entry.gid}, {entry.type})"
