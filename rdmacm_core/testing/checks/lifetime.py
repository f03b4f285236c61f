"""Disconnecting, and closing an id in each state and from each place."""

import gc
import queue
import threading
from contextlib import suppress

import pytest

import rdmacm_core as rdma
from rdmacm_core import Event, EventType
from rdmacm_core.testing.checks import needs
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import Side
from rdmacm_core.verbs import QpState, WcStatus

_EITHER_SIDE = pytest.mark.parametrize("order", [1, -1], ids=["by_client", "by_server"])
_FAILURES = EventType.REJECTED, EventType.CONNECT_ERROR, EventType.UNREACHABLE


def _expect_end(side: Side) -> None:
    """A handshake cut short either fails, or completes and is ended at once."""
    first = side.expect(EventType.ESTABLISHED, EventType.DISCONNECTED, *_FAILURES)
    if first.type is EventType.ESTABLISHED:
        # An IB CM that is closed before the RTU arrives sends a REJ.
        side.expect(EventType.DISCONNECTED, EventType.REJECTED)


def _side_in(rig: Rig, state: str) -> Side:
    match state:
        case "idle":
            return rig.side()
        case "bound":
            return rig.bound()
        case "listening":
            return rig.listening()
        case "resolving":
            side = rig.side()
            side.id.resolve_addr(rig.listening().address)
            return side
        case "resolved":
            return rig.ready(rig.listening().address)
        case "connecting":
            return rig.requested()[0]
        case "requested":
            return rig.requested()[1]
        case "rejected":
            client, server = rig.requested()
            server.id.reject()
            client.expect(EventType.REJECTED)
            return client
    client, server = rig.pair()
    if state != "established":
        client.id.disconnect()
    if state == "disconnected":
        server.expect(EventType.DISCONNECTED)
        return server
    return client


