"""`rdmacm devices`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.padding import Padding
from rich.table import Table

from rdmacm_core.cli.output import console, print_json, text
from rdmacm_core.cli.survey import Surveyed, survey
from rdmacm_core.config import EndpointConfig
from rdmacm_core.transport import DeviceInfo, PortInfo
from rdmacm_core.transport.registry import registry


def run(*, as_json: bool) -> None:
    found = survey(EndpointConfig())
    if as_json:
        print_json({"fabrics": list(map(_describe, found)), "failed": registry.failures})
        return
    out = console()
    for each in found:
        is_default = each.fabric.spec.default_rank is not None
        use = "tried by rdma://" if is_default else f"only as {each.fabric.plugin.name}://"
        out.print(text(each.fabric, "bold cyan") + text(f"  {use}", "dim"))
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(style="dim", no_wrap=True)
        grid.add_column(overflow="fold")
        for device in each.devices:
            for index, row in enumerate(_rows(device)):
                grid.add_row(text("" if index else device.name), *map(text, row))
        nothing = text(each.error or "no device; `rdmacm doctor` says why", "yellow")
        out.print(Padding(grid if each.devices else nothing, (0, 0, 1, 2), expand=False))
    for what, why in registry.failures.items():
        out.print(text(f"{what} failed to load: ", "bold red") + text(why))


def _rows(device: DeviceInfo) -> Iterator[tuple[str, str]]:
    for port in device.ports:
        facts = [
            "active" if port.active else "down",
            port.interface,
            port.mtu and f"MTU {port.mtu}",
            port.lid and f"LID {port.lid}",
            port.pkeys and "P_Keys " + " ".join(f"{pkey:#06x}" for pkey in port.pkeys),
        ]
        yield f"port {port.number}", ", ".join(str(fact) for fact in facts if fact)
        if port.addresses:
            yield "addresses", ", ".join(address.host for address in port.addresses)
        for gid in port.gids:
            yield f"GID {gid.index}", f"{gid.gid} {gid.type} {gid.interface or ''}".rstrip()
    flags = (name for name, value in asdict(device.capabilities).items() if value is True)
    yield "capabilities", ", ".join(flags) or "SEND only"


def _describe(found: Surveyed) -> dict[str, Any]:
    return {
        "transport": found.fabric.plugin.name,
        "backend": found.fabric.spec.name,
        "default": found.fabric.spec.default_rank is not None,
        "error": found.error or None,
        "devices": [
            asdict(device) | {"ports": list(map(_describe_port, device.ports))}
            for device in found.devices
        ],
    }


def _describe_port(port: PortInfo) -> dict[str, Any]:
    return asdict(port) | {"addresses": [address.host for address in port.addresses]}
