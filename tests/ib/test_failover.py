"""Alternate paths: in the REQ, by LAP, and under a transfer whose ports go down."""

import hashlib
import random
import threading
from dataclasses import replace

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventType, Notification, Option
from rdmacm_core.testing.processes import Task
from rdmacm_core.verbs import QpAttrMask, QpInit, QpState
from rdmacm_ib import list_paths, set_port_active
from tests.ib.fabric import PATIENCE, expect, passes_a_message, wait_for

MIB = 1 << 20


def ports(path):
    """The local and the remote port. A port's number is the last byte of its GID."""
    return path and (path.sgid[15], path.dgid[15])


def paths_of(cm_id):
    return ports(cm_id.transport_id.path), ports(cm_id.transport_id.alternate_path)


def pair(fabric, **settings):
    listener = fabric.listener(adapter="server", **settings)
    client = fabric.routed(listener.local_address, adapter="client", **settings)
    return fabric.join(client, listener)


@pytest.mark.parametrize("failing", ["client", "server"])
def test_256_mib_survive_two_port_failures(fabric, failing):
    """Each failure strikes while a run of 16 MiB messages is being sent."""
    block = random.Random(5).randbytes(MIB + 7)
    payload = memoryview(block * 256)[: 256 * MIB]

    def receive(parent):
        with rdma.listen("ib://127.0.0.1:0?backend=soft&ib.adapter=server") as listener:
            parent.tell(listener.port)
            with listener.accept(timeout=PATIENCE) as connection:
                digest = hashlib.sha256()
                for _ in range(16):
                    digest.update(connection.recv(timeout=PATIENCE))
                    parent.tell()
                parent.tell((digest.digest(), list_paths()[0].migrations))
                connection.recv(timeout=PATIENCE)

    def state():
        (paths,) = list_paths()
        return ports(paths.path), ports(paths.alternate), paths.migrations

    server, failed = fabric.process(receive), threading.Semaphore(0)
    url = f"ib://127.0.0.1:{server.hear()}?backend=soft&ib.adapter=client"
    with rdma.connect(url) as connection:
        assert state() == ((1, 1), (2, 2), 0)

        def send(parts):
            for part in parts:
                if part == parts[-1]:  # So that even on a stalled machine there is more to come.
                    assert failed.acquire(timeout=PATIENCE)
                connection.send(payload[part * 16 * MIB : (part + 1) * 16 * MIB])

        sending = Task(lambda: send(range(8)), PATIENCE)
        server.hear()
        set_port_active(1, False, adapter=failing)
        failed.release()
        survivor = (2, 1) if failing == "client" else (1, 2)
        wait_for(lambda: state() == ((2, 2), survivor, 1))
        set_port_active(1, True, adapter=failing)
        wait_for(lambda: state() == ((2, 2), (1, 1), 1))
        sending.result()

        sending = Task(lambda: send(range(8, 16)), PATIENCE)
        for _ in range(8):
            server.hear()
        set_port_active(2, False, adapter=failing)
        failed.release()
        sending.result()
        for _ in range(7):
            server.hear()
        assert server.hear() == (hashlib.sha256(payload).digest(), 2)
        assert state()[::2] == ((1, 1), 2)
        connection.send(b"done")


def test_an_idle_connection_migrates_and_rearms_again_and_again(fabric):
    client, server = pair(fabric)
    for turn in range(6):
        down, other = (1, 2) if turn % 2 == 0 else (2, 1)
        name = ("client", "server", "server")[turn % 3]
        set_port_active(down, False, adapter=name)
        assert passes_a_message(client, server) and passes_a_message(server, client)
        set_port_active(down, True, adapter=name)
        wanted = ((other, other), (down, down))
        wait_for(lambda wanted=wanted: paths_of(client) == paths_of(server) == wanted)


def test_both_ends_on_one_adapter_migrate_with_the_defaults(fabric):
    listener = fabric.listener()
    client, server = fabric.join(fabric.routed(listener.local_address), listener)
    set_port_active(1, False)
    assert passes_a_message(server, client)
    assert [(paths.port, paths.alternate) for paths in list_paths()] == [(2, None)] * 2


