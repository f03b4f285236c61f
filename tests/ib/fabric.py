"""Makes ids and processes on soft subnets, and closes them after the test."""

from contextlib import closing

import rdmacm_core as rdma
from rdmacm_core import EventType
from rdmacm_core.testing.processes import Peer, eventually
from rdmacm_core.verbs import RecvRequest, WcStatus

PATIENCE = 20
MESSAGE = b"tshark takes a very short SEND for a broken RPC"


def wait_for(condition):
    assert eventually(condition, PATIENCE), "it did not happen in time"


def expect(cm_id, kind):
    event = cm_id.channel.get(PATIENCE)
    assert event.type == kind, event
    return event


def passes_a_message(sender, receiver):
    with receiver.pd.register(buffer := bytearray(len(MESSAGE))) as region:
        receiver.qp.post_recv(RecvRequest([region[:]]))
        sender.qp.send_inline(MESSAGE)
        (completion,) = receiver.recv_cq.poll(1, PATIENCE)
    return completion.status == WcStatus.SUCCESS and buffer == MESSAGE


class Fabric:
    def __init__(self, root, stack):
        self.root = root
        self.own = stack.enter_context

    def process(self, run):
        return self.own(closing(Peer(run, PATIENCE)))

    def id(self, port_space=rdma.PortSpace.TCP, **settings):
        channel = self.own(rdma.EventChannel())
        options = {"transports": "ib", "backend": "soft", "settings": {"ib": settings}}
        return self.own(rdma.CmId(channel, port_space=port_space, **options))

    def listener(self, address="127.0.0.1:0", **settings):
        listener = self.id(**settings)
        listener.bind_addr(address)
        listener.listen()
        return listener

    def resolved(self, address, **settings):
        client = self.id(**settings)
        client.resolve_addr(address)
        expect(client, EventType.ADDR_RESOLVED)
        return client

    def routed(self, address, **settings):
        client = self.resolved(address, **settings)
        client.resolve_route()
        expect(client, EventType.ROUTE_RESOLVED)
        return client

    def request(self, client):
        client.create_qp(max_inline_data=64)
        client.connect()

    def accept(self, listener):
        server = self.own(expect(listener, EventType.CONNECT_REQUEST).id)
        server.migrate(self.own(rdma.EventChannel()))
        server.create_qp(max_inline_data=64)
        server.accept()
        expect(server, EventType.ESTABLISHED)
        return server

    def join(self, client, listener):
        self.request(client)
        server = self.accept(listener)
        expect(client, EventType.ESTABLISHED)
        return client, server
