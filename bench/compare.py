"""Runs us beside the peers on loopback: two processes each, rounds interleaved."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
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


def measure(peer, python, wanted, *core):
    def start(role, argument):
        command = [python, HERE / "side.py", peer.module, role, json.dumps(argument), wanted, *core]
        return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | peer.environment)

    figures = defaultdict(float)
    sides = [start("serve", peer.argument)]
    try:
        sides.append(start("run", json.loads(sides[0].stdout.readline())["address"]))
        for side in reversed(sides):
            output, _ = side.communicate(timeout=120)
            if side.returncode:
                raise SystemExit(f"{peer.label} failed with status {side.returncode}")
            for line in output.splitlines():
                for name, value in json.loads(line).items():
                    figures[name] += value
    finally:
        for side in sides:
            side.kill()
            side.wait()
    return figures


def tables(samples):
    yield "| | " + " | ".join(title for title, _ in COLUMNS.values()) + " |"
    yield "|---" * (len(COLUMNS) + 1) + "|"
    for name, figures in samples.items():
        cells = [cell(figures.get(column), form) for column, (_, form) in COLUMNS.items()]
        yield f"| {PEERS[name].label} | {' | '.join(cells)} |"
    yield "\n| Path | Figure | Against | Ratio | Target | Met |\n" + "|---" * 6 + "|"
    for name, column, other, sense, bound in TARGETS:
        if samples.get(name, {}).get(column) and samples.get(other, {}).get(column):
            ours, theirs = (statistics.median(samples[peer][column]) for peer in (name, other))
            met = ours / theirs <= bound if sense == "<=" else ours / theirs >= bound
            labels = (
                PEERS[name].label.strip("*"),
                COLUMNS[column][0].split(",")[0],
                PEERS[other].label,
            )
            verdict = "yes" if met else "**no**"
            yield f"| {' | '.join(labels)} | {ours / theirs:.2f} | {sense} {bound} | {verdict} |"


def cell(values, form):
    if not values:
        return ""
    median = statistics.median(values)
    return f"{form.format(median)} ±{(max(values) - min(values)) / 2 / median:.0%}"


def plot(samples, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 3, figsize=(11, 3.4), sharey=True, layout="constrained")
    names = list(samples)
    for panel, column in zip(panels, ("round_trip", "stream", "connections"), strict=True):
        for row, name in enumerate(names):
            if values := samples[name].get(column):
                median = statistics.median(values)
                spread = [[median - min(values)], [max(values) - median]]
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
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", default="round_trip,stream,messages,reads,connections,one_core")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--ucxx-python", default=sys.executable, help="one that has ucxx-cu12")
    options = parser.parse_args()
    pythons = {}
    for name in options.peers:
        python = options.ucxx_python if name == "ucxx" else sys.executable
        probe = [python, "-c", f"import {PEERS[name].needs}"]
        if subprocess.run(probe, capture_output=True).returncode:
            print(f"left out: {PEERS[name].needs} is not installed", file=sys.stderr)
        else:
            pythons[name] = python
    samples = {name: defaultdict(list) for name in pythons}
    core = str(min(os.sched_getaffinity(0)))
    for _ in range(options.rounds):
        for name, python in pythons.items():
            figures = measure(PEERS[name], python, options.jobs)
            # UCXX spins away whole time slices there, at 8 ms a round trip.
            if "one_core" in options.jobs and name != "ucxx":
                figures["one_core"] = measure(PEERS[name], python, "round_trip", core)["round_trip"]
            for column, value in figures.items():
                samples[name][column].append(value)
    print(*tables(samples), sep="\n")
    if options.plot:
        plot(samples, options.plot)


if __name__ == "__main__":
    main()
