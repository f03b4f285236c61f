"""The UC rules on the wire, against a peer that shares no code with the engine."""

import pytest

from rdmacm_core.verbs import QpState, QpType, WcStatus
from tests.ib.engine.rig import noise
from tests.roce import wire
from tests.roce.wire import UC, ScriptedPeer, reth


@pytest.fixture
def peer(fabric):
    return ScriptedPeer(fabric, QpType.UC)


def dropped(peer):
    counters = peer.end.adapter.counters()
    assert counters["sent"] == 0
    return {name[8:]: n for name, n in counters.items() if n and name.startswith("dropped_")}


def test_a_long_send_needs_no_answer(peer):
    data = noise(150 * 256)
    peer.end.send(data)
    peer.end.completion()
    packets = [peer.receive() for _ in range(150)]
    opcodes = [wire.SEND_FIRST, *[wire.SEND_MIDDLE] * 148, wire.SEND_LAST]
    assert [each[:3] for each in packets] == [(UC + op, n, False) for n, op in enumerate(opcodes)]
    assert b"".join(each.rest for each in packets) == data


def test_a_message_that_loses_a_packet_leaves_its_receive_to_the_next(peer):
    landing = peer.end.expect(1024, wr_id=5)
    peer.send(UC + wire.SEND_FIRST, 0, b"a" * 256)
    peer.send(UC + wire.SEND_MIDDLE, 2, b"c" * 256)
    peer.send(UC + wire.SEND_LAST, 3, b"d")
    peer.send(UC + wire.SEND_FIRST, 4, b"e" * 256)
    peer.send(UC + wire.SEND_FIRST, 0xFFFFFF, b"f" * 256)
    peer.send(UC + wire.SEND_LAST, 0, b"g")
    arrived = peer.end.completion()
    assert (arrived.wr_id, landing.view[: arrived.byte_len]) == (5, b"f" * 256 + b"g")
    assert dropped(peer) == {"out_of_sequence": 2}


def test_a_forbidden_write_and_rc_packets_are_dropped_and_the_qp_lives(peer):
    region = peer.end.region(4)
    peer.end.expect(2)
    peer.send(UC + wire.WRITE_ONLY, 0, reth(region, 8) + b"too long")
    peer.send(wire.WRITE_ONLY, 1, reth(region, 4) + b"RC's")
    peer.send(UC + wire.SEND_ONLY, 1, b"hi")
    peer.end.completion()
    assert (region.view, dropped(peer)) == (bytes(4), {"refused": 1, "bad_opcode": 1})


def test_a_message_longer_than_its_receive_fails_the_receiver(peer):
    peer.end.expect(2)
    peer.send(UC + wire.SEND_ONLY, 0, b"too long")
    peer.end.completion(WcStatus.LOC_LEN_ERR)
    assert peer.end.qp.state is QpState.ERR
