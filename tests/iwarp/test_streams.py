"""Sound frames, as the scripted peer writes and reads them."""

import random

import pytest

from rdmacm_core import EventType
from rdmacm_core.verbs import Access, Opcode, RecvRequest, SendRequest
from tests.iwarp import wire


def accepted(bench):
    peer, event = bench.request_from_peer(wire.mpa(b"Req"))
    event.id.accept()
    bench.expect(EventType.ESTABLISHED)
    peer.read_mpa()
    return peer, event.id


@pytest.mark.parametrize(
    ("solicited", "opcode", "on_the_wire", "stag"),
    [
        (False, Opcode.SEND, wire.SEND, 0),
        (False, Opcode.SEND_WITH_INV, wire.SEND_INVALIDATE, 0xABCDEF01),
        (True, Opcode.SEND, wire.SEND_SOLICITED, 0),
        (True, Opcode.SEND_WITH_INV, wire.SEND_SOLICITED_INVALIDATE, 0xABCDEF01),
    ],
)
def test_each_kind_of_send_has_its_opcode(bench, solicited, opcode, on_the_wire, stag):
    peer, cm_id = accepted(bench)
    peer.send(wire.tagged(wire.WRITE, 0, 0))
    source = cm_id.pd.register(b"hello", Access.NONE)
    cm_id.qp.post_send(SendRequest(opcode, [source[:]], rkey=0xABCDEF01, solicited=solicited))
    assert peer.read_fpdu() == wire.untagged(on_the_wire, 0, 1, b"hello", stag=stag)


def test_passive_side_binds_before_it_may_send(bench):
    peer, cm_id = accepted(bench)
    region = cm_id.pd.register(bytearray(b"window"), Access.MW_BIND)
    rkey = cm_id.qp.bind_window(cm_id.pd.alloc_window(), region, Access.REMOTE_READ)
    peer.send(wire.read_request(1, rkey, region.address, 6))
    assert peer.read_fpdu() == wire.tagged(wire.READ_RESPONSE, 77, 0, b"window")


def test_connections_that_one_thread_drives_keep_their_half_read_frames_apart(bench):
    draw, ends = random.Random(20), []
    for _ in range(2):
        peer, cm_id = accepted(bench)
        region = cm_id.pd.register(bytearray(400_000), Access.REMOTE_WRITE)
        cm_id.qp.post_recv(RecvRequest([]))
        data, stream, at = draw.randbytes(len(region)), bytearray(), 0
        while at < len(data):
            size = draw.choice([1, 600, 4096, 4096, 4096, 8172, 8173, 20_000])
            stream += wire.tagged(wire.WRITE, region.rkey, region.address + at, data[at:][:size])
            at += size
        ends.append((peer, cm_id, region, data, stream + wire.untagged(wire.SEND, 0, 1)))
    completions = []
    while any(stream for *_, stream in ends):
        for peer, cm_id, _, _, stream in ends:
            cut = draw.choice([1, 17, 3000, 9000, 50_000])
            peer.send(stream[:cut])
            del stream[:cut]
            completions += cm_id.recv_cq.poll()
    for _, cm_id, region, data, _ in ends:
        if cm_id.qp.qp_num not in [each.qp_num for each in completions]:
            completions += cm_id.recv_cq.poll(timeout=wire.PATIENCE)
        assert region.view == data
    assert [each.status for each in completions] == [0, 0]
