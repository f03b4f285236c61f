"""Where NICs, GPUs and this process sit in the machine, as sysfs has it.

Whatever sysfs does not say counts as neither near nor far, so that a container or a virtual
machine which hides it loses only the ranking.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

_PCI_ADDRESS = re.compile(r"(pci)?[0-9a-f]{4,}:[0-9a-f]{2}(:[0-9a-f]{2}\.[0-7])?")
# 3D controllers and accelerators. A display controller counts only if NVIDIA or AMD made it,
# since every server has one in its BMC.
_GPU_CLASSES = ("0x0302", "0x1200")
_GPU_VENDORS = ("0x10de", "0x1002")

SAME_BRIDGE, SAME_NODE, UNKNOWN, OTHER_NODE = 100, 200, 300, 400
"""What `distance` gives beyond one PCIe switch: the same host bridge, NUMA node, or neither."""


class Place(NamedTuple):
    numa_node: int | None = None
    pci_path: tuple[str, ...] = ()
    """The host bridge, each bridge below it, and the device's own address."""

    @property
    def pci_address(self) -> str | None:
        return self.pci_path[-1] if self.pci_path else None


def distance(one: Place, other: Place) -> int:
    """Lower is nearer. Under one PCIe switch it is the number of hops."""
    shared = len({*one.pci_path} & {*other.pci_path})
    if shared > 1:
        return len(one.pci_path) + len(other.pci_path) - 2 * shared
    if shared:
        return SAME_BRIDGE
    if one.numa_node is None or other.numa_node is None:
        return UNKNOWN
    return SAME_NODE if one.numa_node == other.numa_node else OTHER_NODE


def sysfs_root() -> str:
    return os.environ.get("SYSFS_PATH", "/sys")  # libibverbs reads the same variable.


def adapter_place(device: str) -> Place:
    return _place(Path(sysfs_root(), "class/infiniband", device, "device"))


def interface_place(interface: str) -> Place:
    """A VLAN or a bond is where the first interface below it is."""
    folder = Path(sysfs_root(), "class/net", interface)
    while lower := sorted(folder.glob("lower_*")):
        folder = lower[0]
    return _place(folder / "device")


def gpu_place(pci_address: str) -> Place:
    """The address may be as CUDA or nvidia-smi prints it, such as 00000000:3B:00.0."""
    domain, _, rest = pci_address.lower().partition(":")
    return _place(Path(sysfs_root(), "bus/pci/devices", f"{domain.lstrip('0'):0>4}:{rest}"))


def gpus() -> list[Place]:
    found = []
    for folder in sorted(Path(sysfs_root(), "bus/pci/devices").glob("*")):
        kind = _read(folder / "class")
        is_display = kind.startswith("0x03") and _read(folder / "vendor") in _GPU_VENDORS
        if is_display or kind.startswith(_GPU_CLASSES):
            found.append(_place(folder))
    return found


def process_place() -> Place:
    """The NUMA node that this thread is confined to, if it is."""
    allowed = os.sched_getaffinity(0)
    for folder in Path(sysfs_root(), "devices/system/node").glob("node[0-9]*"):
        spans = re.findall(r"(\d+)(?:-(\d+))?", _read(folder / "cpulist"))
        if allowed <= {cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1)}:
            return Place(int(folder.name.removeprefix("node")))
    return Place()


def adapter_rate(device: str, port: int) -> float | None:
    """In Gb/s."""
    text = _read(Path(sysfs_root(), f"class/infiniband/{device}/ports/{port}/rate"))
    return float(rate[0]) if (rate := re.match(r"\d+(\.\d+)?", text)) else None


def interface_rate(interface: str) -> float | None:
    """In Gb/s."""
    text = _read(Path(sysfs_root(), "class/net", interface, "speed"))
    return int(text) / 1000 if text.isdecimal() else None


def _place(link: Path) -> Place:
    folder = Path(os.path.realpath(link))
    # A virtio device or a subfunction is a folder inside its PCI device's.
    while folder.name and not _PCI_ADDRESS.fullmatch(folder.name):
        folder = folder.parent
    node = _read(folder / "numa_node")
    path = tuple(filter(_PCI_ADDRESS.fullmatch, folder.parts))
    return Place(int(node) if node.isdecimal() else None, path)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
