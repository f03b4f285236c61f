"""Which local NIC goes with which of a peer's. No packet is sent to any address here."""

import pytest

from rdmacm_core import Address, EndpointConfig, RdmaOSError, get_devices
from rdmacm_core.endpoint.fabrics import local_nics
from rdmacm_core.transport import topology
from rdmacm_core.transport.nics import Nic, pair_nics
from rdmacm_ib.addresses import gid_address
from tests.support import gpu_node

ONE_SUBNET = "192.0.2.{host}{rail}"
EIGHT_SUBNETS = "198.18.{rail}.{host}"


def hosts(pattern, host):
    return [pattern.format(rail=rail, host=host) for rail in range(gpu_node.COUNT)]


def no_route(destination):
    raise RdmaOSError("no route")


def paired(ours, theirs, near=None, route=no_route):
    remotes = [Address(it, 7471, "roce") if isinstance(it, str) else it for it in theirs]
    pairs = pair_nics(ours, remotes, near or topology.Place(), route)
    return [(pair.local.device, pair.remote.host) for pair in pairs]


def adapters(*addresses, prefix=24, backend="kernel"):
    return [
        Nic(Address(address, 0, "roce"), prefix, backend, f"nic{rank}", 1)
        for rank, address in enumerate(addresses)
    ]


@pytest.mark.parametrize("pattern", [ONE_SUBNET, EIGHT_SUBNETS])
def test_a_gpu_node_gets_eight_distinct_pairs_nearest_first(host, pattern):
    gpu_node.build(host, hosts(pattern, 1))
    ours, theirs = local_nics(EndpointConfig(), "kernel"), hosts(pattern, 2)
    for near, ranks in [
        (None, range(8)),
        (topology.process_place(), [4, 5, 6, 7, 0, 1, 2, 3]),
        (topology.gpu_place("00000000:43:00.0"), [3, 2, 0, 1, 4, 5, 6, 7]),
    ]:
        assert paired(ours, theirs, near) == [(f"mlx5_{rank}", theirs[rank]) for rank in ranks]


def test_sysfs_gives_the_places_and_rates(host):
    gpu_node.build(host, hosts(ONE_SUBNET, 1))
    nics = local_nics(EndpointConfig(), "kernel")
    assert [(nic.place.numa_node, nic.rate) for nic in nics] == [(0, 400)] * 4 + [(1, 400)] * 4
    assert [gpu.pci_address for gpu in topology.gpus()] == list(map(gpu_node.gpu_address, range(8)))
    assert topology.interface_place("eth0").pci_address == "0000:00:1f.6"
    assert topology.interface_rate("eth0") == 10
    assert topology.interface_place("absent") == topology.Place()


def test_the_config_and_the_link_narrow_the_nics(host):
    gpu_node.build(host, hosts(ONE_SUBNET, 1))
    host.write(host.port("mlx5_0") / "state", "1: DOWN")

    def devices(**settings):
        return [nic.device for nic in local_nics(EndpointConfig(**settings), "kernel")]

    assert devices() == [f"mlx5_{rank}" for rank in range(1, 8)]
    assert devices(device="mlx5_2") == devices(source="192.0.2.12") == ["mlx5_2"]
    assert devices(transports="iwarp") == devices(backend="soft") == []


def test_subnets_come_before_rank_and_what_is_out_of_reach_is_dropped():
    ours = adapters("198.18.0.1", "198.18.1.1")
    theirs = ["203.0.113.2", "198.18.1.2", "2001:db8::2", Address("198.18.0.3", 1, "ib")]
    assert paired(ours, [*theirs, "198.18.0.2"]) == [("nic1", "198.18.1.2"), ("nic0", "198.18.0.2")]


def test_a_nic_is_shared_only_after_every_other_is_taken():
    ours = adapters("192.0.2.10", "192.0.2.11", "192.0.2.12")
    ours[2] = ours[2]._replace(place=topology.Place(1))
    assert paired(ours, ["192.0.2.20", "192.0.2.21"], topology.Place(1)) == [
        ("nic2", "192.0.2.20"),
        ("nic1", "192.0.2.21"),
        ("nic0", "192.0.2.20"),
    ]


def test_a_routed_fabric_is_paired_by_its_routes_or_else_by_rank():
    ours, theirs = adapters("198.18.0.0", "198.18.1.0", prefix=31), ["198.19.0.0", "198.19.1.0"]
    crossed = {theirs[0]: ours[1].address, theirs[1]: ours[0].address}
    by_route = paired(ours, theirs, route=lambda remote: crossed[remote.host])
    assert by_route == [("nic1", theirs[0]), ("nic0", theirs[1])]
    by_rank = paired(ours, theirs, route=lambda remote: ours[0].address)
    assert by_rank == [("nic0", theirs[0]), ("nic1", theirs[1])]
    assert paired(ours, theirs, route=lambda remote: Address(gpu_node.MANAGEMENT)) == []


def test_infiniband_without_ipoib_is_paired_by_gid(host):
    for rank in (10, 9):
        host.add_ib(f"mlx5_{rank}", f"fe80::1:{rank}", {0xFFFF: None})
    theirs = [gid_address(f"fe80::2:{rank}", 7471) for rank in (9, 10)]
    pairs = paired(local_nics(EndpointConfig(), "kernel"), theirs)
    assert pairs == [("mlx5_9", theirs[0].host), ("mlx5_10", theirs[1].host)]


def test_a_pods_address_is_listed_under_its_own_adapter_alone(host):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    host.add_roce("mlx5_1", [])
    # Another pod's interface has the name of ours.
    host.set_gid("mlx5_1", 2, "::ffff:192.0.2.77", "RoCE v2", "eth-mlx5_0")
    host.add_iwarp("cxgb4_0", "192.0.2.20")
    host.write(host.port("cxgb4_0") / "gid_attrs/ndevs/0", "eth0")
    host.add_interface("eth0", ["198.51.100.1"], address="02:00:00:00:00:09")
    found = {
        device.name: [address.host for address in device.ports[0].addresses]
        for device in get_devices(backend="kernel")
    }
    assert found == {"mlx5_0": ["192.0.2.10"], "mlx5_1": [], "cxgb4_0": ["192.0.2.20"]}
