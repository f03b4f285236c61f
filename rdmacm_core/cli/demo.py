"""`rdmacm demo`."""

import json
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

import rdmacm_core as rdma
from rdmacm_core.cli import measure, rping
from rdmacm_core.cli.output import console, format_rate, format_size, format_time, text
from rdmacm_core.config import EndpointConfig
from rdmacm_core.transport.registry import registry

_SECONDS = 0.15
_SMALL, _LARGE = 64, 1 << 20


class _Skipped(Exception):
    pass


class _Server:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        self.pid = process.pid

    def next_address(self) -> str:
        pipe = self._process.stdout
        assert pipe is not None
        ready = select.select([pipe], [], [], measure.PATIENCE)[0]
        if not ready or not (line := pipe.readline()):
            raise rdma.RdmaError("the server process gave no address")
        news = json.loads(line)
        if "skipped" in news:
            raise _Skipped(news["skipped"])
        if "error" in news:
            raise rdma.RdmaError(f"the server failed: {news['error']}")
        return str(news["address"])


@contextmanager
def _start_server(name: str) -> Iterator[_Server]:
    with tempfile.TemporaryDirectory(prefix="rdmacm-") as folder:
        # -P keeps the working directory from shadowing the installed package, and a session of
        # its own keeps Ctrl-C from the server, which ends when its input does.
        command = [sys.executable, "-P", "-m", "rdmacm_core.cli.demo_server", name, folder]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True
        ) as process:
            yield _Server(process)


def run() -> int:
    out = console()
    out.print(text("RDMA between two processes on this machine\n", "bold"))
    passed, failed = [], []
    for name in registry.names():
        try:
            registry.plugin(name)
            with _start_server(name) as server:
                out.print(text(name, "bold cyan"), end="")
                _show_handshake(out, server)
                _show_traffic(out, server)
            passed.append(name)
        except (_Skipped, rdma.ConfigError) as reason:
            out.print(text(f"  skipped: {reason}", "yellow"))
        except rdma.RdmaError as error:
            out.print(text(f"  failed: {error}", "bold red"))
            failed.append(name)
        out.print()
    if failed or not passed:
        out.print(text(f"Failed: {', '.join(failed) or 'all'}. Try `rdmacm doctor`.", "bold red"))
        return 1
    out.print(text(f"Data verified on {', '.join(passed)}.", "bold green"))
    out.print(
        "Next: `rdmacm devices` shows this host's fabrics, and `rdmacm perf` measures a path."
    )
    return 0


def _show_handshake(out: Console, server: _Server) -> None:
    address = server.next_address()
    events: list[tuple[str, float]] = []

    def note(event: rdma.Event) -> None:
        events.append((event.type.name, time.perf_counter()))

    with rping.dial(EndpointConfig(address=address), measure.PATIENCE, note) as link:
        where = f"  {link.id.backend} backend, server {address} in process {server.pid}"
    out.print(text(where, "dim"))
    for name, moment in events:
        _row(out, "event", name, "+" + format_time(moment - events[0][1]))


def _show_traffic(out: Console, server: _Server) -> None:
    with rdma.connect(server.next_address()) as conn:
        latency = statistics.median(measure.round_trips(conn, _SMALL, _SECONDS))
        _row(out, "SEND", f"{format_size(_SMALL)} round trip", format_time(latency), "verified")
        for name, rate in measure.rates_for(conn).items():
            speed = format_rate(rate(conn, _LARGE, _SECONDS))
            _row(out, name, f"{format_size(_LARGE)} each", speed, "verified")


def _row(out: Console, kind: str, what: str, figure: str, verdict: str = "") -> None:
    line = text(f"  {kind:<7}", "bold" if verdict else "dim") + text(f"{what:<18}")
    out.print(line + text(f"{figure:>12}", "bold" if verdict else "dim"), text(verdict, "green"))
