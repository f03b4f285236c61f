"""The suite that the soft backends pass, on the guest's devices and with smaller sizes."""

import pytest

from rdmacm_core.testing import Target, TransportSuite
from tests.lab.harness import IWARP, ROCE


def target_on(link):
    return Target(
        f"{link.transport}://{link.guest}:0?backend=kernel",
        ipv6_url=f"{link.transport}://[{link.guest6}]:0?backend=kernel",
        patience=20,
        large=1 << 19,
        many=24,
        overflow_backlog=True,  # The core keeps the backlog, so that of siw never overflows.
    )


class TestRxe(TransportSuite):
    @pytest.fixture
    def target(self):
        return target_on(ROCE)


class TestSiw(TransportSuite):
    @pytest.fixture
    def target(self):
        return target_on(IWARP)
