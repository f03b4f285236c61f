"""Runs us beside the peers on loopback, two processes each.

They take short turns at each job, and a ratio is the median over the rounds, so that a host whose
speed drifts treats all alike.
"""

import argparse
import json
import operator
import os
import select
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
# Without these, glibc returns each large buffer to the kernel, and those peers stream far slower.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
UCX = {
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    "UCXPY_PROGRESS_MODE": "blocking",
    "UCX_LOG_LEVEL": "fatal",
}


class Peer(NamedTuple):
    label: str
    module: str
    argument: str = ""
    environment: dict = {}  # noqa: RUF012
    needs: str = "sys"


PEERS = {
    "socket": Peer("Blocking TCP socket", "peer_socket"),
    "iwarp": Peer("**Soft iWARP**", "peer_rdmacm", "iwarp"),
    "roce": Peer("**Soft RoCE**", "peer_rdmacm", "roce"),
    "ib": Peer("**Soft InfiniBand**", "peer_rdmacm", "ib"),
    "zmq": Peer("pyzmq", "peer_zmq", "", MALLOC, "zmq"),
    "streams": Peer("asyncio streams", "peer_async", "streams", MALLOC),
    "aio": Peer("**Soft iWARP, asyncio**", "peer_async", "rdmacm"),
    "ucxx": Peer("UCXX over TCP", "peer_async", "ucxx", MALLOC | UCX, "ucxx"),
}
COLUMNS = {
    "round_trip": ("Round trip, us", "{:.1f}"),
    "p99": ("p99, us", "{:.0f}"),
    "stream": ("Stream, GB/s", "{:.2f}"),
    "cpu": ("CPU s/GB", "{:.2f}"),
    "messages": ("Small messages/s", "{:,.0f}"),
    "reads": ("4 KiB READs/s", "{:,.0f}"),
    "connections": ("Connections/s", "{:,.0f}"),
    "one_core": ("Round trip on one core, us", "{:.1f}"),
}
# Peer, figure, the peer to compare with, and the ratio's bounds.
TARGETS = [
    ("iwarp", "round_trip", "socket", "<=", 1.3),
    ("iwarp", "stream", "socket", ">=", 0.8),
    ("iwarp", "connections", "socket", ">=", 0.25),
    ("iwarp", "one_core", "socket", "<=", 3),
    ("aio", "round_trip", "streams", "<=", 1),
    ("aio", "round_trip", "ucxx", "<=", 1),
    ("aio", "stream", "streams", ">=", 1),
    ("aio", "stream", "ucxx", ">=", 1),
    ("aio", "connections", "streams", ">=", 0.5),
    ("roce", "round_trip", "socket", "<=", 1.6),
    ("roce", "stream", "socket", ">=", 0.35),
    ("roce", "connections", "socket", ">=", 0.15),
    ("roce", "one_core", "socket", "<=", 3),
]


class Pair:
    """A peer's two processes, which wait for their turn at each job."""

    def __init__(self, peer, python, stack):
        self.peer = peer
        self.sides = []
        argument = peer.argument
        for role in "serve", "run":
            side = subprocess.Popen(
                [python, HERE / "side.py", peer.module, role, json.dumps(argument)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | peer.environment,
                bufsize=0,
            )
            stack.enter_context(side)
            stack.callback(side.kill)
            self.sides.append(side)
            if role == "serve":
                argument = self.answer(side)

    def answer(self, side):
        if not select.select([side.stdout], [], [], 120)[0] or not (line := side.stdout.readline()):
            raise SystemExit(f"{self.peer.label} has failed or hangs")
        return json.loads(line)

    def run(self, job):
        figures = Counter()
        for side in self.sides:
            side.stdin.write(f"{job}\n".encode())
        for side in reversed(self.sides):
            figures.update(self.answer(side))
        return figures

    def finish(self):
        for side in self.sides:
            side.stdin.close()
        for side in self.sides:
            side.wait(30)


def tables(samples):
    yield "| | " + " | ".join(title for title, _ in COLUMNS.values()) + " |"
    yield "|---" * (len(COLUMNS) + 1) + "|"
    for name, figures in samples.items():
        cells = [cell(figures.get(column), form) for column, (_, form) in COLUMNS.items()]
        yield f"| {PEERS[name].label} | {' | '.join(cells)} |"
    yield "\n| Path | Figure | Against | Ratio | Quartiles | Target | Met |\n" + "|---" * 7 + "|"
    for name, column, other, sense, bound in TARGETS:
        if samples.get(name, {}).get(column) and samples.get(other, {}).get(column):
            ratios = map(operator.truediv, samples[name][column], samples[other][column])
            low, ratio, high = statistics.quantiles(ratios)
            met = ratio <= bound if sense == "<=" else ratio >= bound
            cells = (
                PEERS[name].label.strip("*"),
                COLUMNS[column][0].split(",")[0],
                PEERS[other].label,
                f"{ratio:.2f}",
                f"{low:.2f} to {high:.2f}",
                f"{sense} {bound}",
                "yes" if met else "**no**",
            )
            yield f"| {' | '.join(cells)} |"


def cell(values, form):
    if not values:
        return ""
    low, median, high = statistics.quantiles(values)
    return f"{form.format(median)} ±{(high - low) / 2 / median:.0%}"


def plot(samples, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 3, figsize=(11, 3.4), sharey=True, layout="constrained")
    names = list(samples)
    for panel, column in zip(panels, ("round_trip", "stream", "connections"), strict=True):
        for row, name in enumerate(names):
            if values := samples[name].get(column):
                low, median, high = statistics.quantiles(values)
                spread = [[median - low], [high - median]]
                ours = PEERS[name].label.startswith("*")
                panel.barh(row, median, xerr=spread, color="#2a6fbb" if ours else "#a8a8a8")
        better = "lower" if column == "round_trip" else "higher"
        panel.set_title(f"{COLUMNS[column][0]} ({better} is better)", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), [PEERS[name].label.strip("*") for name in names])
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--jobs", default="round_trip,stream,messages,reads,connections,one_core")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--ucxx-python", default=sys.executable, help="one that has ucxx-cu12")
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("quartiles need at least 3 rounds")
    pythons = {}
    for name in options.peers:
        python = options.ucxx_python if name == "ucxx" else sys.executable
        probe = [python, "-c", f"import {PEERS[name].needs}"]
        if subprocess.run(probe, capture_output=True).returncode:
            print(f"left out: {PEERS[name].needs} is not installed", file=sys.stderr)
        else:
            pythons[name] = python
    samples = {name: defaultdict(list) for name in pythons}
    with ExitStack() as stack:
        pairs = {name: Pair(PEERS[name], python, stack) for name, python in pythons.items()}
        for pair in pairs.values():
            pair.run("round_trip")  # So that none is still starting while another is timed.
        for _ in range(options.rounds):
            for job in options.jobs.split(","):
                for name, pair in pairs.items():
                    # UCXX spins away whole time slices on one core, at 8 ms a round trip.
                    if (job, name) != ("one_core", "ucxx"):
                        for column, value in pair.run(job).items():
                            samples[name][column].append(value)
        for pair in pairs.values():
            pair.finish()
    print(*tables(samples), sep="\n")
    if options.plot:
        plot(samples, options.plot)


if __name__ == "__main__":
    main()
