"""`rdmacm perf`."""

import json
import math
import time
from collections.abc import Sequence
from typing import Any

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

import rdmacm_core as rdma
from rdmacm_core.cli import measure
from rdmacm_core.cli.options import Source, addresses, check_port, duration_option, size_option
from rdmacm_core.cli.output import (
    complain,
    console,
    format_rate,
    format_size,
    format_time,
    print_json,
    say,
    text,
)
from rdmacm_core.config import EndpointConfig

_PERCENTILES = {"min": 0.0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999, "max": 1.0}
_JOIN_TIME = 2.0


def _config(source: Source) -> EndpointConfig:
    config, urls = source.load()
    addresses(config)
    if config.framing == "raw":
        raise rdma.ConfigError("perf needs message framing")
    rails = config.rails if "rails" in config.model_fields_set else max(len(urls), 1)
    return config.replace(rails=rails, max_message_size=measure.MAX_SIZE)


def serve(source: Source, *, once: bool, as_json: bool) -> None:
    """One client at a time, so that none spoils another's figures."""
    with rdma.listen(_config(source)) as listener:
        for address in listener.addresses:
            say(json.dumps({"listening": str(address)}) if as_json else f"listening on {address}")
        while True:
            request = listener.get_request()
            try:
                if request.private_data != measure.GREETING:
                    request.reject(b"this is rdmacm perf")
                    continue
                with request.accept(private_data=measure.GREETING) as conn:
                    finished = measure.serve(conn)
            except rdma.RdmaError as error:
                if once:
                    raise
                complain(error)
                continue
            if finished and once:
                return


def run(source: Source, *, duration: str, size: str, latency_size: str, as_json: bool) -> None:
    config = _config(source)
    for address in config.addresses:
        check_port(address)
    result = _measure(
        config,
        duration_option("--duration", duration),
        size_option("--size", size, 1, measure.MAX_SIZE),
        size_option("--latency-size", latency_size, 1, measure.MAX_SIZE),
    )
    if as_json:
        print_json(result)
    else:
        console().print(_table(result))


def _connect(config: EndpointConfig) -> rdma.Connection:
    conn = rdma.connect(config, private_data=measure.GREETING)
    if conn.private_data != measure.GREETING:
        conn.abort()
        raise measure.WrongData(f"{conn.peer_address} is not `rdmacm perf --listen`")
    return conn


def _measure(config: EndpointConfig, seconds: float, size: int, small: int) -> dict[str, Any]:
    errors = console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    # Redrawing takes the interpreter from the measurement, so it is done seldom.
    progress = Progress(
        *columns,
        console=errors,
        transient=True,
        refresh_per_second=2,
        disable=not errors.is_terminal,
    )
    with progress:
        task = progress.add_task("connecting", total=None)
        with _connect(config) as conn:
            result: dict[str, Any] = {
                "peer": str(conn.peer_address),
                "transport": conn.transport,
                "backend": conn.backend,
            }
            _await_rails(conn, config.rails)
            ways = measure.rates_for(conn)
            progress.update(task, description="latency", total=len(ways) + 2, refresh=True)
            times = measure.round_trips(conn, small, seconds)
            result["round_trip"] = {"size": small, "count": len(times), "seconds": _spread(times)}
            rates = {}
            for name, rate in ways.items():
                progress.update(task, description=f"{name} bandwidth", advance=1, refresh=True)
                rates[name.lower()] = rate(conn, size, seconds)
            result["bandwidth"] = {"size": size, "bytes_per_second": rates}
            result["rails"] = _shares(conn.rails)
        progress.update(task, description="connection rate", advance=1, refresh=True)
        started = time.perf_counter()
        count = measure.repeat(lambda: _connect(config).close(), seconds)
        rate_of_connections = count / (time.perf_counter() - started)
        result["connections"] = {"count": count, "per_second": rate_of_connections}
        with _connect(config) as conn:
            measure.finish(conn)
    return result


def _await_rails(conn: rdma.Connection, count: int) -> None:
    """They join in the background. The table shows how many did."""
    deadline = time.monotonic() + _JOIN_TIME
    while len(conn.rails) < count and time.monotonic() < deadline:
        time.sleep(0.01)


def _shares(rails: Sequence[rdma.RailInfo]) -> list[dict[str, Any]]:
    total = sum(rail.bytes_sent + rail.bytes_received for rail in rails)
    return [
        {
            "peer": str(rail.peer_address),
            "backend": rail.backend,
            "device": rail.device,
            "up": rail.up,
            "share": (rail.bytes_sent + rail.bytes_received) / total,
        }
        for rail in rails
    ]


def _spread(times: Sequence[float]) -> dict[str, float]:
    """Percentiles by nearest rank."""
    ordered = sorted(times)
    return {
        name: ordered[max(0, math.ceil(share * len(ordered)) - 1)]
        for name, share in _PERCENTILES.items()
    }


def _table(result: dict[str, Any]) -> Table:
    title = text(f"{result['peer']} over {result['backend']} {result['transport']}", "bold cyan")
    table = Table(title=title, title_justify="left", show_header=False, min_width=len(title))
    table.add_column(style="bold")
    table.add_column()
    table.add_column(justify="right")
    trips, bandwidth = result["round_trip"], result["bandwidth"]
    for index, (name, seconds) in enumerate(trips["seconds"].items()):
        label = "" if index else f"round trip, {format_size(trips['size'])}"
        table.add_row(label, name, format_time(seconds))
    table.add_section()
    for index, (name, rate) in enumerate(bandwidth["bytes_per_second"].items()):
        label = "" if index else f"bandwidth, {format_size(bandwidth['size'])}"
        table.add_row(label, name.upper(), format_rate(rate))
    table.add_section()
    for index, rail in enumerate(result["rails"]):
        name = f"{rail['peer']} on {rail['device']}{'' if rail['up'] else ' (down)'}"
        table.add_row("" if index else "share of each rail", text(name), f"{rail['share']:.0%}")
    table.add_section()
    table.add_row("connect and close", "", f"{result['connections']['per_second']:.0f} /s")
    return table
