"""When a rail is judged to have fallen silent, on a virtual clock."""

import math
from types import SimpleNamespace

import pytest

from rdmacm_core.endpoint.failover import LOOK_INTERVAL, Liveness


class Path:
    """A rail whose probes are answered after `delay`, though never within `outage`."""

    def __init__(self, delay=0.0, outage=(0, 0), trickles=False):
        self.signs, self.delay, self.outage, self.trickles = Liveness(), delay, outage, trickles
        self.answers, self.due = 0, None

    def look(self, now):
        works = not self.outage[0] <= now < self.outage[1]
        if works and self.due is not None and now >= self.due:
            self.answers, self.due = self.answers + 1, None
        self.answers += works and self.trickles
        status = SimpleNamespace(answers=self.answers, retired=0, probing=self.due is not None)
        self.signs.look(status, now)
        if self.signs.may_probe(now):
            self.due = now + self.delay


def first_verdict(*paths):
    """The time at which a path is first found silent, and its index."""
    for now in (step * LOOK_INTERVAL for step in range(300)):
        for path in paths:
            path.look(now)
        for index, path in enumerate(paths):
            if path.signs.is_silent(other.signs for other in paths):
                return now, index
    return None


def test_a_dead_rail_beside_a_live_one_is_found_in_about_half_a_second():
    now, index = first_verdict(Path(), Path(outage=(1, math.inf)))
    assert index == 1 and 1.3 < now < 1.7


@pytest.mark.parametrize(
    "paths",
    [
        pytest.param([{"outage": (1, math.inf)}], id="there is no witness"),
        pytest.param([{"outage": (1, 20)}] * 2, id="the peer is paused"),
        pytest.param([{"outage": (1, 20)}, {"outage": (1, 20.15)}], id="and wakes unevenly"),
        pytest.param([{}, {"outage": (1, 1.25)}], id="a packet is lost"),
        pytest.param([{}, {"delay": 5, "trickles": True}], id="a probe waits behind data"),
    ],
)
def test_no_rail_is_given_up_when(paths):
    assert first_verdict(*(Path(**each) for each in paths)) is None
