"""MPA start-up against a scripted peer."""

import contextlib
import errno
import select

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdmacm_core import EventType, InvalidArgument
from rdmacm_core.soft import acceptor
from rdmacm_core.verbs import QpInit, QpState, RecvRequest, WcStatus
from rdmacm_iwarp.soft import mpa
from tests.iwarp import wire
from tests.support.fuzzing import parser_settings

P2P = 0x8000
READY = {  # The flags in IRD and ORD, and the message that they stand for.
    "write": (0, 0x8000, wire.tagged(wire.WRITE, 1, 0)),
    "read": (0, 0x4000, wire.read_request(1, 1, 0, 0)),
    "send": (0x4000, 0, wire.untagged(wire.SEND, 0, 1)),
}


@pytest.mark.parametrize("after", [None, "10ms"])
def test_a_setting_lets_a_server_speak_first_to_a_client_that_says_nothing(bench, after):
    peer, event = bench.request_from_peer(wire.mpa(b"Req"), speak_first_after=after)
    event.id.accept()
    event.id.qp.send_inline(b"first")
    peer.read_mpa()
    if after is None:
        assert not select.select([peer.sock], [], [], 0.1)[0]
    else:
        assert peer.read_fpdu() == wire.untagged(wire.SEND, 0, 1, b"first")


@pytest.mark.parametrize("mode", READY)
def test_a_server_that_speaks_first_is_held_until_the_agreed_message(bench, mode):
    ird, ord, ready = READY[mode]
    request = wire.mpa(b"Req", ird=P2P | ird | 4, ord=ord | 2)
    peer, event = bench.request_from_peer(
        request, ready_to_receive=("write", "read", "send"), speak_first_after=0
    )
    server, inbox = event.id, bytearray(8)
    server.qp.post_recv(RecvRequest([server.pd.register(inbox)[:]]))
    server.accept()
    server.qp.send_inline(b"first")
    assert peer.read_mpa() == wire.mpa(b"Rep", ird=P2P | ird | 2, ord=ord | 4)
    assert not select.select([peer.sock], [], [], 0.05)[0]
    peer.send(ready)
    frames = [peer.read_fpdu() for _ in range(1 + (mode == "read"))]
    assert wire.untagged(wire.SEND, 0, 1, b"first") in frames
    peer.send(wire.untagged(wire.SEND, 0, 1 + (mode == "send"), b"second"))
    (received,) = server.recv_cq.poll(timeout=wire.PATIENCE)
    assert inbox[: received.byte_len] == b"second"


@pytest.mark.parametrize("mode", READY)
def test_a_client_sends_the_message_that_the_server_chose(bench, mode):
    ird, ord, ready = READY[mode]
    peer, _ = bench.request_to_peer(ready_to_receive=("write", "read", "send"))
    assert peer.read_mpa() == wire.mpa(b"Req", ird=0xC008, ord=0xC008)
    peer.send(wire.mpa(b"Rep", ird=P2P | ird | 8, ord=ord | 8))
    bench.expect(EventType.ESTABLISHED)
    assert peer.read_fpdu()[:16] == ready[:16]


def test_with_no_ready_message_in_common_the_peer_and_the_user_are_told(bench):
    peer, _ = bench.request_to_peer(ready_to_receive=("read",))
    peer.read_mpa()
    peer.send(wire.mpa(b"Rep", ird=P2P | 8, ord=0x8008))
    assert "iwarp.ready_to_receive" in bench.expect(EventType.CONNECT_ERROR).detail
    assert peer.read_terminate() == 0x2007


@pytest.mark.parametrize(("flags", "revision"), [(0x40, 1), (0x40, 2), (0x00, 1)])
def test_a_plain_request_gets_a_plain_reply(bench, flags, revision):
    peer, event = bench.request_from_peer(wire.mpa(b"Req", flags, revision, data=b"abcdef"))
    assert event.private_data == b"abcdef"
    event.id.accept(b"yes")
    assert peer.read_mpa() == wire.mpa(b"Rep", 0x40, revision, data=b"yes")


def test_revision_1_can_be_asked_for(bench):
    peer, client = bench.request_to_peer(b"hi", mpa_revision=1)
    assert peer.read_mpa() == wire.mpa(b"Req", 0x40, 1, data=b"hi")
    peer.send(wire.mpa(b"Rep", 0x00, 1))
    bench.expect(EventType.ESTABLISHED)
    client.qp.send_inline(b"data")
    assert peer.read_fpdu() == wire.untagged(wire.SEND, 0, 1, b"data")


