"""A peer can end its own connection, and can do no more than that."""

import mmap
import os
import random
import socket
import struct
from contextlib import ExitStack, suppress

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventType
from rdmacm_core.testing import Target
from rdmacm_core.testing.processes import holdings
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import READ_WRITE
from rdmacm_core.verbs import Opcode, SendRequest, WcStatus
from tests.shm import peer as wire
from tests.shm.peer import Peer


@pytest.fixture
def rig():
    with Rig(Target("shm://127.0.0.1:0", patience=wire.PATIENCE)) as rig:
        yield rig


def connected(rig):
    listener = rig.listening()
    peer = Peer(rig, listener.address)
    peer.request()
    server = listener.take_request()[0].create_qp()
    server.id.accept()
    server.expect(EventType.ESTABLISHED)
    peer.take_answer()
    return peer, server


def test_a_peer_written_from_the_manual_is_understood(rig):
    peer, server = connected(rig)
    landing, region = server.receive(8), server.region(b"....read", READ_WRITE)
    peer.put(wire.WRITE, b"put ", region.address, region.rkey)
    peer.put(wire.READ, b"", region.address, region.rkey, 8)
    peer.put(wire.SEND, b"two ", length=4)
    peer.put(wire.SEND, b"bits")
    peer.publish()
    assert server.successes()[0].byte_len == 8 and landing.view == b"two bits"
    assert rig.eventually(lambda: peer.their_ring[wire.WRITTEN])
    expected = wire.HEADER.pack(wire.RESPONSE, 8, 0, 0, 0) + b"put read"
    assert peer.their_ring[wire.CONTROL :].rstrip(b"\0") == expected


