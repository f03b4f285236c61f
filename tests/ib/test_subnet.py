"""Joining a subnet, its addresses, its paths and its partitions."""

import errno
import fcntl
import os
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import rdmacm_core as rdma
from rdmacm_core import EventType, Option, PortSpace
from rdmacm_core.transport import service
from rdmacm_core.verbs import GRH_SIZE, Destination, Opcode, RecvRequest, SendRequest
from rdmacm_ib import IbConfig, Partition, Subnet, SubnetAdapter, gid_address, gid_of, list_paths
from tests.ib.fabric import PATIENCE, expect, passes_a_message, wait_for

TENANTS = Subnet(
    name="tenants",
    adapters=[SubnetAdapter(name="store", addresses=["10.77.0.1", "fd77::1"], rate=40)],
    partitions=[
        Partition(pkey=0x0001, full=["store"], limited=["a", "b"], sl=3, mtu=2048),
        Partition(pkey=0x0002, full=["store", "c"]),
    ],
)


def serve_once(fabric, address="127.0.0.1:0", **settings):
    """A process that accepts one connection and then waits to be killed."""

    def run(parent):
        listener = fabric.listener(address, **settings)
        parent.tell(listener.local_address)
        parent.tell(fabric.accept(listener).peer_address)
        parent.hear()

    process = fabric.process(run)
    return process, process.hear()


def connect(fabric, address, **settings):
    client = fabric.routed(address, **settings)
    fabric.request(client)
    expect(client, EventType.ESTABLISHED)
    return client


def test_processes_share_the_hosts_address_and_are_told_apart_by_port(fabric):
    servers = [serve_once(fabric), serve_once(fabric, "0.0.0.0:0")]
    clients = [connect(fabric, ("127.0.0.1", address.port)) for _, address in servers]
    for (process, _), client in zip(servers, clients, strict=True):
        assert process.hear() == client.local_address
    first, second = (client.transport_id.path for client in clients)
    assert len({first.slid, first.dlid, second.dlid}) == 3 and first.dgid != second.dgid


def test_a_port_that_another_process_holds_is_in_use(fabric):
    process, address = serve_once(fabric)
    for host, code in (("127.0.0.1", errno.EADDRINUSE), ("::", errno.EADDRNOTAVAIL)):
        with pytest.raises(OSError, match=f"process {process.pid}") as raised:
            fabric.id().bind_addr((host, address.port))
        assert raised.value.errno == code
    fabric.id().bind_addr(("127.0.0.2", address.port))


def test_a_killed_process_disconnects_and_leaves_nothing_in_the_way(fabric):
    process, address = serve_once(fabric, adapter="server")
    client = connect(fabric, address)
    process.hear()
    process.kill()
    expect(client, EventType.DISCONNECTED)
    late = fabric.routed(address)
    fabric.request(late)
    assert expect(late, EventType.REJECTED).refused
    _, again = serve_once(fabric, address, adapter="server")
    assert connect(fabric, again).transport_id.path.dgid == client.transport_id.path.dgid


def test_a_server_killed_after_the_route_was_resolved_is_refused_at_once(fabric):
    process, address = serve_once(fabric)
    client = fabric.routed(address)
    process.kill()
    fabric.request(client)
    event = client.channel.get(3)  # Sooner than the first retry.
    assert (event.type, event.status, event.refused) == (EventType.REJECTED, 8, True)


def test_the_last_to_leave_removes_the_subnet_with_what_the_dead_left(fabric):
    serve_once(fabric)[0].kill()
    assert os.listdir(fabric.root) == ["default"]
    fabric.listener().close()
    wait_for(lambda: not os.listdir(fabric.root))


def test_one_adapter_name_serves_one_process(fabric):
    process, _ = serve_once(fabric, adapter="server")
    with pytest.raises(OSError, match=f"'server' is already .* process {process.pid}"):
        fabric.listener(adapter="server")


