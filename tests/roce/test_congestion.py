"""Congestion notices and the packets of selective repeat, against a scripted peer."""

import socket
import struct
import time

import pytest

from rdmacm_core.verbs import Opcode, QpType, SendRequest, WcStatus
from tests.ib.engine.rig import eventually, noise
from tests.roce import wire
from tests.roce.wire import UDP_GRO, UDP_SEGMENT, ScriptedPeer, aeth, reth, rounds


@pytest.fixture
def peer(fabric):
    return ScriptedPeer(fabric)


def report(peer):
    """The expected PSN, the round, the horizon and the bitmap of the next packet."""
    packet = peer.receive()
    assert packet.opcode == wire.REPORT
    return packet.psn, *struct.unpack_from("!II", packet.rest), packet.rest[12:]


def test_a_peer_that_has_polled_need_only_fill_its_gaps(peer):
    landing = peer.end.expect(1024)
    peer.send(wire.POLL, 0, rounds(1, 0), asks=False)
    assert report(peer) == (0, 1, 0, b"")
    peer.send(wire.SEND_MIDDLE, 1, b"b" * 256)
    assert report(peer) == (0, 1, 2, bytes([0b10]))
    peer.send(wire.SEND_LAST, 3, b"d" * 256)
    assert report(peer) == (0, 1, 4, bytes([0b1010]))
    peer.send(wire.SEND_FIRST, 0, b"a" * 256)
    assert report(peer) == (2, 1, 4, bytes([0b10]))
    peer.send(wire.SEND_MIDDLE, 2, b"c" * 256)
    assert peer.answer() == (3, wire.ACKED)
    assert landing.view == b"".join(letter * 256 for letter in (b"a", b"b", b"c", b"d"))


def test_a_report_draws_only_what_it_lacks(peer):
    peer.end.send(noise(8 * 256))
    peer.receive_until(lambda packet: packet.psn == 7)
    peer.send(wire.ACK, 2, aeth(wire.SEQUENCE_ERROR))
    peer.receive_until(lambda packet: packet.psn == 7)
    resent = []
    while len(resent) < 2:
        packet = peer.receive(polls=True)
        if packet.opcode == wire.POLL:
            (number,) = struct.unpack_from("!I", packet.rest)
            peer.send(wire.REPORT, 2, rounds(number, 8) + bytes([0b110110]), asks=False)
        elif packet.psn > 2 or resent != [2]:  # A probe may have repeated the oldest.
            resent.append(packet.psn)
    assert resent == [2, 5]


def test_a_poll_of_a_closed_qp_is_told_so(peer):
    peer.end.qp.close()
    peer.send(wire.POLL, 0, rounds(1, 0), asks=False)
    assert peer.receive().opcode == wire.GONE


def test_another_make_is_asked_only_for_data_from_the_first_gap_on(peer):
    data, local = noise(4 * 256), peer.end.region(4 * 256)
    peer.end.qp.post_send(SendRequest(Opcode.READ, [local[:]], remote_address=0x1000, rkey=7))
    peer.send(wire.READ_FIRST, 0, aeth() + data[:256])
    peer.send(wire.READ_MIDDLE, 2, data[512:768])
    peer.send(wire.READ_LAST, 3, aeth() + data[768:])
    again = peer.receive_until(lambda packet: packet.psn == 1)
    assert again.rest == struct.pack("!QII", 0x1100, 7, 768)
    peer.send(wire.READ_FIRST, 1, aeth() + data[256:512])
    peer.end.completion()  # What came after the gap was kept.
    assert local.view == data


def test_a_peer_that_answers_only_small_packets_is_blamed_on_the_mtu(fabric):
    peer = ScriptedPeer(fabric, mtu=1024, timeout=15)
    peer.end.qp.tolerate_pauses(600)
    peer.end.send(noise(4096))
    peer.socket.settimeout(0.01)
    while not (done := peer.end.cq.poll()):
        try:
            if len(peer.receive().rest) < 100:
                peer.send(wire.ACK, 0xFFFFFF, aeth())
        except TimeoutError:
            pass
    assert done[0].status is WcStatus.RETRY_EXC_ERR
    assert "MTU of 1024 bytes" in peer.end.qp.failure


@pytest.mark.parametrize("qp_type", [QpType.RC, QpType.UC], ids=lambda kind: kind.name)
def test_a_marked_packet_draws_a_cnp(fabric, qp_type):
    peer = ScriptedPeer(fabric, qp_type)
    base = wire.UC if qp_type is QpType.UC else 0
    for psn, ecn in enumerate((2, 3)):
        assert not peer.end.adapter.counters()["cnp_sent"]
        peer.end.expect(2)
        peer.socket.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, ecn)
        peer.send(base + wire.SEND_ONLY, psn, b"hi", asks=False)
        peer.end.completion()
    while (datagram := peer.socket.recv(9000))[0] != wire.CNP:
        pass
    # As in the RoCEv2 annex: BECN, the peer's QP, no PSN and 16 reserved bytes.
    assert datagram[:-4] == bytes.fromhex("8100ffff 40000042 00000000") + bytes(16)
    assert datagram[-4:] == wire.icrc(peer.engine_host, peer.host, datagram[:-4])


@pytest.mark.parametrize("traffic", ["SEND", "READ response", "UC"])
def test_cnps_slow_what_we_send(fabric, traffic):
    """Unhindered, the engine hands 32 packets to the kernel in at most three datagrams."""

    def datagrams_for_32_packets(notices):
        peer = ScriptedPeer(fabric, QpType.UC if traffic == "UC" else QpType.RC)
        peer.socket.setsockopt(socket.IPPROTO_UDP, UDP_GRO, 1)
        region = peer.end.region(32 * 256)
        for _ in range(notices):
            time.sleep(0.0011)  # The engine halves its rate at most once a millisecond.
            peer.send(wire.CNP, 0, bytes(16), asks=False)
            peer.end.cq.poll()
        if traffic == "READ response":
            peer.send(wire.READ_REQUEST, 0, reth(region, 32 * 256))
        else:
            peer.end.qp.post_send(SendRequest(Opcode.SEND, [region[:]], signaled=False))
        sizes = []
        while sum(sizes) < 32 * (12 + 256 + 4):
            sizes.append(len(peer.socket.recv(65536)))
        return len(sizes)

    assert datagrams_for_32_packets(0) <= 3
    # The rate recovers while this thread is kept waiting, so a try may come to nothing.
    eventually(lambda: datagrams_for_32_packets(20) > 8)


def test_a_socket_that_fills_up_draws_cnps(peer):
    region = peer.end.region(256)
    bth = struct.pack("!BBHII", wire.WRITE_ONLY, 0, 0xFFFF, peer.end.qp.qp_num, 0)
    packet = bth + reth(region, 256) + bytes(256)
    datagram = packet + wire.icrc(peer.host, peer.engine_host, packet)
    peer.send_raw(datagram)
    assert peer.answer() == (0, wire.ACKED)
    assert not peer.end.adapter.counters()["cnp_sent"]
    # The kernel cuts these apart far faster than the engine can take them in.
    peer.socket.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, len(datagram))

    def flood():
        for _ in range(500):
            peer.send_raw(datagram * 64)
        return peer.end.adapter.counters()["cnp_sent"]

    eventually(flood)
