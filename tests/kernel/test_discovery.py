"""GID tables, routes and diagnosis, on made-up hosts that look like those where users failed."""

import errno
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmacm_core as rdma
from rdmacm_core import CmId, ConfigError, RdmaOSError, Timeout, Unreachable
from rdmacm_core.kernel import diagnosis, transport
from rdmacm_core.testing import Faults
from rdmacm_ib import PathRecord
from rdmacm_roce import RoceConfig
from tests.kernel.fakes import V1
from tests.support.schedule import on_schedule

PEER = "192.0.2.20:7471"


def roce_id(device=None, **settings):
    return CmId(transports="roce", backend="kernel", device=device, settings={"roce": settings})


def problems(host, name="roce"):
    found = host.backend(name).diagnose(None)
    assert all(finding.remedy for finding in found if finding.level != "ok")
    return {finding.check: finding.message for finding in found if finding.level == "problem"}


@pytest.mark.parametrize("settings", [{}, {"gid_type": "v2"}, {"gid_index": 3}])
def test_the_v2_entry_of_the_source_address_is_the_one_in_use(host, settings):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    with roce_id(**settings) as cm_id:
        cm_id.resolve_addr(PEER)
        assert cm_id.local_address.host == "192.0.2.10"


@pytest.mark.parametrize(
    "settings", [{"gid_type": "v1"}, {"gid_index": 2}, {"gid_index": 1}, {"gid_index": 9}]
)
def test_a_gid_that_cannot_be_used_fails_at_once_and_lists_the_table(host, settings):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    with roce_id(**settings) as cm_id, pytest.raises(ConfigError) as caught:
        cm_id.resolve_addr(PEER)
    assert "uses GID 3 (::ffff:192.0.2.10, roce-v2)" in str(caught.value)
    assert "GID 0 (fe80::1, roce-v1), GID 1 (fe80::1, roce-v2)" in str(caught.value)


def test_a_gid_index_picks_its_address(host):
    host.add_roce("mlx5_0", ["192.0.2.10", "192.0.2.11"])
    with roce_id(gid_index=5) as cm_id:
        cm_id.resolve_addr(PEER)
        assert cm_id.local_address.host == "192.0.2.11"


def test_the_port_default_decides_the_version(host):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    host.write(host.sys / "kernel/config/rdma_cm/mlx5_0/ports/1/default_roce_mode", V1)
    with roce_id(gid_type="v1", gid_index=2) as cm_id:
        cm_id.resolve_addr(PEER)
    with roce_id(gid_type="v2") as cm_id, pytest.raises(ConfigError, match="cma_roce_mode"):
        cm_id.resolve_addr(PEER)


def test_holes_in_a_containers_gid_table_are_skipped(host):
    host.add_roce("mlx5_0", ["192.0.2.10"], first_slot=4)
    for index in range(4):  # Reading a folder fails, even for root.
        (host.port("mlx5_0") / f"gids/{index}").unlink()
        (host.port("mlx5_0") / f"gids/{index}").mkdir()
    (device,) = host.backend("roce").devices(RoceConfig())
    assert [entry.index for entry in device.ports[0].gids] == [4, 5, 6, 7]
    with roce_id(gid_type="v2") as cm_id:
        cm_id.resolve_addr(PEER)


@pytest.mark.parametrize("server", ["192.0.2.10", "198.51.100.10"], ids=["host", "container"])
def test_one_config_serves_peers_whose_gids_are_in_different_slots(host, monkeypatch, server):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    host.add_roce("mlx5_1", ["198.51.100.10"], first_slot=4)
    for index in range(4):
        (host.port("mlx5_1") / f"gids/{index}").unlink()
        (host.port("mlx5_1") / f"gids/{index}").mkdir()
    (client,) = {"192.0.2.10", "198.51.100.10"} - {server}
    monkeypatch.setattr(transport, "route_source", lambda _: rdma.Address(client))
    config = rdma.EndpointConfig(address=f"roce://{server}:7471?backend=kernel&roce.gid_type=v2")
    with rdma.listen(config) as listener, ThreadPoolExecutor() as pool:
        accepted = pool.submit(listener.accept, 30)
        with rdma.connect(config) as ours, accepted.result() as theirs:
            assert {ours.device, theirs.device} == {"mlx5_0", "mlx5_1"}
            ours.send(b"across")
            assert theirs.recv(30) == b"across"


