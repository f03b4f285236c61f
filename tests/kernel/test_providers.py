"""What rxe and siw forgive and adapters do not, each on the profiles that have the habit."""

import errno
import select

import pytest

from rdmacm_core import RdmaOSError
from rdmacm_core.kernel._native import lib
from rdmacm_core.testing.side import READ_WRITE, pattern, rdma, same
from rdmacm_core.verbs import (
    Access,
    AsyncEventType,
    Opcode,
    QpInit,
    QpState,
    RecvRequest,
    SendRequest,
    WcStatus,
)
from tests.kernel.fakes import on

FLUSHED = WcStatus.WR_FLUSH_ERR


def pair_with(adapter, **sizes):
    listener = adapter.listening()
    client = adapter.side().resolve(listener.address).create_qp(**sizes)
    client.id.connect()
    return adapter.establish(client, listener.take_request()[0].create_qp(max_recv_wr=400))


def test_a_post_to_a_failed_qp_is_flushed_and_wakes_a_sleeper(adapter):
    client, _ = adapter.pair()
    client.receive(wr_id=1)
    client.qp.set_error()
    assert client.completions()[0][:2] == (1, FLUSHED)
    client.cq.arm()
    client.send(b"late", wr_id=2, signaled=False)
    client.receive(wr_id=3)
    client.receive(wr_id=4)
    assert select.select([client.cq], [], [], adapter.patience)[0]
    assert [each[:2] for each in client.completions(3)] == [(n, FLUSHED) for n in (2, 3, 4)]
    client.expect_no_completion()


def test_a_post_before_the_failure_is_known_is_flushed_in_its_turn(host, adapter):
    client, _ = adapter.pair()
    client.receive(wr_id=1)
    with host.library.holding("ibv_get_async_event"):
        host.library.break_qp(client.qp.qp_num)
        client.receive(wr_id=2)
    assert [each[:2] for each in client.completions(2)] == [(1, FLUSHED), (2, FLUSHED)]
    client.expect_no_completion()


def test_messages_that_arrived_before_a_failure_survive_reposting_their_receives(adapter):
    client, server = adapter.pair()
    slots = server.region(30)
    server.qp.post_recv_slots(slots[:1], 30, 0)
    for number in range(1, 31):
        client.qp.send_inline(bytes([number]))
    assert adapter.eventually(lambda: slots.view[29])
    server.qp.set_error()
    for number in range(30):
        assert server.successes()[0].wr_id == number
        server.qp.post_recv(RecvRequest([slots[number : number + 1]], 100 + number))
    assert [each[:2] for each in server.completions(30)] == [(100 + n, FLUSHED) for n in range(30)]


def test_completions_outlive_their_queue_pair(adapter):
    client, server = adapter.pair()
    landing = server.receive(wr_id=7)
    client.send(b"x")
    assert adapter.eventually(lambda: landing.view[0])
    server.qp.close()
    assert server.successes()[0].wr_id == 7


@on("mana")
def test_inline_room_that_is_granted_and_not_there_is_not_used(host, adapter):
    client, server = adapter.pair()
    landing = server.receive(5)
    with host.library.paused():
        client.qp.send_inline(bytearray(b"early"), signaled=True)
    client.successes()
    server.successes()
    assert same(landing.view, b"early")


@on("irdma", "erdma", "bnxt_re", "mana")
def test_a_send_queue_that_takes_more_than_it_reports_never_overruns_the_ring(host, adapter):
    client, server = pair_with(adapter, max_send_wr=60, max_send_sge=1)
    slots = server.region(400 * 200)
    server.qp.post_recv_slots(slots[:200], 400, 0)
    with host.library.paused(), pytest.raises(RdmaOSError) as caught:
        for sent in range(400):
            client.qp.send_inline(pattern(200, sent))
    assert caught.value.errno == errno.ENOMEM
    server.successes(sent)
    assert same(slots.view[: sent * 200], b"".join(pattern(200, n) for n in range(sent)))
    assert sent == 60


@on("bnxt_re", "mana", "cxgb4", "mlx5-ib")
def test_a_qp_that_the_adapter_fails_is_flushed_and_says_why(host, adapter):
    client, _ = adapter.pair()
    client.receive(wr_id=1)
    host.library.break_qp(client.qp.qp_num)
    assert client.completions()[0][:2] == (1, FLUSHED)
    assert adapter.eventually(lambda: "the device failed" in client.qp.failure)


