"""Tokens and keys on the wire, against a peer that is written from protocol.md."""

import errno
import struct

import pytest

import rdmacm_core as rdma
from tests.endpoint import scripted as s
from tests.endpoint.scripted import PATIENCE, frame, next_frame, scripted_pair

WRITABLE, READABLE, LIVE, REACHABLE = 2, 4, 8, 16
ANSWER = struct.Struct("!IIQQQQII")


def id_of(token):
    return (token.address >> 48 << 32 | token.rkey).to_bytes(8)


def ask(peer, *tokens):
    peer.send(frame(s.ASK, b"".join(map(id_of, tokens))))
    return list(ANSWER.iter_unpack(next_frame(peer, s.KEYS)[16:]))


def test_keys_open_what_was_exported_until_the_asker_hears_that_it_is_revoked(ends):
    peer, conn = scripted_pair(ends)
    region = conn.register(bytearray(b"0123456789"), "r")
    whole, part, unasked = conn.export(region), conn.export(region[3:7]), conn.export(region[:1])
    of_whole, of_part, of_nothing = ask(peer, whole, part, rdma.RemoteRegion(0, 1, 1))
    flags, rkey, address, length, place, *_ = of_part
    assert (flags, length, place - of_whole[4]) == (READABLE | LIVE | REACHABLE, 4, 3)
    assert not any(of_nothing)
    peer.read(peer.register(sink := bytearray(4)), rdma.RemoteRegion(address, rkey, 4), PATIENCE)
    assert sink == b"3456"
    conn.revoke(unasked), conn.revoke(part)
    assert next_frame(peer, s.REVOKED)[16:] == id_of(part)
    assert [bool(answer[0] & LIVE) for answer in ask(peer, whole, part)] == [True, False]


def test_a_key_is_asked_for_once_and_again_after_it_is_revoked(ends):
    peer, conn = scripted_pair(ends)
    key = peer.export(peer.register(b"0123456789", "r"))
    token, local = rdma.RemoteRegion(7 << 48, 9, 10), conn.register(sink := bytearray(2))
    transfer = conn.start_read(local, token[4:6])
    assert next_frame(peer, s.ASK)[16:] == id_of(token)
    flags = READABLE | LIVE | REACHABLE
    peer.send(frame(s.KEYS, ANSWER.pack(flags, key.rkey, key.address, 10, 0, 0, 0, 0)))
    transfer.wait(PATIENCE)
    assert sink == b"45"
    conn.read(local, token[8:], PATIENCE)
    assert sink == b"89"
    peer.send(frame(s.REVOKED, id_of(token))), peer.send(frame(s.DATA))
    conn.recv(PATIENCE)
    transfer = conn.start_read(local, token[:2])
    next_frame(peer, s.ASK), peer.send(frame(s.KEYS, bytes(48)))
    with pytest.raises(rdma.InvalidArgument):
        transfer.wait(PATIENCE)
    assert not conn.closed


@pytest.mark.parametrize(
    "answer", [(2**64 - 1, 10, 0, 0, 0, 0), (0, 10, 2**64 - 1, 0, 0, 0), (0, 10, 0, 0, 0, 2)]
)
def test_a_key_that_wraps_or_has_a_long_witness_ends_the_connection(ends, answer):
    peer, conn = scripted_pair(ends)
    transfer = conn.start_write(conn.register(b"x"), rdma.RemoteRegion(0, 1, 1))
    next_frame(peer, s.ASK)
    peer.send(frame(s.KEYS, ANSWER.pack(WRITABLE | LIVE | REACHABLE, 1, *answer)))
    with pytest.raises(rdma.ConnectionClosed, match="wraps, or a witness"):
        transfer.wait(PATIENCE)


def test_live_exports_have_a_limit_and_the_same_slice_counts_once(ends, monkeypatch):
    monkeypatch.setattr("rdmacm_core.endpoint.registrations.MAX_EXPORTS", 2)
    conn, _ = ends.pair()
    region = conn.register(bytearray(10), "r")
    first, _ = conn.export(region[:1]), conn.export(region[:2])
    assert conn.export(region[:1]) == first
    with pytest.raises(rdma.RdmaOSError, match="revoke some") as caught:
        conn.export(region[:3])
    assert caught.value.errno == errno.ENOBUFS
    conn.revoke(first)
    assert conn.export(region[:3]).length == 3