def test_v2_on_a_v1_port_is_an_immediate_error(host):
    host.add_roce("mlx4_0", ["192.0.2.10"], versions=[V1])
    with roce_id(gid_type="v2") as cm_id, pytest.raises(ConfigError, match=r"is v2.*roce-v1"):
        cm_id.resolve_addr(PEER)


def test_a_silent_peer_is_given_our_version_as_a_possible_cause(host):
    host.add_roce("mlx4_0", ["192.0.2.10"], versions=[V1])
    host.library.settings.peer_answers = False
    with roce_id() as cm_id:
        cm_id.resolve_addr(PEER)
        cm_id.resolve_route()
        cm_id.create_qp()
        with pytest.raises((Unreachable, Timeout), match="we speak RoCE v1"):
            cm_id.connect()


def test_connecting_to_a_silent_peer_times_out_on_schedule_with_that_cause(host):
    host.add_roce("mlx4_0", ["192.0.2.10"], versions=[V1])
    with Faults("roce", "kernel") as faults:
        faults.drop()
        with pytest.raises(Timeout):  # What is loaded on first use takes time too.
            rdma.connect(f"roce://{PEER}?backend=kernel", timeout=0.01)
        with on_schedule(0.3, 0.3), pytest.raises(Timeout, match=r"0\.3 s.*we speak RoCE v1"):
            rdma.connect(f"roce://{PEER}?backend=kernel", timeout=0.3)


def test_a_smaller_mtu_is_installed_as_a_path(host):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    for demanded in 512, 4096:
        with roce_id(mtu=demanded, tos=106) as cm_id:
            cm_id.resolve_addr(PEER)
            cm_id.resolve_route()
    paths = [PathRecord.from_bytes(data[8:]) for data in host.library.calls("rdma_set_path")]
    assert [(128 << path.mtu, path.traffic_class) for path in paths] == [(512, 106)]


def test_the_zone_of_a_link_local_address_reaches_the_sockaddr_and_comes_back(host):
    host.add_roce("mlx5_0", ["fe80::1%lo"])
    with roce_id() as cm_id:
        cm_id.bind_addr("[fe80::1%lo]:7471")
        scope = host.library.calls("rdma_bind_addr")[0][24:28]
        assert int.from_bytes(scope, sys.byteorder) == socket.if_nametoindex("lo")
        assert str(cm_id.local_address) == "[fe80::1%lo]:7471"


@pytest.mark.parametrize("address", ["127.0.0.1:0", "[::1]:0"])
def test_loopback_is_never_claimed(host, address):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    with roce_id() as cm_id, pytest.raises(RdmaOSError, match="loopback"):
        cm_id.bind_addr(address)
    assert not host.library.live


def test_a_wildcard_binds_each_address_on_its_own_device(host):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    host.add_iwarp("cxgb4_0", "198.51.100.10")
    with CmId(backend="kernel") as listener:
        listener.listen()
        bound = host.library.calls("rdma_listen")
        assert [socket.inet_ntoa(each[4:8]) for each in bound] == ["192.0.2.10", "198.51.100.10"]
        assert listener.device is None


class TestDemandedDevice:
    @pytest.fixture(autouse=True)
    def _devices(self, host):
        host.add_roce("mlx5_a", ["192.0.2.10", "2001:db8::10"])
        host.add_roce("mlx5_b", ["198.51.100.10"])

    def test_its_address_is_bound_whatever_the_route(self):
        with roce_id("mlx5_b") as cm_id:
            cm_id.resolve_addr(PEER)
            assert (cm_id.device.name, cm_id.local_address.host) == ("mlx5_b", "198.51.100.10")

    def test_both_are_named_if_the_peer_cannot_be_reached_from_it(self, host):
        host.library.settings.neighbours_answer = False
        with roce_id("mlx5_b") as cm_id, pytest.raises(OSError, match=r"mlx5_b.*through mlx5_a"):
            cm_id.resolve_addr(PEER)

    def test_both_are_named_if_it_has_no_such_address(self):
        with roce_id("mlx5_b") as cm_id, pytest.raises(OSError, match=r"mlx5_b.*through mlx5_a"):
            cm_id.resolve_addr("[2001:db8::20]:7471")


