"""The suite that we ship, on each profile of the stand-in (`make test-adapters`)."""

import pytest

from rdmacm_core.testing import TransportSuite
from tests.kernel.standin import TRANSPORTS

pytestmark = pytest.mark.adapters


class TestStandIn(TransportSuite):
    @pytest.fixture(params=TRANSPORTS)
    def target(self, host, request):
        target = host.add_adapter(request.param, large=1 << 20, many=50, overflow_backlog=True)
        if request.param == "mlx5-ib":  # So that one profile has a deep send queue.
            host.write(host.port("mlx5-ib") / "rate", "400 Gb/sec (4X NDR)")
        return target
