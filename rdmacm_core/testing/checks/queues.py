"""Work queues, shared receive queues and completion queues."""

import errno
import select
import time
from contextlib import suppress

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import same
from rdmacm_core.transport import service
from rdmacm_core.verbs import Opcode, QpState, RecvRequest, SendRequest, WcStatus


class QueueChecks:
    def test_qp_cannot_send_until_it_is_connected(self, rig: Rig) -> None:
        client, server = rig.requested()
        with pytest.raises(rdma.InvalidState):
            client.send(b"too early")
        rig.establish(client, server)
        assert client.qp.state is server.qp.state is QpState.RTS

    def test_full_receive_queue_raises_enomem(self, rig: Rig) -> None:
        side = rig.side().resolve(rig.listening().address).create_qp(max_recv_wr=4)
        request = RecvRequest([side.region(8)[:]])
        side.qp.post_recv(*[request] * 4)
        with pytest.raises(rdma.RdmaOSError) as caught:
            for _ in range(1024):  # A device may round the depth up.
                side.qp.post_recv(request)
        assert caught.value.errno == errno.ENOMEM

    def test_overfull_batch_of_sends_raises_enomem(self, rig: Rig) -> None:
        client, server = rig.pair()
        server.qp.post_recv_slots(server.region(64)[:1], 64, 0)
        with pytest.raises(rdma.RdmaOSError) as caught:
            client.qp.post_send(*[SendRequest(Opcode.SEND, [client.region(1)[:]])] * 1024)
        assert caught.value.errno == errno.ENOMEM

    def test_queues_are_reused_many_times_over(self, rig: Rig) -> None:
        client, server = rig.pair()
        landing = server.region(32)
        for round in range(5):
            server.qp.post_recv_slots(landing[:1], 32, 0)
            for slot in range(32):
                client.qp.send_inline(bytes([round * 32 + slot]), signaled=slot == 31)
            server.successes(32)
            client.successes()
            assert same(landing.view, range(round * 32, round * 32 + 32))

    def test_error_state_flushes_posted_receives_in_order(self, rig: Rig) -> None:
        client, _ = rig.pair()
        for wr_id in range(3):
            client.receive(wr_id=wr_id)
        client.qp.set_error()
        flushed = [each[:2] for each in client.completions(3)]
        assert flushed == [(wr_id, WcStatus.WR_FLUSH_ERR) for wr_id in range(3)]
        assert client.qp.state is QpState.ERR

    def test_requests_posted_after_an_error_are_flushed(self, rig: Rig) -> None:
        client, _ = rig.pair()
        client.qp.set_error()
        client.send(b"late", wr_id=1, signaled=False)
        client.receive(wr_id=2)
        flushed = sorted(each[:2] for each in client.completions(2))
        assert flushed == [(1, WcStatus.WR_FLUSH_ERR), (2, WcStatus.WR_FLUSH_ERR)]

    def test_sends_and_receives_complete_on_their_own_queues(self, rig: Rig) -> None:
        listener = rig.listening()
        client = rig.side().resolve(listener.address)
        assert client.id.device is not None
        receipts = rig.own(client.id.device.create_cq())
        client.create_qp(recv_cq=receipts).id.connect()
        _, server = rig.establish(client, listener.take_request()[0].create_qp())
        client.receive(wr_id=5)
        client.deliver(server)
        server.send(b"back")
        assert client.successes(cq=receipts)[0].wr_id == 5
        assert client.cq.poll() == []

    @needs("shared_receive_queues")
    def test_shared_receive_queue_serves_two_connections(self, rig: Rig) -> None:
        listener = rig.listening()
        listener.allocate()
        shared = rig.own(listener.pd.create_srq(8))
        landing = listener.region(4)
        shared.post_recv_slots(landing[:2], 2, 10)
        for wr_id, message in (10, b"ab"), (11, b"cd"):
            client = rig.ready(listener.address)
            client.id.connect()
            server = listener.take_request()[0]
            server.pd, server.cq = listener.pd, listener.cq
            rig.establish(client, server.create_qp(srq=shared))
            client.send(message)
            (received,) = server.successes()
            assert (received.wr_id, received.qp_num) == (wr_id, server.qp.qp_num)
        assert same(landing.view, b"abcd")

    def test_poll_takes_no_more_than_it_is_asked_for(self, rig: Rig) -> None:
        client, _ = rig.pair()
        client.qp.post_recv_slots(client.region(5)[:1], 5, 0)
        client.qp.set_error()
        assert len(client.cq.poll(2, rig.patience)) in (1, 2)
        client.completions(3)

    def test_poll_returns_empty_after_its_timeout(self, rig: Rig) -> None:
        client, _ = rig.pair()
        start = time.monotonic()
        with rig.promptly("a short poll"):
            assert client.cq.poll(timeout=0.02) == []
        assert time.monotonic() - start >= 0.019

    def test_waiting_poll_is_woken_by_a_completion(self, rig: Rig) -> None:
        client, server = rig.pair()
        server.receive(wr_id=3)
        waiting = rig.start(lambda: server.cq.poll(timeout=None))
        rig.pause()
        client.send(b"wake up")
        assert [each.wr_id for each in waiting.result()] == [3]

    def test_wake_ends_the_waiting_poll_or_else_the_next(self, rig: Rig) -> None:
        client, _ = rig.pair()
        waiting = rig.start(lambda: client.cq.poll(timeout=None))
        rig.pause()
        client.cq.wake()
        assert waiting.result() == []
        client.cq.wake()
        with rig.promptly("a poll after wake"):
            assert client.cq.poll(timeout=rig.patience) == []

    def test_closing_a_completion_queue_ends_the_waiting_poll(self, rig: Rig) -> None:
        client, _ = rig.pair()
        waiting = rig.start(lambda: client.cq.poll(timeout=None))
        rig.pause()
        client.cq.close()
        with suppress(rdma.InvalidState):  # The thread was slow, and polled after the close.
            assert waiting.result() == []

    def test_armed_descriptor_announces_each_completion(self, rig: Rig) -> None:
        client, server = rig.pair()
        readable = select.poll()
        readable.register(server.cq.fileno(), select.POLLIN)
        for _ in range(3):
            server.receive()
            server.cq.arm()
            client.send(b"ring")
            while True:
                assert readable.poll(rig.patience * 1000), "the descriptor stayed quiet"
                if server.cq.poll():
                    break
                server.cq.arm()

    def test_arming_with_a_completion_waiting_is_readable_at_once(self, rig: Rig) -> None:
        client, _ = rig.pair()
        client.qp.post_recv_slots(client.region(2)[:1], 2, 0)
        client.qp.set_error()
        client.completions(1)
        readable = select.poll()
        readable.register(client.cq.fileno(), select.POLLIN)
        client.cq.arm()
        assert readable.poll(rig.patience * 1000)
        client.completions(1)

        def stays_quiet() -> bool:
            client.cq.poll()
            client.cq.arm()
            return not readable.poll(5)

        assert rig.eventually(stays_quiet), "arm does not clear the descriptor"

    def test_data_path_never_waits_for_the_service_lock(self, rig: Rig) -> None:
        client, server = rig.pair()
        server.receive(rig.large)

        def use() -> None:
            client.region(8).close()
            client.receive()
            client.send(bytes(rig.large))
            client.cq.arm()
            client.cq.poll()
            client.cq.wake()

        # Endpoints make these calls under a lock that the service takes after its own.
        with service.lock:
            rig.start(use).result()

    def test_objects_can_be_closed_in_any_order_and_then_raise(self, rig: Rig) -> None:
        client, _ = rig.pair()
        request = RecvRequest([(region := client.receive())[:]])
        for thing in (client.pd, client.cq, region, client.qp) * 2:
            thing.close()
        for call in (
            lambda: client.pd.register(bytearray(1)),
            lambda: client.cq.poll(),
            lambda: client.qp.post_recv(request),
            lambda: client.qp.send_inline(b"x"),
        ):
            with pytest.raises(rdma.InvalidState):
                call()
