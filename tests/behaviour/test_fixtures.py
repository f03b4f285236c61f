"""The fixtures that we ship for applications' own tests."""

import time

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing import Faults, connected_pair
from rdmacm_core.testing.checks.messages import passes
from rdmacm_core.testing.rig import Rig
from tests.support.targets import SOFT_TARGETS


@pytest.fixture(params=SOFT_TARGETS)
def faults(request):
    with Faults(request.param) as faults:
        yield faults


@pytest.fixture
def rig(faults, request):
    with Rig(SOFT_TARGETS[request.node.callspec.params["faults"]]) as rig:
        yield rig


def test_connected_pair_is_connected_and_then_closed():
    with connected_pair(max_message_size="1 KiB") as (client, server):
        server.send(b"hello")
        assert client.recv(timeout=10) == b"hello"
        with pytest.raises(ValueError):
            client.send(bytes(1025))
    assert client.closed and server.closed


def test_refuse_lasts_until_restore(faults, rig):
    listener = rig.listen()
    faults.refuse()
    with pytest.raises(rdma.Refused):
        rig.connect(listener.addresses[0])
    faults.restore()
    passes(rig, *rig.connect_to(listener))


def test_delay_holds_a_request_back(faults, rig):
    listener = rig.listen()
    faults.delay(0.1)
    with pytest.raises(TimeoutError):
        rig.connect(listener.addresses[0], timeout=0.02)
    start = time.monotonic()
    pair = rig.connect_to(listener)
    assert time.monotonic() - start >= 0.1
    passes(rig, *pair)


def test_drop_silences_requests(faults, rig):
    listener = rig.listen()
    faults.drop()
    with pytest.raises(TimeoutError):
        rig.connect(listener.addresses[0], timeout=0.05)
    with pytest.raises(rdma.Timeout):
        listener.get_request(timeout=0)


def test_drop_silences_a_connection_until_keepalive_ends_it(faults, rig):
    client, server = rig.connections(keepalive=0.05, keepalive_timeout=0.2)
    faults.drop()
    client.send(b"lost")
    with pytest.raises(rdma.ConnectionClosed):
        server.recv(timeout=10)


def test_cut_ends_connections_and_spares_the_listener(faults, rig):
    listener = rig.listen()
    waiting = [rig.start(end.recv) for end in rig.connect_to(listener)]
    faults.cut()
    for waiter in waiting:
        with pytest.raises(rdma.ConnectionClosed):
            waiter.result()
    passes(rig, *rig.connect_to(listener))


def test_close_raises_if_the_link_was_cut_before_the_peer_had_everything(faults, rig):
    client, _ = rig.connections()
    faults.drop()
    client.send(b"lost")
    faults.cut()
    with pytest.raises(rdma.ConnectionClosed):
        client.close()


def test_device_removal_reaches_every_waiter(faults, rig):
    listener = rig.listen()
    client, server = rig.connect_to(listener)
    unanswered = rig.listening()
    connecting = rig.start(lambda: rig.connect(unanswered.address.on(rig.transport)))
    unanswered.take_request()
    waiting = [connecting, *map(rig.start, (client.recv, server.recv, listener.accept))]
    faults.remove_device()
    for waiter in waiting:
        with pytest.raises(rdma.DeviceRemoved):
            waiter.result()
    with pytest.raises(OSError, match="removed"):
        rig.listen()


def test_faults_end_with_their_block():
    with Faults("iwarp") as faults:
        faults.refuse()
        with pytest.raises(rdma.InvalidState):
            Faults("iwarp").__enter__()
    with connected_pair() as (client, _):
        assert not client.closed


def test_leaving_a_pair_logs_nothing(caplog, monkeypatch):
    abort = rdma.Connection.abort

    def abort_and_dawdle(connection):
        abort(connection)
        time.sleep(0.05)  # The other end has time to hear of it.

    monkeypatch.setattr(rdma.Connection, "abort", abort_and_dawdle)
    with connected_pair() as (client, server):
        server.send(b"unread")
    assert server.closed and client.closed
    assert caplog.records == []
