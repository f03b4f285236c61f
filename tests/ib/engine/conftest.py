import pytest

from tests.ib.engine.rig import Fabric


@pytest.fixture(params=["local", "udp"])
def fabric(request):
    with Fabric(request.param) as made:
        yield made


@pytest.fixture
def subnet():
    with Fabric("local") as made:
        yield made
