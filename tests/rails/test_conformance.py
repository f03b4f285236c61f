"""The conformance suite's checks of connections, on connections that have two rails."""

import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.aio import rails as aio_rails
from rdmacm_core.endpoint.rails import connection as rails
from rdmacm_core.testing import Target
from rdmacm_core.testing.checks.asynchronous import AsyncioChecks
from rdmacm_core.testing.checks.closing import ClosingChecks
from rdmacm_core.testing.checks.messages import MessageChecks
from rdmacm_core.testing.checks.promises import PromiseChecks
from rdmacm_core.testing.checks.regions import RegionChecks
from rdmacm_core.testing.rig import Rig
from tests.rails.conftest import await_rails


class RigWithRails(Rig):
    """A listener's URL stands for two transports, so one address gives two paths."""

    def new_config(self, url=None, **settings):
        return super().new_config(url, rails=2, failover_timeout=0.2, **settings)

    def listen(self, url=None, **settings):
        return super().listen(url, transports=TRANSPORTS, **settings)

    def connect(self, address, **settings):
        conn = super().connect(address.on(None), transports=TRANSPORTS, **settings)
        assert isinstance(conn, rails.BundledConnection)
        return conn

    def connections(self, **settings):
        await_rails(2, *(pair := super().connections(**settings)))
        return pair

    def remote(self, run, **settings):
        conn, peer = super().remote(lambda c, p: await_rails(2, c) or run(c, p), **settings)
        await_rails(2, conn)
        return conn, peer


TRANSPORTS = ["iwarp", "roce"]


@pytest.mark.rails
class TestTwoRails(PromiseChecks, AsyncioChecks, ClosingChecks, RegionChecks, MessageChecks):
    # A key that the peer refuses fails only its transfer here. See test_connection.py.
    test_read_without_permission_raises_and_gets_nothing = None
    test_write_without_permission_raises_by_the_flush = None
    test_token_is_useless_once_its_region_is_closed = None
    test_token_is_useless_on_another_connection = None

    @pytest.fixture
    def rig(self, request):
        needs = getattr(request.function, "needs", ())
        if "raw" in request.node.name or any(need.startswith("not ") for need in needs):
            pytest.skip("not for rails")
        with RigWithRails(Target("rdma://127.0.0.1:0")) as rig:
            yield rig


DESCRIBE_THE_FIRST_RAIL = {
    *("transport", "backend", "device", "capabilities"),
    *("local_address", "peer_address", "private_data"),
}
CALL_WHAT_IS_OVERRIDDEN = {
    *("read", "write", "read_many", "write_many", "start_read", "start_write"),
    *("register_dmabuf", "close"),
}


@pytest.mark.parametrize(
    ("plain", "bundled"),
    [
        (rdma.Connection, rails.BundledConnection),
        (rdma.Transfer, rails.BundledTransfer),
        (aio.Connection, aio_rails.BundledConnection),
        (aio.Transfer, aio_rails.BundledTransfer),
    ],
)
def test_no_public_call_goes_past_the_bundle_to_the_first_rail(plain, bundled):
    public = [name for name in dir(plain) if not name.startswith("_")]
    inherited = {name for name in public if getattr(plain, name) is getattr(bundled, name)}
    assert inherited <= DESCRIBE_THE_FIRST_RAIL | CALL_WHAT_IS_OVERRIDDEN
