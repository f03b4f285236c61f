"""A bad frame ends its connection with the right Terminate, and touches nothing else."""

import socket
import struct
from types import SimpleNamespace

import pytest

from rdmacm_core import EventType
from rdmacm_core.verbs import Access, Opcode, RecvRequest, SendRequest, WcStatus
from tests.iwarp import wire
from tests.iwarp.wire import READ_RESPONSE, SEND, WRITE, read_request, tagged, untagged

SIZE = 20_000  # More than the engine stages, so that it is placed directly.
GUARD = 64


@pytest.fixture
def victim(bench):
    peer, event = bench.request_from_peer(wire.mpa(b"Req", ird=2, ord=2))
    cm_id, memory = event.id, bytearray(4 * (SIZE + GUARD) + GUARD)

    def region(index, access):
        start = GUARD + index * (SIZE + GUARD)
        return cm_id.pd.register(memoryview(memory)[start : start + SIZE], access)

    writable, readable = region(0, Access.REMOTE_WRITE), region(1, Access.REMOTE_READ)
    inbox, sink = region(2, Access.LOCAL_WRITE), region(3, Access.LOCAL_WRITE)
    cm_id.qp.post_recv(RecvRequest([inbox[:]]))
    cm_id.accept()
    bench.expect(EventType.ESTABLISHED)
    peer.read_mpa()
    return SimpleNamespace(**locals())


def flipped(frame, at):
    return frame[:at] + bytes([frame[at] ^ 1]) + frame[at + 1 :]


def write_to(region, offset, size, rkey=None):
    return tagged(WRITE, rkey or region.rkey, (region.address + offset) % 2**64, b"x" * size)


