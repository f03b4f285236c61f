"""Each network interface is a device, and its addresses are the device's GID table."""

import fcntl
import socket
import struct
from contextlib import suppress

from rdmacm_core.transport import Address, DeviceInfo, GidInfo, PortInfo, interface_addresses
from rdmacm_ib.engine import CAPABILITIES
from rdmacm_roce.soft.routes import gid_for, roce_mtu

_SIOCGIFFLAGS, _SIOCGIFMTU = 0x8913, 0x8921
_IFF_UP = 1
_IFREQ = struct.Struct("16si20x")


def device_name(interface: str) -> str:
    return f"roce-{interface}"


def interface_of(address: Address) -> str | None:
    """None if the address is not this host's."""
    if address.is_loopback:
        return "lo"
    return next((name for name, own in interface_addresses().items() if address in own), None)


def interface_mtu(interface: str) -> int | None:
    """The RoCE MTU, or None if the interface's is too small."""
    return roce_mtu(_ask(interface, _SIOCGIFMTU))


def devices() -> list[DeviceInfo]:
    found = []
    for interface, addresses in interface_addresses().items():
        with suppress(OSError):  # It may have gone since.
            found.append(_describe(interface, addresses))
    return found


def _describe(interface: str, addresses: list[Address]) -> DeviceInfo:
    mtu = interface_mtu(interface)
    gids = [
        GidInfo(
            index=index,
            gid=socket.inet_ntop(socket.AF_INET6, gid_for(address)),
            type="roce-v2",
            interface=interface,
        )
        for index, address in enumerate(addresses)
    ]
    port = PortInfo(
        active=bool(mtu and _ask(interface, _SIOCGIFFLAGS) & _IFF_UP),
        mtu=mtu,
        interface=interface,
        addresses=addresses,
        gids=gids,
        pkeys=(0xFFFF,),
    )
    return DeviceInfo(name=device_name(interface), capabilities=CAPABILITIES, ports=[port])


def _ask(interface: str, request: int) -> int:
    """Unlike sysfs, this answers for the caller's own network namespace."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        answer = fcntl.ioctl(sock, request, _IFREQ.pack(interface.encode(), 0))
    return int(_IFREQ.unpack(answer)[1])
