import queue

import pytest

import rdmacm_core as rdma
from rdmacm_core.endpoint.connecting import connector
from rdmacm_core.endpoint.connecting.background import BackgroundConnect
from tests.endpoint.scripted import PATIENCE, eventually


def start(listener, **settings):
    outcomes = queue.SimpleQueue()
    config = rdma.EndpointConfig(address=listener.addresses[0], **settings)
    return BackgroundConnect(config, None, outcomes.put), outcomes


@pytest.mark.parametrize("slow", [False, True])
def test_it_gives_a_connection(ends, monkeypatch, slow):
    monkeypatch.setattr(connector, "SLOW_HANDSHAKE", 0 if slow else PATIENCE)
    listener = ends.listen()
    _, outcomes = start(listener)
    server = ends.keep(listener.accept(PATIENCE))
    ends.keep(outcomes.get(timeout=PATIENCE)).send(b"hello")
    assert server.recv(PATIENCE) == b"hello"


def test_it_gives_the_error(ends):
    _, outcomes = start(ends.listen(), connect_timeout=0.05)
    assert isinstance(outcomes.get(timeout=PATIENCE), rdma.Timeout)


def test_closing_it_withdraws_the_request(ends):
    listener = ends.listen()
    attempt, outcomes = start(listener)
    eventually(lambda: listener.stats.waiting)
    attempt.close()
    eventually(lambda: listener.stats.failed)
    assert outcomes.empty()
