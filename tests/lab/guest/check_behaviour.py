"""The suite that the soft backends pass, on the guest's devices and with smaller sizes."""

import pytest

from rdmacm_core.testing import Target, TransportSuite
from tests.lab.harness import IWARP, ROCE

# docs/operating/devices.md describes these.
FAULTS_OF_RXE = {
    "test_window_opens_nothing_beside_its_part": "it checks only the region's bounds",
    "test_send_that_cannot_invalidate_ends_the_connection_on_both_sides": "it tells no sender",
    "test_refused_request_of_the_peer_is_an_event_in_every_queue": "it raises no such event",
}


def target_on(link):
    ipv6_url = f"{link.transport}://[{link.guest6}]:0?backend=kernel"
    return Target(
        f"{link.transport}://{link.guest}:0?backend=kernel",
        ipv6_url=ipv6_url,
        second_url=ipv6_url,
        patience=20,
        large=1 << 19,
        many=24,
        overflow_backlog=True,  # The core keeps the backlog, so that of siw never overflows.
    )


class TestRxe(TransportSuite):
    @pytest.fixture
    def target(self, request):
        if fault := FAULTS_OF_RXE.get(request.node.originalname):
            pytest.xfail(fault)
        return target_on(ROCE)


class TestSiw(TransportSuite):
    @pytest.fixture
    def target(self):
        return target_on(IWARP)
