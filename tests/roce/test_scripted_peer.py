"""The RC rules on the wire, against a peer that shares no code with the engine."""

import itertools
import socket
import struct
import time

import pytest

from rdmacm_core.verbs import Opcode, QpState, SendRequest, WcStatus
from tests.ib.engine.rig import eventually, noise
from tests.roce import wire
from tests.roce.wire import ScriptedPeer, aeth, reth


@pytest.fixture
def peer(fabric):
    return ScriptedPeer(fabric)


def test_a_gap_draws_one_nak_and_a_duplicate_an_ack(peer):
    landing = peer.end.expect(600)
    peer.send(wire.SEND_FIRST, 0, b"a" * 256)
    assert peer.answer() == (0, wire.ACKED)
    for _ in range(3):
        peer.send(wire.SEND_LAST, 2, b"c")
    assert peer.answer() == (1, wire.SEQUENCE_ERROR)
    peer.send(wire.SEND_MIDDLE, 1, b"b" * 256)
    assert peer.answer() == (1, wire.ACKED)
    peer.send(wire.SEND_FIRST, 0, b"x" * 256)
    assert peer.answer() == (1, wire.ACKED)
    peer.send(wire.SEND_LAST, 2, b"c")
    assert peer.end.completion().byte_len == 513
    assert landing.view[:513] == b"a" * 256 + b"b" * 256 + b"c"


def test_a_packet_that_asks_for_no_ack_gets_one_later(peer):
    peer.end.expect(2)
    peer.send(wire.SEND_ONLY, 0, b"hi", asks=False)
    assert peer.answer() == (0, wire.ACKED)


def test_the_ack_goes_with_the_reply_once_replies_are_the_habit(peer):
    peer.socket.setsockopt(socket.IPPROTO_UDP, wire.UDP_GRO, 1)
    landing, turns = peer.end.region(8), itertools.count()

    def one_datagram_has_both():
        psn = next(turns)
        peer.end.qp.post_recv_slots(landing[:], 1, 0)
        peer.send(wire.SEND_ONLY, psn, b"question")
        peer.end.completion()
        peer.end.qp.send_inline(b"response")
        while (datagram := peer.socket.recv(9000))[0] != wire.SEND_ONLY:
            pass
        peer.send(wire.ACK, psn, aeth())
        return datagram[24:25] == bytes([wire.ACK])

    assert any(one_datagram_has_both() for _ in range(2000))
    psn = next(turns)
    peer.end.expect(8)
    peer.send(wire.SEND_ONLY, psn, b"no reply")
    assert peer.receive_until(lambda packet: packet[:2] == (wire.ACK, psn)).rest[0] == wire.ACKED


def test_no_receive_draws_an_rnr_nak_with_our_timer(fabric):
    peer = ScriptedPeer(fabric, min_rnr_timer=12)
    peer.send(wire.SEND_ONLY, 0, b"hi")
    assert peer.answer() == (0, wire.RNR | 12)


def test_a_repeated_atomic_is_answered_but_not_executed(peer):
    word = peer.end.region(struct.pack("Q", 5))
    for _ in range(2):
        peer.send(wire.FETCH_ADD, 0, struct.pack("!QIQQ", word.address, word.rkey, 10, 0))
        response = peer.receive()
        assert (response.opcode, response.rest[4:]) == (wire.ATOMIC_ACK, struct.pack("!Q", 5))
    assert word.view.cast("Q")[0] == 15


def test_a_long_read_is_answered_whole_before_a_later_ack(peer):
    data = noise(150 * 256 + 1)
    region = peer.end.region(data)
    peer.send(wire.READ_REQUEST, 0, reth(region, len(data)))
    peer.send(wire.WRITE_ONLY, 151, reth(region, 0))
    packets = [peer.receive() for _ in range(152)]
    opcodes = [wire.READ_FIRST, *[wire.READ_MIDDLE] * 149, wire.READ_LAST, wire.ACK]
    assert [(each.psn, each.opcode) for each in packets] == list(enumerate(opcodes))
    assert b"".join(each.rest[-256:] for each in packets[:150]) + packets[150].rest[4:] == data

    peer.send(wire.READ_REQUEST, 150, reth(region, 1, 150 * 256))
    again = peer.receive()
    assert (again.opcode, again.psn, again.rest[4:]) == (wire.READ_ONLY, 150, data[-1:])


def test_closing_a_region_stops_a_write_that_is_under_way(peer):
    memory = bytearray(512)
    region = peer.end.pd.register(memory, 3)
    peer.send(wire.WRITE_FIRST, 0, reth(region, 512) + b"a" * 256)
    assert peer.answer() == (0, wire.ACKED)
    region.close()
    peer.send(wire.WRITE_LAST, 1, b"b" * 256)
    assert peer.answer() == (1, wire.ACCESS_ERROR)
    assert memory == b"a" * 256 + bytes(256)


@pytest.mark.parametrize(
    ("opcode", "claimed", "carried"),
    [
        (wire.WRITE_ONLY, 4, 8),
        (wire.WRITE_ONLY, 8, 4),
        (wire.WRITE_ONLY, 260, 260),
        (wire.WRITE_FIRST, 4, 256),
        (wire.WRITE_FIRST, 300, 100),
        (wire.WRITE_LAST, 4, 4),
    ],
)
def test_a_write_that_contradicts_itself_places_nothing(peer, opcode, claimed, carried):
    region = peer.end.region(512)
    peer.send(opcode, 0, reth(region, claimed) + b"x" * carried)
    assert peer.answer() == (0, wire.INVALID_REQUEST)
    assert (region.view, peer.end.qp.state) == (bytes(512), QpState.ERR)


