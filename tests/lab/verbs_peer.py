"""One end of an exchange that uses the optional verbs: verbs_peer.py lend|borrow URL

The lender listens, and lends memory through a window if its device has them. The borrower uses it,
gives the key back, and then tries the key once more. Each prints what it has seen.
"""

import select
import struct
import sys
import time

import rdmacm_core as rdma
from rdmacm_core.testing.processes import eventually
from rdmacm_core.verbs import Access, Opcode, QpState, SendRequest, WcStatus

PATIENCE = 120
SIZE = 10_000
LOAN = struct.Struct("!QI?")
LENT, RETURNED = (bytes(at % prime for at in range(SIZE)) for prime in (251, 241))
REMOTE = Access.REMOTE_READ | Access.REMOTE_WRITE


def completed(cq):
    (completion,) = cq.poll(1, PATIENCE)
    assert completion.status is WcStatus.SUCCESS, completion
    return completion


def readable(cq, timeout):
    return bool(select.select([cq], [], [], timeout)[0])


def lend(listener, address):
    listener.bind_addr(address)
    listener.listen()
    print("listening", flush=True)
    cm_id = listener.get_request(PATIENCE)
    events, srq = cm_id.device.open_events(), cm_id.create_srq(max_wr=8)
    qp, inbox = cm_id.create_qp(max_inline_data=64), cm_id.pd.register(bytearray(8))
    srq.post_recv_slots(inbox[:1], 8, 0)
    srq.arm_limit(6)
    cm_id.accept(timeout=PATIENCE)
    completed(cm_id.recv_cq)

    windows = cm_id.capabilities.memory_windows
    if windows:
        region = cm_id.pd.register(bytearray(LENT), Access.LOCAL_WRITE | Access.MW_BIND)
        window = cm_id.pd.alloc_window()
        rkey = qp.bind_window(window, region, REMOTE, signaled=False)
    else:
        rkey = (region := cm_id.pd.register(bytearray(LENT), REMOTE)).rkey
    if selective := cm_id.capabilities.solicited_events:
        cm_id.recv_cq.arm_solicited()
    qp.send_inline(LOAN.pack(region.address, rkey, windows))
    assert eventually(lambda: inbox.view[1], PATIENCE)
    assert not (selective and readable(cm_id.recv_cq, 0.3))
    assert region.view == RETURNED
    qp.send_inline(b"wake me")
    if selective:
        assert readable(cm_id.recv_cq, PATIENCE)
        print("woken only when solicited")
    assert completed(cm_id.recv_cq).invalidated_rkey is None
    invalidated = completed(cm_id.recv_cq).invalidated_rkey
    event = events.get(PATIENCE)
    assert event.source is srq
    print(event.type.name)

    if windows:
        assert invalidated == rkey
        print("invalidated by the peer")
        rkey = qp.bind_window(window, region, REMOTE)
        qp.post_send(SendRequest(Opcode.LOCAL_INV, rkey=rkey))
        print(*(completed(cm_id.send_cq).opcode.name for _ in range(2)))
    else:
        region.close()
    qp.send_inline(LOAN.pack(region.address, rkey, windows))
    if (cm_id.backend, cm_id.transport) == ("kernel", "roce"):  # rxe raises no event for this.
        assert eventually(lambda: qp.state is QpState.ERR, PATIENCE)
    else:
        assert events.get(PATIENCE).source is qp
    print("refused the old key", flush=True)
    time.sleep(1)  # Closing at once could take the refusal with it.


def borrow(cm_id, address):
    cm_id.resolve_addr(address, timeout=PATIENCE)
    cm_id.resolve_route(PATIENCE)
    qp, inbox = cm_id.create_qp(max_inline_data=64), cm_id.pd.register(bytearray(3 * 16))
    qp.post_recv_slots(inbox[:16], 3, 0)
    cm_id.connect(timeout=PATIENCE)
    time.sleep(0.5)  # siw can overlook a frame that closely follows its reply.
    qp.send_inline(b"1")
    completed(cm_id.recv_cq)
    address, rkey, is_window = LOAN.unpack_from(inbox.view)

    local = cm_id.pd.register(bytearray(SIZE))
    qp.post_send(SendRequest(Opcode.READ, [local[:]], 0, True, address, rkey))
    completed(cm_id.send_cq)
    assert local.view == LENT
    local.view[:] = RETURNED
    qp.post_send(SendRequest(Opcode.WRITE, [local[:]], 0, False, address, rkey))
    qp.send_inline(b"2")
    completed(cm_id.recv_cq)
    opcode = Opcode.SEND_WITH_INV if is_window else Opcode.SEND
    qp.post_send(SendRequest(opcode, [local[:1]], rkey=rkey, solicited=True))
    completed(cm_id.send_cq)

    completed(cm_id.recv_cq)
    address, rkey, _ = LOAN.unpack_from(inbox.view, 32)
    local.view[:] = bytes(SIZE)
    qp.post_send(SendRequest(Opcode.READ, [local[:]], 0, True, address, rkey))
    assert cm_id.send_cq.poll(1, PATIENCE)[0].status is not WcStatus.SUCCESS
    assert not any(local.view)
    print("the old key is refused")


if __name__ == "__main__":
    config = rdma.EndpointConfig(address=sys.argv[2])
    with rdma.CmId(transports=config.transports, backend=config.backend) as ours:
        {"lend": lend, "borrow": borrow}[sys.argv[1]](ours, config.addresses[0])
