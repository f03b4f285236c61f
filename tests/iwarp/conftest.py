import socket
from contextlib import ExitStack

import pytest

import rdmacm_core as rdma
from tests.iwarp.wire import PATIENCE, Peer


class Bench:
    """Our ids on one channel, and scripted peers for them."""

    def __init__(self, stack):
        self.stack = stack
        self.channel = stack.enter_context(rdma.EventChannel())

    def new_id(self, **settings):
        return rdma.CmId(
            self.channel, transports="iwarp", backend="soft", settings={"iwarp": settings}
        )

    def expect(self, kind):
        event = self.channel.get(PATIENCE)
        assert event.type is kind, event
        return event

    def listen(self, **settings):
        listener = self.new_id(**settings)
        listener.bind_addr("127.0.0.1:0")
        listener.listen()
        return listener

    def dial(self, listener):
        sock = socket.create_connection(("127.0.0.1", listener.local_address.port))
        return Peer(self.stack.enter_context(sock))

    def request_from_peer(self, frame, **settings):
        peer = self.dial(self.listen(**settings))
        peer.send(frame)
        event = self.expect(rdma.EventType.CONNECT_REQUEST)
        event.id.create_qp(max_inline_data=4096)
        return peer, event

    def request_to_peer(self, data=b"", depth=8, **settings):
        server = self.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        client = self.new_id(**settings)
        client.resolve_addr(server.getsockname())
        self.expect(rdma.EventType.ADDR_RESOLVED)
        client.resolve_route()
        self.expect(rdma.EventType.ROUTE_RESOLVED)
        client.create_qp(max_inline_data=4096)
        client.connect(data, responder_resources=depth, initiator_depth=depth)
        return Peer(self.stack.enter_context(server.accept()[0])), client


@pytest.fixture
def bench():
    with ExitStack() as stack:
        yield Bench(stack)
