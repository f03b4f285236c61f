"""The codecs, against what Linux put on the wire and against arbitrary bytes."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmacm_core import ConfigError, InvalidArgument
from rdmacm_ib import PathRecord, gid_address, gid_of
from rdmacm_ib.addresses import parse_address
from rdmacm_ib.cm.ip_header import IpHeader
from rdmacm_ib.cm.messages import MalformedMessage, Rtu, decode
from tests.support.fuzzing import parser_settings
from tests.support.pcap import CAPTURES, read_frames, udp_payload

WHOLE = ["Req", "Rep", "Rtu", "Dreq", "Drep"]
EXCHANGES = {
    "roce-abandoned-connect": ["Req", "Rej"],
    "roce-bad-rkey": WHOLE,
    "roce-multi-packet": WHOLE,
    "roce-no-listener": ["Req", "Rej"],
    "roce-reject": ["Req", "Rej"],
    "roce-rping-ipv4": WHOLE,
    "roce-rping-ipv6": WHOLE,
    "roce-sidr-udaddy": ["SidrReq", "SidrRep"],
    "roce-slow-accept": ["Req", "Req", "Mra", *WHOLE[1:]],
}


def mads(name):
    """What follows the BTH and DETH of each packet for QP 1."""
    packets = map(udp_payload, read_frames(CAPTURES / f"{name}.pcap"))
    return [packet[20:276] for packet in packets if packet[5:8] == b"\0\0\1"]


def messages(name):
    return [decode(mad) for mad in mads(name)]


@pytest.mark.parametrize("name", sorted(path.stem for path in CAPTURES.glob("roce-*.pcap")))
def test_every_captured_mad_encodes_back_to_its_bytes(name):
    decoded = messages(name)
    assert [type(message).__name__ for message in decoded] == EXCHANGES[name]
    assert [message.to_bytes() for message in decoded] == mads(name)


def test_a_linux_handshake_reads_as_linux_meant_it():
    req, rep, rtu, dreq, drep = messages("roce-rping-ipv4")
    assert req.service_id >> 16 == 0x106
    assert (req.remote_response_timeout, req.local_response_timeout) == (20, 20)
    assert (req.max_retries, req.pkey, req.mtu, req.service_type) == (15, 0xFFFF, 3, 0)
    path = req.primary
    assert path.local_gid == socket.inet_pton(socket.AF_INET6, "::ffff:192.0.2.2")
    assert (path.local_lid, path.hop_limit, path.ack_timeout) == (0xFFFF, 64, 17)
    assert not path.subnet_local and req.alternate is None
    port = IpHeader.from_bytes(req.private_data).source_port
    assert path.flow_label == (31 * port + (req.service_id & 0xFFFF)) & 0xFFFFF
    assert (rep.remote_id, rep.target_ack_delay) == (req.local_id, 15)
    assert rtu[:3] == (req.tid, req.local_id, rep.local_id)
    assert (dreq.remote_qpn, drep.tid) in ((rep.qpn, dreq.tid), (req.qpn, dreq.tid))
    first_send = udp_payload(read_frames(CAPTURES / "roce-rping-ipv4.pcap")[3])
    assert int.from_bytes(first_send[5:8]) == rep.qpn
    assert int.from_bytes(first_send[9:12]) == rep.starting_psn


def test_linux_refusals_read_as_linux_meant_them():
    req, rej = messages("roce-reject")
    assert req.private_data[36:].rstrip(b"\0") == bytes(range(1, 11))
    assert (rej.reason, rej.about, rej.private_data.rstrip(b"\0")) == (28, 0, bytes(range(1, 13)))
    req, rej = messages("roce-no-listener")
    assert (rej.reason, rej.local_id, rej.remote_id) == (8, 0, req.local_id)
    req, rej = messages("roce-abandoned-connect")
    assert (rej.reason, rej.about, rej.info) == (4, 2, req.guid.to_bytes(8))
    assert messages("roce-slow-accept")[2][3:5] == (0, 24)
    request, reply = messages("roce-sidr-udaddy")
    assert (reply.request_id, reply.status, reply.qkey) == (request.request_id, 0, 0x01234567)


@pytest.mark.parametrize(
    ("name", "family", "source", "destination"),
    [
        ("roce-rping-ipv4", socket.AF_INET, "192.0.2.2", "192.0.2.3"),
        ("roce-rping-ipv6", socket.AF_INET6, "2001:db8:1::2", "2001:db8:1::3"),
    ],
)
def test_ip_header_of_a_linux_request(name, family, source, destination):
    data = messages(name)[0].private_data
    header = IpHeader.from_bytes(data)
    assert socket.inet_ntop(family, header.source) == source
    assert socket.inet_ntop(family, header.destination) == destination
    assert header.to_bytes() == data[:36]


@parser_settings
@given(st.integers(0x10, 0x1A), st.binary(min_size=252, max_size=252))
def test_any_body_decodes_to_a_value_that_survives_encoding(attribute, noise):
    mad = b"\x01\x07\x02\x03" + noise[:12] + attribute.to_bytes(2) + noise[14:]
    message = decode(mad)
    assert message.to_bytes()[16:18] == mad[16:18]
    assert decode(message.to_bytes()) == message


@parser_settings
@given(st.binary(max_size=300) | st.binary(min_size=256, max_size=256))
def test_garbage_raises_only_the_documented_error(data):
    with pytest.raises(MalformedMessage):
        decode(data[:2] + b"\xff" + data[3:])
    try:
        header = IpHeader.from_bytes(data)
    except MalformedMessage:
        return
    assert IpHeader.from_bytes(header.to_bytes()) == header


def test_an_unknown_attribute_is_malformed():
    mad = Rtu(1, 2, 3).to_bytes()
    with pytest.raises(MalformedMessage, match="0x1b"):
        decode(mad[:17] + b"\x1b" + mad[18:])


def test_private_data_is_never_cut():
    with pytest.raises(ValueError, match="225 bytes"):
        Rtu(1, 2, 3, bytes(225)).to_bytes()


def test_path_record_has_the_layout_of_the_subnet_administrator():
    path = PathRecord(
        b"D" * 16, b"S" * 16, dlid=4, slid=3, pkey=0x8001, mtu=4, rate=7, sl=5, packet_life=18,
        flow_label=0xABCDE, hop_limit=2, traffic_class=9, qos_class=0x123, service_id=0x1061D2F,
    )  # fmt: skip
    tail = "0004 0003 0abcde02 09 80 8001 1235 84 87 92 00 000000000000"
    wire = (0x1061D2F).to_bytes(8) + b"D" * 16 + b"S" * 16 + bytes.fromhex(tail)
    assert path.to_bytes() == wire
    assert PathRecord.from_bytes(wire) == path
    with pytest.raises(InvalidArgument, match="sl has 4 bits"):
        path._replace(sl=16).to_bytes()
    with pytest.raises(InvalidArgument, match="64 bytes"):
        PathRecord.from_bytes(wire[1:])


def test_gid_addresses_print_as_they_parse():
    address = parse_address("gid:[FE80:0::2:c903:1:1]:7471")
    assert str(address) == "ib://gid:[fe80::2:c903:1:1]:7471"
    assert gid_address(gid_of(address), 7471) == address
    assert parse_address("gid:[fe80::1]").port == 0
    assert [parse_address(text) for text in ("gid:7471", "[::1]:1", "host")] == [None] * 3


@pytest.mark.parametrize(
    "text", ["gid:fe80::1", "gid:[fe80::1", "gid:[nonsense]", "gid:[::1]:x", "gid:[::1]:65536"]
)
def test_a_bad_gid_address_says_so(text):
    with pytest.raises(ConfigError, match="GID"):
        parse_address(text)
