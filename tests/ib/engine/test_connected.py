"""RC between two engines, on both links."""

import struct
import threading

import pytest

from rdmacm_core import InvalidArgument, InvalidState
from rdmacm_core.transport import Notification
from rdmacm_core.verbs import (
    Access,
    Opcode,
    QpAttr,
    QpAttrMask,
    QpState,
    RecvRequest,
    SendRequest,
    Sge,
    WcOpcode,
    WcStatus,
)
from tests.ib.engine.rig import eventually, noise, way_to

MIB = 1 << 20


@pytest.mark.parametrize("mtu", [256, 4096])
def test_every_size_around_the_mtu_crosses_a_psn_wrap(fabric, mtu):
    a, b = fabric.pair(mtu=mtu, psn=0xFFFFF8)
    for size in (0, 1, mtu - 1, mtu, mtu + 1, 3 * mtu, MIB + 3):
        data = noise(size, size)
        landing = b.expect(size)
        a.send(data, imm_data=size)
        a.completion()
        arrived = b.completion()
        assert (arrived.byte_len, arrived.imm_data, landing.view) == (size, size, data)

        remote, back = b.region(size), a.region(size)
        a.access(Opcode.WRITE, a.region(data)[:], remote, signaled=False)
        a.access(Opcode.READ, back[:], remote)
        assert a.completion().opcode is WcOpcode.READ
        assert remote.view == back.view == data


def test_scatter_lists_need_not_line_up_with_packets(fabric):
    a, b = fabric.pair(mtu=256)
    source, target = a.region(noise(1000)), b.region(1100)
    b.qp.post_recv(RecvRequest([target[600:1100], target[0:1], target[1:500]]))
    a.qp.post_send(SendRequest(Opcode.SEND, [source[:255], source[255:255], source[255:]]))
    assert b.completion().byte_len == 1000
    assert bytes(target.view[600:]) + bytes(target.view[:500]) == source.view


def test_write_with_immediate_waits_for_a_receive(fabric):
    a, b = fabric.pair(mtu=256)
    remote = b.region(1000)
    a.access(Opcode.WRITE_WITH_IMM, a.region(noise(1000))[:], remote, imm_data=0xDEADBEEF)
    eventually(lambda: b.adapter.counters()["dropped_no_receive"] > 2)
    b.expect(0)
    arrived = b.completion()
    assert arrived.opcode is WcOpcode.RECV_WRITE_WITH_IMM
    assert (arrived.byte_len, arrived.imm_data, remote.view) == (1000, 0xDEADBEEF, noise(1000))
    a.completion()


def test_rnr_retries_run_out(fabric):
    a, b = fabric.pair(rnr_retry=3)
    a.send(b"early")
    a.completion(WcStatus.RNR_RETRY_EXC_ERR)
    assert b.adapter.counters()["dropped_no_receive"] >= 4
    assert (a.qp.state, b.qp.state) == (QpState.ERR, QpState.RTS)


def test_atomics_return_the_old_value(fabric):
    a, b = fabric.pair()
    word, old = b.region(struct.pack("Q", 40)), a.region(8)
    steps = [
        (Opcode.FETCH_AND_ADD, {"compare_add": 2}, 40, 42),
        (Opcode.COMPARE_AND_SWAP, {"compare_add": 41, "swap": 7}, 42, 42),
        (Opcode.COMPARE_AND_SWAP, {"compare_add": 42, "swap": 2**64 - 1}, 42, 2**64 - 1),
    ]
    for opcode, operands, before, after in steps:
        a.access(opcode, old[:], word, **operands)
        a.completion()
        assert (old.view.cast("Q")[0], word.view.cast("Q")[0]) == (before, after)


