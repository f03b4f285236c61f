"""A window that is granted before its OFFER, seen from a scripted peer."""

import contextlib
import os
import random
import struct

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing import connected_pair
from tests.endpoint import scripted as s
from tests.endpoint.scripted import PATIENCE, eventually, frame, next_window, scripted_pair

WINDOW = 4096


def offer(peer, size):
    peer.send(frame(s.OFFER, word=WINDOW, size=size))


def fill(peer, window, data):
    peer.write(peer.register(data), window[: len(data)])
    peer.send(frame(s.WRITTEN, word=len(data)))


@pytest.fixture
def warm(ends):
    """A pair that has carried one large message, and the window for the next."""
    peer, conn = scripted_pair(ends)
    received = ends.submit(conn.recv, PATIENCE)
    offer(peer, 5)
    fill(peer, next_window(peer), b"first")
    assert received.result() == b"first"
    return peer, conn, next_window(peer)


def test_a_message_that_fits_needs_no_answer_and_keeps_its_place(warm):
    peer, conn, ahead = warm
    offer(peer, 6)
    fill(peer, ahead, b"second")
    peer.send(frame(s.DATA, b"third"))
    assert [conn.recv(PATIENCE), conn.recv(PATIENCE)] == [b"second", b"third"]


@pytest.mark.parametrize("cuts", [[WINDOW + 9], [10, WINDOW - 1]])
@pytest.mark.parametrize("receiver_waits", [True, False])
def test_the_head_of_a_longer_message_reaches_its_buffers(ends, warm, cuts, receiver_waits):
    peer, conn, ahead = warm
    data, buffers = os.urandom(WINDOW + 9), [bytearray(size) for size in cuts]
    received = receiver_waits and ends.submit(conn.recv_into, buffers, PATIENCE)
    offer(peer, len(data))
    rest = receiver_waits and next_window(peer)
    fill(peer, ahead, data[:WINDOW])
    peer.flush(PATIENCE)
    received = received or ends.submit(conn.recv_into, buffers, PATIENCE)
    fill(peer, rest or next_window(peer), data[WINDOW:])
    assert received.result() == len(data) and b"".join(buffers) == data


def test_it_shrinks_to_the_message_before_it_leads_to_the_users_memory(ends, warm):
    peer, conn, ahead = warm
    memory = bytearray(WINDOW)
    received = ends.submit(conn.recv_into, memoryview(memory)[:5], PATIENCE)
    offer(peer, 5)
    next_window(peer)  # It comes once the message has a destination.
    with contextlib.suppress(rdma.ConnectionClosed):
        peer.write(peer.register(b"x" * 6), ahead[:6])
    with pytest.raises(rdma.ConnectionClosed, match="outside its region"):
        received.result()
    assert not any(memory)


def test_it_outlasts_the_abort_of_the_message_before(ends, warm):
    peer, conn, ahead = warm
    received = ends.submit(conn.recv, PATIENCE)
    offer(peer, 5)
    further = next_window(peer)
    peer.write(peer.register(b"drop"), ahead[:4])
    peer.send(frame(s.WRITTEN))
    peer.send(frame(s.ABORT))
    offer(peer, 4)
    fill(peer, further, b"kept")
    assert received.result() == b"kept"


def test_a_sender_fills_it_with_the_message_and_nothing_beyond(ends):
    peer, conn = scripted_pair(ends)
    memory = bytearray(200_000)
    window = peer.export(peer.register(memory, "w"))
    peer.send(frame(s.GRANT, struct.pack("!QII", window.address, window.rkey, len(window)), word=1))
    conn.send(memoryview(b"x" * 200_000)[:100_000], PATIENCE)
    assert s.next_frame(peer, s.WRITTEN) == frame(s.WRITTEN, word=100_000)
    assert memory == b"x" * 100_000 + bytes(100_000)


@pytest.mark.parametrize("scheme", ["iwarp", "roce", "ib"])
def test_mixed_sizes_with_impatient_callers_arrive_whole_and_in_order(ends, scheme):
    chance = random.Random(1)
    sizes = [9, 40_000, 1 << 20, (2 << 20) + 1, 7 << 20]
    source, sent = memoryview(chance.randbytes(8 << 20)), []
    messages = [source[at:][: chance.choice(sizes)] for at in range(80)]

    def send_all():
        for number, message in enumerate(messages):
            with contextlib.suppress(TimeoutError):
                client.send(message, PATIENCE if number % 3 else 0.0005)
                sent.append(message)
        client.send(b"", PATIENCE)

    with connected_pair(f"{scheme}://127.0.0.1:0", receive_limit=4 << 20) as (client, server):
        sending, got, memory = ends.submit(send_all), [], memoryview(bytearray(8 << 20))
        while not got or got[-1]:
            cut, timeout = chance.choice([0, 100, 1 << 20]), chance.choice([0, 0.0005, PATIENCE])
            with contextlib.suppress(TimeoutError):
                got.append(bytes(memory[: server.recv_into([memory[:cut], memory[cut:]], timeout)]))
        sending.result()
    assert got[:-1] == [bytes(message) for message in sent]


def test_an_idle_connection_gives_the_spare_pages_back(ends):
    peers = []
    for _ in range(32):
        peer, conn = scripted_pair(ends)
        peer.send(frame(s.OFFER, word=1 << 30, size=5))
        fill(peer, next_window(peer), b"first")
        peers.append((peer, conn, next_window(peer)))
    data, buffer = b"x" * (2 << 20), bytearray(2 << 20)
    before = s.resident()
    for peer, conn, ahead in peers:
        assert conn.recv(PATIENCE) == b"first"
        peer.write(peer.register(data), ahead)
        peer.send(frame(s.OFFER, word=1 << 30, size=len(data)))
        peer.send(frame(s.WRITTEN, word=len(data)))
        assert conn.recv_into(buffer, PATIENCE) == len(data) and buffer == data
    eventually(lambda: s.resident() - before < 16 << 20)
