"""UD, multicast and QP 1, on both links."""

import socket
from dataclasses import replace

import pytest

from rdmacm_core.verbs import GRH_SIZE, AhAttr, Destination, QpType, WcStatus
from rdmacm_ib.engine import MAD_SIZE, MULTICAST_QPN
from tests.ib.engine.rig import QKEY, eventually, loopback_host, noise, open_sockets, way_to


def address_of(end, sender, qkey=QKEY, **changes):
    way = replace(way_to(end.adapter), **changes)
    return Destination(sender.pd.create_ah(way), end.qp.qp_num, qkey)


@pytest.mark.parametrize("with_grh", [False, True])
def test_a_datagram_can_be_answered_from_its_completion(fabric, with_grh):
    a, b = fabric.end(qp_type=QpType.UD), fabric.end(qp_type=QpType.UD)
    question, answer = b.expect(GRH_SIZE + 4096), a.expect(GRH_SIZE + 3)
    changes = {"is_global": True, "traffic_class": 104} if with_grh else {}
    a.send(noise(4096), imm_data=9, destination=address_of(b, a, **changes), signaled=False)
    arrived = b.completion()
    assert (arrived.src_qp, arrived.imm_data) == (a.qp.qp_num, 9)
    assert question.view[GRH_SIZE:] == noise(4096)

    back = b.pd.create_reply_ah(arrived, question.view)
    assert back.attr.traffic_class == (104 if with_grh else 0)
    b.send(b"yes", destination=Destination(back, arrived.src_qp, QKEY))
    assert a.completion().byte_len == GRH_SIZE + 3
    assert answer.view[GRH_SIZE:] == b"yes"


def test_each_lost_datagram_has_a_reason(fabric):
    a, b = fabric.end(qp_type=QpType.UD), fabric.end(qp_type=QpType.UD)
    a.send(b"1", destination=address_of(b, a))
    a.send(b"2", destination=address_of(b, a, qkey=5))
    a.send(b"3", destination=address_of(b, a)._replace(qp_num=b.qp.qp_num ^ 1))
    eventually(lambda: b.adapter.counters()["received"] == 3)
    dropped = {name for name, count in b.adapter.counters().items() if count == 1}
    assert dropped == {"dropped_no_receive", "dropped_bad_qkey", "dropped_no_qp"}


def test_a_datagram_must_fit_the_mtu_and_the_receive(fabric):
    a, b = fabric.end(qp_type=QpType.UD), fabric.end(qp_type=QpType.UD)
    b.expect(GRH_SIZE + 3)
    a.send(b"four", destination=address_of(b, a), signaled=False)
    b.completion(WcStatus.LOC_LEN_ERR)
    a.send(bytes(4097), destination=address_of(b, a))
    a.completion(WcStatus.LOC_LEN_ERR)


def test_multicast_reaches_those_attached_and_no_others(fabric):
    group = bytes(10) + b"\xff\xff\xef" + socket.inet_aton(loopback_host())[1:]
    sender, first, outsider = (fabric.end(qp_type=QpType.UD) for _ in range(3))
    members = [first, fabric.end(first.adapter, QpType.UD), fabric.end(qp_type=QpType.UD)]
    for end in members:
        end.qp.attach_multicast(group)
    way = sender.pd.create_ah(AhAttr(dgid=group, is_global=True, dlid=0xC001))
    for text in (b"one", b"two"):
        landings = [end.expect(GRH_SIZE + 3) for end in (*members, outsider)]
        sender.send(text, destination=Destination(way, MULTICAST_QPN, QKEY))
        for end, landing in zip(members, landings, strict=False):
            assert end.completion().src_qp == sender.qp.qp_num
            assert landing.view[GRH_SIZE:] == text
        left = members.pop(0)
        left.qp.detach_multicast(group)
        left.expect(GRH_SIZE + 3)
    assert first.cq.poll() == outsider.cq.poll() == []


def test_a_mad_arrives_with_the_way_back(fabric):
    a, b = fabric.adapter(), fabric.adapter()
    answers = []
    a.on_mad = answers.append
    b.on_mad = lambda mad: b.send_mad(mad.data[::-1], mad.sender, mad.pkey_index)
    for number in range(100):
        a.send_mad(noise(MAD_SIZE, number), way_to(b))
    eventually(lambda: len(answers) == 100)
    assert [mad.data for mad in answers] == [noise(MAD_SIZE, n)[::-1] for n in range(100)]


def test_a_mad_for_nobody_comes_back_and_spoils_no_other(fabric):
    a, b = fabric.adapter(), fabric.adapter()
    returned, arrived = [], []
    a.on_returned, b.on_mad = returned.append, arrived.append
    nowhere = bytes(10) + b"\xff\xff" + socket.inet_aton(loopback_host())
    a.send_mad(noise(MAD_SIZE), replace(way_to(b), dgid=nowhere, dlid=999))
    a.send_mad(bytes(MAD_SIZE), way_to(b))
    (mad,) = eventually(lambda: arrived and returned)
    assert (mad.data, mad.sender.dgid) == (noise(MAD_SIZE), nowhere)


def test_the_link_closes_after_its_last_user_and_opens_again(fabric):
    adapter = fabric.adapter()
    end = fabric.end(adapter, QpType.UD)
    adapter.release()
    while_open = open_sockets()
    end.qp.close()
    eventually(lambda: not adapter.is_open)
    assert while_open - open_sockets()

    arrived = []
    adapter.on_mad = arrived.append
    adapter.hold()
    adapter.send_mad(bytes(MAD_SIZE), way_to(adapter))
    eventually(lambda: arrived)