@on("mlx5-roce", "cxgb4")
def test_a_completion_queue_that_overflows_ends_every_request_and_says_so(adapter):
    side = adapter.bound()
    side.allocate()
    side.cq = adapter.own(side.id.device.create_cq(3))
    events = adapter.own(side.id.device.open_events())
    side.create_qp().qp.post_recv_slots(side.region(8)[:1], 8, 0)
    side.qp.set_error()
    assert events.get(adapter.patience)[:2] == (AsyncEventType.CQ_ERR, side.cq)
    assert [each[:2] for each in side.completions(8)] == [(n, FLUSHED) for n in range(8)]
    assert "completion queue overflowed" in side.qp.failure


@on("mlx5-ib")
def test_events_of_a_port_and_of_the_device_are_passed_on(host, adapter, caplog):
    client, _ = adapter.pair()
    events = adapter.own(client.id.device.open_events())
    client.receive(wr_id=1)
    host.library.raise_port_event("mlx5-ib", AsyncEventType.PORT_ERR)
    assert events.get(adapter.patience) == (AsyncEventType.PORT_ERR, None, 1)
    assert "mlx5-ib port 1 has gone down" in caplog.text
    host.library.raise_port_event("mlx5-ib", AsyncEventType.DEVICE_FATAL)
    assert client.completions()[0][:2] == (1, FLUSHED)
    assert client.qp.state is QpState.ERR


@on("mlx5-ib")
@pytest.mark.parametrize("inline", [0, 64, 220])
def test_the_deepest_send_queue_can_be_had_after_a_shallow_one(adapter, inline):
    side = adapter.bound()
    side.allocate()
    for depth in 16, 8192:
        init = QpInit(side.cq, side.cq, max_send_wr=depth, max_inline_data=inline)
        side.pd.create_qp(init).close()


@on("mlx5-ib")
def test_a_qp_that_needs_no_inline_room_pins_none(host, adapter):
    side = adapter.bound()
    side.allocate()
    with host.library.counting() as grown:
        adapter.own(side.pd.create_qp(QpInit(side.cq, side.cq, max_send_wr=1024)))
    assert grown.pinned_bytes <= 1024 * 256 + 4096


@on("mlx5-roce")
def test_completion_queues_spread_over_the_interrupts(host, adapter):
    device = adapter.bound().id.device
    host.library.settings.records = True
    for _ in range(8):
        adapter.own(device.create_cq())
    assert sorted(vector for _, vector in host.library.numbers("ibv_create_cq")) == [*range(8)]


@on("mlx5-roce", "cxgb4")
def test_relaxed_ordering_reaches_every_key_of_a_region_that_asks_for_it(host, adapter):
    side = adapter.bound()
    side.allocate()
    for relaxed in Access.NONE, Access.RELAXED_ORDERING:
        host.library.settings.records = True
        before = len(host.library.registrations)
        side.region(64, Access.LOCAL_WRITE | Access.REMOTE_READ | relaxed)
        made = host.library.registrations[before:]
        assert {each.access & Access.RELAXED_ORDERING for each in made} == {relaxed}


@on("irdma", "cxgb4", "erdma")
def test_an_empty_read_on_iwarp_names_neither_key_zero_nor_a_real_key(host, adapter):
    client, server = adapter.pair()
    private = client.region(64)
    host.library.settings.records = True
    client.qp.post_send(SendRequest(Opcode.READ, [private[:0]]), SendRequest(Opcode.WRITE))
    client.successes(2)
    client.deliver(server)
    read, write, _ = host.library.requests
    assert 0 not in (read.lkey, read.rkey, write.rkey)
    assert read.lkey != private.lkey


@on("irdma", "cxgb4", "erdma")
def test_both_sides_of_an_iwarp_connection_can_read(adapter):
    client, server = adapter.pair(initiator_depth=4, responder_resources=4)
    client.deliver(server)
    for reader, owner in (client, server), (server, client):
        landing, source = reader.region(5), owner.region(b"12345", READ_WRITE)
        reader.qp.post_send(rdma(Opcode.READ, [landing[:]], source))
        reader.successes()
        assert same(landing.view, b"12345")


@on("erdma")
def test_short_sends_go_inline_and_long_ones_through_the_ring(host, adapter):
    client, server = adapter.pair()
    host.library.settings.records = True
    landings = [server.receive(), server.receive()]
    client.qp.send_inline(b"x" * 96)
    client.qp.send_inline(b"y" * 97)
    server.successes(2)
    assert [request.flags for request in host.library.requests] == [lib.IBV_SEND_INLINE, 0]
    assert [bytes(each.view).rstrip(b"\0") for each in landings] == [b"x" * 96, b"y" * 97]
