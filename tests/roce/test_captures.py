"""The engine's header codec and RoCE's ICRC, against what Linux put on the wire."""

import random

import pytest

from rdmacm_ib.engine import engine_api
from rdmacm_ib.engine._native import ffi
from rdmacm_ib.engine._native import lib as engine
from rdmacm_roce.soft._native import lib as link
from tests.support.pcap import CAPTURES, read_frames, udp_payload

FILES = sorted(CAPTURES.glob("roce-*.pcap"))


def split(frame):
    """The IP and UDP headers, the packet from its BTH on, and the ICRC."""
    payload = udp_payload(frame)
    return frame[14 : frame.index(payload)], payload[:-4], int.from_bytes(payload[-4:], "little")


def decode(packet):
    decoded = ffi.new("struct ib_packet *")
    assert engine.ib_packet_parse(decoded, packet, len(packet)) == engine.IB_RECEIVED
    return decoded


def as_a_socket_sees_it(headers):
    """With no IPv4 id."""
    return bytearray(headers[:4] + bytes(2) + headers[6:] if len(headers) == 28 else headers)


def accepts(headers, packet, icrc):
    return link.roce_icrc_check(engine_api(), ffi.from_buffer(headers), packet, len(packet), icrc)


def test_the_captures_are_all_there():
    assert sum(len(read_frames(path)) for path in FILES) == 104


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_frame_encodes_back_to_the_same_bytes(path):
    for frame in read_frames(path):
        headers, packet, icrc = split(frame)
        decoded, header = decode(packet), ffi.new("uint8_t[]", engine.IB_MAX_HEADER)
        rebuilt = ffi.buffer(header, engine.ib_packet_emit(decoded, header))[:]
        rebuilt += ffi.buffer(decoded.payload, decoded.length)[:] + bytes(-decoded.length % 4)
        assert rebuilt == packet
        assert link.roce_icrc(engine_api(), headers, rebuilt, len(rebuilt)) == icrc

        seen = as_a_socket_sees_it(headers)
        assert accepts(seen, packet, icrc)
        assert seen == headers


def test_the_fields_mean_what_tshark_says():
    packets = [split(frame)[1] for frame in read_frames(CAPTURES / "roce-multi-packet.pcap")]
    write, last, read = decode(packets[8]), decode(packets[11]), decode(packets[13])
    assert (write.opcode, write.dest_qp, write.psn, write.length) == (6, 0x13, 0x13538D, 1024)
    assert (write.dma_length, read.dma_length, last.length) == (3501, 3501, 429)
    assert (write.ack_request, last.ack_request) == (False, True)
    nak = split(read_frames(CAPTURES / "roce-bad-rkey.pcap")[4])[1]
    assert decode(nak).syndrome == 0x62
    datagram = split(read_frames(CAPTURES / "roce-sidr-udaddy.pcap")[2])[1]
    assert (decode(datagram).qkey, decode(datagram).source_qp) == (0x01234567, 0x9E)


@pytest.mark.parametrize("name", ["roce-multi-packet", "roce-rping-ipv6"])
def test_one_flipped_bit_is_caught(name):
    pick = random.Random(0)
    for frame in read_frames(CAPTURES / f"{name}.pcap"):
        headers, packet, icrc = split(frame)
        for bit in pick.sample(range(40, 8 * len(packet)), 50):
            damaged = bytearray(packet)
            damaged[bit // 8] ^= 1 << bit % 8
            assert not accepts(as_a_socket_sees_it(headers), bytes(damaged), icrc)