def test_subnets_of_different_names_do_not_meet(fabric):
    client = fabric.routed(fabric.listener(subnet="one").local_address, subnet="two")
    fabric.request(client)
    assert expect(client, EventType.REJECTED).refused


def test_the_folder_is_private_and_one_that_is_not_is_refused(fabric):
    fabric.listener()
    assert stat.S_IMODE(fabric.root.stat().st_mode) == 0o700
    fabric.root.chmod(0o770)
    with pytest.raises(OSError, match="RDMACM_IB_DIR"):
        fabric.listener(adapter="other")
    with pytest.raises(OSError, match="mode 700"):
        fabric.id(adapter="other").resolve_addr("127.0.0.1:1")
    fabric.root.chmod(0o700)


@pytest.mark.parametrize("address", ["10.77.0.9:1", "gid:[fe80::2:c903:1:1]:1"])
def test_an_address_off_the_subnet_is_an_error_that_says_what_this_reaches(fabric, address):
    client = fabric.id()
    client.resolve_addr(address)
    assert "on this machine" in expect(client, EventType.ADDR_ERROR).detail
    with pytest.raises(OSError) as raised:
        fabric.id().bind_addr(address)
    assert raised.value.errno == errno.EADDRNOTAVAIL


@pytest.mark.parametrize("wildcard", ["gid:[::]", "0.0.0.0:0", None])
def test_a_gid_address_leads_to_its_own_port(fabric, wildcard):
    probe = fabric.listener(adapter="server")
    second_gid = probe.device.ports[1].gid
    listener = fabric.listener(wildcard or gid_address(second_gid), adapter="server")
    address = gid_address(second_gid, listener.local_address.port)
    client, server = fabric.join(fabric.routed(str(address)), listener)
    assert client.transport_id.path.dgid == second_gid
    assert (server.local_address, server.peer_address) == (address, client.local_address)
    assert gid_of(client.local_address) == client.transport_id.path.sgid
    assert passes_a_message(client, server)


@pytest.mark.parametrize("host", ["10.77.0.1", "fd77::1"])
def test_an_adapters_own_ip_address_leads_to_it_along_the_modelled_path(fabric, host):
    _, address = serve_once(fabric, (host, 0), subnet=TENANTS, adapter="store")
    path = connect(fabric, address, subnet=TENANTS, adapter="a", tos=5).transport_id.path
    assert (path.pkey, path.sl, path.mtu, path.rate) == (0x0001, 3, 4, 7)
    assert (path.packet_life, path.qos_class, path.service_id) == (14, 5, 0x1060000 + address.port)


def test_a_full_member_listens_in_each_of_its_partitions(fabric):
    listener = fabric.listener(subnet=TENANTS, adapter="store")
    for name, pkey in (("a", 0x8001), ("c", 0x8002)):
        client = fabric.routed(listener.local_address, subnet=TENANTS, adapter=name)
        client, server = fabric.join(client, listener)
        assert server.transport_id.path.pkey == pkey
        assert passes_a_message(client, server) and passes_a_message(server, client)


@pytest.mark.parametrize(
    ("server", "client", "words"),
    [
        ({"adapter": "a"}, {"adapter": "b"}, "limited members.*0x0001.*0x0001"),
        ({"adapter": "a"}, {"adapter": "c"}, "no partition.*0x8002.*0x0001"),
        ({"adapter": "store", "pkey": 2}, {"adapter": "a"}, "no partition.*0x0001.*0x8002"),
        ({"pkey": 0x0005}, {"pkey": 0x0005}, "limited members.*0x0005.*0x0005"),
        ({"pkey": 0x8005}, {"pkey": 0x8006}, "no partition.*0x8006.*0x8005"),
    ],
)
def test_ends_that_no_partition_joins_cannot_connect_and_hear_the_pkeys(
    fabric, server, client, words
):
    subnet = TENANTS if "adapter" in server else "default"
    _, address = serve_once(fabric, subnet=subnet, **server)
    with pytest.raises(rdma.Unreachable, match=words):
        url = f"ib://{address.on(None)}?backend=soft"
        rdma.connect(url, ib={"subnet": subnet, **client}, timeout=PATIENCE)


