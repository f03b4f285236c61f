"""Where the tests reach each soft backend."""

import random

from rdmacm_core.testing import Target


def own_loopback():
    """Soft RoCE has one UDP port, so test runs that share a host each need their own address."""
    draw = random.SystemRandom().randrange
    return f"127.{draw(1, 255)}.{draw(256)}.{draw(2, 255)}"


SOFT_TARGETS = {
    "iwarp": Target("iwarp://127.0.0.1:0?backend=soft", ipv6_url="iwarp://[::1]:0?backend=soft"),
    "roce": Target(
        f"roce://{own_loopback()}:0?backend=soft", ipv6_url="roce://[::1]:0?backend=soft"
    ),
    "ib": Target("ib://127.0.0.1:0?backend=soft", ipv6_url="ib://[::1]:0?backend=soft"),
}
