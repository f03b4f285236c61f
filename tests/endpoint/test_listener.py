"""A listener's limits, and clients that are slow, many or unwelcome."""

import gc
import logging
import select
import time
from types import SimpleNamespace

import pytest

import rdmacm_core as rdma
from rdmacm_core.endpoint.listening import accept_queue
from tests.endpoint import scripted
from tests.endpoint.scripted import PATIENCE, eventually


def test_only_allowed_networks_get_in(ends):
    listener = ends.listen(allow=["127.0.0.8/31"])
    with pytest.raises(rdma.Refused, match="not allowed"):
        rdma.connect(listener.addresses[0], source="127.0.0.10")
    _, server = ends.join(listener, source="127.0.0.9")
    assert server.peer_address.host == "127.0.0.9"


def test_past_max_connections_clients_are_refused_until_one_ends(ends):
    listener = ends.listen(max_connections=1)
    _, server = ends.join(listener)
    with pytest.raises(rdma.Refused, match="too many connections"):
        rdma.connect(listener.addresses[0])
    server.close()
    assert not ends.join(listener)[1].closed


def test_past_the_backlog_clients_are_refused(ends):
    listener = ends.listen(backlog=1)
    first = ends.submit(rdma.connect, listener.addresses[0], timeout=PATIENCE)
    assert select.select([listener], [], [], PATIENCE)[0]
    with pytest.raises(rdma.Refused, match="backlog is full"):
        rdma.connect(listener.addresses[0])
    assert (
        ends.keep(listener.accept(PATIENCE)).peer_address == ends.keep(first.result()).local_address
    )


def test_clients_that_stall_or_vanish_neither_hold_up_accept_nor_raise_from_it(ends):
    listener = ends.listen(max_handshakes=2, handshake_timeout=600)
    accepted = ends.submit(listener.accept, PATIENCE)
    scripted.dial(ends, listener).abort()
    oldest, newer = scripted.dial(ends, listener), scripted.dial(ends, listener)
    client = ends.keep(rdma.connect(listener.addresses[0], timeout=PATIENCE))
    assert ends.keep(accepted.result()).peer_address == client.local_address
    eventually(lambda: oldest.closed)
    assert not newer.closed


def test_a_client_that_never_commits_is_dropped_on_time(ends):
    listener = ends.listen(handshake_timeout="50 ms")
    dialled = ends.submit(scripted.dial, ends, listener)
    with pytest.raises(TimeoutError, match="handshake"):
        listener.get_request(PATIENCE).accept()
    with pytest.raises(rdma.ConnectionClosed):
        dialled.result().recv(PATIENCE)


def test_mismatched_framings_say_so(ends):
    with pytest.raises(rdma.Rejected) as caught:
        rdma.connect(ends.listen().addresses[0], framing="raw")
    assert b"needs message framing" in caught.value.private_data
    raw = ends.listen(framing="raw")
    ends.submit(raw.accept, PATIENCE)
    with pytest.raises(rdma.Unreachable, match='framing="raw"'):
        rdma.connect(raw.addresses[0])


def test_a_request_that_is_dropped_refuses_its_client(ends):
    listener = ends.listen()
    connecting = ends.submit(rdma.connect, listener.addresses[0], timeout=PATIENCE)
    listener.get_request(PATIENCE)
    gc.collect()
    with pytest.raises(rdma.Refused, match="unanswered"):
        connecting.result()


def test_too_much_private_data_fails_listen_and_not_each_client():
    with pytest.raises(rdma.InvalidArgument, match="at most 235"):
        rdma.listen("iwarp://127.0.0.1:0", private_data=bytes(236))


def test_a_taken_port_is_an_error_that_names_it(ends):
    listener = ends.listen()
    with pytest.raises(OSError, match=f"{listener.port}.*in use"):
        rdma.listen(listener.addresses[0])


def test_stats_count_what_became_of_each_client(ends):
    listener = ends.listen(allow="127.0.0.1")
    address = listener.addresses[0]
    _, first = ends.join(listener)
    ends.join(listener)
    with pytest.raises(rdma.Refused):
        rdma.connect(address, source="127.0.0.2")
    for _ in range(2):
        ends.submit(rdma.connect, address, timeout=PATIENCE)
        listener.get_request(PATIENCE).reject()
    with pytest.raises(rdma.Timeout):
        rdma.connect(address, timeout=0.2)
    ends.submit(rdma.connect, address, timeout=PATIENCE)
    first.close()
    expected = rdma.ListenerStats(accepted=2, refused=3, failed=1, waiting=1, open=1)
    eventually(lambda: listener.stats == expected)
    listener.close()
    assert (listener.stats.refused, listener.stats.waiting) == (4, 0)


def test_refusals_are_warnings_at_a_bounded_rate_and_one_kind_hides_no_other(ends, caplog):
    listener = ends.listen(allow="127.0.0.1")
    for _ in range(20):
        with pytest.raises(rdma.Refused):
            rdma.connect(listener.addresses[0], source="127.0.0.2")
    with pytest.raises(rdma.Rejected):
        rdma.connect(listener.addresses[0], framing="raw")
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert len(warnings) == 6 and listener.stats.refused == 21
    assert all("127.0.0.2" in text and "not allowed" in text for text in warnings[:5])
    assert "message framing" in warnings[5]


def test_a_failed_handshake_is_a_warning_and_the_applications_reject_is_none(ends, caplog):
    listener = ends.listen(handshake_timeout="50 ms")
    ends.submit(rdma.connect, listener.addresses[0], timeout=PATIENCE)
    listener.get_request(PATIENCE).reject()
    ends.submit(scripted.dial, ends, listener)
    with pytest.raises(rdma.Timeout):
        listener.get_request(PATIENCE).accept()
    (warning,) = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert "did not finish its handshake" in warning and f":{listener.port}" in warning


def test_slow_handshakes_keep_their_places_while_others_succeed(ends, monkeypatch):
    monkeypatch.setattr(accept_queue, "time", clock := SimpleNamespace(monotonic=time.monotonic))
    listener = ends.listen(max_handshakes=2, handshake_timeout=600)
    accepted = ends.submit(listener.accept, PATIENCE)
    slow, quick = scripted.dial(ends, listener), scripted.dial(ends, listener)
    clock.monotonic = lambda: time.monotonic() + 100
    quick.send(scripted.frame(scripted.COMMIT))
    ends.keep(accepted.result())
    accepted = ends.submit(listener.accept, PATIENCE)
    scripted.dial(ends, listener)
    ends.submit(scripted.dial, ends, listener)
    eventually(lambda: listener.stats.waiting == 3)
    slow.send(scripted.frame(scripted.COMMIT))
    assert ends.keep(accepted.result()).peer_address == slow.local_address