def test_a_path_of_ones_own_does_not_get_around_the_partitions(fabric):
    listener = fabric.listener(subnet=TENANTS, adapter="a")
    allowed = fabric.routed(listener.local_address, subnet=TENANTS, adapter="store")
    quick = {"cm_response_timeout": 10, "cm_retries": 1, "ack_timeout": 8}
    client = fabric.resolved(listener.local_address, subnet=TENANTS, adapter="b", **quick)
    port = client.device.ports[0]
    path = allowed.transport_id.path._replace(sgid=port.gid, slid=port.lid, packet_life=8)
    with pytest.raises(rdma.InvalidArgument, match="lacks P_Key 0x8001"):
        client.set_option(Option.IB_PATH, path)
    client.set_option(Option.IB_PATH, path._replace(pkey=0x0001))
    expect(client, EventType.ROUTE_RESOLVED)
    fabric.request(client)
    assert "0x0001 (limited)" in expect(client, EventType.UNREACHABLE).detail
    wait_for(lambda: listener.device.counters()["dropped_bad_pkey"] >= 2)


def test_a_partition_that_the_adapter_lacks_is_a_config_error(fabric):
    with pytest.raises(rdma.ConfigError, match=r"0x8002.*'a'.*0x0001 \(limited\)"):
        fabric.listener(subnet=TENANTS, adapter="a", pkey=0x8002)
    with pytest.raises(rdma.ConfigError, match="in no partition"):
        fabric.listener(subnet=TENANTS)


def test_a_group_has_the_ipoib_gid_and_stays_within_its_partition(fabric):
    def member(adapter, pkey):
        cm_id = fabric.id(PortSpace.UDP, subnet=TENANTS, adapter=adapter, pkey=pkey)
        cm_id.bind_addr("127.0.0.1:0")
        cm_id.create_qp()
        region = fabric.own(cm_id.pd.register(bytearray(GRH_SIZE + 4)))
        cm_id.qp.post_recv(RecvRequest([region[:]]))
        cm_id.join_multicast("239.1.2.3")
        return cm_id, expect(cm_id, EventType.MULTICAST_JOIN).param

    def send(cm_id, group):
        to = Destination(cm_id.pd.create_ah(group.ah_attr), group.qp_num, group.qkey)
        data = fabric.own(cm_id.pd.register(bytearray(b"ping")))
        cm_id.qp.post_send(SendRequest(Opcode.SEND, [data[:]], destination=to))

    (full, group), (a, _), (b, _), (c, _) = map(member, ("store", "a", "b", "c"), (1, 1, 1, 2))
    assert socket.inet_ntop(socket.AF_INET6, group.ah_attr.dgid) == "ff12:4001:8001::f01:203"
    assert (group.ah_attr.dlid >= 0xC000, group.ah_attr.sl) == (True, 3)
    send(a, group)
    assert full.recv_cq.poll(1, PATIENCE) and not b.recv_cq.poll(1, 0.1)
    send(full, group)
    assert b.recv_cq.poll(1, PATIENCE) and not c.recv_cq.poll(1, 0.1)


SMALL = Subnet(adapters=[SubnetAdapter(name="small", mtu=1024)])


@pytest.mark.parametrize(
    ("server", "client"),
    [
        ({"subnet": SMALL, "adapter": "small"}, {}),
        ({}, {"subnet": SMALL, "adapter": "small"}),
        ({"mtu": 1024}, {}),
        ({}, {"mtu": 1024}),
    ],
)
def test_mtu_4096_meets_mtu_1024(fabric, server, client):
    messages = [os.urandom(size) for size in (1023, 1024, 1025, 1 << 20)]

    def echo(parent):
        with rdma.listen("ib://127.0.0.1:0?backend=soft", ib=server) as listener:
            parent.tell(listener.port)
            with listener.accept(timeout=PATIENCE) as connection:
                for _ in messages:
                    connection.send(connection.recv(timeout=PATIENCE))

    port = fabric.process(echo).hear()
    with rdma.connect(f"ib://127.0.0.1:{port}?backend=soft", ib=client) as connection:
        assert [paths.path.mtu for paths in list_paths()] == [3]
        for message in messages:
            connection.send(message)
            assert connection.recv(timeout=PATIENCE) == message


