"""The bytes that are stored or sent. A stored token keeps its meaning in every release."""

import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rdmacm_core as rdma
from rdmacm_core.endpoint.greeting import BadGreeting, decode_greeting
from tests.endpoint import scripted
from tests.endpoint.scripted import PATIENCE, frame, next_frame
from tests.support.fuzzing import parser_settings


def test_region_token():
    token = bytes.fromhex("524d5201 cafef00d 00007f0000001000 0000000000002000")
    remote = rdma.RemoteRegion.from_bytes(token)
    assert remote == rdma.RemoteRegion(0x7F0000001000, 0xCAFEF00D, 8192)
    assert remote.to_bytes() == token
    assert remote[16:32] == rdma.RemoteRegion(0x7F0000001010, 0xCAFEF00D, 16)
    assert "cafef00d" not in repr(remote).lower() and str(0xCAFEF00D) not in repr(remote)


@pytest.mark.parametrize(
    ("token", "cause"),
    [(b"", "not a region token"), (b"RMR\2" + bytes(20), "version 2"), (b"RMR\1", "24 bytes")],
)
def test_bad_region_token(token, cause):
    with pytest.raises(rdma.InvalidArgument, match=cause):
        rdma.RemoteRegion.from_bytes(token)


@parser_settings
@given(
    st.sampled_from([b"", b"RMR", b"RMR\1"]),
    st.binary(max_size=24) | st.binary(min_size=20, max_size=20),
)
def test_any_token_round_trips_or_is_refused(start, rest):
    with contextlib.suppress(rdma.InvalidArgument):
        assert rdma.RemoteRegion.from_bytes(start + rest).to_bytes() == start + rest


@parser_settings
@given(
    st.sampled_from(
        [b"", b"\xd2\x4d", b"\xd2\x4d\2\x08", b"\xd2\x4d\2\2\3\0", b"\xd2\x4d\2\3\x60\0"]
    ),
    st.binary(max_size=60),
)
def test_any_greeting_round_trips_or_is_a_violation(start, rest):
    with contextlib.suppress(BadGreeting):
        assert (start + rest).startswith(decode_greeting(start + rest).encode())


def test_a_whole_conversation(ends):
    listener = ends.listen(private_data=b"hi", recv_depth=32)
    accepted = ends.submit(listener.accept, PATIENCE)
    peer = scripted.dial(ends, listener, data=b"v1")
    assert peer.private_data == bytes.fromhex("d24d 02 02 03 02 0020 001040 0040000000") + b"hi"
    peer.send(frame(scripted.COMMIT))
    conn = ends.keep(accepted.result())
    assert conn.private_data == b"v1"

    peer.send(frame(scripted.BEGIN, b"dropped", size=100))
    peer.send(frame(scripted.ABORT))
    peer.send(frame(scripted.BEGIN, b"frag", size=9))
    peer.send(frame(scripted.MORE, b"ments"))
    assert conn.recv(PATIENCE) == b"fragments"

    peer.send(frame(scripted.OFFER, word=1 << 20, size=5))
    received = ends.submit(conn.recv, PATIENCE)
    grant = next_frame(peer, scripted.GRANT)
    assert grant[:16] == frame(scripted.GRANT, word=1)
    peer.write(peer.register(b"large"), rdma.RemoteRegion(*struct.unpack("!QII", grant[16:])))
    peer.send(frame(scripted.WRITTEN, word=5))
    assert received.result() == b"large"
    assert peer.recv(PATIENCE)[:16] == frame(scripted.GRANT, word=2)

    conn.send(b"small")
    assert peer.recv(PATIENCE) == bytes.fromhex("0000000000000000 00000002 01 00 0000") + b"small"
    conn.close()
    assert peer.recv(PATIENCE) == frame(scripted.CLOSE, size=1)


def test_a_newer_client_with_unknown_features_is_answered_in_our_version(ends):
    listener = ends.listen()
    ends.submit(listener.accept, PATIENCE)
    assert scripted.dial(ends, listener, version=9, features=0x83).private_data[2] == 2


def test_an_older_client_is_told_both_versions(ends):
    with pytest.raises(rdma.Rejected) as caught:
        scripted.dial(ends, ends.listen(), version=1)
    assert b"version 2 of the protocol, not version 1" in caught.value.private_data


def test_a_peer_without_write_gets_large_messages_in_fragments(ends):
    listener = ends.listen()
    accepted = ends.submit(listener.accept, PATIENCE)
    peer = scripted.dial(ends, listener, features=0)
    peer.send(frame(scripted.COMMIT))
    ends.keep(accepted.result()).send(bytes(50_000))
    assert peer.recv(PATIENCE)[:16] == frame(scripted.BEGIN, size=50_000)


def test_a_flush_reads_the_probe_target_that_the_peer_offers(ends):
    domain = ends.stack.enter_context(rdma.Domain())
    target = domain.register(bytearray(1), "r")
    listener = ends.listen()
    known = ends.join(ends.listen(framing="raw"), framing="raw", domain=domain)[0].export(target)
    trailer = struct.pack("!QI", known.address, known.rkey)
    accepted = ends.submit(listener.accept, PATIENCE)
    greeting = scripted.greeting(features=3 | 8, data=b"v1", trailer=trailer)
    settings = {"framing": "raw", "private_data": greeting, "domain": domain}
    ends.keep(rdma.connect(listener.addresses[0], **settings)).send(frame(scripted.COMMIT))
    conn = ends.keep(accepted.result())
    assert conn.private_data == b"v1"
    conn.flush(PATIENCE)
    target.close()  # An empty READ would not notice.
    with pytest.raises(rdma.ConnectionClosed):
        conn.flush(PATIENCE)


@pytest.mark.parametrize("trailer", [bytes(11), b"\xff" * 12], ids=["cut", "wraps"])
def test_a_bad_probe_target_is_refused(ends, trailer):
    with pytest.raises(rdma.Rejected):
        scripted.dial(ends, ends.listen(), features=3 | 8, trailer=trailer)
