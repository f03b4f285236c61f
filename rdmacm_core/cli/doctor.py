"""`rdmacm doctor`. Each backend examines itself; this gathers and judges what they say."""

from dataclasses import asdict, dataclass

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from rdmacm_core import ConfigError
from rdmacm_core.cli.options import id_for, only_address
from rdmacm_core.cli.output import console, print_json, text
from rdmacm_core.cli.survey import Surveyed, survey
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.transport import Finding
from rdmacm_core.transport.registry import Fabric, registry

_STYLES = {
    "ok": "green",
    "chosen": "bold green",
    "listens": "bold green",
    "fallback": "green",
    "warning": "yellow",
    "passed over": "yellow",
    "problem": "red",
}
_MEND_PLUGIN = "upgrade, reinstall or remove the package that provides this plugin"


@dataclass(frozen=True)
class Health:
    fabric: str
    usable: bool
    findings: list[Finding]


@dataclass(frozen=True)
class Choice:
    fabric: str
    verdict: str
    reason: str


def run(url: str | None, *, as_json: bool) -> int:
    config = resolve(url, None, {})
    found = survey(config)
    health = [_examine(each) for each in found]
    health += [
        Health(what, False, [Finding("problem", "plugin", f"failed to load: {why}", _MEND_PLUGIN)])
        for what, why in registry.failures.items()
    ]
    choices = [] if url is None else _choose(config, [each.fabric for each in found])
    if url is None:
        usable = [each.fabric for each in health if each.usable]
    else:
        usable = [each.fabric for each in choices if each.verdict != "passed over"]
    if as_json:
        fabrics, verdicts = list(map(asdict, health)), list(map(asdict, choices))
        print_json({"usable": usable, "fabrics": fabrics, "choices": verdicts})
    else:
        _show(console(), health, url, choices, usable)
    return 0 if usable else 1


def _examine(found: Surveyed) -> Health:
    try:
        findings = list(found.fabric.transport.diagnose(found.settings))
    except Exception as error:  # One faulty plugin must not hide the others.
        findings = [Finding("problem", "plugin", f"{type(error).__name__}: {error}", _MEND_PLUGIN)]
    if found.error:
        findings.append(Finding("problem", "devices", found.error, _MEND_PLUGIN))
    live = [
        device.name
        for device in found.devices
        if not device.ports or any(port.active for port in device.ports)
    ]
    # A kernel backend lists only devices that work, so its problems are those of other devices.
    stopped = found.fabric.spec.name == "soft" and any(each.level == "problem" for each in findings)
    if live and not findings:
        findings.append(Finding("ok", "devices", ", ".join(live)))
    return Health(str(found.fabric), bool(live) and not stopped, findings)


def _choose(config: EndpointConfig, installed: list[Fabric]) -> list[Choice]:
    try:
        candidates = registry.select(config.transports, config.backend)
    except ConfigError:
        candidates = []
    listening = only_address(config).is_wildcard
    choices: list[Choice] = []
    for fabric in candidates:
        try:
            reason = _probe(fabric, config)
        except Exception as error:
            choices.append(Choice(str(fabric), "passed over", _own_words(fabric, error)))
            continue
        is_first = all(each.verdict == "passed over" for each in choices)
        verdict = "listens" if listening else "chosen" if is_first else "fallback"
        choices.append(Choice(str(fabric), verdict, reason))
    others = (fabric for fabric in installed if fabric not in candidates)
    return choices + [
        Choice(str(each), "passed over", _why_untried(each, config)) for each in others
    ]


def _probe(fabric: Fabric, config: EndpointConfig) -> str:
    """Go as far as a client or a listener would, short of connecting or listening."""
    address = only_address(config)
    with id_for(config, transports=[fabric.plugin.name], backend=fabric.spec.name) as id:
        if address.is_wildcard:
            id.bind_addr(address)
            return "it can bind the address"
        id.resolve_addr(address, source=config.source_address)
        id.resolve_route()
        assert id.device is not None and id.local_address is not None
        return f"device {id.device.name}, from {id.local_address.host or 'this host'}"


def _own_words(fabric: Fabric, error: Exception) -> str:
    """The backend's reason, without the core's "no fabric serves ..." around it."""
    _, found, reason = str(error).partition(f"({fabric}: ")
    return reason.removesuffix(")") if found else str(error)


def _why_untried(fabric: Fabric, config: EndpointConfig) -> str:
    if config.backend not in (None, fabric.spec.name):
        return f"the URL asks for the {config.backend} backend"
    if config.transports:
        return f"the URL asks for {', '.join(config.transports)}"
    return f"rdma:// does not try it; name it, as in {fabric.plugin.name}://"


def _show(
    out: Console, health: list[Health], url: str | None, choices: list[Choice], usable: list[str]
) -> None:
    for each in health:
        state = text("  usable", "green") if each.usable else text("  not usable", "red")
        out.print(text(each.fabric, "bold cyan") + state)
        _print_rows(out, [(one.level, one.check, one.message, one.remedy) for one in each.findings])
    if url is not None:
        out.print(text(url, "bold cyan"))
        _print_rows(out, [(each.verdict, each.fabric, each.reason, "") for each in choices])
    if usable:
        out.print(text(f"Usable: {', '.join(usable)}.", "bold green"))
    else:
        out.print(text("No fabric can serve this URL." if url else "No fabric works.", "bold red"))


def _print_rows(out: Console, rows: list[tuple[str, str, str, str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, min_width=7)
    grid.add_column(no_wrap=True, min_width=14)
    grid.add_column(overflow="fold")
    for level, subject, message, remedy in rows:
        grid.add_row(text(level, _STYLES[level]), text(subject), text(message))
        if remedy:
            grid.add_row("", "", text(f"remedy: {remedy}", "bold"))
    out.print(Padding(grid, (0, 0, 1, 2), expand=False))
