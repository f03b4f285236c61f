"""Shared memory beside UCXX's and NIXL's on one host, and beside our own soft iWARP.

NIXL listens on every address, so run this in a network namespace, as `make bench` does.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack

from pairs import RATIO_HEADING, Pair, Peer, figure_table, installed, ratio_row
from transfers import NIXL, take_turn

UCX = {"UCX_TLS": "posix,self", "UCX_LOG_LEVEL": "fatal"}
MESSAGES = {
    "shm": Peer("**Shared memory**", "peer_same_host", "shm"),
    "iwarp": Peer("**Soft iWARP**", "peer_same_host", "iwarp"),
    "unix": Peer("The example plugin, in plain Python", "peer_same_host", "unix"),
    "ucxx": Peer("UCXX on shared memory, spinning", "peer_same_host", "ucxx", UCX, "ucxx"),
}
BLOCKS = {
    "shm": Peer("**Shared memory**", "peer_blocks", "shm"),
    "iwarp": Peer("**Soft iWARP**", "peer_blocks", "iwarp"),
    "nixl": Peer("NIXL on one host", "peer_blocks", "nixl", NIXL, "nixl_cu12"),
}
# A job, its column's title, the peer to compare with, and the ratio's bound.
MESSAGE_JOBS = [
    ("round_trip", "Round trip, us", "ucxx", "<= 1"),
    (f"stream {1 << 20}", "Stream of 1 MiB, GB/s", "ucxx", ">= 1"),
    (f"stream {64 << 20}", "Stream of 64 MiB, GB/s", "ucxx", ">= 1"),
]
BLOCK_JOBS = [
    ("read 256", "READ, 256 B, GB/s", "iwarp", ">= 3"),
    ("read 4096", "READ, 4 KiB, GB/s", "nixl", ">= 4"),
    ("read 65536", "READ, 64 KiB, GB/s", "nixl", ">= 1.3"),
    ("write 4096", "WRITE, 4 KiB, GB/s", "nixl", ""),
    ("write 65536", "WRITE, 64 KiB, GB/s", "nixl", ""),
]
TABLES = {
    "messages": (MESSAGES, MESSAGE_JOBS, lambda pair, job: pair.run(job)[job]),
    "blocks": (BLOCKS, BLOCK_JOBS, take_turn),
}


def compare(peers, jobs, measure, pythons, rounds):
    with ExitStack() as stack:
        pairs = {}
        for name, peer in peers.items():
            if installed(peer, python := pythons.get(name, sys.executable)):
                pairs[name] = Pair(peer, python, stack)
                measure(pairs[name], jobs[1][0])  # The first makes the connection.
        samples = {name: defaultdict(list) for name in pairs}
        for _ in range(rounds):
            for job, *_ in jobs:
                for name, pair in pairs.items():
                    samples[name][job].append(measure(pair, job))
    yield from figure_table(peers, {job: (title, "{:.2f}") for job, title, _, _ in jobs}, samples)
    yield RATIO_HEADING
    for job, title, other, target in jobs:
        if other in samples:
            titles = "Shared memory", title.rpartition(",")[0], peers[other].label.strip("*")
            yield ratio_row(titles, samples["shm"][job], samples[other][job], target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--ucxx-python", default=sys.executable, help="one that has ucxx-cu12")
    parser.add_argument("--engines-python", default=sys.executable, help="one that has NIXL")
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("quartiles need at least 3 rounds")
    pythons = {"ucxx": options.ucxx_python, "nixl": options.engines_python}
    for table in options.tables:
        print(*compare(*TABLES[table], pythons, options.rounds), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
