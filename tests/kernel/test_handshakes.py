"""The connection manager of each make of adapter, and calls that sleep inside librdmacm."""

import errno

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventType
from rdmacm_core.kernel._native import ffi
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import same
from rdmacm_core.transport import service
from rdmacm_core.verbs import QpState
from tests.kernel.fakes import on


def lock_is_free(adapter):
    def take():
        with service.lock:
            return True

    return adapter.start(take).result()


def qp_changes(host, state):
    changes = host.library.calls("ibv_modify_qp")
    attributes = [ffi.from_buffer("struct ibv_qp_attr *", data) for data in changes]
    return [attr for attr in attributes if attr.qp_state == state]


@on("irdma", "cxgb4", "erdma")
def test_a_closed_port_is_refused_also_with_raw_framing(adapter):
    with pytest.raises(rdma.Refused, match="nobody listens"):
        adapter.connect(adapter.vacant_address(), framing="raw", connect_retries=0)


@on("irdma", "cxgb4")
def test_a_reject_with_no_private_data_is_no_closed_port(adapter):
    client, server = adapter.requested()
    server.id.reject()
    event = client.expect(EventType.REJECTED)
    assert not event.refused
    assert "rejected" in event.detail


@on("irdma")
def test_a_request_on_irdma_shows_how_many_reads_the_peer_wants(adapter):
    listener = adapter.listening()
    adapter.ready(listener.address).id.connect(initiator_depth=4, responder_resources=2)
    request = listener.take_request()[1].param
    assert request.responder_resources == 4
    assert request.initiator_depth > 0


@on("erdma")
def test_a_wildcard_leaves_out_ipv6_where_the_driver_has_none(host, adapter):
    assert [address.host for address in host.backend("iwarp").local_addresses(None)] == [
        "192.0.2.10"
    ]


@pytest.mark.parametrize(
    ("adapter", "call"),
    [("irdma", "rdma_accept"), ("mlx5-ib", "ibv_modify_qp")],
    indirect=["adapter"],
)
class TestSlowAccept:
    def test_it_holds_no_lock_and_a_send_waits_for_it(self, host, adapter, call):
        client, server = adapter.requested()
        landing = client.receive(5)
        with host.library.holding(call) as waiting:
            adapter.start(server.id.accept)
            assert adapter.eventually(waiting)
            assert lock_is_free(adapter)
            sending = adapter.start(lambda: server.send(b"first"))
        sending.result()
        server.expect(EventType.ESTABLISHED)
        client.successes()
        assert same(landing.view, b"first")

    def test_closing_meanwhile_does_not_wait_and_the_peer_hears_of_it(self, host, adapter, call):
        client, server = adapter.requested()
        with host.library.holding(call) as waiting:
            adapter.start(server.id.accept)
            assert adapter.eventually(waiting)
            adapter.start(server.id.close).result()
        if client.expect(EventType.ESTABLISHED, EventType.REJECTED).type is EventType.ESTABLISHED:
            client.expect(EventType.DISCONNECTED)

    def test_its_failure_is_an_event(self, host, adapter, call):
        _, server = adapter.requested()
        host.library.fail(call, errno.ENOMEM)
        server.id.accept()
        assert server.expect(EventType.CONNECT_ERROR).status == -errno.ENOMEM


@on("cxgb4")
def test_a_server_can_answer_a_client_that_is_quicker_than_the_accept(host, adapter):
    with host.library.holding("the end of rdma_accept"):
        client, server = adapter.connections()
        server.send(b"first")
        assert client.recv(timeout=adapter.patience) == b"first"


@on("mlx5-ib")
def test_the_clients_qp_is_made_ready_under_no_lock(host, adapter):
    client, server = adapter.requested()
    with host.library.holding("rdma_establish") as waiting:
        server.id.accept()
        assert adapter.eventually(waiting)
        assert lock_is_free(adapter)
    client.expect(EventType.ESTABLISHED)


@on("mlx5-ib")
@pytest.mark.parametrize("call", ["ibv_alloc_pd", "ibv_create_cq", "ibv_create_qp"])
def test_queues_are_made_under_no_lock(host, adapter, call):
    client = adapter.side().resolve(adapter.listening().address)
    with host.library.holding(call) as waiting:
        creating = adapter.start(client.id.create_qp)
        assert adapter.eventually(waiting)
        assert lock_is_free(adapter)
    assert creating.result().state is QpState.INIT


@on("mlx5-ib")
def test_a_slow_ibacm_holds_no_lock(host, adapter):
    client = adapter.side()
    client.id.resolve_addr(adapter.listening().address)
    client.expect(EventType.ADDR_RESOLVED)
    with host.library.holding("rdma_resolve_route") as waiting:
        adapter.start(client.id.resolve_route)
        assert adapter.eventually(waiting)
        assert lock_is_free(adapter)
    client.expect(EventType.ROUTE_RESOLVED)


@on("mlx5-roce")
@pytest.mark.parametrize(("tos", "used"), [({}, 106), ({"tos": 160}, 160)], ids=["port", "id"])
def test_a_smaller_mtu_keeps_the_traffic_class_and_the_service_level(host, adapter, tos, used):
    host.library.settings.default_tos = 106
    host.library.settings.records = True
    adapter.connections(roce={"mtu": 1024, **tos})
    paths = [
        (128 << attr.path_mtu, attr.ah_attr.grh.traffic_class, attr.ah_attr.sl)
        for attr in qp_changes(host, QpState.RTR)
    ]
    assert paths == [(1024, used, used >> 5)] * 2
    assert {attr.ah_attr.grh.hop_limit for attr in qp_changes(host, QpState.RTR)} == {63}


@on("mlx5-roce")
def test_two_adapters_of_one_make_agree_on_their_ece_options(host, adapter):
    host.library.settings.records = True
    client, server = adapter.pair()
    assert dict(host.library.numbers("ibv_set_ece")) == {
        side.qp.qp_num: 0x30000002 for side in (client, server)
    }


def test_a_peer_of_another_make_gets_no_ece_options(host):
    host.add_roce("bnxt_re0", ["198.51.100.10"], profile="bnxt_re")
    with Rig(host.add_adapter("mlx5-roce")) as rig:
        host.library.settings.records = True
        listener = rig.listening("roce://198.51.100.10:0")
        client = rig.bound().resolve(listener.address).create_qp()
        client.id.connect()
        _, server = rig.establish(client, listener.take_request()[0].create_qp())
        assert host.library.numbers("ibv_set_ece") == [(client.qp.qp_num, 0)]
        client.deliver(server)