def test_a_silent_failure_of_the_primary_path_migrates_when_retries_run_out(fabric):
    client, server = pair(fabric, ack_timeout=12)
    assert passes_a_message(client, server)
    server.device.set_port(1, replace(server.device.ports[0], pkeys=[0x8123]))
    assert passes_a_message(client, server)
    wait_for(lambda: paths_of(client)[0] == paths_of(server)[0] == (2, 2))


def test_without_failover_a_dead_port_ends_the_transfer(fabric):
    client, server = pair(fabric, failover=False, ack_timeout=10)
    assert paths_of(client) == paths_of(server) == ((1, 1), None)
    set_port_active(1, False, adapter="server")
    client.qp.send_inline(b"lost", signaled=True)
    assert client.send_cq.poll(1, PATIENCE)[0].status.name == "RETRY_EXC_ERR"


def test_a_new_connection_avoids_a_port_that_is_down(fabric):
    listener = fabric.listener(adapter="server")
    set_port_active(1, False, adapter="server")
    client, server = fabric.join(fabric.routed(listener.local_address), listener)
    assert paths_of(client) == ((1, 2), (2, 2)) and passes_a_message(client, server)
    set_port_active(2, False, adapter="server")
    client = fabric.resolved(listener.local_address)
    client.resolve_route()
    assert "every port of adapter 'server' is down" in expect(client, EventType.ROUTE_ERROR).detail


def test_a_port_or_adapter_that_does_not_exist_is_named(fabric):
    with pytest.raises(rdma.InvalidArgument, match="no port 3"):
        set_port_active(3, False)
    with pytest.raises(OSError, match="no adapter named 'nobody'"):
        set_port_active(1, False, adapter="nobody")


def test_a_path_of_ones_own_gets_its_alternate_by_lap(fabric):
    listener = fabric.listener(adapter="server")
    client = fabric.resolved(listener.local_address)
    primary, alternate = client.transport_id.find_paths()
    client.set_option(Option.IB_PATH, primary)
    expect(client, EventType.ROUTE_RESOLVED)
    client, server = fabric.join(client, listener)
    assert paths_of(server) == ((1, 1), None)
    with pytest.raises(rdma.InvalidArgument, match="P_Key and MTU"):
        client.transport_id.load_alternate(alternate._replace(mtu=1))
    client.transport_id.load_alternate(alternate)
    wait_for(lambda: paths_of(client) == paths_of(server) == ((1, 1), (2, 2)))
    set_port_active(1, False, adapter="server")
    assert passes_a_message(client, server)


def test_a_qp_of_ones_own_migrates_by_notify_and_rearms_by_init_qp_attr(fabric):
    listener = fabric.listener(adapter="server")
    client = fabric.routed(listener.local_address, adapter="client")
    cq = fabric.own(client.device.create_cq())
    qp = fabric.own(client.pd.create_qp(QpInit(cq, cq)))
    events, rearmed = [], []
    qp.on_notification = events.append
    client.transport_id.on_alternate_loaded = lambda: rearmed.append(True)
    client.connect(qp_num=qp.qp_num)
    server = fabric.own(expect(listener, EventType.CONNECT_REQUEST).id)
    server.create_qp()
    server.accept()
    expect(client, EventType.CONNECT_RESPONSE)
    for state in (QpState.INIT, QpState.RTR, QpState.RTS):
        qp.modify(client.init_qp_attr(state))
    client.establish()
    expect(server, EventType.ESTABLISHED)

    set_port_active(1, False, adapter="client")
    wait_for(lambda: Notification.PATH_MIG in events)
    client.notify(Notification.PATH_MIG)
    wait_for(lambda: rearmed)
    attr = client.init_qp_attr(QpState.RTS)
    assert attr.mask == QpAttrMask.ALT_PATH | QpAttrMask.PATH_MIG_STATE
    qp.modify(attr)
    set_port_active(2, False, adapter="server")
    wait_for(lambda: events.count(Notification.PATH_MIG) == 2)
    assert qp.path.dlid == server.device.ports[0].lid