def test_surplus_reads_queue_and_a_fence_waits_for_them(fabric):
    a, b = fabric.pair(max_rd_atomic=1)
    remote, copy, target = b.region(noise(MIB)), a.region(MIB), b.region(MIB)
    for at in range(0, MIB, MIB // 32):
        a.access(Opcode.READ, copy[at : at + MIB // 32], remote, at, signaled=False)
    a.access(Opcode.WRITE, copy[:], target, fence=True)
    a.completion()
    assert target.view == noise(MIB)


def test_unsignalled_sends_free_their_slots_and_share_acks(fabric):
    a, b = fabric.pair()
    for _ in range(200):
        b.expect(8)
        a.qp.send_inline(b"8 bytes.")
        b.completion()
    assert b.adapter.counters()["sent"] < 150
    assert a.cq.poll() == []


def test_a_shared_receive_queue_serves_two_connections(fabric):
    server = fabric.adapter()
    srq = server.alloc_pd().create_srq()
    pairs = [fabric.pair(b=fabric.end(server, srq=srq), mtu=256) for _ in range(2)]
    slots = pairs[0][1].region(2000)
    srq.post_recv_slots(slots[:1000], 2, wr_id=0)
    for number, (client, _) in enumerate(pairs):
        client.send(noise(1000, number))
    for number, (_, served) in enumerate(pairs):
        at = served.completion().wr_id * 1000
        assert slots.view[at : at + 1000] == noise(1000, number)


@pytest.mark.parametrize("opcode", [Opcode.WRITE, Opcode.READ, Opcode.FETCH_AND_ADD])
@pytest.mark.parametrize("fault", ["key", "stale", "past the end", "wraps", "permission"])
def test_a_bad_access_touches_nothing_and_ends_both_sides(fabric, opcode, fault):
    a, b = fabric.pair()
    memory = bytearray(b"\xaa" * 192)
    rights = Access.LOCAL_WRITE if fault == "permission" else Access(15)
    remote = b.pd.register(memoryview(memory)[64:128], rights)
    fields = {
        "key": {"rkey": a.region(64).rkey},
        "past the end": {"remote_address": remote.address + 64},
        "wraps": {"remote_address": 2**64 - 8},
    }.get(fault, {})
    if fault == "stale":
        remote.close()
    local = a.region(b"\x55" * 8)
    a.access(opcode, local[:], remote, compare_add=1, **fields)
    a.send(b"later")
    a.completion(WcStatus.REM_ACCESS_ERR)
    a.completion(WcStatus.WR_FLUSH_ERR)
    assert (memory, local.view) == (b"\xaa" * 192, b"\x55" * 8)
    assert b.qp.state is QpState.ERR
    assert "key" in b.qp.failure


def test_a_misaligned_atomic_is_invalid(fabric):
    a, b = fabric.pair()
    remote = b.region(16)
    a.access(Opcode.FETCH_AND_ADD, a.region(8)[:], remote, 4, compare_add=1)
    a.completion(WcStatus.REM_INV_REQ_ERR)
    assert remote.view == bytes(16)


def test_the_qp_must_allow_a_read_too(fabric):
    a, b = fabric.pair(b=fabric.end(access=Access.REMOTE_WRITE))
    a.access(Opcode.READ, a.region(8)[:], b.region(8))
    a.completion(WcStatus.REM_INV_REQ_ERR)


def test_a_message_longer_than_its_receive(fabric):
    a, b = fabric.pair(mtu=256)
    memory = b.region(600)
    b.qp.post_recv(RecvRequest([memory[:300]]))
    a.send(b"x" * 301)
    a.completion(WcStatus.REM_INV_REQ_ERR)
    b.completion(WcStatus.LOC_LEN_ERR)
    assert memory.view[300:] == bytes(300)


def test_a_bad_local_key_fails_in_its_turn(fabric):
    a, b = fabric.pair()
    b.expect(4)
    good = a.region(b"good")
    a.qp.post_send(
        SendRequest(Opcode.SEND, [good[:]], wr_id=1),
        SendRequest(Opcode.SEND, [Sge(good.address, 4, good.lkey ^ 1)], wr_id=2),
    )
    assert a.completion().wr_id == 1
    assert a.completion(WcStatus.LOC_PROT_ERR).wr_id == 2


def test_retries_run_out_on_a_peer_that_is_gone(fabric):
    a, b = fabric.pair(timeout=10, retry_cnt=2)
    b.qp.close()
    a.send(b"anyone?")
    a.completion(WcStatus.RETRY_EXC_ERR)
    assert a.qp.retransmits == 2
    eventually(lambda: b.adapter.counters()["dropped_no_qp"] == 3)


def test_a_read_of_changing_memory_has_a_good_icrc(fabric):
    a, b = fabric.pair()
    remote, local = b.region(MIB), a.region(MIB)
    done = threading.Event()

    def scribble():
        patterns = [noise(MIB, seed) for seed in (1, 2)]
        while not done.wait(0):
            for pattern in patterns:
                remote.view[:] = pattern

    writer = threading.Thread(target=scribble)
    writer.start()
    try:
        for _ in range(8):
            a.access(Opcode.READ, local[:], remote)
            a.completion()
    finally:
        done.set()
        writer.join()
    assert a.adapter.counters()["dropped_bad_crc"] == 0


@pytest.mark.parametrize("seed", [1, 2])
def test_loss_duplicates_and_reordering_change_nothing(fabric, seed):
    a, b = fabric.pair(mtu=1024, psn=0xFFFF00)
    for number, end in enumerate((a, b)):
        end.adapter.impair(loss=0.05, duplication=0.05, reordering=0.05, seed=2 * seed + number)
    size, rounds = 9000, 40
    source, remote, back = (
        a.region(noise(size * rounds)),
        b.region(size * rounds),
        a.region(size * rounds),
    )
    counter, olds = b.region(8), a.region(8 * rounds)
    landings = [b.expect(size) for _ in range(rounds)]
    for turn in range(rounds):
        part = slice(turn * size, (turn + 1) * size)
        a.qp.post_send(SendRequest(Opcode.SEND, [source[part]], signaled=False))
        a.access(Opcode.WRITE, source[part], remote, part.start, signaled=False)
        a.access(Opcode.READ, back[part], remote, part.start, signaled=False)
        a.access(Opcode.FETCH_AND_ADD, olds[8 * turn : 8 * turn + 8], counter, compare_add=1)
    for _ in range(rounds):
        a.completion()
        b.completion()
    assert b"".join(landing.view for landing in landings) == back.view == source.view
    assert [*olds.view.cast("Q"), *counter.view.cast("Q")] == list(range(rounds + 1))
    assert b.cq.poll() == []
    assert a.qp.retransmits > 0
    assert b.adapter.counters()["dropped_duplicate"] > 0


def test_the_first_packet_in_rtr_is_announced_once(fabric):
    a, b = fabric.end(), fabric.end()
    a.connect(way_to(b.adapter), b.qp.qp_num)
    b.ready_to_receive(way_to(a.adapter), a.qp.qp_num)
    for _ in range(2):
        b.expect(2)
        a.send(b"hi")
        a.completion()
    assert eventually(lambda: b.notifications) == [Notification.COMM_EST]


def test_a_third_party_cannot_reach_a_connected_qp(fabric):
    _, b = fabric.pair()
    b.expect(8)
    stranger = fabric.end()
    stranger.connect(way_to(b.adapter), b.qp.qp_num, timeout=8, retry_cnt=0)
    stranger.send(b"hello")
    stranger.completion(WcStatus.RETRY_EXC_ERR)
    eventually(lambda: b.adapter.counters()["dropped_wrong_address"])
    assert b.cq.poll() == []


def test_modify_names_what_is_wrong(fabric):
    end = fabric.end()
    with pytest.raises(InvalidState, match="INIT to RTS"):
        end.qp.modify(QpAttr(QpAttrMask.STATE, QpState.RTS))
    with pytest.raises(InvalidArgument, match="PATH_MTU"):
        end.qp.modify(QpAttr(QpAttrMask.STATE, QpState.RTR))
    with pytest.raises(InvalidArgument, match="P_Key table"):
        end.qp.modify(QpAttr(QpAttrMask.PKEY_INDEX, pkey_index=1))
    with pytest.raises(InvalidArgument, match="no port 2"):
        end.ready_to_receive(way_to(end.adapter, via=2), 5)
    assert end.qp.state is QpState.INIT


def test_a_failed_qp_can_be_reset_and_connected_anew(fabric):
    a, b = fabric.pair()
    a.access(Opcode.WRITE, a.region(8)[:], b.region(4))
    a.completion(WcStatus.REM_ACCESS_ERR)
    init = QpAttrMask.STATE | QpAttrMask.PORT | QpAttrMask.PKEY_INDEX | QpAttrMask.ACCESS_FLAGS
    a.qp.modify(QpAttr(QpAttrMask.STATE, QpState.RESET))
    a.qp.modify(QpAttr(init, QpState.INIT, port_num=1))
    _, c = fabric.pair(a, mtu=256, psn=77)
    landing = c.expect(300)
    a.send(noise(300))
    a.completion()
    assert (landing.view, a.qp.failure) == (noise(300), "")
