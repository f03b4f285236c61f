"""Reads and writes a KV cache's worth of scattered blocks, beside NIXL, Mooncake and a socket.

Those engines listen on every address, so run this in a network namespace, as `make bench` does.
"""

import argparse
import signal
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack

from pairs import RATIO_HEADING, Pair, Peer, figure_table, installed, ratio_row

NIXL = {"NIXL_LOG_LEVEL": "ERROR", "UCX_LOG_LEVEL": "fatal", "UCX_NET_DEVICES": "lo"}
NIXL_TCP = NIXL | {"UCX_TLS": "tcp"}
NIXL_TUNED = NIXL_TCP | {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
MOONCAKE = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_LOG_LEVEL": "ERROR",
}
PEERS = {
    "socket": Peer("Blocking TCP socket, not scattered", "peer_blocks", "socket"),
    "iwarp": Peer("**Soft iWARP**", "peer_blocks", "iwarp"),
    "nixl": Peer("NIXL over TCP", "peer_blocks", "nixl", NIXL_TCP, "nixl_cu12"),
    "nixl_tuned": Peer(
        "NIXL over TCP, 256 KiB segments", "peer_blocks", "nixl", NIXL_TUNED, "nixl_cu12"
    ),
    "mooncake": Peer("Mooncake over TCP", "peer_blocks", "mooncake", MOONCAKE, "mooncake.engine"),
}
WAYS = "read", "write"
# A block's size, and the bounds on our ratio to the better engine and to the socket.
SIZES = {4096: (">= 3", ">= 0.6"), 65536: (">= 2", ">= 0.85")}
COLUMNS = {
    f"{way} {size}": (f"{way.upper()}, {size >> 10} KiB, GB/s", "{:.2f}")
    for size in SIZES
    for way in WAYS
}
# A time, the time to compare it with, and the ratio's bound.
DELAYS = [
    ("start", "Starting 100,000 spans", "copy", "Copying their array", "<= 20"),
    ("round_trip", "A round trip beside 1 GiB", "whole", "The transfer", "<= 0.02"),
    ("cancel", "Cancelling 1 GiB", "whole", "The transfer", "<= 0.05"),
]


def take_turn(pair, job):
    """Some engines spin while they are idle, so each pair runs only for its turn."""
    for side in pair.sides:
        side.send_signal(signal.SIGCONT)
    figures = [pair.run(f"{step} {job}") for step in ("fill", "move", "check")][1]
    for side in pair.sides:
        side.send_signal(signal.SIGSTOP)
    return figures[job]


def throughput(pythons, rounds):
    samples = {name: defaultdict(list) for name in pythons}
    with ExitStack() as stack:
        pairs = {name: Pair(PEERS[name], python, stack) for name, python in pythons.items()}
        for pair in pairs.values():
            take_turn(pair, "read 4096")  # The first makes the connection.
        for _ in range(rounds):
            for job in COLUMNS:
                for name, pair in pairs.items():
                    samples[name][job].append(take_turn(pair, job))
    yield from figure_table(PEERS, COLUMNS, samples)
    yield RATIO_HEADING
    for job, (title, _) in COLUMNS.items():
        ours, targets = samples["iwarp"][job], SIZES[int(job.split()[1])]
        engines = [name for name in ("nixl", "mooncake") if name in samples]
        better = sorted(engines, key=lambda name: statistics.median(samples[name][job]))[-1:]
        bounds = dict.fromkeys(better, targets[0]) | {"nixl_tuned": "", "socket": targets[1]}
        for other, target in bounds.items():
            if other not in samples:
                continue
            titles = "Soft iWARP", title.removesuffix(", GB/s"), PEERS[other].label
            yield ratio_row(titles, ours, samples[other][job], target)


def delays(rounds):
    samples = defaultdict(list)
    with ExitStack() as stack:
        pair = Pair(Peer("The long transfer", "peer_long_transfer"), sys.executable, stack)
        for way in WAYS * rounds:
            for name, value in pair.run(way).items():
                samples[name].append(value)
        pair.finish()
    yield RATIO_HEADING
    for way in WAYS:
        for figure, title, other, other_title, target in DELAYS:
            ours, theirs = samples[f"{way} {figure}"], samples[f"{way} {other}"]
            titles = (
                f"Soft iWARP, {way.upper()}",
                f"{title}: {statistics.median(ours):.2f} ms",
                f"{other_title}: {statistics.median(theirs):.2f} ms",
            )
            yield ratio_row(titles, ours, theirs, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--engines-python", default=sys.executable, help="one that has NIXL and Mooncake"
    )
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("quartiles need at least 3 rounds")
    pythons = dict.fromkeys(("socket", "iwarp"), sys.executable) | {
        name: options.engines_python
        for name in ("nixl", "nixl_tuned", "mooncake")
        if installed(PEERS[name], options.engines_python)
    }
    print(*throughput(pythons, options.rounds), *delays(options.rounds), sep="\n")


if __name__ == "__main__":
    main()
