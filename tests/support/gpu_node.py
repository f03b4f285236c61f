"""A made-up GPU node on a `FakeHost`: 2 sockets, 8 GPUs, 8 adapters and a management NIC.

GPU i and adapter i share a PCIe switch, two switches share a host bridge, and four a NUMA node.
"""

import os

COUNT = 8
MANAGEMENT = "198.51.100.1"


def gpu_address(index):
    return f"0000:{0x10 * (index + 1) + 3:02x}:00.0"


def build(host, addresses):
    """Adapter i gets `addresses[i]`. This process may run on the second socket only."""
    for index, address in enumerate(addresses):
        bus, node, name = 0x10 * (index + 1), index // 4, f"mlx5_{index}"
        root = 0x10 * (index // 2 * 2 + 1)
        switch = f"pci0000:{root:02x}/0000:{root:02x}:0{index % 2}.0/0000:{bus + 1:02x}:00.0"
        _pci(host, f"{switch}/0000:{bus + 2:02x}:00.0/{gpu_address(index)}", node, "0x030200")
        nic = _pci(host, f"{switch}/0000:{bus + 2:02x}:01.0/0000:{bus + 4:02x}:00.0", node)
        host.add_roce(name, [address])
        host.write(host.port(name) / "rate", "400 Gb/sec (4X NDR)")
        (host.sys / "class/infiniband" / name / "device").symlink_to(nic)
    host.add_interface("eth0", [MANAGEMENT], speed=10000)
    (host.sys / "class/net/eth0/device").symlink_to(_pci(host, "pci0000:00/0000:00:1f.6", 0))
    _pci(host, "pci0000:00/0000:00:1c.0/0000:02:00.0", 0, "0x030000")  # The BMC's display.
    ours = ",".join(map(str, os.sched_getaffinity(0)))
    for node, cpus in enumerate(["4000-4055", f"{ours},4056-4095"]):
        host.write(host.sys / f"devices/system/node/node{node}/cpulist", cpus)


def _pci(host, path, node, kind="0x020000"):
    folder = host.sys / "devices" / path
    host.write(folder / "numa_node", node)
    host.write(folder / "class", kind)
    (host.sys / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (host.sys / "bus/pci/devices" / folder.name).symlink_to(folder)
    return folder
