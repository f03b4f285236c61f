"""A peer's two processes, and the tables that compare one peer's figures with another's."""

import json
import operator
import os
import select
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Peer(NamedTuple):
    label: str
    module: str
    argument: str = ""
    environment: dict = {}  # noqa: RUF012
    needs: str = "sys"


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


def installed(peer, python):
    found = not subprocess.run(
        [python, "-c", f"import {peer.needs}"], capture_output=True
    ).returncode
    if not found:
        print(f"left out: {peer.needs} is not installed", file=sys.stderr)
    return found


def figure_table(peers, columns, samples):
    yield "| | " + " | ".join(title for title, _ in columns.values()) + " |"
    yield "|---" * (len(columns) + 1) + "|"
    for name, figures in samples.items():
        cells = [cell(figures.get(column), form) for column, (_, form) in columns.items()]
        yield f"| {peers[name].label} | {' | '.join(cells)} |"


def cell(values, form):
    if not values:
        return ""
    low, median, high = statistics.quantiles(values)
    return f"{form.format(median)} ±{(high - low) / 2 / median:.0%}"


RATIO_HEADING = (
    "\n| Path | Figure | Against | Ratio | Quartiles | Target | Met |\n" + "|---" * 7 + "|"
)


def ratio_row(titles, ours, theirs, target=""):
    """The median of each round's own ratio. A target reads like "<= 1.5"."""
    low, ratio, high = statistics.quantiles(map(operator.truediv, ours, theirs))
    met = ""
    if target:
        sense, bound = target.split()
        met = (
            "yes"
            if {"<=": operator.le, ">=": operator.ge}[sense](ratio, float(bound))
            else "**no**"
        )
    return f"| {' | '.join(titles)} | {ratio:.3g} | {low:.3g} to {high:.3g} | {target} | {met} |"
