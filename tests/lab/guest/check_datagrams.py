"""UD and multicast on rxe0, against librdmacm's udaddy and mckey."""

import pytest

from rdmacm_core import CmId, PortSpace
from rdmacm_core.verbs import GRH_SIZE, Destination, Opcode, SendRequest, WcOpcode, WcStatus
from tests.lab.guest.support import PATIENCE, output_of, wait_for_listener
from tests.lab.harness import ROCE

# Both tools move ten messages of 100 bytes, with the sender's QP number as immediate data.
COUNT, SIZE = 10, 100
SLOT = GRH_SIZE + SIZE
GROUP = "239.255.74.72"
UDADDY_PORT = 7174
UDP_QKEY = 0x01234567


@pytest.fixture
def cm_id(own):
    return own(CmId(port_space=PortSpace.UDP, backend="kernel"))


def prepare(cm_id, own):
    cm_id.create_qp()
    region = own(cm_id.pd.register(bytearray(COUNT * SLOT)))
    cm_id.qp.post_recv_slots(region[:SLOT], COUNT, 0)
    return region


def take_all(cq):
    taken = []
    while len(taken) < COUNT and (more := cq.poll(timeout=PATIENCE)):
        taken += more
    assert [each.status for each in taken] == [WcStatus.SUCCESS] * COUNT
    return taken


def send_all(cm_id, region, destination):
    request = SendRequest(
        Opcode.SEND_WITH_IMM, [region[:SIZE]], imm_data=cm_id.qp.qp_num, destination=destination
    )
    cm_id.qp.post_send(*[request] * COUNT)
    take_all(cm_id.send_cq)


def receive_all(cm_id):
    return checked(take_all(cm_id.recv_cq))


def checked(taken):
    assert {(each.opcode, each.byte_len) for each in taken} == {(WcOpcode.RECV, SLOT)}
    assert all(each.imm_data == each.src_qp for each in taken)
    return taken


def destination_of(cm_id, own):
    param = cm_id.event.param
    return Destination(own(cm_id.pd.create_ah(param.ah_attr)), param.qp_num, param.qkey)


def test_client_of_udaddy(cm_id, own, spawn):
    server = spawn("udaddy", "-b", ROCE.guest)
    wait_for_listener(UDADDY_PORT)
    cm_id.resolve_addr((ROCE.guest, UDADDY_PORT))
    cm_id.resolve_route()
    region = prepare(cm_id, own)
    cm_id.connect(timeout=PATIENCE)
    send_all(cm_id, region, destination_of(cm_id, own))
    receive_all(cm_id)
    assert "return status 0" in output_of(server)


def test_server_for_udaddy(cm_id, own, spawn):
    cm_id.bind_addr((ROCE.guest, UDADDY_PORT))
    cm_id.listen()
    client = spawn("udaddy", "-s", ROCE.guest)
    child = own(cm_id.get_request(PATIENCE))
    region = prepare(child, own)
    child.accept()
    first = receive_all(child)[0]
    way_back = own(child.pd.create_reply_ah(first, region.view))
    send_all(child, region, Destination(way_back, first.imm_data, UDP_QKEY))
    assert "return status 0" in output_of(client)


def test_member_hears_mckey(cm_id, own, spawn):
    cm_id.bind_addr((ROCE.guest, 0))
    prepare(cm_id, own)
    cm_id.join_multicast(GROUP, timeout=PATIENCE)
    taken = []
    while len(taken) < COUNT:  # It exits without waiting for its sends, and so loses the last ones.
        sender = spawn("mckey", "-m", GROUP, "-b", ROCE.guest, "-s", "-C", 100 * COUNT)
        assert "return status 0" in output_of(sender)
        heard = cm_id.recv_cq.poll(timeout=PATIENCE)
        assert heard
        taken += heard
    checked(taken)


def test_send_only_member_is_heard_by_mckey_and_hears_nothing(cm_id, own, spawn):
    receiver = spawn("stdbuf", "-oL", "mckey", "-m", GROUP, "-b", ROCE.guest)
    assert any("receiving data" in line for line in receiver.stdout)
    cm_id.bind_addr((ROCE.guest, 0))
    region = prepare(cm_id, own)
    cm_id.join_multicast(GROUP, send_only=True, timeout=PATIENCE)
    send_all(cm_id, region, destination_of(cm_id, own))
    assert "return status 0" in output_of(receiver)
    assert cm_id.recv_cq.poll() == []
