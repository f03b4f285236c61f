"""What sysfs says about RDMA devices. It needs no library, and opens no device."""

import math
import os
import socket
import time
from dataclasses import dataclass

from rdmacm_core.transport.reports import GidInfo
from rdmacm_core.transport.topology import sysfs_root

_FRESH = 0.25
"""Seconds for which the list of ports is trusted. Every connect asks for it."""
_GID_TYPES = {"RoCE v2": "roce-v2", "IB/RoCE v1": "roce-v1"}

_ports: tuple[str, float, list["Port"]] = ("", -math.inf, [])


def read(path: str) -> str:
    """An attribute, or nothing: empty and hidden GID slots fail to read."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 4096).decode(errors="replace").strip()
        finally:
            os.close(fd)
    except OSError:
        return ""


def names_in(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def _numbers_in(path: str) -> list[int]:
    return sorted(int(name) for name in names_in(path) if name.isdecimal())


def _hex(text: str) -> int:
    try:
        return int(text, 16)
    except ValueError:
        return 0


@dataclass(frozen=True, slots=True)
class Port:
    """Port `number` of the device named `device`, under the folder `sysfs`.

    The properties and methods read sysfs each time.
    """

    device: str
    number: int
    node_type: str
    """"CA" for InfiniBand and RoCE, "RNIC" for iWARP."""
    link_layer: str
    """"InfiniBand" or "Ethernet"."""
    sysfs: str

    def __str__(self) -> str:
        return f"{self.device} port {self.number}"

    def read(self, name: str) -> str:
        """A file in the port's folder, or nothing."""
        return read(f"{self._path}/{name}")

    def read_interface(self, interface: str, name: str) -> str:
        """A file in a network interface's folder, or nothing."""
        return read(f"{self.sysfs}/class/net/{interface}/{name}")

    @property
    def _path(self) -> str:
        return f"{self.sysfs}/class/infiniband/{self.device}/ports/{self.number}"

    @property
    def state(self) -> str:
        """Such as "ACTIVE", "INIT" or "DOWN"."""
        return self.read("state").rpartition(" ")[2]

    @property
    def lid(self) -> int | None:
        """Its LID, once a subnet manager has given it one."""
        return _hex(self.read("lid")) or None

    def pkeys(self) -> list[int]:
        """The P_Keys of the partitions that it is in."""
        slots = (self.read(f"pkeys/{index}") for index in _numbers_in(f"{self._path}/pkeys"))
        return [pkey for pkey in map(_hex, slots) if pkey & 0x7FFF]

    def gid(self, index: int) -> bytes | None:
        """One slot of the GID table, unless it is empty or unreadable."""
        try:
            gid = socket.inet_pton(socket.AF_INET6, self.read(f"gids/{index}"))
        except OSError:
            return None
        return gid if any(gid) and gid != b"\xfe\x80" + bytes(14) else None

    def gids(self) -> list[GidInfo]:
        """The whole table. A container sees only its own entries, with holes anywhere."""
        found = []
        for index in _numbers_in(f"{self._path}/gids"):
            if (gid := self.gid(index)) is None:
                continue
            text = socket.inet_ntop(socket.AF_INET6, gid)
            if self.link_layer == "InfiniBand":
                found.append(GidInfo(index=index, gid=text, type="ib"))
            elif type := _GID_TYPES.get(self.read(f"gid_attrs/types/{index}")):
                interface = self.read(f"gid_attrs/ndevs/{index}") or None
                found.append(GidInfo(index=index, gid=text, type=type, interface=interface))
        return found


def ports(fresh: bool = False) -> list[Port]:
    global _ports
    sysfs, now = sysfs_root(), time.monotonic()
    known_sysfs, read_at, found = _ports
    if fresh or now - read_at > _FRESH or sysfs != known_sysfs:
        found = []
        for device in names_in(f"{sysfs}/class/infiniband"):
            path = f"{sysfs}/class/infiniband/{device}"
            node_type = read(f"{path}/node_type").partition(": ")[2]
            for number in _numbers_in(f"{path}/ports"):
                link_layer = read(f"{path}/ports/{number}/link_layer")
                found.append(Port(device, number, node_type, link_layer, sysfs))
        _ports = sysfs, now, found
    return found


def device_node(name: str) -> str:
    return f"{os.environ.get('RDMACM_DEV_PATH', '/dev')}/infiniband/{name}"


def verbs_node(device: str) -> str | None:
    """The file through which a device is opened, whether it exists or not."""
    folder = f"{sysfs_root()}/class/infiniband_verbs"
    for name in names_in(folder):
        if read(f"{folder}/{name}/ibdev") == device:
            return device_node(name)
    return None