def test_the_client_adopts_the_replys_depths(bench):
    peer, _ = bench.request_to_peer(depth=8)
    peer.read_mpa()
    peer.send(wire.mpa(b"Rep", ird=3, ord=12))
    param = bench.expect(EventType.ESTABLISHED).param
    assert (param.initiator_depth, param.responder_resources) == (3, 12)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "does not speak iWARP"),
        (wire.mpa(b"Rep", 0xD0), "markers"),
        (wire.mpa(b"Rep", revision=3), "revision 3"),
        (wire.mpa(b"Rep", ord=1000), "ORD of 1000"),
        (wire.mpa(b"Rep", data=bytes(509)), "above MPA's 512"),
    ],
)
def test_a_bad_reply_is_a_connect_error_that_names_the_cause(bench, reply, cause):
    peer, _ = bench.request_to_peer()
    peer.send(reply)
    assert cause in bench.expect(EventType.CONNECT_ERROR).detail


def test_a_silent_server_is_unreachable_after_the_reply_timeout(bench):
    bench.request_to_peer(reply_timeout="50 ms")
    assert bench.expect(EventType.UNREACHABLE).status == -errno.ETIMEDOUT


def test_a_request_for_markers_is_rejected(bench):
    peer = bench.dial(bench.listen())
    peer.send(wire.mpa(b"Req", 0xD0))
    assert peer.read_mpa()[16] & 0x20


def test_a_peer_that_trickles_its_request_is_dropped_on_time(bench):
    peer = bench.dial(bench.listen(mpa_timeout="50 ms"))
    peer.send(b"MPA ID")
    assert peer.at_end()


def test_silent_peers_cannot_shut_a_client_out(bench, monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_SILENT_PEERS", 4)
    listener = bench.listen()
    silent = [bench.dial(listener) for _ in range(10)]
    assert all(peer.at_end() for peer in silent[:6])
    bench.dial(listener).send(wire.mpa(b"Req"))
    event = bench.expect(EventType.CONNECT_REQUEST)
    event.id.create_qp()
    event.id.qp.post_recv(RecvRequest([]))
    event.id.reject()
    assert event.id.recv_cq.poll()[0].status is WcStatus.WR_FLUSH_ERR


@parser_settings
@given(st.binary(max_size=2), st.binary(max_size=40), st.booleans())
def test_any_frame_decodes_or_raises_the_one_error(flags, body, honest_length):
    length = len(body).to_bytes(2) if honest_length else b""
    with contextlib.suppress(mpa.MpaError):
        frame = mpa.decode(b"MPA ID Rep Frame" + flags + length + body, True)
        assert mpa.decode(mpa.encode(frame), True) == frame


def own_qp(bench, cm_id):
    cq = bench.stack.enter_context(cm_id.device.create_cq())
    pd = bench.stack.enter_context(cm_id.device.alloc_pd())
    return bench.stack.enter_context(pd.create_qp(QpInit(cq, cq)))


def routed(bench, listener):
    client = bench.new_id()
    client.resolve_addr(listener.local_address)
    bench.expect(EventType.ADDR_RESOLVED)
    client.resolve_route()
    bench.expect(EventType.ROUTE_RESOLVED)
    return client


def test_init_qp_attr_has_the_masks_and_access_of_siw(bench):
    def attributes(cm_id):
        found = map(cm_id.init_qp_attr, (QpState.INIT, QpState.RTR, QpState.RTS))
        return [(attr.mask, attr.qp_access_flags) for attr in found]

    client = routed(bench, bench.listen())
    assert attributes(client) == [(0x29, 0)] * 3
    client.connect(qp_num=own_qp(bench, client).qp_num)
    child = bench.expect(EventType.CONNECT_REQUEST).id
    assert attributes(child) == [(0x29, 6), (0x29, 6), (0x20, 0)]


def test_rejecting_a_response_hangs_up_and_a_qp_serves_only_one_id(bench):
    listener = bench.listen()
    client = routed(bench, listener)
    qp = own_qp(bench, client)
    client.connect(qp_num=qp.qp_num)
    child = bench.expect(EventType.CONNECT_REQUEST).id
    child.create_qp()
    child.accept()
    bench.expect(EventType.ESTABLISHED)
    bench.expect(EventType.CONNECT_RESPONSE)
    client.reject()
    assert bench.expect(EventType.DISCONNECTED).id is child
    assert qp.state is QpState.ERR
    with pytest.raises(InvalidArgument, match="no unused QP"):
        routed(bench, listener).connect(qp_num=qp.qp_num)
