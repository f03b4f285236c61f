"""The suite that we ship, on each profile of the stand-in (`make test-adapters`)."""

import dataclasses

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
        host.library.settings.keeps_up = request.param == "mlx5-roce"
        if "two_rails" not in request.node.name:
            return target
        name, plugin, second = f"{request.param}-2", TRANSPORTS[request.param], "198.51.100.10"
        if plugin == "ib":
            host.add_ib(name, "fe80::2:c903:2:1", {0xFFFF: second})
        elif plugin == "roce":
            host.add_roce(name, [second], profile=request.param)
        else:
            host.add_iwarp(name, second, profile=request.param)
        return dataclasses.replace(target, second_url=f"{plugin}://{second}:0?backend=kernel")