def test_devices_with_nodes_work_beside_those_without(host):
    for number in range(4):
        host.add_roce(f"mlx5_{number}", [f"192.0.2.1{number}"], node=number >= 2)
    assert [d.name for d in host.backend("roce").devices(RoceConfig())] == ["mlx5_2", "mlx5_3"]
    with roce_id() as cm_id:
        cm_id.bind_addr("192.0.2.13:0")
    with roce_id() as cm_id, pytest.raises(RdmaOSError, match="mlx5_0 has no device node"):
        cm_id.bind_addr("192.0.2.10:0")


class TestDiagnosis:
    def test_a_healthy_host(self, host):
        host.add_roce("mlx5_0", ["192.0.2.10"])
        assert problems(host) == {}
        assert problems(host, "ib") == {"devices": "this host has no InfiniBand device"}

    def test_no_library(self, host, monkeypatch):
        host.add_roce("mlx5_0", ["192.0.2.10"])
        monkeypatch.setenv("RDMACM_LIBRDMACM", "libnot-there.so.1")
        assert "libnot-there.so.1" in problems(host)["library"]
        with roce_id() as cm_id, pytest.raises(RdmaOSError, match="install rdma-core"):
            cm_id.bind_addr("192.0.2.10:0")

    def test_no_provider(self, host):
        host.add_roce("mlx5_0", ["192.0.2.10"], provider=False)
        assert problems(host) == {"provider": "libibverbs has no provider for mlx5_0"}

    def test_no_node(self, host):
        host.add_roce("mlx5_0", ["192.0.2.10"], node=False)
        assert list(problems(host)) == ["device node"]

    def test_no_node_for_the_connection_manager(self, host):
        host.add_roce("mlx5_0", ["192.0.2.10"])
        (host.dev / "infiniband/rdma_cm").unlink()
        assert problems(host)["device node"].endswith("rdma_cm")

    def test_no_permission(self, host):
        host.add_roce("mlx5_0", ["192.0.2.10"])
        host.library.fail("ibv_open_device", errno.EACCES)
        assert list(problems(host)) == ["permission"]

    def test_port_down(self, host):
        host.add_roce("mlx5_0", ["192.0.2.10"], state="1: DOWN")
        assert problems(host) == {"port": "mlx5_0 port 1 is down (state DOWN)"}
        with roce_id() as cm_id, pytest.raises(OSError, match="is down"):
            cm_id.resolve_addr(PEER)

    def test_no_subnet_manager(self, host):
        host.add_ib("mlx5_0", "fe80::1:1", {0xFFFF: None}, state="2: INIT")
        assert "subnet manager" in problems(host, "ib")["port"]

    def test_low_memlock(self, host, monkeypatch):
        host.add_roce("mlx5_0", ["192.0.2.10"])
        monkeypatch.setattr(diagnosis, "memlock_limit", lambda: 65536)
        (finding,) = (f for f in host.backend("roce").diagnose(None) if f.check == "memlock")
        assert finding.level == "warning"
        assert "64 KiB" in finding.message
        assert "ulimit -l" in finding.remedy


def test_a_host_without_devices_loads_no_library(tmp_path):
    program = """if True:
        import sys, rdmacm_core as rdma
        with rdma.CmId(backend="kernel") as cm_id:
            try:
                cm_id.bind_addr("192.0.2.10:0")
            except rdma.RdmaOSError as error:
                print(error)
        assert "rdmacm_core.kernel._native" not in sys.modules
        assert "verbs.so" not in open("/proc/self/maps").read()
    """
    env = os.environ | {"SYSFS_PATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert all(f"no {title} device" in output for title in ("InfiniBand", "RoCE", "iWARP"))
