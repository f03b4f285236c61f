"""The three ways to get events, and calls in the wrong state."""

import errno
import queue
import select
import time
from collections.abc import Callable

import pytest

import rdmacm_core as rdma
from rdmacm_core import CmId, Event, EventChannel, EventType
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import Inbox


def _wrong_state(*calls: Callable[[], object]) -> None:
    for call in calls:
        with pytest.raises(rdma.InvalidState) as caught:
            call()
        assert caught.value.errno == errno.EINVAL


class EventChecks:
    def test_resolving_reports_the_address_and_then_the_route(self, rig: Rig) -> None:
        listener = rig.listening()
        client = rig.side().resolve(listener.address)
        assert client.id.device is not None
        assert client.id.local_address is not None
        assert client.id.peer_address == listener.address
        assert (client.id.transport, client.id.backend) == (rig.transport, rig.backend)
        client.expect_no_event()

    def test_client_is_told_that_the_connection_is_established(self, rig: Rig) -> None:
        client, server = rig.requested()
        client.expect_no_event()
        server.id.accept()
        assert client.expect(EventType.ESTABLISHED).status == 0

    def test_server_is_told_that_the_connection_is_established(self, rig: Rig) -> None:
        _, server = rig.requested()
        server.id.accept()
        assert server.expect(EventType.ESTABLISHED).status == 0

    def test_channel_is_readable_only_while_it_holds_an_event(self, rig: Rig) -> None:
        listener = rig.listening()
        readable = select.poll()
        readable.register(listener.inbox.channel.fileno(), select.POLLIN)
        assert not readable.poll(0)
        rig.ready(listener.address).id.connect()
        assert readable.poll(rig.patience * 1000), "the descriptor did not announce the request"
        event = listener.inbox.channel.get(0)
        rig.own(event.id)
        assert (event.type, event.listen_id) == (EventType.CONNECT_REQUEST, listener.id)
        assert not readable.poll(0)

    def test_waiting_for_an_event_times_out(self, rig: Rig) -> None:
        channel = rig.listening().inbox.channel
        start = time.monotonic()
        with rig.promptly("a short wait"), pytest.raises(rdma.Timeout):
            channel.get(0.02)
        assert time.monotonic() - start >= 0.02

    def test_handlers_get_each_event_in_order(self, rig: Rig) -> None:
        seen: dict[str, list[EventType]] = {"client": [], "server": []}

        def serve(event: Event) -> None:
            seen["server"].append(event.type)
            if event.type is EventType.CONNECT_REQUEST:
                rig.own(event.id).create_qp()
                event.id.accept()
            elif event.type is EventType.ESTABLISHED:
                event.id.disconnect()

        def dial(event: Event) -> None:
            seen["client"].append(event.type)
            if event.type is EventType.ADDR_RESOLVED:
                event.id.resolve_route(timeout=rig.patience)
            elif event.type is EventType.ROUTE_RESOLVED:
                event.id.create_qp()
                event.id.connect()
            elif event.type is EventType.DISCONNECTED:
                event.id.disconnect()

        listener = rig.own(rig.new_id(handler=serve))
        listener.bind_addr(rig.new_address())
        listener.listen()
        assert listener.local_address is not None
        rig.own(rig.new_id(handler=dial)).resolve_addr(listener.local_address, timeout=rig.patience)
        rig.eventually(lambda: all(EventType.DISCONNECTED in types for types in seen.values()))
        life = [EventType.ESTABLISHED, EventType.DISCONNECTED]
        assert seen["client"][:4] == [EventType.ADDR_RESOLVED, EventType.ROUTE_RESOLVED, *life]
        assert seen["server"][:3] == [EventType.CONNECT_REQUEST, *life]

    def test_ids_with_no_channel_wait_in_each_call(self, rig: Rig) -> None:
        listener = rig.own(rig.new_id())
        listener.bind_addr(rig.new_address())
        listener.listen()

        def serve() -> CmId:
            child = rig.own(listener.get_request(rig.patience))
            assert child.event is not None and child.event.private_data.startswith(b"question")
            child.create_qp()
            child.accept(b"answer", timeout=rig.patience)
            return child

        serving = rig.start(serve)
        client = rig.own(rig.new_id())
        assert listener.local_address is not None
        client.resolve_addr(listener.local_address, timeout=rig.patience)
        client.resolve_route(timeout=rig.patience)
        client.create_qp()
        client.connect(b"question", timeout=rig.patience)
        assert client.event is not None and client.event.private_data.startswith(b"answer")
        server = serving.result()
        assert server.event is not None and server.event.type is EventType.ESTABLISHED
        leaving = rig.start(lambda: server.disconnect(timeout=rig.patience))
        client.disconnect(timeout=rig.patience)
        leaving.result()

    def test_waiting_connect_raises_when_nobody_listens(self, rig: Rig) -> None:
        client = rig.own(rig.new_id())
        client.resolve_addr(rig.vacant_address(), timeout=rig.patience)
        client.resolve_route(timeout=rig.patience)
        client.create_qp()
        with pytest.raises(rdma.Refused):
            client.connect(timeout=rig.patience)

    def test_waiting_for_a_request_times_out(self, rig: Rig) -> None:
        listener = rig.own(rig.new_id())
        listener.bind_addr(rig.new_address())
        listener.listen()
        with rig.promptly("a short wait"), pytest.raises(rdma.Timeout):
            listener.get_request(0.01)

    def test_handler_that_raises_does_not_stop_later_events(self, rig: Rig) -> None:
        events: queue.Queue[EventType] = queue.Queue()

        def handle(event: Event) -> None:
            events.put(event.type)
            raise RuntimeError("the application's own bug")

        client = rig.own(rig.new_id(handler=handle))
        client.resolve_addr(rig.listening().address, timeout=rig.patience)
        assert events.get(timeout=rig.patience) is EventType.ADDR_RESOLVED
        client.resolve_route(timeout=rig.patience)
        assert events.get(timeout=rig.patience) is EventType.ROUTE_RESOLVED
        with rig.promptly("closing after the handler raised"):
            client.close()

    def test_migrate_moves_unfetched_and_later_events(self, rig: Rig) -> None:
        listener = rig.listening()
        client = rig.ready(listener.address)
        client.id.connect()
        old = listener.inbox.channel
        waiting = select.poll()
        waiting.register(old.fileno(), select.POLLIN)
        assert waiting.poll(rig.patience * 1000)
        listener.inbox = Inbox(rig.own(EventChannel()))
        listener.id.migrate(listener.inbox.channel)
        rig.establish(client, listener.take_request()[0].create_qp())
        with pytest.raises(rdma.Timeout):
            old.get(0)

    def test_wrong_calls_on_an_idle_id_raise_einval(self, rig: Rig) -> None:
        id = rig.side().id
        _wrong_state(id.resolve_route, id.create_qp, id.connect, id.accept, id.reject)
        _wrong_state(id.disconnect, id.establish)

    def test_wrong_calls_on_a_listener_raise_einval(self, rig: Rig) -> None:
        listener = rig.listening()
        id, address = listener.id, listener.address
        _wrong_state(id.listen, id.resolve_route, id.connect, id.accept, id.reject)
        _wrong_state(lambda: id.bind_addr(address), lambda: id.resolve_addr(address))
        rig.pair(listener)

    def test_wrong_calls_on_a_resolved_id_raise_einval(self, rig: Rig) -> None:
        address = rig.listening().address
        id = rig.ready(address).id
        _wrong_state(id.listen, id.resolve_route, id.create_qp, id.accept, id.reject, id.disconnect)
        _wrong_state(lambda: id.bind_addr(address), lambda: id.resolve_addr(address))

    def test_wrong_calls_on_a_connection_raise_einval_and_leave_it_alone(self, rig: Rig) -> None:
        client, server = rig.pair()
        for id in client.id, server.id:
            _wrong_state(id.listen, id.resolve_route, id.connect, id.accept, id.reject)
        client.deliver(server)

    def test_user_event_comes_with_its_values_and_changes_nothing(self, rig: Rig) -> None:
        client, server = rig.pair()
        client.id.write_event(status=-5, arg=2**63)
        event = client.expect(EventType.USER)
        assert (event.status, event.arg, client.id.state) == (-5, 2**63, rdma.State.ESTABLISHED)
        client.deliver(server)
        _wrong_state(rig.own(CmId()).write_event)

    def test_calls_on_a_closed_id_raise(self, rig: Rig) -> None:
        id = rig.pair()[0].id
        id.close()
        for call in id.listen, id.resolve_route, id.create_qp, id.connect, id.accept:
            with pytest.raises(rdma.InvalidState):
                call()
