"""Solicited events, and a device's asynchronous events."""

import select

import pytest

from rdmacm_core import InvalidArgument, InvalidState, Timeout, Unsupported
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import Side
from rdmacm_core.verbs import (
    AsyncEventQueue,
    AsyncEventType,
    Opcode,
    SendRequest,
    SharedReceiveQueue,
)


def _readable(descriptor: int, timeout: float) -> bool:
    watch = select.poll()
    watch.register(descriptor, select.POLLIN)
    return bool(watch.poll(timeout * 1000))


def _next_event(events: AsyncEventQueue, source: object, timeout: float) -> AsyncEventType | None:
    """The next event about `source`. The device may be in use by others."""
    try:
        while (event := events.get(timeout)).source is not source:
            pass
    except Timeout:
        return None
    return event.type


def _pair_with_shared_queue(rig: Rig) -> tuple[Side, Side, SharedReceiveQueue]:
    listener = rig.listening()
    client = rig.ready(listener.address)
    client.id.connect()
    server = listener.take_request()[0]
    server.allocate()
    shared = rig.own(server.pd.create_srq(8))
    shared.post_recv_slots(server.region(8)[:1], 8, 0)
    return *rig.establish(client, server.create_qp(srq=shared)), shared


class NotificationChecks:
    @needs("solicited_events")
    def test_queue_armed_for_solicited_messages_sleeps_through_others(self, rig: Rig) -> None:
        client, server = rig.pair()
        descriptor = server.cq.fileno()
        for _ in range(2):
            landing = server.receive(1)
            server.receive()
            server.cq.arm_solicited()
            client.send(b"x")
            assert rig.eventually(lambda: landing.view[0])  # noqa: B023
            assert not _readable(descriptor, rig.quiet), "an unsolicited message woke the queue"
            client.qp.post_send(
                SendRequest(Opcode.SEND, [client.region(b"wake")[:]], solicited=True)
            )
            assert _readable(descriptor, rig.patience), "a solicited message left the queue asleep"
            assert [each.byte_len for each in server.successes(2)] == [1, 4]

    @needs("solicited_events")
    def test_failure_wakes_a_queue_armed_for_solicited_messages(self, rig: Rig) -> None:
        client, _ = rig.pair()
        client.receive()
        client.cq.arm_solicited()
        client.qp.set_error()
        assert _readable(client.cq.fileno(), rig.patience)

    @needs("solicited_events")
    def test_arm_and_poll_take_any_message_after_arm_solicited(self, rig: Rig) -> None:
        client, server = rig.pair()
        server.cq.arm_solicited()
        client.deliver(server)
        server.receive()
        server.cq.arm()
        client.send(b"plain")
        assert _readable(server.cq.fileno(), rig.patience)

    @needs("async_events", "shared_receive_queues")
    def test_shared_queue_reports_its_limit_once_for_each_arming(self, rig: Rig) -> None:
        client, server, shared = _pair_with_shared_queue(rig)
        events = rig.own(server.pd.device.open_events())

        def consume(count: int) -> None:
            for _ in range(count):
                client.send(b"x")
            server.successes(count)

        shared.arm_limit(6)
        consume(1)
        assert _next_event(events, shared, rig.quiet) is None
        consume(2)
        assert _readable(events.fileno(), rig.patience)
        assert _next_event(events, shared, rig.patience) is AsyncEventType.SRQ_LIMIT_REACHED
        consume(1)
        assert _next_event(events, shared, rig.quiet) is None
        shared.arm_limit(3)
        consume(2)
        assert _next_event(events, shared, rig.patience) is AsyncEventType.SRQ_LIMIT_REACHED
        with pytest.raises(InvalidArgument):
            shared.arm_limit(1 << 20)

    @needs("async_events", "read")
    def test_refused_request_of_the_peer_is_an_event_in_every_queue(self, rig: Rig) -> None:
        client, server = rig.pair()
        queues = [rig.own(server.pd.device.open_events()) for _ in range(2)]
        client.qp.post_send(SendRequest(Opcode.READ, [client.region(8)[:]], rkey=0x5A5A5A5A))
        for events in queues:
            assert _next_event(events, server.qp, rig.patience) in (
                AsyncEventType.QP_ACCESS_ERR,
                AsyncEventType.QP_REQ_ERR,
                AsyncEventType.QP_FATAL,
            )

    @needs("async_events")
    def test_closing_an_event_queue_ends_its_wait(self, rig: Rig) -> None:
        device = rig.bound().id.device
        assert device is not None
        events = device.open_events()
        waiting = rig.start(lambda: _next_event(events, self, rig.patience))
        rig.pause()
        events.close()
        with pytest.raises(InvalidState):
            waiting.result()

    @needs("not async_events")
    def test_device_without_events_says_so(self, rig: Rig) -> None:
        client, _ = rig.pair()
        with pytest.raises(Unsupported):
            client.pd.device.open_events()
