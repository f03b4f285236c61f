"""Runs the suite on this host's own devices.

RDMACM_TEST_URL=roce://10.0.0.1:0 pytest --pyargs rdmacm_core.testing.conformance
"""

import os

import pytest

from rdmacm_core.testing import Target, TransportSuite


class TestDevice(TransportSuite):
    @pytest.fixture
    def target(self) -> Target:
        url = os.environ.get("RDMACM_TEST_URL")
        if not url:
            pytest.exit(
                "set RDMACM_TEST_URL to an address of this host, as in roce://10.0.0.1:0", 4
            )
        ipv6, second = (os.environ.get(f"RDMACM_TEST_{name}_URL") for name in ("IPV6", "SECOND"))
        return Target(url, ipv6_url=ipv6, second_url=second)
