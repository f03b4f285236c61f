"""Checks of the operations that only `CmId` and the verbs offer."""

import os
import sys
from typing import Any

import rdmacm_core as rdma
from rdmacm_core import EventType, PortSpace
from rdmacm_core.cli.options import id_for
from rdmacm_core.cli.selftest.rig import Check, Rig, require, require_same
from rdmacm_core.verbs import (
    GRH_SIZE,
    Access,
    Completion,
    CompletionQueue,
    Destination,
    Opcode,
    RecvRequest,
    SendRequest,
    WcStatus,
)

_SIZE = 512
_READ_WRITE = Access.LOCAL_WRITE | Access.REMOTE_READ | Access.REMOTE_WRITE


class _End:
    """An id with a QP, a random buffer, and one receive posted on that."""

    def __init__(self, rig: Rig, cm_id: rdma.CmId, access: Access, shared: bool = False) -> None:
        self._patience = rig.patience
        self.id = rig.enter_context(cm_id)
        srq = cm_id.create_srq(max_wr=4) if shared else None
        self.qp = cm_id.create_qp(max_send_wr=8, max_recv_wr=8)
        self.buffer = bytearray(os.urandom(_SIZE))
        self.region = cm_id.pd.register(self.buffer, access)
        (srq or self.qp).post_recv(RecvRequest([self.region[:]]))

    def run(self, opcode: Opcode, size: int, **fields: Any) -> None:
        self.qp.post_send(SendRequest(opcode, [self.region[:size]], **fields))
        self.completion(self.id.send_cq)

    def completion(self, cq: CompletionQueue | None) -> Completion:
        done = cq.poll(1, self._patience) if cq else []
        require(done, "a request did not complete")
        require(done[0].status is WcStatus.SUCCESS, f"a request ended with {done[0].status.name}")
        return done[0]

    def received(self) -> Completion:
        return self.completion(self.id.recv_cq)


def _connect(
    rig: Rig, access: Access = _READ_WRITE, space: PortSpace = PortSpace.TCP, shared: bool = False
) -> tuple[_End, _End, rdma.ConnParam]:
    """A client, its server, and what the server answered."""
    channel = rig.enter_context(rdma.EventChannel())

    def expect(wanted: EventType, cm_id: rdma.CmId) -> rdma.Event:
        event = channel.get(rig.patience)
        while event.type is EventType.ESTABLISHED and event.id is not cm_id:
            event = channel.get(rig.patience)
        require(event.type is wanted, f"{event.type.name} came for {wanted.name}: {event.cause}")
        return event

    listener, cm_id = (id_for(rig.config, channel, port_space=space) for _ in range(2))
    listener.bind_addr(rig.config.addresses[0])
    listener.listen()
    assert listener.local_address
    cm_id.resolve_addr(listener.local_address, source=rig.config.source, timeout=rig.patience)
    expect(EventType.ADDR_RESOLVED, cm_id)
    cm_id.resolve_route(rig.patience)
    expect(EventType.ROUTE_RESOLVED, cm_id)
    client = _End(rig, cm_id, Access.LOCAL_WRITE)
    cm_id.connect()
    server = _End(rig, expect(EventType.CONNECT_REQUEST, listener).id, access, shared)
    server.id.accept()
    return client, server, expect(EventType.ESTABLISHED, cm_id).param


def immediate_data(rig: Rig) -> str:
    client, server, _ = _connect(rig)
    far = {"remote_address": server.region.address, "rkey": server.region.rkey}
    client.run(Opcode.WRITE_WITH_IMM, _SIZE, imm_data=0x01020304, **far)
    require(server.received().imm_data == 0x01020304, "the immediate data changed on the way")
    require_same("a WRITE with immediate data", server.buffer, client.buffer)
    return "with a WRITE"


def atomics(rig: Rig) -> str:
    client, server, _ = _connect(rig, _READ_WRITE | Access.REMOTE_ATOMIC)
    far = {"remote_address": server.region.address, "rkey": server.region.rkey}
    server.buffer[:8] = (40).to_bytes(8, sys.byteorder)
    for opcode, operands, before, after in (
        (Opcode.FETCH_AND_ADD, {"compare_add": 2}, 40, 42),
        (Opcode.COMPARE_AND_SWAP, {"compare_add": 41, "swap": 7}, 42, 42),
        (Opcode.COMPARE_AND_SWAP, {"compare_add": 42, "swap": 7}, 42, 7),
    ):
        client.run(opcode, 8, **operands, **far)
        seen = [int.from_bytes(end.buffer[:8], sys.byteorder) for end in (client, server)]
        require(seen == [before, after], f"{opcode.name} gave {seen}, not {[before, after]}")
    return "fetch-and-add, compare-and-swap"


def shared_receive_queue(rig: Rig) -> str:
    client, server, _ = _connect(rig, shared=True)
    client.run(Opcode.SEND, _SIZE)
    server.received()
    require_same("a message on a shared queue", server.buffer, client.buffer)
    return "a message arrived on it"


def memory_window(rig: Rig) -> str:
    client, server, _ = _connect(rig, Access.LOCAL_WRITE | Access.MW_BIND)
    client.run(Opcode.SEND, 1)  # An iWARP server may post only once it has received.
    server.received()
    server.qp.post_recv(RecvRequest([server.region[:]]))
    window = rig.enter_context(server.id.pd.alloc_window())
    key = server.qp.bind_window(window, server.region, Access.REMOTE_WRITE)
    server.completion(server.id.send_cq)
    client.run(Opcode.WRITE, _SIZE, remote_address=server.region.address, rkey=key)
    client.run(Opcode.SEND_WITH_INV, 1, rkey=key)
    require(server.received().invalidated_rkey == key, "the SEND did not invalidate the key")
    require_same("a WRITE through a window", server.buffer, client.buffer)
    return "bound, written through, and invalidated by a SEND"


def datagram(rig: Rig) -> str:
    client, server, answer = _connect(rig, Access.LOCAL_WRITE, PortSpace.UDP)
    assert answer.ah_attr
    route = rig.enter_context(client.id.pd.create_ah(answer.ah_attr))
    client.run(Opcode.SEND, 200, destination=Destination(route, answer.qp_num, answer.qkey))
    end = server.received().byte_len
    require_same("a datagram", server.buffer[GRH_SIZE:end], client.buffer[:200])
    return "found a service, and sent to it"


CHECKS = (
    Check("immediate data", immediate_data, ("immediate_data",)),
    Check("atomics", atomics, ("atomics",)),
    Check("shared queue", shared_receive_queue, ("shared_receive_queues",)),
    Check("memory window", memory_window, ("memory_windows", "send_with_invalidate")),
    Check("datagram", datagram, ("datagrams",)),
)
