"""What loss costs, and what silence means, between two engines."""

import time

import pytest

from rdmacm_core import InvalidArgument
from rdmacm_core.verbs import Access, Opcode, QpState, SendRequest, WcStatus
from tests.ib.engine.rig import eventually, noise

MIB = 1 << 20
QUICK = {"timeout": 12, "retry_cnt": 3}  # The retries run out after 67 ms.


def impair(ends, seed, **faults):
    for number, end in enumerate(ends):
        end.adapter.impair(**faults, seed=2 * seed + number)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("mtu", [1024, 4096])
@pytest.mark.parametrize("opcode", [Opcode.READ, Opcode.WRITE], ids=lambda opcode: opcode.name)
def test_loss_and_reordering_cost_little_more_than_what_was_lost(fabric, opcode, mtu, seed):
    a, b = fabric.pair(mtu=mtu)
    impair((a, b), seed, loss=0.02, reordering=0.02)
    packets = 2048
    data = noise(packets * mtu)
    giver = b if opcode is Opcode.READ else a
    local, remote = (end.region(data if end is giver else len(data)) for end in (a, b))
    a.access(opcode, local[:], remote)
    a.completion()
    assert local.view == remote.view == data
    assert packets * 1.01 < giver.adapter.counters()["sent"] < packets * 1.5


def test_reads_into_one_buffer_land_in_their_order(fabric):
    a, b = fabric.pair(mtu=256)
    impair((a, b), 1, loss=0.1, reordering=0.1)
    remote, local = b.region(noise(16 * 1024)), a.region(1024)
    for _ in range(20):
        for part in range(16):
            a.access(Opcode.READ, local[:], remote, part * 1024, signaled=part == 15)
        a.completion()
        assert local.view == remote.view[-1024:]


def test_missing_receives_and_loss_together_lose_no_message(fabric):
    a, b = fabric.pair(mtu=256)
    impair((a, b), 3, loss=0.1, duplication=0.05, reordering=0.1)
    for number in range(100):
        a.send(noise(700, number), signaled=number == 99)
    for number in range(0, 100, 4):
        landings = [b.expect(700) for _ in range(4)]
        for offset, landing in enumerate(landings):
            b.completion()
            assert landing.view == noise(700, number + offset)
    a.completion()
    assert b.adapter.counters()["dropped_no_receive"] > 0


def test_local_requests_are_executed_once_and_complete_in_order_under_loss(fabric):
    a, b = fabric.pair(mtu=256)
    impair((a, b), 4, loss=0.1, reordering=0.1)
    lent, remote = a.region(64, Access.MW_BIND), b.region(1000)
    window, source = a.pd.alloc_window(), a.region(noise(1000))
    for turn in range(0, 180, 3):
        key = a.qp.bind_window(window, lent, Access.REMOTE_READ, wr_id=turn)
        a.access(Opcode.WRITE, source[:], remote, wr_id=turn + 1)
        a.qp.post_send(SendRequest(Opcode.LOCAL_INV, wr_id=turn + 2, rkey=key))
    assert [a.completion().wr_id for _ in range(180)] == list(range(180))


def test_a_patient_qp_outlasts_a_silence(fabric):
    a, b = fabric.pair(**QUICK)
    a.qp.tolerate_pauses(60)
    b.adapter.impair(loss=1)
    landing = b.expect(5)
    a.send(b"hello")
    eventually(lambda: a.qp.retransmits > 12 or a.qp.state is QpState.ERR)
    b.adapter.impair()
    a.completion()
    assert landing.view == b"hello"


def test_patience_has_an_end(fabric):
    a, b = fabric.pair(**QUICK)
    a.qp.tolerate_pauses(0.2)
    b.adapter.impair(loss=1)
    began = time.monotonic()
    a.send(noise(5000))
    a.completion(WcStatus.RETRY_EXC_ERR)
    assert time.monotonic() - began > 0.2
    assert a.qp.failure == "the peer has stopped acknowledging packets"
    with pytest.raises(InvalidArgument):
        a.qp.tolerate_pauses(float("nan"))


@pytest.mark.parametrize("end", ["closed QP", "failed QP", "closed adapter", "own port"])
def test_patience_is_not_wasted_on_a_peer_that_cannot_come_back(fabric, end):
    a, b = fabric.pair(**QUICK)
    a.qp.tolerate_pauses(600)
    if end == "own port":
        a.adapter.set_port_active(1, False)
    elif end == "failed QP":
        b.qp.set_error()
    else:
        b.qp.close()
    if end == "closed adapter":
        b.adapter.release()
        eventually(lambda: not b.adapter.is_open)
        fabric.callback(b.adapter.hold)
    a.send(noise(5000))
    a.completion(WcStatus.RETRY_EXC_ERR)
    assert "MTU" not in a.qp.failure