class LifetimeChecks:
    @_EITHER_SIDE
    def test_disconnect_is_reported_once_on_each_side(self, rig: Rig, order: int) -> None:
        first, second = rig.pair()[::order]
        first.id.disconnect()
        second.expect(EventType.DISCONNECTED)
        if rig.capabilities.two_step_disconnect:
            second.id.disconnect()
        first.expect(EventType.DISCONNECTED)
        for side in first, second:
            side.id.disconnect()
        first.expect_no_event()
        assert second.next_event(0) is None

    def test_disconnect_by_both_sides_at_once_is_reported_once(self, rig: Rig) -> None:
        client, server = rig.pair()
        client.id.disconnect()
        server.id.disconnect()
        client.expect(EventType.DISCONNECTED)
        server.expect(EventType.DISCONNECTED)
        client.expect_no_event()
        assert server.next_event(0) is None

    def test_disconnect_flushes_posted_receives_on_both_sides(self, rig: Rig) -> None:
        client, server = rig.pair()
        client.receive(wr_id=1)
        server.receive(wr_id=2)
        client.id.disconnect()
        server.expect(EventType.DISCONNECTED)
        if rig.capabilities.two_step_disconnect:
            server.id.disconnect()
        assert client.completions()[0][:2] == (1, WcStatus.WR_FLUSH_ERR)
        assert server.completions()[0][:2] == (2, WcStatus.WR_FLUSH_ERR)

    @needs("two_step_disconnect")
    def test_peers_disconnect_leaves_the_qp_alone_until_it_is_answered(self, rig: Rig) -> None:
        client, server = rig.pair()
        server.receive()
        client.id.disconnect()
        server.expect(EventType.DISCONNECTED)
        server.expect_no_completion()
        assert server.qp.state is QpState.RTS

    @_EITHER_SIDE
    def test_closing_a_connected_id_tells_the_peer(self, rig: Rig, order: int) -> None:
        first, second = rig.pair()[::order]
        first.id.close()
        second.expect(EventType.DISCONNECTED)

    def test_disconnect_works_after_the_qp_was_closed(self, rig: Rig) -> None:
        client, server = rig.pair()
        client.qp.close()
        client.id.disconnect()
        server.expect(EventType.DISCONNECTED)

    def test_closing_an_unanswered_request_rejects_it(self, rig: Rig) -> None:
        client, server = rig.requested()
        server.id.close()
        client.expect(EventType.REJECTED)

    def test_accepting_an_abandoned_request_fails_or_ends(self, rig: Rig) -> None:
        client, server = rig.requested()
        client.id.close()
        rig.pause()
        with suppress(rdma.RdmaOSError):
            server.id.accept()
            _expect_end(server)

    def test_closing_straight_after_accept_tells_the_client(self, rig: Rig) -> None:
        client, server = rig.requested()
        server.id.accept()
        server.id.close()
        _expect_end(client)

    def test_closing_a_listener_rejects_its_pending_requests(self, rig: Rig) -> None:
        listener = rig.listening()
        client = rig.ready(listener.address)
        client.id.connect()
        rig.pause()
        listener.id.close()
        client.expect(EventType.REJECTED)
        assert listener.next_event(0) is None

    def test_closing_a_listener_rejects_fetched_requests_too(self, rig: Rig) -> None:
        listener = rig.listening()
        client, server = rig.requested(listener)
        listener.id.close()
        client.expect(EventType.REJECTED)
        with pytest.raises(rdma.InvalidState):
            server.id.accept()

    def test_accepted_children_outlive_their_listener(self, rig: Rig) -> None:
        listener = rig.listening()
        client, server = rig.pair(listener)
        listener.id.close()
        client.expect_no_event()
        client.deliver(server)
        server.deliver(client)

    @pytest.mark.parametrize(
        "state",
        [
            *("idle", "bound", "listening", "resolving", "resolved", "connecting", "requested"),
            *("rejected", "established", "disconnecting", "disconnected"),
        ],
    )
    def test_close_does_not_hang_and_is_safe_twice(self, rig: Rig, state: str) -> None:
        side = _side_in(rig, state)
        with rig.promptly(f"closing an id that is {state}"):
            side.id.close()
            side.id.close()
        with pytest.raises(rdma.Timeout):
            side.inbox.channel.get(0)

    def test_close_from_several_threads_at_once_is_safe(self, rig: Rig) -> None:
        client, server = rig.pair()
        together = threading.Barrier(4)

        def close() -> None:
            together.wait()
            client.id.close()

        for closing in [rig.start(close) for _ in range(4)]:
            closing.result()
        server.expect(EventType.DISCONNECTED)

    @pytest.mark.parametrize("last", ["ESTABLISHED", "REJECTED"])
    def test_close_inside_the_ids_own_handler_returns(self, rig: Rig, last: str) -> None:
        listener = rig.listening()
        closed: queue.Queue[EventType] = queue.Queue()

        def handle(event: Event) -> None:
            if event.type is EventType.ADDR_RESOLVED:
                event.id.resolve_route(timeout=rig.patience)
            elif event.type is EventType.ROUTE_RESOLVED:
                event.id.create_qp()
                event.id.connect()
            else:
                event.id.close()
                closed.put(event.type)

        rig.own(rig.new_id(handler=handle)).resolve_addr(listener.address, timeout=rig.patience)
        server = listener.take_request()[0].create_qp()
        (server.id.accept if last == "ESTABLISHED" else server.id.reject)()
        assert closed.get(timeout=rig.patience).name == last
        rig.pause()
        assert closed.empty(), "the handler was called after close"

    def test_close_wakes_a_thread_that_waits_for_a_request(self, rig: Rig) -> None:
        listener = rig.own(rig.new_id())
        listener.bind_addr(rig.new_address())
        listener.listen()
        waiting = rig.start(listener.get_request)
        rig.pause()
        listener.close()
        with pytest.raises(rdma.RdmaError):
            waiting.result()

    def test_close_wakes_a_thread_that_waits_in_connect(self, rig: Rig) -> None:
        listener = rig.listening()
        client = rig.own(rig.new_id())
        client.resolve_addr(listener.address, timeout=rig.patience)
        client.resolve_route(timeout=rig.patience)
        client.create_qp()
        waiting = rig.start(client.connect)
        listener.take_request()
        client.close()
        with rig.promptly("waking connect"), pytest.raises(rdma.RdmaError):
            waiting.result()

    def test_collector_closes_an_id_that_was_dropped(self, rig: Rig) -> None:
        listener = rig.listening()

        def connect_and_forget() -> None:
            client = rig.new_id()
            client.resolve_addr(listener.address, timeout=rig.patience)
            client.resolve_route(timeout=rig.patience)
            client.create_qp()
            client.connect(timeout=rig.patience)
            established.wait(rig.patience)

        established = threading.Event()
        connecting = rig.start(connect_and_forget)
        server = listener.take_request()[0].create_qp()
        server.id.accept()
        server.expect(EventType.ESTABLISHED)
        established.set()
        connecting.result()
        gc.collect()
        server.expect(EventType.DISCONNECTED)