@pytest.mark.parametrize(
    ("subnet", "words"),
    [
        ("../escape", "subnet.*name"),
        ({"partitions": [{"pkey": 1}, {"pkey": 0x8001}]}, "0x8001 is given twice"),
        ({"partitions": [{"pkey": 0x8000}]}, "low 15 bits"),
        ({"adapters": [{"name": "a", "ports": 5}]}, "ports"),
        ({"adapters": [{"name": "a", "addresses": ["224.0.0.1"]}]}, "unicast"),
        ({"adapters": [{"name": "*", "addresses": ["10.0.0.1"]}]}, "one adapter"),
        ({"prefix": "fe80::1"}, "first 64 bits"),
        ({"partitons": []}, "did you mean 'partitions'"),
    ],
)
def test_a_bad_model_says_what_is_wrong(subnet, words):
    with pytest.raises(rdma.ConfigError, match=words):
        IbConfig(subnet=subnet)


def test_a_model_survives_being_written_and_read():
    config = IbConfig(subnet=TENANTS, adapter="a")
    assert IbConfig(**config.model_dump(mode="json")) == config


@contextmanager
def locked_by_another(fabric):
    """Holds the subnet's lock, as a process that was stopped at a bad moment would."""
    fabric.root.mkdir(0o700, exist_ok=True)
    lock = os.open(fabric.root, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


@pytest.mark.parametrize("call", ["listen", "connect", "connect_from_a_source"])
def test_a_call_that_waits_for_the_subnets_lock_holds_up_nothing_else(fabric, monkeypatch, call):
    _, address = serve_once(fabric)
    url, flock, tries = f"ib://127.0.0.1:{address.port}?framing=raw", fcntl.flock, []
    start = {
        "listen": lambda: rdma.listen("ib://127.0.0.1:0"),
        "connect": lambda: rdma.connect(url),
        "connect_from_a_source": lambda: rdma.connect(url, source="127.0.0.1"),
    }[call]
    monkeypatch.setattr("rdmacm_core.runtime.service.BUSY_PATIENCE", PATIENCE)
    monkeypatch.setattr("rdmacm_core.cm.resolution.BUSY_PATIENCE", PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        with locked_by_another(fabric):
            monkeypatch.setattr(fcntl, "flock", lambda *how: tries.append(how) or flock(*how))
            opening = pool.submit(start)
            wait_for(lambda: len(tries) > 4)
            timer_ran = threading.Event()
            service.call_later(0, timer_ran.set)
            assert timer_ran.wait(PATIENCE) and not opening.done()
        opening.result().close()


def test_a_lock_that_is_never_released_is_an_error_that_names_it(fabric, monkeypatch):
    monkeypatch.setattr("rdmacm_core.runtime.service.BUSY_PATIENCE", 0.01)
    monkeypatch.setattr("rdmacm_core.cm.resolution.BUSY_PATIENCE", 0.01)
    with locked_by_another(fabric):
        for call in rdma.listen, rdma.connect:
            with pytest.raises(OSError, match="a stopped process holds a lock") as raised:
                call("ib://127.0.0.1:7471")
            assert raised.value.errno == errno.EBUSY


def test_what_is_closed_while_the_subnet_is_locked_is_tidied_up_later(fabric):
    listener = fabric.listener("127.0.0.1:0")
    with locked_by_another(fabric):
        listener.close()
        assert os.listdir(fabric.root / "default" / "claims")
    wait_for(lambda: not os.listdir(fabric.root))
