from contextlib import ExitStack

import pytest

from tests.ib.fabric import Fabric


@pytest.fixture
def fabric(tmp_path_factory, monkeypatch):
    """Soft subnets that no other test can see."""
    root = tmp_path_factory.mktemp("ib") / "subnets"
    monkeypatch.setenv("RDMACM_IB_DIR", str(root))
    with ExitStack() as stack:
        yield Fabric(root, stack)
