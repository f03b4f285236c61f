import errno

import pytest

import rdmacm_core as rdma
from rdmacm_core.runtime.service import service
from rdmacm_core.testing.processes import eventually
from tests.endpoint.conftest import PATIENCE, ends  # noqa: F401
from tests.support.targets import own_loopback


def urls(*transports):
    return [f"{transport}://{own_loopback()}:0" for transport in transports]


def rails_up(conn):
    return sum(rail.up for rail in conn.rails)


def await_rails(count, *conns):
    assert eventually(lambda: all(rails_up(conn) == count for conn in conns), PATIENCE), conns[
        0
    ].rails


def break_rail(conn, index=0):
    """As when the transport reports a failure."""
    rails = [rail for rail in conn._association.rails if rail.up]
    if rails:
        rails[index % len(rails)].end(rdma.ConnectionClosed("the cable was cut", errno.ENETDOWN))


def break_all(conn, *causes):
    with service.lock:
        for rail, cause in zip(list(conn._association.rails), causes, strict=True):
            rail.end(rdma.ConnectionClosed(cause))


@pytest.fixture
def joined(ends):  # noqa: F811
    """Makes a listener, a client and a server whose rails are all up."""

    def join(transports=("iwarp", "iwarp"), client=None, **shared):
        shared = {"rails": len(transports), "retry_backoff": 0.01, "backend": "soft", **shared}
        listener = ends.listen(rdma.EndpointConfig(address=urls(*transports), **shared))
        config = rdma.EndpointConfig(address=listener.addresses, **shared | (client or {}))
        pair = ends.join(listener, config)
        await_rails(min(shared["rails"], config.rails), *pair)
        return listener, *pair

    return join