BAD = {
    "small bad CRC": (lambda v: flipped(write_to(v.writable, 0, 100), 30), 0x2002),
    "length below a header": (lambda v: wire.fpdu(b"\xc1\x40short"), 0x2003),
    "wrong key": (lambda v: write_to(v.writable, 0, 8, v.writable.rkey ^ 1), 0x1100),
    "write past the end": (lambda v: write_to(v.writable, 1, SIZE), 0x1101),
    "write before the start": (lambda v: write_to(v.writable, -1, 8), 0x1101),
    "write that wraps": (lambda v: tagged(WRITE, v.writable.rkey, 2**64 - 4, bytes(8)), 0x1101),
    "write without permission": (lambda v: write_to(v.readable, 0, SIZE), 0x0102),
    "read with a wrong key": (lambda v: read_request(1, 5, v.readable.address, 8), 0x0100),
    "read past the end": (
        lambda v: read_request(1, v.readable.rkey, v.readable.address, SIZE + 1),
        0x0101,
    ),
    "read without permission": (
        lambda v: read_request(1, v.writable.rkey, v.writable.address, 8),
        0x0102,
    ),
    "reads beyond the depth": (
        lambda v: b"".join(read_request(n, 0, 0, 0) for n in (1, 2, 3)),
        0x1202,
    ),
    "read request cut short": (lambda v: untagged(wire.READ_REQUEST, 1, 1, bytes(27)), 0x1205),
    "send too long": (lambda v: untagged(SEND, 0, 1, b"x" * (SIZE + 1)), 0x1205),
    "send out of sequence": (lambda v: untagged(SEND, 0, 2, b"x"), 0x1203),
    "send at a wrong offset": (lambda v: untagged(SEND, 0, 1, b"x", offset=4), 0x1204),
    "send on a wrong queue": (lambda v: untagged(SEND, 1, 1, b"x"), 0x1201),
    "send that invalidates": (lambda v: untagged(wire.SEND_INVALIDATE, 0, 1), 0x0209),
    "send that invalidates a region": (
        lambda v: untagged(wire.SEND_SOLICITED_INVALIDATE, 0, 1, stag=v.writable.rkey),
        0x0209,
    ),
    "immediate data of RFC 7306": (lambda v: untagged(8, 0, 1, bytes(8)), 0x0206),
    "atomic of RFC 7306": (lambda v: untagged(10, 1, 1, bytes(52)), 0x0206),
    "response to no read": (
        lambda v: tagged(READ_RESPONSE, v.sink.rkey, v.sink.address, b"x"),
        0x0206,
    ),
    "unknown opcode": (lambda v: untagged(15, 0, 1), 0x0206),
    "wrong DDP version": (lambda v: untagged(SEND, 0, 1, b"x", ddp=2), 0x1206),
    "wrong RDMAP version": (lambda v: untagged(SEND, 0, 1, b"x", rdmap=0x80), 0x0205),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_frame(victim, case):
    make, code = BAD[case]
    victim.peer.send(make(victim))
    assert victim.peer.read_terminate() == code
    assert victim.peer.at_end()
    assert "we terminated" in victim.bench.expect(EventType.DISCONNECTED).detail
    assert victim.cm_id.recv_cq.poll()[0].status is not WcStatus.SUCCESS
    assert not any(victim.memory)


def test_a_large_send_with_a_bad_crc_is_no_success_and_stays_in_its_buffer(victim):
    frame = flipped(untagged(SEND, 0, 1, b"x" * SIZE), 5000)
    for at in range(0, len(frame), 1000):
        victim.peer.send(frame[at : at + 1000])
    assert victim.peer.read_terminate() == 0x2002
    assert victim.cm_id.recv_cq.poll(timeout=wire.PATIENCE)[0].status is WcStatus.WR_FLUSH_ERR
    victim.inbox.view[:] = bytes(SIZE)
    assert not any(victim.memory)


@pytest.mark.parametrize(
    ("offset", "size", "code"), [(0, 101, 0x1101), (1, 99, 0x1101), (0, 99, 0x0207)]
)
def test_a_response_that_differs_from_its_request_fails_the_read(victim, offset, size, code):
    victim.peer.send(tagged(WRITE, 0, 0))
    victim.cm_id.qp.post_send(SendRequest(Opcode.READ, [victim.sink[:100]], rkey=9))
    stag, start = struct.unpack_from("!IQ", victim.peer.read_fpdu(), 20)
    assert stag != victim.sink.rkey
    victim.peer.send(tagged(READ_RESPONSE, stag, start + offset, b"x" * size))
    assert victim.peer.read_terminate() == code
    assert victim.cm_id.send_cq.poll(timeout=wire.PATIENCE)[0].status is WcStatus.WR_FLUSH_ERR
    assert not any(victim.memory)


def test_a_stream_that_ends_inside_a_frame_completes_nothing(victim):
    victim.peer.send(untagged(SEND, 0, 1, b"x" * SIZE)[:-1])
    victim.peer.sock.shutdown(socket.SHUT_WR)
    assert "middle of a frame" in victim.bench.expect(EventType.DISCONNECTED).detail
    assert victim.cm_id.recv_cq.poll()[0].status is WcStatus.WR_FLUSH_ERR


def test_a_region_closed_in_the_middle_of_a_frame_gets_no_more_of_it(victim):
    frame = write_to(victim.writable, 0, SIZE)
    victim.peer.send(frame[:10_000])
    while not victim.memory[GUARD + 9000]:
        victim.cm_id.recv_cq.poll(timeout=0.001)
    victim.writable.close()
    before = bytes(victim.memory)
    victim.peer.send(frame[10_000:])
    assert victim.peer.read_terminate() == 0x1100
    assert victim.memory == before


def test_reading_memory_that_keeps_changing_gives_good_crcs(victim):
    source = victim.readable
    for msn in range(1, 20):
        victim.peer.send(read_request(msn, source.rkey, source.address, SIZE))
        for value in range(200):
            source.view[:] = bytes([value]) * SIZE
        frame = victim.peer.read_fpdu()
        assert frame == wire.fpdu(frame[2:-4])


def test_keys_follow_no_pattern(victim):
    keys = [victim.cm_id.pd.register(b"x", Access.REMOTE_READ).rkey for _ in range(256)]
    for bit in range(32):
        assert 64 < sum(key >> bit & 1 for key in keys) < 192
    assert len({b - a for a, b in zip(keys, keys[1:], strict=False)}) > 250  # noqa: RUF007
