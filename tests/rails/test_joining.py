"""How rails are found, admitted and replaced."""

import os
import struct

import pytest

import rdmacm_core as rdma
from rdmacm_core.endpoint import failover
from rdmacm_core.endpoint.connecting import dialer
from rdmacm_core.endpoint.connecting.attempt import Attempt
from rdmacm_core.runtime.service import service
from rdmacm_core.testing.processes import eventually
from tests.endpoint import proving, scripted
from tests.endpoint.conftest import PATIENCE, python  # noqa: F401
from tests.kernel.fakes import host, standin
from tests.kernel.gpus import dmabuf, gpu
from tests.rails.conftest import await_rails, break_all, break_rail, urls
from tests.support import gpu_node

__all__ = ["dmabuf", "gpu", "host", "standin"]

FABRICS = {"transports": ["roce:kernel", "iwarp"], "retry_backoff": 0.01, "retry_backoff_max": 0.05}
SECRET = b"s" * 32
RAILS = 16
DISCONNECTED = 10


def by_one_address(ends, **settings):
    listener = ends.listen("rdma://0.0.0.0:0", **FABRICS | settings)
    return ends.join(listener, f"rdma://localhost:{listener.port}", **FABRICS | settings)


def devices(conn):
    return [rail.device for rail in conn.rails if rail.up]


def carries(client, server):
    client.send(b"still here", PATIENCE)
    return server.recv(PATIENCE) == b"still here"


# Finding paths


@pytest.mark.parametrize("subnets", [1, 8])
def test_one_host_name_gives_eight_rails_on_eight_pairs(host, ends, subnets):
    gpu_node.build(host, [f"10.1.{index % subnets}.{10 + index}" for index in range(8)])
    client, server = by_one_address(ends, rails=8, secret=SECRET)
    await_rails(8, client, server)
    for end in client, server:
        assert sorted(devices(end)) == [f"mlx5_{index}" for index in range(8)]
        assert all(rail.local_address.host == rail.peer_address.host for rail in end.rails)
    assert client.device == "mlx5_4" and carries(client, server)


def test_fewer_rails_than_adapters_take_the_nearest(host, ends):
    gpu_node.build(host, [f"10.1.0.{10 + index}" for index in range(8)])
    client, server = by_one_address(ends, rails=4)
    await_rails(4, client, server)
    assert sorted(devices(client)) == [f"mlx5_{index}" for index in range(4, 8)]


def test_a_soft_rail_stands_in_for_an_adapter_and_gives_way_when_that_is_back(host, gpu, ends):
    for index in range(2):
        host.add_roce(f"mlx5_{index}", [f"10.1.{index}.1"])
    client, server = by_one_address(ends, rails=2)
    await_rails(2, client, server)
    local, remote = (
        client.register(gpu.array(1 << 20)),
        server.export(server.register(gpu.array(1 << 20), "r")),
    )
    host.write(host.port("mlx5_1") / "state", "1: DOWN")
    host.library.raise_cm_event("mlx5_1", DISCONNECTED)
    assert eventually(lambda: devices(client) == ["mlx5_0", "soft-iwarp"], PATIENCE)
    client.read(local, remote, PATIENCE)
    host.write(host.port("mlx5_1") / "state", "4: ACTIVE")
    assert eventually(lambda: devices(client) == devices(server) == ["mlx5_0", "mlx5_1"], PATIENCE)
    client.read(local, remote, PATIENCE)


def test_an_adapter_that_was_down_at_first_is_taken_up(host, ends):
    host.add_roce("mlx5_0", ["10.1.0.1"])
    host.add_roce("mlx5_1", ["10.1.1.1"])
    listener = ends.listen("rdma://0.0.0.0:0", rails=2, **FABRICS)
    host.library.fail("rdma_resolve_route", 110)
    client, server = ends.join(listener, f"127.0.0.1:{listener.port}", rails=2, **FABRICS)
    assert client.backend == "soft"
    host.library.fail("rdma_resolve_route", 0)
    assert eventually(lambda: sorted(devices(client)) == ["mlx5_0", "mlx5_1"], PATIENCE)
    assert carries(client, server)


def test_a_path_that_is_always_slow_gets_its_rail_in_the_end(host, ends, monkeypatch):
    monkeypatch.setattr(dialer, "FIRST_PATIENCE", 0.02)
    resolve_route = Attempt.resolve_route

    def slowly(attempt):
        is_open = lambda: attempt.cm_id.state is rdma.State.ADDR_RESOLVED  # noqa: E731
        service.call_later(0.1, lambda: is_open() and resolve_route(attempt))

    host.add_roce("mlx5_0", ["10.1.0.1"])
    client, server = by_one_address(ends, reconnect=True)
    monkeypatch.setattr(Attempt, "resolve_route", slowly)
    break_rail(client)
    assert carries(client, server)
    assert eventually(lambda: devices(client) == ["mlx5_0"], PATIENCE)


def test_one_rail_that_is_pinned_stays_on_its_path(host, ends):
    host.add_iwarp("cxgb4_0", "10.1.0.1")
    host.add_interface("lo", ["127.0.0.1"])
    listener = ends.listen("iwarp://0.0.0.0:0", reconnect=True)
    client, server = ends.join(listener, f"iwarp://127.0.0.1:{listener.port}", reconnect=True)
    break_rail(client)
    assert carries(client, server) and [rail.backend for rail in client.rails] == ["soft"]


