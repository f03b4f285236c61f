"""Shared memory passes the suite that we ship, by address and through a folder."""

import pytest

from rdmacm_core.testing import Target, TransportSuite


class TestByAddress(TransportSuite):
    @pytest.fixture
    def target(self):
        return Target("shm://127.0.0.1:0", ipv6_url="shm://[::1]:0")


@pytest.mark.slow
class TestThroughAFolder(TransportSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def target(cls, tmp_path_factory):
        return Target(f"shm://{tmp_path_factory.mktemp('shm')}/{{}}")
