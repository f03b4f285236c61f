"""Runs us beside the peers on loopback, two processes each.

They take short turns at each job, and a ratio is the median over the rounds, so that a host whose
speed drifts treats all alike.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from pairs import RATIO_HEADING, Pair, Peer, figure_table, installed, ratio_row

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

PEERS = {
    "socket": Peer("Blocking TCP socket", "peer_socket"),
    "polling": Peer("Polling TCP socket", "peer_polling"),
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
# Peer, figure, the peer to compare with, and the ratio's bound.
RATIOS = [
    ("iwarp", "round_trip", "socket", ""),
    ("iwarp", "round_trip", "polling", "<= 1.3"),
    ("iwarp", "one_core", "socket", "<= 1.5"),
    ("iwarp", "stream", "socket", ">= 0.9"),
    ("iwarp", "messages", "socket", ">= 1"),
    ("iwarp", "messages", "zmq", ""),
    ("iwarp", "connections", "socket", ">= 0.1"),
    ("aio", "round_trip", "streams", "<= 1"),
    ("aio", "round_trip", "ucxx", "<= 1"),
    ("aio", "stream", "streams", ">= 1"),
    ("aio", "stream", "ucxx", ">= 1.1"),
    ("aio", "connections", "streams", ">= 0.33"),
    ("roce", "round_trip", "socket", ""),
    ("roce", "one_core", "socket", "<= 1.8"),
    ("roce", "stream", "socket", ">= 0.6"),
    ("roce", "connections", "socket", ""),
]
# These spin away whole time slices on one core, at milliseconds a round trip.
NEED_TWO_CORES = ("polling", "ucxx")


def tables(samples):
    yield from figure_table(PEERS, COLUMNS, samples)
    yield RATIO_HEADING
    for name, column, other, target in RATIOS:
        ours, theirs = (samples.get(each, {}).get(column) for each in (name, other))
        if ours and theirs:
            figure = COLUMNS[column][0].split(",")[0]
            titles = PEERS[name].label.strip("*"), figure, PEERS[other].label
            yield ratio_row(titles, ours, theirs, target)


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
        if installed(PEERS[name], python):
            pythons[name] = python
    samples = {name: defaultdict(list) for name in pythons}
    with ExitStack() as stack:
        pairs = {name: Pair(PEERS[name], python, stack) for name, python in pythons.items()}
        for pair in pairs.values():
            pair.run("round_trip")  # So that none is still starting while another is timed.
        for _ in range(options.rounds):
            for job in options.jobs.split(","):
                for name, pair in pairs.items():
                    if job != "one_core" or name not in NEED_TWO_CORES:
                        for column, value in pair.run(job).items():
                            samples[name][column].append(value)
        for pair in pairs.values():
            pair.finish()
    print(*tables(samples), sep="\n")
    if options.plot:
        plot(samples, options.plot)


if __name__ == "__main__":
    main()