@pytest.mark.parametrize(
    ("theirs", "cause"), [(1, "neither rails nor reconnect"), (2, "no other path")]
)
def test_a_missing_rail_is_a_warning_with_its_cause(ends, caplog, monkeypatch, theirs, cause):
    monkeypatch.setattr(failover, "MOMENT", 0.05)
    caplog.set_level("DEBUG", "rdmacm.rails")  # Repeated warnings go there.
    ends.pair({"rails": 2}, rails=theirs)
    assert eventually(lambda: cause in caplog.text, PATIENCE)


# Mending


@pytest.mark.parametrize("transport", ["iwarp", "roce", "ib"])
def test_one_rail_reconnects_though_listener_and_domain_are_closed(ends, transport):
    domain, settings = rdma.Domain(), {"reconnect": True, "secret": SECRET, "backend": "soft"}
    listener = ends.listen(*urls(transport), domain=domain, **settings)
    client, server = ends.join(listener, retry_backoff=0.01, **settings)
    listener.close(), domain.close()
    with pytest.raises(rdma.Refused, match="closed"):
        rdma.connect(listener.addresses[0], **settings)
    for end in client, server:
        await_rails(1, client, server)
        break_rail(end)
        assert carries(client, server)
    assert len(client.rails) == len(server.rails) == 1


def test_a_closed_listener_lets_go_of_its_port_with_its_last_connection(ends):
    before = len(rdma.resources())
    listener = ends.listen(reconnect=True)
    client, server = ends.join(listener, reconnect=True)
    listener.close(), client.close(), server.close()
    assert eventually(lambda: len(rdma.resources()) <= before, PATIENCE)


def test_a_new_listener_takes_the_port_and_the_connections_of_a_closed_one(ends):
    old = ends.listen(reconnect=True)
    client, server = ends.join(old, reconnect=True)
    old.close()
    new = ends.listen(old.addresses[0], secret=SECRET)
    assert carries(*ends.join(new, secret=SECRET))
    new.close()
    break_rail(client)
    assert carries(client, server)


@pytest.mark.parametrize("rails", [1, 2])
def test_a_peer_that_is_killed_is_known_to_be_gone(ends, python, rails):  # noqa: F811
    program = f"""
        listener = rdma.listen(address=sys.argv[1:], rails={rails}, reconnect=True)
        print(*listener.addresses, flush=True)
        listener.accept().recv()
    """
    process = python(program, *urls(*["iwarp"] * rails))
    settings = {"rails": rails, "reconnect": True, "failover_timeout": 600}
    client = ends.keep(rdma.connect(address=process.stdout.readline().split(), **settings))
    await_rails(rails, client)
    process.kill()
    with pytest.raises(rdma.ConnectionClosed, match=r"the peer is gone.*nobody listens"):
        client.recv(PATIENCE)


def test_a_peer_that_has_forgotten_the_connection_says_so(ends):
    client, server = ends.pair({"reconnect": True, "failover_timeout": 600}, reconnect=True)
    with service.lock:
        break_all(server, "cut")
        server.abort()
    with pytest.raises(rdma.ConnectionClosed, match=r"the peer is gone.*no such connection"):
        client.recv(PATIENCE)


# Admission, against a client written from the manual


@pytest.fixture(params=[SECRET, b""], ids=["secret", "open"])
def joining(request, ends):
    """Gives a function that asks to join a connection, and returns the kind of the reply."""
    secret = request.param
    listener = ends.listen(rails=2, secret=secret or None, allow="127.0.0.1")

    def dial(data, **settings):
        return ends.keep(
            rdma.connect(listener.addresses[0], framing="raw", private_data=data, **settings)
        )

    accepted = ends.submit(listener.accept, PATIENCE)
    if secret:
        peer = dial(asked := proving.request(secret, features=3 | RAILS))
        opened = proving.Opened(secret, asked, peer.private_data)
        next_key, commit = opened.next_key, opened.commit
    else:
        peer = dial(asked := scripted.greeting(features=3 | RAILS))
        next_key, commit = proving.mac(b"", "exchange", asked), os.urandom(16)
    peer.send(scripted.frame(scripted.COMMIT, commit))
    ends.keep(accepted.result())
    own_key = proving.mac(next_key, "join", commit)

    def ask(number, key=own_key, **settings):
        data = proving.mac(own_key, "id", b"")[:8] + struct.pack("!I", number)
        try:
            reply = dial(proving.request(key, data, proving.JOIN, features=3 | RAILS), **settings)
        except rdma.Rejected as error:
            reply = error
        return reply.private_data[3] & 15

    return ask


def test_a_rail_needs_the_connections_own_key_and_an_allowed_address(joining):
    assert joining(1, key=SECRET) == proving.UNKNOWN
    assert joining(1, source="127.0.0.2") == proving.UNAVAILABLE
    assert joining(1) == proving.ACCEPT


def test_no_number_is_admitted_twice(joining):
    replies = [joining(number) for number in (0, 2, 1, 2, 100, 3)]
    assert [reply == proving.ACCEPT for reply in replies] == [False, True, True, False, True, False]


def test_the_rails_that_may_be_joining_are_bounded(joining):
    replies = [joining(number) for number in range(1, 14)]
    assert replies[0] == proving.ACCEPT and replies[-1] == proving.UNAVAILABLE
