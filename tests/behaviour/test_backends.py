"""Every backend that needs no device passes the suite that we ship."""

import pytest

from rdmacm_core.testing import Target, TransportSuite
from tests.support import pipes
from tests.support.example import registered
from tests.support.targets import SOFT_TARGETS


class TestSoftIwarp(TransportSuite):
    @pytest.fixture
    def target(self):
        return SOFT_TARGETS["iwarp"]


class TestSoftRoce(TransportSuite):
    @pytest.fixture
    def target(self):
        return SOFT_TARGETS["roce"]


class TestSoftIb(TransportSuite):
    @pytest.fixture
    def target(self):
        return SOFT_TARGETS["ib"]


class TestSendOnlyOverPipes(TransportSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def target(cls, tmp_path_factory):
        with registered(pipes):
            yield Target(f"pipes://{tmp_path_factory.mktemp('pipes')}/{{}}", large=1 << 19, many=50)