@pytest.mark.parametrize(
    ("opcode", "rest"),
    [
        *((reserved, bytes(32)) for reserved in (0x15, *range(0x18, 0x20))),
        (wire.READ_REQUEST, bytes(8)),
        (wire.READ_REQUEST, bytes(20)),
        (wire.SEND_ONLY, bytes(4100)),
        (wire.SEND_ONLY_WITH_INVALIDATE, b"\0\0\x12\x34"),
    ],
    ids=lambda value: hex(value if isinstance(value, int) else len(value)),
)
def test_a_request_that_we_cannot_serve_draws_a_nak_each_time_it_comes(peer, opcode, rest):
    peer.end.expect(8192)
    for _ in range(2):
        peer.send(opcode, 0, rest)
        assert peer.answer() == (0, wire.INVALID_REQUEST)
    assert peer.end.qp.state is QpState.ERR
    assert "the peer" in peer.end.qp.failure


def test_a_repeated_request_that_can_no_longer_be_served_draws_a_nak(peer):
    region = peer.end.region(8)
    request = reth(region, 8)
    peer.send(wire.READ_REQUEST, 0, request)
    assert peer.receive().opcode == wire.READ_ONLY
    region.close()
    peer.send(wire.READ_REQUEST, 0, request)
    assert peer.answer() == (0, wire.ACCESS_ERROR)
    peer.send(wire.FETCH_ADD, 0, bytes(28))
    assert peer.answer() == (0, wire.INVALID_REQUEST)
    assert peer.end.qp.state is QpState.RTS  # They may have been stragglers.


def test_a_nak_sends_us_back_to_its_psn(peer):
    peer.end.send(noise(1000))
    last = peer.receive_until(lambda packet: packet.psn == 3)
    assert (last.opcode, last.asks) == (wire.SEND_LAST, True)
    peer.send(wire.ACK, 2, aeth(wire.SEQUENCE_ERROR))
    assert peer.receive_until(lambda packet: packet.psn in (1, 2, 3)).rest == noise(1000)[512:768]
    peer.send(wire.ACK, 3, aeth())
    peer.end.completion()


def test_we_ask_again_when_the_peer_acknowledges_only_on_request(peer):
    peer.end.qp.send_inline(b"one")
    assert peer.receive() == (wire.SEND_ONLY, 0, False, b"one")
    assert peer.receive() == (wire.SEND_ONLY, 0, True, b"one")
    peer.send(wire.ACK, 0, aeth())
    peer.end.qp.send_inline(b"two")
    assert peer.receive_until(lambda packet: packet.psn == 1).asks


def test_an_rnr_nak_pauses_us_for_its_time(peer):
    peer.end.send(b"hi")
    peer.receive()
    began = time.monotonic()
    peer.send(wire.ACK, 0, aeth(wire.RNR | 27))
    eventually(lambda: peer.end.adapter.counters()["received"])
    before = peer.end.qp.retransmits
    eventually(lambda: peer.end.qp.retransmits > before)
    assert time.monotonic() - began >= 0.12288


def test_an_ack_does_not_stand_in_for_a_reads_data(peer):
    local = peer.end.region(300)
    peer.end.qp.post_send(SendRequest(Opcode.READ, [local[:]], remote_address=0x1000, rkey=7))
    assert peer.receive().rest == struct.pack("!QII", 0x1000, 7, 300)
    peer.send(wire.READ_FIRST, 0, aeth() + b"a" * 256)
    peer.send(wire.ACK, 1, aeth())
    again = peer.receive_until(lambda packet: packet.psn == 1)
    assert again.rest == struct.pack("!QII", 0x1100, 7, 44)
    assert peer.end.cq.poll() == []
    peer.send(wire.READ_ONLY, 1, aeth() + b"b" * 44)
    peer.end.completion()
    assert local.view == b"a" * 256 + b"b" * 44


def test_a_response_longer_than_asked_places_nothing(peer):
    local = peer.end.region(16)
    peer.end.qp.post_send(SendRequest(Opcode.READ, [local[:8]]))
    peer.send(wire.READ_ONLY, 0, aeth() + b"x" * 12)
    peer.end.completion(WcStatus.BAD_RESP_ERR)
    assert local.view == bytes(16)


def test_any_ip_id_passes_and_nothing_else_that_is_wrong(peer):
    peer.end.expect(2)
    peer.send(wire.SEND_ONLY, 0, b"no", flags=0)
    peer.send_raw(bytes(20))
    peer.send_raw(b"short")
    peer.send(0x5F, 0)
    peer.send(wire.ACK, 0)
    peer.send(wire.SEND_ONLY, 0, b"hi", ip_id=0xBEEF)
    peer.end.completion()
    dropped = {
        name.removeprefix("dropped_"): count
        for name, count in peer.end.adapter.counters().items()
        if count and name.startswith("dropped_")
    }
    assert dropped == {"bad_crc": 2, "malformed": 2, "bad_opcode": 1}


@pytest.mark.parametrize("segmenting", [True, False])
def test_our_icrcs_count_the_packets_of_each_send(peer, segmenting):
    if not segmenting:
        peer.end.adapter.link.stop_segmenting()
    peer.end.send(noise(1000))
    for index in range(4):
        datagram = peer.socket.recv(9000)
        ip_id = index if segmenting else 0
        assert datagram[-4:] == wire.icrc(peer.engine_host, peer.host, datagram[:-4], ip_id)
