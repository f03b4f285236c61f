"""This checkout beside an earlier release, on soft iWARP: python bench/release.py ITS_PYTHON

A pair of processes keeps its luck, of several percent, for life. So every round starts new ones.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack

from pairs import Pair, Peer

PEER = Peer("Soft iWARP", "peer_rdmacm", "iwarp")
JOBS = "round_trip", "stream", "messages", "connections", "start_up"
TURNS = 6
FIGURES = {
    "round_trip": "Time for a round trip",
    "stream": "Speed of a stream",
    "messages": "Small messages a second",
    "connection_cpu": "CPU to connect and close",
    "start_up": "Time from starting Python to the first connection",
}


def one_round(release):
    """Each figure's median ratio over the turns."""
    ratios = defaultdict(list)
    with ExitStack() as stack:
        now, then = pairs = [Pair(PEER, python, stack) for python in (sys.executable, release)]
        for pair in pairs:
            pair.run("round_trip")  # So that none is still starting while another is timed.
        for _ in range(TURNS):
            pairs.reverse()  # Whoever goes first meets what the last job has left running.
            for job in JOBS:
                results = {pair: pair.run(job) for pair in pairs}
                for figure in FIGURES.keys() & results[now].keys():
                    ratios[figure].append(results[now][figure] / results[then][figure])
        for pair in pairs:
            pair.finish()
    return {figure: statistics.median(each) for figure, each in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="one that has the release installed")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    rounds = [one_round(options.python) for _ in range(options.rounds)]
    print("| | Now, over the release | Quartiles |\n|---|---|---|")
    for figure, title in FIGURES.items():
        low, median, high = statistics.quantiles(each[figure] for each in rounds)
        print(f"| {title} | {median:.2f} | {low:.2f} to {high:.2f} |")


if __name__ == "__main__":
    main()