BAD_REQUESTS = {
    "cut": lambda: (wire.greeting()[:-1], [wire.new_ring()]),
    "another version": lambda: (wire.greeting().replace(b"shm1", b"shm2"), [wire.new_ring()]),
    "an answer": lambda: (wire.greeting(kind=2), [wire.new_ring()]),
    "no ring": lambda: (wire.greeting(), []),
    "from elsewhere": lambda: (wire.greeting(source="192.0.2.1"), [wire.new_ring()]),
    "from a name": lambda: (wire.greeting(source="\x1b[2J\n"), [wire.new_ring()]),
    "from no zone": lambda: (wire.greeting(source="fe80::1%none"), [wire.new_ring()]),
    "to another": lambda: (wire.greeting(destination="127.0.0.2"), [wire.new_ring()]),
    "many rings": lambda: (wire.greeting(kind=9), [wire.new_ring() for _ in range(5)]),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_dropped_unseen_and_leaves_no_descriptor(rig, case, caplog):
    listener = rig.listening()
    before = holdings()
    with ExitStack() as stack:
        peer = Peer(stack, listener.address)
        peer.request(*BAD_REQUESTS[case]())
        assert peer.at_end()
    assert rig.eventually(lambda: holdings() <= before)
    assert "refused a peer" in caplog.text and "\x1b" not in caplog.messages[0]
    listener.expect_no_event()
    rig.pair(listener)


BAD_RINGS = {
    "can shrink": lambda: wire.new_ring(sealed=False),
    "short": lambda: wire.new_ring(size=wire.CONTROL),
    "a device": lambda: os.open("/dev/zero", os.O_RDONLY),
    "a file": lambda: os.open(__file__, os.O_RDONLY),
}


@pytest.mark.parametrize("case", BAD_RINGS)
def test_a_ring_that_is_not_safe_to_touch_is_never_mapped(rig, case):
    listener = rig.listening()
    peer = Peer(rig, listener.address)
    peer.request(rings=[BAD_RINGS[case]()])
    server = listener.take_request()[0].create_qp()
    server.id.accept()
    assert "not a sealed memfd" in server.expect(EventType.CONNECT_ERROR).detail
    assert peer.at_end()


def test_the_peer_can_only_read_our_ring(rig):
    peer, _ = connected(rig)
    assert os.fstat(peer.their_fd).st_mode & 0o777 == 0
    for change in (
        lambda: mmap.mmap(peer.their_fd, 0),
        lambda: os.pwrite(peer.their_fd, b"x", 0),
        lambda: os.ftruncate(peer.their_fd, 0),
    ):
        with pytest.raises(OSError):
            change()


@pytest.mark.parametrize(
    ("record", "written"),
    [
        ({"kind": 0}, None),
        ({"kind": wire.RESPONSE}, None),
        ({"kind": wire.WRITE, "size": 33}, None),
        ({"kind": wire.WRITE, "size": (1 << 32) - 1}, None),
        ({"kind": wire.WRITE}, 63),
        ({"kind": wire.WRITE}, wire.RECORDS + 64),
        ({"kind": wire.WRITE}, (1 << 64) - 64),
    ],
)
def test_a_corrupt_ring_ends_the_connection(rig, record, written):
    peer, server = connected(rig)
    peer.put(**record)
    peer.publish(written)
    assert "a corrupt ring" in server.expect(EventType.DISCONNECTED).detail
    assert peer.at_end() and peer.their_ring[wire.FAULT]


def test_a_record_that_runs_over_the_end_of_the_ring_is_refused(rig):
    peer, server = connected(rig)
    region = server.region(1 << 15, READ_WRITE)
    for _ in range(wire.RECORDS // 4096 - 1):
        peer.put(wire.WRITE, bytes(4064), region.address, region.rkey)
    peer.publish()
    assert rig.eventually(lambda: struct.unpack_from("=Q", peer.their_ring, wire.CONSUMED)[0])
    peer.put(wire.WRITE, b"", region.address, region.rkey, size=8160)
    peer.publish(wire.RECORDS + 4096)
    assert "a corrupt ring" in server.expect(EventType.DISCONNECTED).detail


def test_a_response_longer_than_its_read_is_not_placed(rig):
    peer, server = connected(rig)
    landing = server.region(16, READ_WRITE)
    server.qp.post_send(SendRequest(Opcode.READ, [landing[:8]]))
    peer.put(wire.RESPONSE, b"123456789")
    peer.publish()
    assert server.completions()[0].status is not WcStatus.SUCCESS
    assert landing.view == bytes(16)


def test_more_reads_than_were_agreed_end_the_connection(rig):
    peer, server = connected(rig)
    for _ in range(5):
        peer.put(wire.READ)
    peer.publish()
    assert "more READs" in server.expect(EventType.DISCONNECTED).detail


def test_a_fault_that_we_do_not_know_is_still_worded(rig):
    peer, server = connected(rig)
    struct.pack_into("=I", peer.ring, wire.FAULT, 12345)
    peer.sock.close()
    assert "over an error" in server.expect(EventType.DISCONNECTED).detail


@pytest.mark.parametrize("consumed", [0, 1 << 40, (1 << 64) - 64])
def test_a_peer_that_takes_nothing_stalls_only_its_own_connection(rig, consumed):
    peer, server = connected(rig)
    peer.set_count(wire.CONSUMED, consumed)
    server.send(bytes(2 * wire.RECORDS))
    assert server.cq.poll(timeout=rig.quiet) == []
    client, other = rig.pair()
    client.deliver(other)
    server.id.disconnect()
    assert server.completions()[0].status is WcStatus.WR_FLUSH_ERR


def test_headers_that_change_while_they_are_read_reach_nothing_outside_the_region(rig):
    memory, chance = bytearray(3 << 16), random.Random(0)
    for _ in range(20):
        peer, server = connected(rig)
        region = rig.own(server.pd.register(memoryview(memory)[1 << 16 : 2 << 16], READ_WRITE))
        for _ in range(wire.RECORDS // 4096):
            peer.put(wire.WRITE, b"\1" * 4064, region.address + (1 << 16) - 4064, region.rkey)
        with suppress(BrokenPipeError), memoryview(peer.ring) as view, view.cast("I") as words:
            for lap in range(1, 200):
                peer.publish(lap * wire.RECORDS)
                size_at = (wire.CONTROL + 4096 * chance.randrange(128)) // 4 + 1
                for size in (30000, 4064) * 20:
                    words[size_at] = size
        peer.sock.close()
        server.expect(EventType.DISCONNECTED)
    assert not any(memory[: 1 << 16]) and not any(memory[2 << 16 :])


def test_a_listener_that_answers_with_rubbish_is_an_error_for_its_client(rig):
    with socket.socket(socket.AF_UNIX) as fake:
        fake.bind(wire.name_of(address := rdma.Address("127.0.0.77", rig.vacant_address().port)))
        fake.listen()
        client = rig.ready(address)
        client.id.connect()
        with fake.accept()[0] as sock:
            sock.send(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert "does not speak" in client.expect(EventType.CONNECT_ERROR).detail
