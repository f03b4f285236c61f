import pytest

from tests.ib.engine.rig import Fabric


@pytest.fixture
def fabric():
    with Fabric("udp") as made:
        yield made
