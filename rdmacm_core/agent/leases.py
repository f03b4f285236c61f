"""When a share with a `ttl` ends.

The owner's thread revokes it, but may be kept from that by the GIL while its adapter goes on
serving. So the peer holds itself to the lease too, by a bound on the owner's clock: an answer was
written no earlier than its question was sent, whatever the two clocks read.
"""

import math

EARLY_SHARE, MOST_EARLY = 0.1, 0.05
"""A lease ends this much of its ttl early, up to these seconds, so as to be over by then."""
DRIFT = 1e-4
"""How much faster one host's clock may run than another's."""


def lease_end(now: float, ttl: float) -> float:
    return now + ttl - min(EARLY_SHARE * ttl, MOST_EARLY)


class OwnerClock:
    """The most that an owner's clock can read, at any time by ours."""

    def __init__(self) -> None:
        self.answers = 0
        self._at_our_zero = math.inf

    def learn(self, asked_at: float, reading: float) -> None:
        self.answers += 1
        self._at_our_zero = min(self._at_our_zero, reading - asked_at * (1 + DRIFT))

    def earliest(self, reading: float) -> float:
        """The earliest time by our clock at which the owner's can read this."""
        return (reading - self._at_our_zero) / (1 + DRIFT)
