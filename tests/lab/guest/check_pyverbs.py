"""Queue pairs of pyverbs, connected through us."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rdmacm_core import CmId, EventChannel, EventType, InvalidState, Unsupported
from rdmacm_core.verbs import Opcode, QpState, RecvRequest, SendRequest
from tests.lab.guest.support import PATIENCE, wait_for_listener
from tests.lab.harness import ROCE, ROOT

sys.path.append("/usr/lib/python3/dist-packages")  # Debian's python3-pyverbs.
example = runpy.run_path(str(ROOT / "examples/pyverbs_qp.py"))
pyverbs = example["pyverbs"]


def test_the_example_moves_data_between_two_pyverbs_queue_pairs(link, capsys):
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(example["serve"], f"{link.guest}:7120")
        wait_for_listener(7120)
        example["call"](f"{link.guest}:7120")
        server.result()
    assert f"{link.device} answered: HELLO FROM PYVERBS" in capsys.readouterr().out


def test_a_pyverbs_queue_pair_on_a_channel_talks_to_ours(link, own):
    listener = own(CmId(backend="kernel"))
    listener.bind_addr((link.guest, 0))
    listener.listen()
    channel = own(EventChannel())
    client = own(CmId(channel, backend="kernel"))
    client.resolve_addr(listener.local_address)
    assert channel.get(PATIENCE).type is EventType.ADDR_RESOLVED
    client.resolve_route()
    assert channel.get(PATIENCE).type is EventType.ROUTE_RESOLVED
    verbs = example["Verbs"](own(pyverbs.open_context(client)))
    with pytest.raises(InvalidState, match="CONNECT_RESPONSE"):
        pyverbs.connect(client, verbs.qp)
    verbs.post_recv()
    client.connect(qp_num=verbs.qp.qp_num)

    server = own(listener.get_request(PATIENCE))
    server.create_qp()
    region = own(server.pd.register(bytearray(5)))
    server.qp.post_recv(RecvRequest([region[:]]))
    server.migrate(own(EventChannel()))
    server.accept()
    assert channel.get(PATIENCE).type is EventType.CONNECT_RESPONSE
    pyverbs.modify_qp(client, verbs.qp)
    client.establish()
    assert verbs.qp.query(1)[0].qp_state == QpState.RTS

    verbs.post_send(b"there")
    assert server.recv_cq.poll(1, PATIENCE)[0].byte_len == 5
    server.qp.post_send(SendRequest(Opcode.SEND, [region[1:]]))
    assert verbs.complete() + verbs.complete() == b"here"


def test_a_soft_id_has_no_context(own):
    cm_id = own(CmId(transports="iwarp", backend="soft"))
    cm_id.bind_addr((ROCE.guest, 0))
    with pytest.raises(Unsupported, match="real device"):
        pyverbs.open_context(cm_id)
