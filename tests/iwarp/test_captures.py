"""Linux's siw talking to itself: we read each capture, and write the same bytes."""

import struct

import pytest

from rdmacm_core import EventType
from rdmacm_core.verbs import Access, Opcode, RecvRequest, SendRequest, WcStatus
from rdmacm_iwarp.soft import mpa
from tests.iwarp import wire
from tests.support.pcap import CAPTURES

NAMES = sorted(path.name for path in CAPTURES.glob("iwarp-*.pcap"))
EVERYTHING = Access.REMOTE_READ | Access.REMOTE_WRITE


@pytest.mark.parametrize("name", NAMES)
def test_start_up_frames_decode_and_encode_to_the_same_bytes(name):
    streams = wire.captured_streams(name)
    if "no-listener" in name:
        assert streams == (b"", b"")
        return
    for is_reply, stream in enumerate(streams):
        data, _ = wire.split_mpa(stream)
        frame = mpa.decode(data, bool(is_reply))
        assert (frame.revision, frame.crc, frame.reject) == (
            2,
            False,
            is_reply and "reject" in name,
        )
        assert mpa.encode(frame) == data


def test_linuxs_reject_reaches_the_user_with_its_data(bench):
    request, reply = wire.captured_streams("iwarp-reject.pcap")
    depth = mpa.decode(request, False).enhancement.ird
    peer, _ = bench.request_to_peer(bytes(range(1, 11)), depth, crc=False, ready_to_receive=())
    assert peer.read_mpa() == request
    peer.send(reply)
    assert bench.expect(EventType.REJECTED).private_data == bytes(range(1, 13))


def rekeyed(frame, at, region, base):
    """Linux's keys and addresses were its own, so put ours in their place."""
    offset = int.from_bytes(frame[at + 4 : at + 12]) - base
    return frame[:at] + struct.pack("!IQ", region.rkey, region.address + offset) + frame[at + 12 :]


@pytest.mark.parametrize("piece", [1, 1 << 20], ids=["bytewise", "at once"])
def test_we_stand_in_for_linuxs_passive_side(bench, piece):
    active, passive = map(wire.split_mpa, wire.captured_streams("iwarp-multi-segment.pcap"))
    base = struct.unpack("<Q", mpa.decode(passive[0], True).private_data[:8])[0]
    peer, event = bench.request_from_peer(active[0], crc=False)
    inbox, memory = bytearray(4096), bytearray(16384)
    region = event.id.pd.register(memory, EVERYTHING)
    event.id.qp.post_recv(RecvRequest([event.id.pd.register(inbox)[:]]))
    event.id.accept(mpa.decode(passive[0], True).private_data)
    assert peer.read_mpa() == passive[0]

    sent = {wire.SEND: b"", wire.WRITE: b""}
    for frame in wire.split_fpdus(active[1]):
        opcode, end = frame[3] & 0xF, 2 + int.from_bytes(frame[:2])
        if opcode == wire.READ_REQUEST:
            source = int.from_bytes(frame[40:48]) - base
            frame = rekeyed(frame, 36, region, base)
        elif opcode == wire.WRITE:
            sent[opcode] += frame[16:end]
            frame = rekeyed(frame, 4, region, base)
        else:
            sent[opcode] += frame[20:end]
        for at in range(0, len(frame), piece):
            peer.send(frame[at : at + piece])

    (received,) = event.id.recv_cq.poll(timeout=wire.PATIENCE)
    assert (received.byte_len, inbox[:3501]) == (3501, sent[wire.SEND])
    response, linuxs = peer.read_fpdu(), wire.split_fpdus(passive[1])[0]
    assert response[3:16] == linuxs[3:16]
    assert len(sent[wire.WRITE]) == 3501 and sent[wire.WRITE] in memory
    assert response[16 : 16 + 3501] == memory[source : source + 3501]


def test_we_stand_in_for_linuxs_rping_server(bench):
    active, passive = map(wire.split_mpa, wire.captured_streams("iwarp-rping.pcap"))
    peer, event = bench.request_from_peer(active[0], crc=False)
    server, memory = event.id, bytearray(1024)
    region = server.pd.register(memory)
    server.accept()
    peer.read_mpa()
    theirs = iter(wire.split_fpdus(active[1]))
    expected = wire.split_fpdus(passive[1])
    assert len(expected) == 8

    def advertised():
        server.qp.post_recv(RecvRequest([region[:16]]))
        peer.send(next(theirs))
        assert server.recv_cq.poll(timeout=wire.PATIENCE)[0].byte_len == 16
        return struct.unpack("!QII", memory[:16])

    for read, go_ahead, write, done in (expected[:4], expected[4:]):
        address, rkey, size = advertised()
        data = region[64 : 64 + size]
        server.qp.post_send(SendRequest(Opcode.READ, [data], 0, True, address, rkey))
        ours, response = peer.read_fpdu(), next(theirs)
        assert (ours[:20], ours[32:]) == (read[:20], read[32:])  # All but the sink.
        peer.send(response[:4] + ours[20:32] + response[16:])
        assert server.send_cq.poll(timeout=wire.PATIENCE)[0].status is WcStatus.SUCCESS
        server.qp.send_inline(go_ahead[20:36])
        assert peer.read_fpdu() == go_ahead
        address, rkey, _ = advertised()
        server.qp.post_send(SendRequest(Opcode.WRITE, [data], 0, False, address, rkey))
        server.qp.send_inline(done[20:36])
        assert (peer.read_fpdu(), peer.read_fpdu()) == (write, done)


def test_linuxs_bad_key_draws_linuxs_terminate_code(bench):
    active, passive = map(wire.split_mpa, wire.captured_streams("iwarp-bad-rkey.pcap"))
    peer, event = bench.request_from_peer(active[0], crc=False)
    event.id.accept()
    peer.read_mpa()
    peer.send(active[1])
    assert peer.read_fpdu()[2:22] == passive[1][2:22]


def test_linuxs_terminate_ends_our_connection_with_its_cause(bench):
    _, passive = map(wire.split_mpa, wire.captured_streams("iwarp-bad-rkey.pcap"))
    peer, _ = bench.request_to_peer(crc=False, ready_to_receive=())
    peer.read_mpa()
    peer.send(passive[0] + passive[1])
    bench.expect(EventType.ESTABLISHED)
    assert "WRITE with an invalid key" in bench.expect(EventType.DISCONNECTED).detail
