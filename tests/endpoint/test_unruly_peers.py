"""A peer that breaks the message protocol loses its connection, and costs bounded memory."""

import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rdmacm_core as rdma
from rdmacm_core.testing import connected_pair
from tests.endpoint import scripted as s
from tests.endpoint.scripted import PATIENCE, eventually, frame, next_frame, scripted_pair
from tests.support.fuzzing import parser_settings

BROKEN = {
    "no header": ([b"\1"], "no header"),
    "unknown kind": ([frame(9)], "kind 9"),
    "second commit": ([frame(s.COMMIT)], "kind 16"),
    "huge claim": ([frame(s.OFFER, word=4096, size=1 << 62)], "max_message_size"),
    "huge fragments": ([frame(s.BEGIN, size=1 << 31)], "max_message_size"),
    "long fragments": ([frame(s.BEGIN, b"ab", size=3), frame(s.MORE, b"cd")], "longer than"),
    "message in a message": ([frame(s.BEGIN, size=3), frame(s.DATA)], "out of place"),
    "stray fragment": ([frame(s.MORE, b"x")], "out of place"),
    "stray answer": ([frame(s.WRITTEN, word=5)], "out of place"),
    "two grants ahead": ([frame(s.GRANT, bytes(16), word=1)] * 2, "too many windows"),
    "made-up credits": ([frame(s.CREDIT, credits=1)], "more credits"),
    "too many ids": ([frame(s.ASK, bytes(8 * 65))], "too many at once"),
    "stray keys": ([frame(s.KEYS, bytes(48))], "not asked for"),
    "a fence with no rails": ([frame(s.FENCE, word=1)], "kind 25"),
    "a receipt with no rails": ([frame(s.RECEIVED, word=1)], "kind 24"),
    "joined from a client": ([frame(s.JOINED)], "kind 23"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_violation_ends_the_connection_after_what_came_before_it(ends, case):
    frames, cause = BROKEN[case]
    peer, conn = scripted_pair(ends)
    for message in [frame(s.DATA, b"good"), *frames]:
        peer.send(message)
    assert conn.recv(PATIENCE) == b"good"
    with pytest.raises(rdma.ConnectionClosed, match=cause):
        conn.recv(PATIENCE)


def test_a_peer_that_ignores_its_credits_is_cut_off_at_the_limit(ends):
    peer, conn = scripted_pair(ends, receive_limit=1, recv_depth=32)
    with contextlib.suppress(rdma.ConnectionClosed):
        for _ in range(200):
            peer.send(frame(s.DATA, b"x"))
    eventually(lambda: conn.closed)
    assert conn.stats.messages_received <= 40


def test_a_claim_of_a_gibibyte_costs_only_its_windows(ends):
    peer, conn = scripted_pair(ends)
    before = s.resident()
    peer.send(frame(s.OFFER, word=1 << 30, size=1 << 30))
    next_frame(peer, s.GRANT), next_frame(peer, s.GRANT)
    with pytest.raises(TimeoutError):
        conn.recv(0.05)
    assert s.resident() - before < 200 << 20  # Room for a sanitizer's shadow of the claim.


@pytest.mark.parametrize("size", [100_000, 5 << 20])
def test_a_peer_that_writes_nothing_shows_us_no_old_memory(ends, size):
    peer, conn = scripted_pair(ends)
    for _ in ("with a window for the offer", "with one granted ahead"):
        for _ in range(4):
            bytearray(b"secret!!") * (size // 8)
        received, left = ends.submit(conn.recv, PATIENCE), size
        peer.send(frame(s.OFFER, word=1 << 30, size=size))
        while left:
            length = min(s.next_window(peer).length, left)
            peer.send(frame(s.WRITTEN, word=length))
            left -= length
        assert not any(received.result())


def test_a_windows_key_dies_with_its_answer(ends):
    peer, conn = scripted_pair(ends)
    buffer = bytearray(5)
    received = ends.submit(conn.recv_into, buffer, PATIENCE)
    peer.send(frame(s.OFFER, word=4096, size=5))
    window = s.next_window(peer)
    peer.write(peer.register(b"first"), window)
    peer.send(frame(s.WRITTEN, word=5))
    assert received.result() == 5
    with contextlib.suppress(rdma.ConnectionClosed):
        peer.write(peer.register(b"later"), window)
    eventually(lambda: conn.closed)
    assert buffer == b"first"


@pytest.mark.parametrize("window", [(0, 0, 0), (0, 0, 1 << 30), (2**64 - 1, 0, 100)])
def test_a_grant_that_cannot_be_filled(ends, window):
    peer, conn = scripted_pair(ends)
    sent = ends.submit(conn.send, bytes(100_000), PATIENCE)
    next_frame(peer, s.OFFER)
    peer.send(frame(s.GRANT, struct.pack("!QII", *window), word=1))
    with pytest.raises(rdma.ConnectionClosed, match="granted a window"):
        sent.result()


NUMBERS = st.sampled_from([0, 0, 1, 2, 5, 64, 40_000, 2**32 - 1])
FRAMES = st.builds(
    frame,
    st.sampled_from([*range(8), *range(16, 28)]),
    st.binary(max_size=20) | st.builds(struct.Struct("!QII").pack, NUMBERS, NUMBERS, NUMBERS),
    st.sampled_from([0, 0, 0, 1]),
    NUMBERS,
    NUMBERS,
)


@parser_settings
@given(st.lists(FRAMES, max_size=6))
def test_any_frames_end_in_connection_closed_and_nothing_else(ends, caplog, frames):
    with rdma.listen("iwarp://127.0.0.1:0") as listener:
        accepted = ends.submit(listener.accept, PATIENCE)
        peer = s.dial(ends, listener)
        peer.send(frame(s.COMMIT))
        conn = accepted.result()
    conn.send(bytes(40_000), timeout=0)
    with contextlib.suppress(rdma.ConnectionClosed):
        for message in [*frames, frame(s.CLOSE)]:
            peer.send(message)
    with pytest.raises(rdma.ConnectionClosed) as caught:
        for _ in range(len(frames) + 1):
            conn.recv(PATIENCE)
    assert "interrupted" not in str(caught.value)
    assert not [record for record in caplog.records if record.exc_info]
    conn.abort(), peer.abort()


def test_a_peer_that_never_reads_does_not_starve_another(ends):
    _, stuck = scripted_pair(ends)
    blocked = ends.submit(stuck.send, bytes(1 << 20))
    with connected_pair() as (client, server):
        client.send(b"still here")
        assert server.recv(PATIENCE) == b"still here"
    assert not blocked.done()
