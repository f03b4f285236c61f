"""`rdmacm devices`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.padding import Padding
from rich.table import Table

from rdmacm_core.cli.choices import candidates, why_untried
from rdmacm_core.cli.options import Source
from rdmacm_core.cli.output import console, print_json, text
from rdmacm_core.cli.survey import Surveyed, survey, unclaimed
from rdmacm_core.transport import DeviceInfo, PortInfo, topology
from rdmacm_core.transport.nics import place_and_rate
from rdmacm_core.transport.registry import Fabric, registry
from rdmacm_core.transport.topology import Place

Landmarks = dict[str, Place]
"""The GPUs and adapters, by the names under which they are shown."""


def run(source: Source, *, as_json: bool) -> None:
    config, _ = source.load()
    found = survey(config)
    order = {fabric: place for place, fabric in enumerate(candidates(config), 1)}
    found.sort(key=lambda each: order.get(each.fabric, len(order) + 1))
    landmarks, idle = _landmarks(found), unclaimed(found)
    if as_json:
        fabrics = [_describe(each, order, landmarks) for each in found]
        print_json({"fabrics": fabrics, "unclaimed": idle, "failed": registry.failures})
        return
    out = console()
    for each in found:
        place = order.get(each.fabric)
        use = f"choice {place} of {len(order)}" if place else why_untried(each.fabric, config)
        out.print(text(each.fabric, "bold cyan") + text(f"  {use}", "dim"))
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(style="dim", no_wrap=True)
        grid.add_column(overflow="fold")
        for device in each.devices:
            for index, row in enumerate(_rows(each.fabric, device, landmarks)):
                grid.add_row(text("" if index else device.name), *map(text, row))
        nothing = text(each.error or "no device; `rdmacm doctor` says why", "yellow")
        out.print(Padding(grid if each.devices else nothing, (0, 0, 1, 2), expand=False))
    for name, why in idle.items():
        out.print(text(f"{name} is not used: ", "bold yellow") + text(why))
    for what, why in registry.failures.items():
        out.print(text(f"{what} failed to load: ", "bold red") + text(why))


def _landmarks(found: list[Surveyed]) -> Landmarks:
    adapters = (it for each in found if each.fabric.spec.name == "kernel" for it in each.devices)
    return {f"GPU {gpu.pci_address}": gpu for gpu in topology.gpus()} | {
        device.name: topology.adapter_place(device.name) for device in adapters
    }


def _locate(
    fabric: Fabric, device: DeviceInfo, port: PortInfo, landmarks: Landmarks
) -> dict[str, Any]:
    place, rate = place_and_rate(fabric.spec.name, device, port)
    away = {name: topology.distance(place, other) for name, other in landmarks.items()}
    near = [name for name in away if 0 < away[name] <= topology.SAME_BRIDGE]
    # Those under its own switch, or with no switch those on its host bridge.
    under_switch = [name for name in near if away[name] < topology.SAME_BRIDGE]
    return {
        "rate": rate,
        "numa_node": place.numa_node,
        "pci_address": place.pci_address,
        "neighbours": [name for name in under_switch or near if name != device.name],
    }


def _rows(fabric: Fabric, device: DeviceInfo, landmarks: Landmarks) -> Iterator[tuple[str, str]]:
    for port in device.ports:
        where = _locate(fabric, device, port, landmarks)
        yield (
            f"port {port.number}",
            _joined(
                "active" if port.active else "down",
                where["rate"] and f"{where['rate']:g} Gb/s",
                port.interface,
                port.mtu and f"MTU {port.mtu}",
                port.lid and f"LID {port.lid}",
                port.pkeys and "P_Keys " + " ".join(f"{pkey:#06x}" for pkey in port.pkeys),
            ),
        )
        if where["pci_address"]:
            yield (
                "place",
                _joined(
                    f"PCI {where['pci_address']}",
                    where["numa_node"] is not None and f"NUMA node {where['numa_node']}",
                    where["neighbours"] and f"beside {', '.join(where['neighbours'])}",
                ),
            )
        if port.addresses:
            yield "addresses", ", ".join(address.host for address in port.addresses)
        for gid in port.gids:
            yield f"GID {gid.index}", f"{gid.gid} {gid.type} {gid.interface or ''}".rstrip()
    flags = (name for name, value in asdict(device.capabilities).items() if value is True)
    yield "capabilities", ", ".join(flags) or "SEND only"


def _joined(*facts: object) -> str:
    return ", ".join(str(fact) for fact in facts if fact)


def _describe(found: Surveyed, order: dict[Fabric, int], landmarks: Landmarks) -> dict[str, Any]:
    def ports(device: DeviceInfo) -> list[dict[str, Any]]:
        return [
            _describe_port(it) | _locate(found.fabric, device, it, landmarks) for it in device.ports
        ]

    return {
        "transport": found.fabric.plugin.name,
        "backend": found.fabric.spec.name,
        "default": found.fabric.spec.default_rank is not None,
        "choice": order.get(found.fabric),
        "error": found.error or None,
        "devices": [asdict(device) | {"ports": ports(device)} for device in found.devices],
    }


def _describe_port(port: PortInfo) -> dict[str, Any]:
    return asdict(port) | {
        "addresses": [address.host for address in port.addresses],
        "native_address": port.native_address and port.native_address.host,
    }
