"""A made-up host: a sysfs tree, device nodes, interfaces and routes, and the stand-in library."""

import ipaddress
import resource
import socket
import time

import pytest

from rdmacm_core import Address, RdmaOSError
from rdmacm_core.kernel import sysfs, transport
from rdmacm_core.runtime import memlock
from rdmacm_core.testing import Target
from rdmacm_core.testing.rig import Rig
from rdmacm_core.transport.registry import registry
from tests.kernel.standin import TRANSPORTS, StandIn

GID_SLOTS = 16
V1, V2 = "IB/RoCE v1", "RoCE v2"


class FakeHost:
    """Addresses are from the documentation ranges, and no packet is ever sent to one."""

    def __init__(self, folder, standin, monkeypatch):
        self.sys, self.dev = folder / "sys", folder / "dev"
        self.library = standin
        standin.lib.standin_reset()
        standin.settings.records = True
        self._monkeypatch = monkeypatch
        self.interfaces = {}
        self.default_source = None
        self._nodes = 0
        self.write(self.dev / "infiniband/rdma_cm", "")
        monkeypatch.setenv("SYSFS_PATH", str(self.sys))
        monkeypatch.setenv("RDMACM_DEV_PATH", str(self.dev))
        monkeypatch.setenv("RDMACM_LIBIBVERBS", str(standin.verbs_file))
        monkeypatch.setenv("RDMACM_LIBRDMACM", str(standin.cm_file))
        monkeypatch.setattr(transport, "interface_addresses", lambda: dict(self.interfaces))
        monkeypatch.setattr(transport, "route_source", self._route_source)
        monkeypatch.setattr(transport, "_REMEMBER", 0)
        monkeypatch.setattr(sysfs, "_FRESH", -1)

    def _route_source(self, destination):
        for addresses in self.interfaces.values():
            for address in addresses:
                if address.packed[:-1] == destination.packed[:-1]:
                    return address
        if self.default_source is None:
            raise RdmaOSError(f"cannot find a route to {destination.host}")
        return Address(self.default_source)

    @staticmethod
    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def port(self, device, number=1):
        return self.sys / "class/infiniband" / device / "ports" / str(number)

    def _add_port(self, name, number, node_type, link_layer, *, profile, node=True, **more):
        self.write(self.port(name, number) / "link_layer", link_layer)
        self.write(self.port(name, number) / "state", more.pop("state", "4: ACTIVE"))
        for index in range(GID_SLOTS):
            self.set_gid(name, index, "::", number=number)
        if number == 1:
            self.write(self.sys / "class/infiniband" / name / "node_type", node_type)
            uverbs, self._nodes = f"uverbs{self._nodes}", self._nodes + 1
            self.write(self.sys / "class/infiniband_verbs" / uverbs / "ibdev", name)
            if node:
                self.write(self.dev / "infiniband" / uverbs, "")
            if node and more.get("provider", True):
                self.library.lib.standin_add_device(name.encode(), profile.encode())

    def set_gid(self, device, index, gid, type=None, interface=None, number=1):
        port = self.port(device, number)
        self.write(port / f"gids/{index}", ipaddress.IPv6Address(gid).packed.hex(":", 2))
        if type:
            self.write(port / f"gid_attrs/types/{index}", type)
            self.write(port / f"gid_attrs/ndevs/{index}", interface)

    def add_interface(self, name, hosts, device=None, number=1, **files):
        self.interfaces[name] = [Address(host) for host in hosts]
        for file, text in files.items():
            self.write(self.sys / "class/net" / name / file, text)
        for address in self.interfaces[name] if device else ():
            self._own(address.packed, device, number)

    def _own(self, packed, device, number):
        host = packed.rjust(6, b"\xff").rjust(16, b"\0")
        self.library.lib.standin_add_address(host, device.encode(), number)

    def add_ib(self, name, gid, partitions, number=1, **options):
        """`partitions` maps each P_Key to the address of its IPoIB interface, or to None."""
        self._add_port(name, number, "1: CA", "InfiniBand", profile="mlx5-ib", **options)
        self.set_gid(name, 0, gid, number=number)
        self.write(self.port(name, number) / "lid", "0x2a")
        packed = socket.inet_pton(socket.AF_INET6, gid)
        self._own(packed, name, number)
        for index, (pkey, host) in enumerate([*partitions.items(), (0, None)]):
            self.write(self.port(name, number) / f"pkeys/{index}", f"{pkey:#06x}")
            if host:
                files = {"address": (b"\0\0\1\2" + packed).hex(":"), "pkey": f"{pkey:#06x}"}
                self.add_interface(f"ib-{name}-{number}.{pkey:x}", [host], name, number, **files)

    def add_roce(self, name, hosts, *, versions=(V1, V2), first_slot=0, number=1, **options):
        """As on a ConnectX: a link-local entry and one for each address, in each version."""
        self._add_port(name, number, "1: CA", "Ethernet", **{"profile": "mlx5-roce"} | options)
        interface = f"eth-{name}"
        self.add_interface(interface, hosts, name, number)
        gids = ["fe80::1", *(host if ":" in host else f"::ffff:{host}" for host in hosts)]
        entries = [(gid, version) for gid in gids for version in versions]
        for index, (gid, version) in enumerate(entries, first_slot):
            self.set_gid(name, index, gid, version, interface, number)

    def add_iwarp(self, name, *hosts, profile="cxgb4", **options):
        self._add_port(name, 1, "4: RNIC", "Ethernet", profile=profile, **options)
        self.set_gid(name, 0, "7:4300:1::")
        self.add_interface(f"eth-{name}", hosts, name, address="00:07:43:00:00:01")

    def add_adapter(self, profile, **options):
        """One device, named after its profile. The result tells the suite where it is."""
        hosts, plugin = ["192.0.2.10", "2001:db8::10"], TRANSPORTS[profile]
        if plugin == "ib":
            self.add_ib(profile, "fe80::2:c903:1:1", {0xFFFF: hosts[0], 0x8001: hosts[1]})
        elif plugin == "roce":
            self.add_roce(profile, hosts, profile=profile)
        else:
            self.add_iwarp(profile, *hosts, profile=profile)
        self.library.settings.records = False
        self._monkeypatch.setattr(transport, "_REMEMBER", 10)
        self._monkeypatch.setattr(sysfs, "_FRESH", 10)
        url = plugin + "://{}:0?backend=kernel"
        return Target(url.format(hosts[0]), ipv6_url=url.format(f"[{hosts[1]}]"), **options)

    def limit_locked_memory(self, limit):
        """As `ulimit -l` does for a process with no CAP_IPC_LOCK."""
        self.library.settings.memlock_limit = limit
        self._monkeypatch.setattr(memlock, "_may_lock_freely", lambda: False)
        real = resource.getrlimit
        limits = {resource.RLIMIT_MEMLOCK: (limit, limit)}
        self._monkeypatch.setattr(resource, "getrlimit", lambda it: limits.get(it) or real(it))

    @staticmethod
    def backend(name):
        return registry.select([name], "kernel")[0].transport

    def settle(self):
        """Wait until the backend holds nothing, and return what it still holds."""
        deadline = time.monotonic() + 10
        while self.library.live and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.library.live


@pytest.fixture(scope="session")
def standin():
    return StandIn()


@pytest.fixture
def host(tmp_path, standin, monkeypatch):
    made = FakeHost(tmp_path, standin, monkeypatch)
    yield made
    assert made.settle() == []
    assert standin.counters.violations == 0


@pytest.fixture(params=TRANSPORTS)
def adapter(host, request):
    """The suite's rig on each profile in turn. `on` narrows them down."""
    with Rig(host.add_adapter(request.param)) as rig:
        yield rig


def on(*profiles):
    return pytest.mark.parametrize("adapter", profiles, indirect=True)
