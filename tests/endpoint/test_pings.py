"""A listener answers pings by itself."""

import pytest

import rdmacm_core as rdma
from rdmacm_core.endpoint.connecting.connector import ping
from rdmacm_core.endpoint.listening import pings
from rdmacm_core.errors import Unauthorized
from tests.endpoint.scripted import PATIENCE, eventually
from tests.support.targets import SOFT_TARGETS

NOBODY = rdma.ListenerStats(accepted=0, refused=0, failed=0, waiting=0, open=0)


def pinged(ends, listener, **settings):
    return ends.keep(ping(rdma.EndpointConfig(address=listener.addresses[0], **settings), PATIENCE))


@pytest.mark.parametrize("name", SOFT_TARGETS)
def test_the_application_sees_nothing_and_gives_nothing_away(ends, name):
    listener = ends.listen(SOFT_TARGETS[name].url, private_data=b"ours", rails=2)
    before = len(rdma.resources())
    conn = pinged(ends, listener, rails=2)
    conn.flush(PATIENCE)
    assert (conn.transport, conn.private_data, listener.stats) == (name, b"", NOBODY)
    conn.close()
    eventually(lambda: len(rdma.resources()) <= before)


def test_a_ping_needs_the_secret_and_an_allowed_address(ends):
    listener = ends.listen(secret="s" * 32, allow="127.0.0.1")
    pinged(ends, listener, secret="s" * 32).flush(PATIENCE)
    with pytest.raises(Unauthorized):
        pinged(ends, listener)
    with pytest.raises(rdma.Refused, match="not allowed"):
        pinged(ends, listener, secret="s" * 32, source="127.0.0.2")


def test_pings_are_bounded_in_number_and_end_with_the_listener(ends):
    listener = ends.listen()
    oldest, *others = (pinged(ends, listener) for _ in range(pings.MAX_PINGS + 1))
    eventually(lambda: oldest.closed)
    assert not any(conn.closed for conn in others)
    listener.close()
    eventually(lambda: all(conn.closed for conn in others))


def test_a_ping_is_bounded_in_time(ends, monkeypatch):
    monkeypatch.setattr(pings, "PING_LIFETIME", 0.5)
    conn = pinged(ends, ends.listen())
    eventually(lambda: conn.closed)
