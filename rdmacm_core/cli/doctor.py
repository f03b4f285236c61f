"""`rdmacm doctor`. Each backend examines itself; this gathers and judges what they say."""

import itertools
import json
import os
from dataclasses import asdict, dataclass

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from rdmacm_core.cli.choices import WORKING, Choice, candidates, choose
from rdmacm_core.cli.options import Source
from rdmacm_core.cli.output import console, print_json, text
from rdmacm_core.cli.survey import Surveyed, survey, unclaimed
from rdmacm_core.config import EndpointConfig
from rdmacm_core.transport import Finding
from rdmacm_core.transport.registry import registry

_STYLES = {
    "ok": "green",
    "chosen": "bold green",
    "listens": "bold green",
    "fallback": "green",
    "shortcut": "green",
    "if offered": "green",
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


def run(source: Source, *, as_json: bool) -> int:
    config, _ = source.load()
    found = survey(config)
    health = [_examine(each) for each in found]
    health += [
        Health(what, False, [Finding("problem", "plugin", f"failed to load: {why}", _MEND_PLUGIN)])
        for what, why in registry.failures.items()
    ]
    health += [
        Health(device, False, [Finding("warning", "device", reason)])
        for device, reason in unclaimed(found).items()
    ]
    fabrics = [each.fabric for each in found]
    choices = [each for address in config.addresses for each in choose(config, address, fabrics)]
    if choices:
        usable = list(dict.fromkeys(each.fabric for each in choices if each.verdict in WORKING))
    else:
        allowed = {str(each.fabric) for each in found if _is_allowed(each, config)}
        usable = [each.fabric for each in health if each.usable and each.fabric in allowed]
    settings = _describe_settings(config, source)
    if as_json:
        report = {"fabrics": list(map(asdict, health)), "choices": list(map(asdict, choices))}
        print_json({"usable": usable, "settings": settings, **report})
    else:
        _show(console(), settings, health, choices, usable)
    return 0 if usable else 1


def _is_allowed(found: Surveyed, config: EndpointConfig) -> bool:
    """With no `transports`, a URL may yet name any."""
    return (
        config.backend in (None, found.fabric.spec.name)
        and (not config.transports or found.fabric in candidates(config))
        and config.device in (None, *(device.name for device in found.devices))
    )


def _describe_settings(config: EndpointConfig, source: Source) -> dict[str, str]:
    given = config.model_dump(mode="json", exclude_unset=True)
    rows = {
        "file": source.file,
        "variables": ", ".join(sorted(name for name in os.environ if name.startswith("RDMACM_"))),
        "given": json.dumps(given) if given else "",
        "secret": "set" if config.load_secrets() else "none",
    }
    return {name: value for name, value in rows.items() if value}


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


def _show(
    out: Console,
    settings: dict[str, str],
    health: list[Health],
    choices: list[Choice],
    usable: list[str],
) -> None:
    for each in health:
        state = text("  usable", "green") if each.usable else text("  not usable", "red")
        out.print(text(each.fabric, "bold cyan") + state)
        _print_rows(out, [(one.level, one.check, one.message, one.remedy) for one in each.findings])
    out.print(text("settings", "bold cyan"))
    _print_rows(out, [("ok", name, value, "") for name, value in settings.items()])
    for address, some in itertools.groupby(choices, lambda choice: choice.address):
        out.print(text(address, "bold cyan"))
        _print_rows(out, [(each.verdict, each.fabric, each.reason, "") for each in some])
    if usable:
        out.print(text(f"Usable: {', '.join(usable)}.", "bold green"))
    else:
        verdict = "can serve this URL" if choices else "works"
        out.print(text(f"No fabric {verdict} with these settings.", "bold red"))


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
