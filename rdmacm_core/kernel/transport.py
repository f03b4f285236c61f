"""What the three kernel backends share: finding their ports, and choosing a source address."""

import errno
import socket
import struct
import time
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from rdmacm_core.address import Address
from rdmacm_core.errors import RdmaOSError
from rdmacm_core.events import PortSpace
from rdmacm_core.kernel import sysfs
from rdmacm_core.kernel.sysfs import Port
from rdmacm_core.transport.contract import NotMine, Transport
from rdmacm_core.transport.interfaces import interface_addresses, route_source
from rdmacm_core.transport.reports import DeviceInfo, Finding, GidInfo, PortInfo

if TYPE_CHECKING:
    from rdmacm_core.kernel.diagnosis import Probe

_REMEMBER = 10.0
"""Seconds for which a GID table or a probe is reused, if the host's addresses stay the same."""


class KernelTransport(Transport):
    """A plugin's kernel backend. It says which ports are its own, and makes `KernelId`s."""

    title: str
    """The technology's name, for messages."""

    def __init__(self) -> None:
        self._memo: dict[tuple[str, Port], Any] = {}
        self._memo_for: tuple[object, float] = (None, 0.0)

    @abstractmethod
    def claims(self, port: Port) -> bool:
        """Whether the port is this transport's, by its node type and link layer."""

    @abstractmethod
    def interfaces_of(self, port: Port, names: Collection[str]) -> Collection[str]:
        """Which of the network interfaces, all of which have addresses, lead to the port."""

    def allows(self, port: Port, interface: str, address: Address, settings: Any) -> bool:
        """Whether the settings let a wildcard or a client pick this local address."""
        return True

    def to_sockaddr(self, address: Address, port_space: PortSpace, settings: Any) -> bytes:
        """Return the address as the `struct sockaddr` that librdmacm takes."""
        family = struct.pack("=H", address.family)
        port = struct.pack("!H", address.port)
        if address.family == socket.AF_INET:
            return family + port + address.packed + bytes(8)
        return family + port + bytes(4) + address.packed + struct.pack("=I", address.sockaddr[3])

    def from_sockaddr(self, sockaddr: bytes) -> Address:
        """Return the address in one of librdmacm's `struct sockaddr`."""
        port = int.from_bytes(sockaddr[2:4])
        if struct.unpack_from("=H", sockaddr)[0] == socket.AF_INET:
            return Address(socket.inet_ntoa(sockaddr[4:8]), port)
        host = socket.inet_ntop(socket.AF_INET6, sockaddr[8:24])
        zone = struct.unpack_from("=I", sockaddr, 24)[0] if Address(host).is_link_local else 0
        return Address.from_sockaddr((host, port, 0, zone))

    def ports(self, fresh: bool = False) -> list[Port]:
        """Return the ports that the transport claims, as they were lately unless `fresh`."""
        return [port for port in sysfs.ports(fresh) if self.claims(port)]

    def why_absent(self) -> str:
        return "" if self.ports() else f"this host has no {self.title} device"

    def gids(self, port: Port) -> list[GidInfo]:
        """The port's GID table, which is slow to read, as it was lately."""
        if ("gids", port) not in self._memo:
            self._memo["gids", port] = port.gids()
        return list(self._memo["gids", port])

    def addresses_of(self, port: Port, settings: Any = None) -> list[tuple[str, Address]]:
        """Each interface and IP address of the port; with settings, those that they allow."""
        known = self._interfaces()
        return [
            (interface, address)
            for interface in self.interfaces_of(port, known)
            for address in known.get(interface, ())
            if not address.is_loopback
            and (settings is None or self.allows(port, interface, address, settings))
        ]

    def _interfaces(self) -> dict[str, list[Address]]:
        known, now = interface_addresses(), time.monotonic()
        if known != self._memo_for[0] or now > self._memo_for[1]:
            self._memo.clear()
            self._memo_for = known, now + _REMEMBER
        return known

    def source_for(self, destination: Address, device: str | None, settings: Any) -> Address:
        """The local address from which an unbound id sets out."""
        try:
            routed = route_source(destination)
        except RdmaOSError as error:
            raise NotMine(str(error), error.errno) from None
        if device is None and not self.narrows_sources(settings):
            return routed
        candidates = [
            address
            for port in self.ports()
            if device in (None, port.device)
            for _, address in self.addresses_of(port, settings)
            if (address.family, address.is_link_local) == (routed.family, routed.is_link_local)
        ]
        if candidates and routed not in candidates:
            return max(candidates, key=lambda source: _shared_bits(source, destination))
        if not candidates and device is not None and not self.narrows_sources(settings):
            raise RdmaOSError(
                f"device {device} has no address that can reach {destination.host}; the route "
                f"leads through {self.describe_source(routed)}",
                errno.ENODEV,
            )
        return routed  # If the settings forbid it, the id's own check says why.

    def narrows_sources(self, settings: Any) -> bool:
        """Whether `allows` can say no with these settings."""
        return False

    def describe_source(self, address: Address) -> str:
        """A local address with its device, or else its interface."""
        for port in self.ports():
            if any(known.host == address.host for _, known in self.addresses_of(port)):
                return f"{port.device} ({address.host})"
        for interface, addresses in self._interfaces().items():
            if address.with_port(0) in addresses:
                return f"{interface} ({address.host})"
        return address.host

    def devices(self, settings: Any) -> Sequence[DeviceInfo]:
        found: dict[str, DeviceInfo] = {}
        for port in self.ports(fresh=True):
            addresses = self.addresses_of(port)
            if (probe := self._probe(port)) is None:
                continue
            info = PortInfo(
                number=port.number,
                active=port.state == "ACTIVE",
                mtu=probe.mtu,
                interface=addresses[0][0] if addresses else None,
                addresses=[address for _, address in addresses],
                gids=self.gids(port) if port.node_type == "CA" else (),
                lid=port.lid,
                pkeys=port.pkeys() if port.link_layer == "InfiniBand" else (),
            )
            earlier = found[port.device].ports if port.device in found else ()
            found[port.device] = DeviceInfo(
                name=port.device, capabilities=probe.capabilities, ports=[*earlier, info]
            )
        return list(found.values())

    def _probe(self, port: Port) -> "Probe | None":
        from rdmacm_core.kernel.diagnosis import probe

        if ("probe", port) not in self._memo:
            self._memo["probe", port] = probe(port, self.capabilities)
        result: Probe | Finding = self._memo["probe", port]
        return None if isinstance(result, Finding) else result

    def local_addresses(self, settings: Any) -> Sequence[Address]:
        return [
            address
            for port in self.ports()
            for _, address in self.addresses_of(port, settings)
            if (probe := self._probe(port))
            and (probe.capabilities.ipv6 or address.family != socket.AF_INET6)
        ]

    def diagnose(self, settings: Any) -> Sequence[Finding]:
        if not (ports := self.ports(fresh=True)):
            remedy = "if this host has one, load its driver; `rdma link` lists what Linux sees"
            if others := dict.fromkeys(port.device for port in sysfs.ports()):
                remedy = f"its RDMA devices are of other kinds: {', '.join(others)}"
            return [Finding("problem", "devices", f"this host has no {self.title} device", remedy)]
        from rdmacm_core.kernel.diagnosis import findings

        found = findings(ports, self.capabilities)
        for port in ports:
            if self._probe(port) and not self.addresses_of(port):
                remedy = "give its interface one (`ip address add`); on InfiniBand, load ib_ipoib"
                found.append(Finding("warning", "address", f"{port} has no IP address", remedy))
        return found

    def why_unusable(self) -> str:
        """What keeps any of the transport's devices from being opened, with the remedies."""
        problems = (found for found in self.diagnose(None) if found.level == "problem")
        return "; ".join(f"{found.message}: {found.remedy}" for found in problems)


def _shared_bits(one: Address, other: Address) -> int:
    return -(int.from_bytes(one.packed) ^ int.from_bytes(other.packed)).bit_length()
