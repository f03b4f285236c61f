"""A flush, DISCONNECTED and UNREACHABLE in every order give one notice, with the first cause."""

import errno
import itertools

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventType
from rdmacm_core.transport import service
from rdmacm_core.transport.registry import registry
from tests.endpoint.scripted import PATIENCE
from tests.support.targets import SOFT_TARGETS

pytestmark = pytest.mark.parametrize(
    "order", list(itertools.permutations(["flush", "DISCONNECTED", "UNREACHABLE"])), ids="-".join
)


@pytest.fixture
def strike(monkeypatch):
    """Plays the transport's part on the first soft InfiniBand id that gets a QP: the client's."""
    transport, made = registry.select(["ib"], "soft")[0].transport, []

    def create_id(owner, create=transport.create_id):
        transport_id = create(owner)

        def create_qp(*arguments, create=transport_id.create_qp):
            made.append((owner, create(*arguments)))
            return made[-1][1]

        transport_id.create_qp = create_qp
        return transport_id

    def strike(order):
        owner, qp = made[0]
        with service.lock:
            for step in order:
                if step == "flush":
                    qp.set_error()
                else:
                    owner.report(EventType[step], -errno.ETIMEDOUT, detail=f"because of {step}")

    monkeypatch.setitem(vars(transport), "create_id", create_id)
    return strike


def causes(order):
    """A flush has no cause of its own."""
    return [f"because of {step}" for step in order if step != "flush"]


def test_an_id_gets_one_event(ends, strike, order):
    listener = ends.listen(SOFT_TARGETS["ib"].url, framing="raw")
    accepted = ends.submit(listener.accept, PATIENCE)
    with rdma.CmId(transports="ib", backend="soft") as cm_id, rdma.EventChannel() as channel:
        cm_id.resolve_addr(listener.addresses[0])
        cm_id.resolve_route()
        cm_id.create_qp()
        cm_id.connect(timeout=PATIENCE)
        ends.keep(accepted.result())
        cm_id.migrate(channel)
        strike(order)
        assert channel.get(0).detail == causes(order)[0]
        with pytest.raises(rdma.Timeout):
            channel.get(0)


def test_every_call_on_a_connection_gives_the_same_first_cause(ends, strike, order):
    client, _ = ends.join(ends.listen(SOFT_TARGETS["ib"].url))
    waiting = [ends.submit(client.recv, PATIENCE) for _ in range(2)]
    strike(order)
    errors = [waiter.exception() for waiter in waiting]
    errors.append(ends.submit(client.send, b"late").exception())
    assert {type(error) for error in errors} == {rdma.ConnectionClosed}
    (notice,) = set(map(str, errors))
    first, second = causes(order)
    assert second not in notice
    assert first in notice or order[0] == "flush"
