"""Several fabrics at once: one listener, and a client that races them."""

import gc
import logging
import time

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing import Faults
from tests.endpoint.scripted import PATIENCE, eventually
from tests.support.targets import own_loopback

ALL = ["ib", "roce", "iwarp"]


@pytest.fixture
def url():
    return f"rdma://{own_loopback()}:0?backend=soft"


def target(listener):
    return listener.addresses[0].on(None)


def test_one_config_file_serves_three_fabrics_on_one_port(ends, tmp_path):
    path = tmp_path / "endpoints.toml"
    path.write_text(
        f'[endpoints.store]\naddress = "{own_loopback()}:0"\n'
        'transports = ["ib", "roce", "iwarp"]\nbackend = "soft"\n'
    )
    listener = ends.listen(rdma.load_config(path)["store"])
    assert [(a.transport, a.port) for a in listener.addresses] == [(n, listener.port) for n in ALL]
    pairs = [ends.join(listener, str(address)) for address in listener.addresses]
    for name, (client, server) in zip(ALL, pairs, strict=True):
        client.send(name.encode())
        assert (server.transport, server.recv(PATIENCE)) == (name, name.encode())


def test_a_silent_first_fabric_costs_the_stagger_and_leaves_nothing(ends, url):
    gc.collect()
    before = rdma.resources()
    with Faults("roce") as faults, rdma.listen(url, transports=["roce", "iwarp"]) as listener:
        faults.drop()
        client, server = ends.join(listener, target(listener), transports=["roce", "iwarp"])
        assert (client.transport, server.transport) == ("iwarp", "iwarp")
        assert len(rdma.resources()) == len(before) + 4  # Two listening, two connected.
        client.close(), server.close()
    assert rdma.resources() == before


def test_the_next_fabric_starts_after_the_stagger_and_not_before(ends, url):
    with Faults("roce") as faults:
        listener = ends.listen(url, transports=["roce", "iwarp"])
        faults.drop()
        with pytest.raises(TimeoutError, match="roce") as caught:
            rdma.connect(
                target(listener), transports=["roce", "iwarp"], connect_stagger=60, timeout=0.4
            )
    assert "iwarp" not in str(caught.value)
    assert rdma.EndpointConfig().connect_stagger < 1


@pytest.mark.parametrize("answer", ["accept", "reject"])
def test_the_server_sees_one_request_for_all_attempts(ends, url, answer):
    listener = ends.listen(url, transports=ALL)
    connecting = ends.submit(
        rdma.connect, target(listener), transports=ALL, connect_stagger=0, timeout=PATIENCE
    )
    request = listener.get_request(PATIENCE)
    eventually(lambda: sum(r.state is rdma.State.REQUEST_PENDING for r in rdma.resources()) == 3)
    if answer == "accept":
        server, client = ends.keep(request.accept()), ends.keep(connecting.result())
        assert server.transport == client.transport
        server.send(b"one")
        assert client.recv(PATIENCE) == b"one"
    else:
        request.reject(b"no")
        with pytest.raises(rdma.Rejected) as caught:
            connecting.result()
        assert caught.value.private_data == b"no"
    with pytest.raises(TimeoutError):
        listener.get_request(0.1)


def test_an_applications_reject_is_final(ends, url):
    listener = ends.listen(url, transports=["roce", "iwarp"])
    settings = {"transports": ["roce", "iwarp"], "connect_stagger": 60, "connect_retries": 5}
    connecting = ends.submit(rdma.connect, target(listener), timeout=PATIENCE, **settings)
    listener.get_request(PATIENCE).reject()
    with pytest.raises(rdma.Rejected):
        connecting.result()
    with pytest.raises(TimeoutError):
        listener.get_request(0.1)


def test_when_all_fail_one_error_gives_each_cause(ends, url):
    with Faults("roce") as faults:
        listener = ends.listen(url, transports=["roce"])
        faults.drop()
        with pytest.raises(OSError) as caught:
            rdma.connect(
                target(listener), transports=["roce", "iwarp"], connect_stagger=0, timeout=1
            )
    assert "soft roce to" in str(caught.value) and "no answer within 1 s" in str(caught.value)
    assert "soft iwarp to" in str(caught.value) and "nobody listens" in str(caught.value)


def test_addresses_are_tried_in_order(ends):
    with rdma.listen("iwarp://127.0.0.1:0") as gone:
        pass
    listener = ends.listen()
    config = rdma.EndpointConfig(address=[f"127.0.0.1:{gone.port}", f"localhost:{listener.port}"])
    client, _ = ends.join(listener, config)
    assert client.peer_address.port == listener.port


def test_a_config_without_an_address_takes_one_at_connect(ends):
    listener = ends.listen(private_data=b"x")
    config = rdma.EndpointConfig(source="127.0.0.9", max_message_size=10)
    with pytest.raises(rdma.ConfigError, match="needs an address"):
        rdma.connect(config)
    _, server = ends.join(listener, f"rdma://127.0.0.1:{listener.port}", config=config)
    assert server.peer_address.host == "127.0.0.9"
    with pytest.raises(rdma.InvalidArgument, match="max_message_size"):
        server.send(bytes(11))


def test_a_wildcard_listener_takes_both_families(ends):
    listener = ends.listen("rdma://[::]:0")
    for host in ("127.0.0.1", "[::1]"):
        client, server = ends.join(listener, f"rdma://{host}:{listener.port}")
        assert server.peer_address == client.local_address


def test_a_named_transport_must_open():
    with pytest.raises(OSError, match="kernel"):
        rdma.listen("roce://127.0.0.1:0?backend=kernel")


def test_a_device_that_does_not_exist_is_named_beside_those_that_do():
    with pytest.raises(OSError, match=r"mlx5_9.*soft-iwarp"):
        rdma.connect("iwarp://127.0.0.1:1", device="mlx5_9")


def test_retries_back_off_and_are_logged(caplog):
    with rdma.listen("iwarp://127.0.0.1:0") as gone:
        pass
    began = time.monotonic()
    with caplog.at_level(logging.INFO, "rdmacm"), pytest.raises(rdma.Refused):
        rdma.connect(
            gone.addresses[0], connect_retries=3, retry_backoff=0.01, retry_backoff_max=0.03
        )
    pauses = [r.args[-1] for r in caplog.records if "trying again" in r.message]
    assert pauses == [0.01, 0.02, 0.03]
    assert time.monotonic() - began >= sum(pauses)


def test_one_domain_serves_connections_on_two_devices(ends, url):
    domain = ends.stack.enter_context(rdma.Domain())
    region = domain.register(b"registered once", "r")
    listener = ends.listen(url, transports=["roce", "iwarp"], domain=domain)
    for address in listener.addresses:
        client, server = ends.join(listener, address)
        copy = bytearray(len(region))
        client.read(client.register(copy), server.export(region), PATIENCE)
        assert copy == b"registered once"


def test_the_source_may_be_a_name(ends):
    _, server = ends.pair(client={"source": "localhost"})
    assert server.peer_address.is_loopback
