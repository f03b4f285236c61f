"""SEND, WRITE, READ and atomics on a connected queue pair."""

import sys
from array import array

import pytest

from rdmacm_core import Unsupported
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import READ_WRITE, pattern, rdma, same
from rdmacm_core.verbs import Access, Opcode, RecvRequest, SendRequest, WcOpcode, WcStatus

_FLAGS = {
    Opcode.READ: "read",
    Opcode.WRITE: "write",
    Opcode.SEND_WITH_IMM: "immediate_data",
    Opcode.FETCH_AND_ADD: "atomics",
}


def _sizes(rig: Rig) -> list[int]:
    """On and around the sizes at which transports pad and segment."""
    edges = 1, 2, 3, 1023, 1024, 1025, 4095, 4096, 4097, 65535, 65537
    return [size for size in edges if size < rig.large] + [rig.large]


def _skip_without_lists(limit: int) -> None:
    if limit < 2:
        pytest.skip("only for devices that take scatter lists here")


class TransferChecks:
    def test_send_completes_on_both_sides_with_its_details(self, rig: Rig) -> None:
        client, server = rig.pair()
        landing = server.receive(wr_id=(1 << 64) - 1)
        client.send(b"hello", wr_id=1 << 40)
        (sent,), (received,) = client.successes(), server.successes()
        assert (sent.wr_id, sent.opcode, sent.qp_num) == (1 << 40, WcOpcode.SEND, client.qp.qp_num)
        assert (received.wr_id, received.opcode) == ((1 << 64) - 1, WcOpcode.RECV)
        assert (received.byte_len, received.qp_num) == (5, server.qp.qp_num)
        assert received.imm_data is None
        assert same(landing.view, b"hello".ljust(256, b"\0"))

    def test_sends_of_every_size_arrive_intact_both_ways(self, rig: Rig) -> None:
        client, server = rig.pair()
        for size in _sizes(rig):
            client.deliver(server, pattern(size, size))
        server.deliver(client, pattern(min(rig.large, 70001)))

    def test_empty_send_arrives(self, rig: Rig) -> None:
        client, server = rig.pair()
        server.receive()
        client.qp.post_send(SendRequest(Opcode.SEND))
        assert server.successes()[0].byte_len == 0

    def test_receive_posted_before_accept_is_used(self, rig: Rig) -> None:
        client, server = rig.requested()
        landing = server.receive(5)
        rig.establish(client, server)
        client.send(b"early")
        server.successes()
        assert same(landing.view, b"early")

    def test_batch_of_sends_arrives_in_order_and_once(self, rig: Rig) -> None:
        client, server = rig.pair()
        source, landing = client.region(pattern(48 * 100)), server.region(49 * 100)
        server.qp.post_recv_slots(landing[:100], 49, 1000)
        client.qp.post_send(
            *(SendRequest(Opcode.SEND, [source[n * 100 : n * 100 + 100]], n) for n in range(48))
        )
        assert [each.wr_id for each in client.successes(48)] == list(range(48))
        assert [each.wr_id for each in server.successes(48)] == list(range(1000, 1048))
        assert same(landing.view, pattern(48 * 100) + bytes(100))
        server.expect_no_completion()

    def test_unsignalled_sends_complete_silently(self, rig: Rig) -> None:
        client, server = rig.pair()
        for wr_id in range(3):
            server.receive()
            client.send(b"x", wr_id=wr_id, signaled=wr_id == 2)
        server.successes(3)
        assert client.successes()[0].wr_id == 2
        assert client.cq.poll() == []

    def test_inline_send_needs_no_region(self, rig: Rig) -> None:
        client, server = rig.pair()
        first, second = server.receive(), server.receive()
        client.qp.send_inline(pattern(256))
        client.qp.send_inline(b"last", wr_id=7, signaled=True)
        assert [each.byte_len for each in server.successes(2)] == [256, 4]
        assert same(first.view, pattern(256)) and same(second.view[:4], b"last")
        assert client.successes()[0].wr_id == 7

    def test_send_gathers_and_receive_scatters(self, rig: Rig) -> None:
        _skip_without_lists(rig.capabilities.max_sge)
        client, server = rig.pair()
        data = pattern(9000)
        head, tail = client.region(data[:7]), client.region(data[7:])
        front, back = server.region(5001), server.region(5000)
        server.qp.post_recv(RecvRequest([front[:], back[:]]))
        client.qp.post_send(SendRequest(Opcode.SEND, [head[:], tail[:]]))
        assert server.successes()[0].byte_len == 9000
        assert same(bytes(front.view) + bytes(back.view), data + bytes(1001))

    @needs("rnr_retry")
    def test_send_waits_for_a_receive_to_be_posted(self, rig: Rig) -> None:
        client, server = rig.pair()
        client.receive()
        client.send(b"patient")
        server.send(b"x")  # Its acknowledgement follows that SEND, which has then found no receive.
        server.completions(1)
        client.successes()
        client.expect_no_completion()
        landing = server.receive(7)
        client.successes()
        server.successes()
        assert same(landing.view, b"patient")

    @needs("not rnr_retry")
    def test_send_with_no_receive_ends_the_connection(self, rig: Rig) -> None:
        client, _ = rig.pair()
        client.receive(wr_id=1)
        client.send(b"unwanted", wr_id=2)
        statuses = {each.wr_id: each.status for each in client.completions(2)}
        assert statuses[1] == WcStatus.WR_FLUSH_ERR

    @needs("write")
    def test_writes_of_every_size_land_at_their_offset(self, rig: Rig) -> None:
        client, server = rig.pair()
        for size in _sizes(rig):
            source, target = client.region(pattern(size)), server.region(size + 8, READ_WRITE)
            client.qp.post_send(rdma(Opcode.WRITE, [source[:]], target, 3))
            assert client.successes()[0].opcode == WcOpcode.WRITE
            client.deliver(server)
            assert same(target.view, bytes(3) + pattern(size) + bytes(5))

    @needs("write")
    def test_write_gathers(self, rig: Rig) -> None:
        _skip_without_lists(rig.capabilities.max_sge)
        client, server = rig.pair()
        source, target = client.region(pattern(6000)), server.region(6000, READ_WRITE)
        client.qp.post_send(rdma(Opcode.WRITE, [source[11:], source[:11]], target, signaled=False))
        client.deliver(server)
        assert same(target.view, pattern(6000)[11:] + pattern(6000)[:11])

    @needs("read")
    def test_reads_of_every_size_come_from_their_offset(self, rig: Rig) -> None:
        client, server = rig.pair()
        for size in _sizes(rig):
            source = server.region(pattern(size + 8), Access.REMOTE_READ)
            landing = client.region(size + 2, READ_WRITE)
            client.qp.post_send(rdma(Opcode.READ, [landing[1:-1]], source, 3))
            assert client.successes()[0].opcode == WcOpcode.READ
            assert same(landing.view, b"\0" + pattern(size + 8)[3:-5] + b"\0")
        assert server.cq.poll() == []

    @needs("read")
    def test_read_scatters(self, rig: Rig) -> None:
        _skip_without_lists(rig.capabilities.max_read_sge)
        client, server = rig.pair()
        source, landing = server.region(pattern(6000), READ_WRITE), client.region(6000, READ_WRITE)
        client.qp.post_send(rdma(Opcode.READ, [landing[5000:], landing[:5000]], source))
        client.successes()
        assert same(landing.view, pattern(6000)[1000:] + pattern(6000)[:1000])

    @needs("read")
    def test_reads_beyond_the_depth_queue_up(self, rig: Rig) -> None:
        client, server = rig.pair(initiator_depth=1, responder_resources=0)
        data = pattern(32 * 512)
        source, landing = server.region(data, READ_WRITE), client.region(len(data), READ_WRITE)
        offsets = range(0, len(data), 512)
        client.qp.post_send(
            *(rdma(Opcode.READ, [landing[at : at + 512]], source, at, wr_id=at) for at in offsets)
        )
        assert [each.wr_id for each in client.successes(32)] == list(offsets)
        assert same(landing.view, data)

    @needs("read", "write")
    def test_empty_read_with_any_key_confirms_earlier_writes(self, rig: Rig) -> None:
        client, server = rig.pair()
        source, target = client.region(pattern(50000), READ_WRITE), server.region(50000, READ_WRITE)
        client.qp.post_send(
            rdma(Opcode.WRITE, [source[:]], target, signaled=False),
            SendRequest(Opcode.READ, [source[:0]]),
        )
        client.successes()
        assert same(target.view, pattern(50000))

    @needs("read", "write")
    def test_fenced_write_waits_for_an_earlier_read(self, rig: Rig) -> None:
        client, server = rig.pair()
        source, target = server.region(pattern(50000), READ_WRITE), server.region(50000, READ_WRITE)
        relay = client.region(50000, READ_WRITE)
        client.qp.post_send(
            rdma(Opcode.READ, [relay[:]], source),
            rdma(Opcode.WRITE, [relay[:]], target, fence=True),
        )
        client.successes(2)
        client.deliver(server)
        assert same(target.view, pattern(50000))

    @needs("read")
    def test_spans_are_read_as_one_batch_with_one_completion(self, rig: Rig) -> None:
        client, server = rig.pair()
        source = server.region(b"0123456789", Access.REMOTE_READ)
        landing = client.region(b"........", READ_WRITE)
        spans = memoryview(array("q", (0, 7, 3, 5, 1, 2)))
        client.qp.post_spans(Opcode.READ, landing[:], source.address, source.rkey, spans, 9)
        assert client.successes()[0].wr_id == 9
        assert same(landing.view, b"789..12.")
        assert client.cq.poll() == []

    @needs("immediate_data")
    def test_send_carries_immediate_data(self, rig: Rig) -> None:
        client, server = rig.pair()
        server.receive()
        source = client.region(b"abc")
        client.qp.post_send(SendRequest(Opcode.SEND_WITH_IMM, [source[:]], imm_data=0xF1020304))
        (received,) = server.successes()
        assert (received.imm_data, received.byte_len) == (0xF1020304, 3)

    @needs("immediate_data", "write")
    def test_write_with_immediate_data_consumes_a_receive(self, rig: Rig) -> None:
        client, server = rig.pair()
        unused = server.receive(16, wr_id=4)
        source, target = client.region(pattern(5000)), server.region(5000, READ_WRITE)
        client.qp.post_send(rdma(Opcode.WRITE_WITH_IMM, [source[:]], target, imm_data=0))
        (received,) = server.successes()
        assert (received.wr_id, received.opcode) == (4, WcOpcode.RECV_WRITE_WITH_IMM)
        assert (received.imm_data, received.byte_len) == (0, 5000)
        assert same(target.view, pattern(5000)) and same(unused.view, bytes(16))

    @needs("atomics")
    def test_atomics_change_the_word_and_return_its_old_value(self, rig: Rig) -> None:
        client, server = rig.pair()
        word = server.region((1 << 40).to_bytes(8, sys.byteorder), Access.REMOTE_ATOMIC)
        old = client.region(8)

        def apply(opcode: Opcode, operand: int, swap: int = 0) -> tuple[int, int]:
            client.qp.post_send(rdma(opcode, [old[:]], word, compare_add=operand, swap=swap))
            assert client.successes()[0].opcode.name == opcode.name
            return old.view.cast("Q")[0], word.view.cast("Q")[0]

        assert apply(Opcode.FETCH_AND_ADD, 5) == (1 << 40, (1 << 40) + 5)
        assert apply(Opcode.COMPARE_AND_SWAP, 1, 9) == ((1 << 40) + 5, (1 << 40) + 5)
        assert apply(Opcode.COMPARE_AND_SWAP, (1 << 40) + 5, 9) == ((1 << 40) + 5, 9)

    def test_operations_that_are_not_declared_raise_unsupported(self, rig: Rig) -> None:
        client, server = rig.pair()
        local = client.region(8)[:]
        for opcode, flag in _FLAGS.items():
            if not getattr(rig.capabilities, flag):
                with pytest.raises(Unsupported):
                    client.qp.post_send(SendRequest(opcode, [local]))
        client.deliver(server)
