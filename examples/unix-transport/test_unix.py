import pytest

from rdmacm_core.testing import Target, TransportSuite


class TestUnix(TransportSuite):
    @pytest.fixture
    def target(self):
        return Target("unix://@rdmacm-test-{}")
