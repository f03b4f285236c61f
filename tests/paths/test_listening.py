"""A listener opens what it can, warns of the rest, and takes it up when it appears."""

import errno
import socket

import pytest

import rdmacm_core as rdma
from rdmacm_core.endpoint.listening import binding
from rdmacm_core.transport import Address, service
from rdmacm_iwarp.soft import port_mapper
from tests.endpoint.scripted import eventually
from tests.support.targets import own_loopback

ABSENT = "192.0.2.10"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(binding, "RETRY_INTERVAL", 0.02)


def transports(listener):
    return [address.transport for address in listener.addresses]


def test_a_second_service_does_without_soft_roce_until_the_first_has_gone(ends, caplog):
    here = own_loopback()
    with socket.socket(type=socket.SOCK_DGRAM) as first_service:
        first_service.bind((here, 4791))
        listener = ends.listen(f"{here}:0", transports=["roce", "iwarp"])
        assert transports(listener) == ["iwarp"]
        with pytest.raises(OSError, match="4791") as caught:
            rdma.listen(f"roce://{here}:{listener.port}")
        assert caught.value.errno == errno.EADDRINUSE
    eventually(lambda: transports(listener) == ["roce", "iwarp"])
    assert {address.port for address in listener.addresses} == {listener.port}
    assert ends.join(listener)[1].transport == "roce"
    [warning] = caplog.messages
    assert "without roce" in warning and "4791" in warning


@pytest.mark.parametrize("wildcard", [False, True])
def test_its_own_port_being_taken_is_fatal(wildcard):
    with socket.create_server((own_loopback(), 0)) as other:
        here, port = other.getsockname()
        with pytest.raises(OSError) as caught:
            rdma.listen(("*" if wildcard else here, port), transports=["ib:soft", "iwarp"])
    assert caught.value.errno == errno.EADDRINUSE


def test_with_rails_a_missing_nic_is_taken_up_when_it_appears(host, ends, caplog):
    addresses = ["127.0.0.1:0", f"{ABSENT}:0"]
    with pytest.raises(OSError, match=ABSENT):
        rdma.listen(address=addresses)
    with rdma.listen(address=addresses, rails=2) as listener:
        assert transports(listener) == ["iwarp"]
        assert f"without {ABSENT}" in caplog.text
        with service.lock:
            host.add_roce("mlx5_0", [ABSENT])
        eventually(lambda: Address(ABSENT, listener.port) in listener.addresses)


def test_the_default_order_is_quiet_about_absent_adapters_and_takes_up_new_ones(host, caplog):
    with rdma.listen("*:0") as listener:
        assert transports(listener) == ["iwarp"]
        with service.lock:
            host.add_roce("mlx5_0", [ABSENT])
        eventually(lambda: transports(listener) == ["roce", "iwarp"])
    assert not caplog.messages


@pytest.mark.parametrize("device", [None, "mlx5_1"])
def test_a_wildcard_listens_on_the_gids(host, ends, device):
    for rank in (0, 1):
        host.add_ib(f"mlx5_{rank}", f"fe80::1:{rank + 1}", {0xFFFF: None})
    with rdma.listen("*:0", device=device) as listener:
        client, server = ends.join(listener, f"ib://gid:[fe80::1:2]:{listener.port}")
        assert (server.backend, server.device) == ("kernel", "mlx5_1")
        client.abort(), server.abort()


def test_the_port_mapper_is_left_to_iwpmd_on_a_host_with_an_iwarp_device(host):
    def is_free():
        with socket.socket(type=socket.SOCK_DGRAM) as iwpmd:
            try:
                iwpmd.bind((own_loopback(), port_mapper.PORT))
            except OSError:
                return False
        return True

    with rdma.listen("iwarp://*:0?backend=soft"):
        assert not is_free()
    host.add_iwarp("cxgb4_0", ABSENT)
    was_free = is_free()  # Another test's listener may have it.
    with rdma.listen("iwarp://*:0?backend=soft"):
        assert is_free() or not was_free
