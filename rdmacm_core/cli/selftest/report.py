"""Runs the checks and prints the report, a line at a time so that a crash loses none of it."""

import faulthandler
import logging
import platform
import resource
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import rdmacm_core as rdma
from rdmacm_core.cli.options import Source, duration_option, only_address, size_option
from rdmacm_core.cli.output import console, format_size, say
from rdmacm_core.cli.selftest import memory, messages, verbs
from rdmacm_core.cli.selftest.rig import Check, Rig
from rdmacm_core.config import EndpointConfig
from rdmacm_core.verbs import Capabilities

CHECKS = (*messages.CHECKS, *memory.CHECKS, *verbs.CHECKS, *messages.SPEED)


def run(source: Source, *, largest: str, timeout: str) -> int:
    config, urls = source.load()
    if not urls and not only_address(config).opaque:  # The service itself may have its port.
        config = config.replace(
            address=config.addresses[0].with_port(0), transports=config.transports
        )
    if only_address(config).is_wildcard:
        raise rdma.ConfigError("selftest needs one address of this host, which picks the device")
    if config.framing == "raw":
        raise rdma.ConfigError("selftest tries both framings; leave framing out")
    size = size_option("--largest", largest, 1 << 10, config.max_message_size)
    patience = duration_option("--timeout", timeout)
    faulthandler.enable(sys.__stderr__ or sys.stderr)  # A provider's crash is worth a report too.
    _show(_describe_host(" ".join(urls) or str(config.addresses[0])))
    try:
        with _log_held() as log, Rig(config, size, patience) as rig:
            client, server = rig.pair()
            _show(_describe_device(client))
            address = config.addresses[0]
            if not address.opaque and server.local_address:  # It may have been a name.
                address = server.local_address.with_port(address.port)
            config = config.replace(address=address.on(client.transport), backend=client.backend)
            capabilities = client.capabilities
    except rdma.RdmaError as error:
        say("\n".join([f"\nFAILED to connect to itself: {error}", *log]))
        say("The address must be one of this host's. `rdmacm doctor URL` may say more.")
        return 1
    say("")
    verdicts = _run_all(config, capabilities, size, patience)
    say(f"\n{verdicts['ok']} passed, {verdicts['FAILED']} failed, {verdicts['skipped']} skipped")
    return 1 if verdicts["FAILED"] else 0


def _run_all(
    config: EndpointConfig, capabilities: Capabilities, size: int, patience: float
) -> Counter[str]:
    verdicts: Counter[str] = Counter()
    errors = console(stderr=True)
    progress = Progress(
        *(TextColumn("{task.description:<18}"), BarColumn(), MofNCompleteColumn()),
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        refresh_per_second=2,  # Redrawing takes the interpreter from the measurements.
        redirect_stdout=sys.stdout.isatty(),
        disable=not errors.is_terminal,
    )
    with progress:
        task = progress.add_task("", total=len(CHECKS))
        for check in CHECKS:
            progress.update(task, description=check.name, refresh=True)
            started = time.monotonic()
            verdict, detail = _run_one(check, capabilities, Rig(config, size, patience))
            say(f"{verdict:<8}{check.name:<18}{time.monotonic() - started:5.1f} s  {detail}")
            verdicts[verdict] += 1
            progress.advance(task)
    return verdicts


def _run_one(check: Check, capabilities: Capabilities, rig: Rig) -> tuple[str, str]:
    if lacking := [need for need in check.needs if not getattr(capabilities, need)]:
        return "skipped", f"the device lacks {', '.join(lacking)}"
    if check.is_raw and rig.config.load_secrets():
        return "skipped", "raw framing cannot prove the secret"
    try:
        with _log_held() as log, rig:
            return "ok", check.run(rig)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        lines = [f"{type(error).__name__}: {error}", f"at {places}", *log]
        return "FAILED", f"\n{'':<35}".join(lines)


@contextmanager
def _log_held() -> Iterator[list[str]]:
    """Checks end connections on purpose, so the library's warnings are shown only on a failure."""
    logger, handler = logging.getLogger("rdmacm"), BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    lines: list[str] = []
    logger.addHandler(handler)
    logger.propagate = logger.isEnabledFor(logging.DEBUG)
    try:
        yield lines
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
        lines += [f"log: {record.getMessage()}" for record in handler.buffer]


def _show(facts: Iterator[tuple[str, object]]) -> None:
    for name, value in facts:
        say(f"{name:<15}{value}")


def _describe_host(url: str) -> Iterator[tuple[str, object]]:
    yield "rdmacm", f"{version('rdmacm')}, selftest {url}"
    yield "python", f"{platform.python_implementation()} {platform.python_version()}"
    yield "linux", f"{platform.release()} on {platform.machine()}"
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    yield "locked memory", "unlimited" if limit == resource.RLIM_INFINITY else format_size(limit)


def _describe_device(conn: rdma.Connection) -> Iterator[tuple[str, object]]:
    is_soft = conn.backend == "soft"
    yield "fabric", f"{conn.backend} {conn.transport}" + " (no adapter is used)" * is_soft
    yield "device", conn.device
    if not is_soft:
        folder = Path("/sys/class/infiniband", str(conn.device))
        for name in ("hca_type", "board_id", "fw_ver", "device/vendor", "device/device"):
            with suppress(OSError):
                if value := (folder / name).read_text().strip():
                    yield name, value
        with suppress(OSError):
            yield "driver", (folder / "device/driver").readlink().name
    values = asdict(conn.capabilities)
    yield "capabilities", " ".join(name for name, value in values.items() if value is True)
    limits = {name: value for name, value in values.items() if not isinstance(value, bool)}
    yield "limits", " ".join(f"{name}={value}" for name, value in limits.items())
