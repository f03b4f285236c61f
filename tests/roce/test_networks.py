"""Soft RoCE on networks of its own: loopback's aliases, two devices, and a narrow hop."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.ib.engine.rig import WAIT
from tests.support.namespaces import Namespace, require_namespaces, running

PRELUDE = f"""
import sys, rdmacm_core as rdma
WAIT = {WAIT}
def url(host, port=7471):
    return f"roce://{{host}}:{{port}}?backend=soft"
"""


class Hosts(ExitStack):
    def new(self):
        return Namespace(self)

    def start(self, host, script):
        command = [*host.enter, sys.executable, "-u", "-c", PRELUDE + script]
        return self.enter_context(running(*command, stdout=subprocess.PIPE, text=True)).stdout

    def join(self, name, mtu, *ends):
        (first, _), (second, _) = ends
        first.ip(f"link add {name} type veth peer name {name} netns {second.pid}")
        for host, address in ends:
            host.ip(f"address add {address}/24 dev {name}", f"link set {name} mtu {mtu} up")


@pytest.fixture
def hosts():
    require_namespaces()
    with Hosts() as made:
        yield made


def test_a_wildcard_listener_serves_every_loopback_address(hosts):
    host = hosts.new()
    server = hosts.start(
        host,
        """
with rdma.listen(url("0.0.0.0")) as listener, rdma.listen(url("127.0.0.1", 7472)):
    with rdma.listen(url("127.0.0.7", 7473)):
        print("listening")
        while True:
            with listener.accept(timeout=WAIT) as conn:
                conn.send(conn.local_address.host.encode() * 10000)
""",
    )
    assert server.readline() == "listening\n"
    client = hosts.start(
        host,
        """
for host in "127.0.1.1", "127.0.0.7", "127.200.3.4":
    with rdma.connect(url(host), timeout=WAIT) as conn:
        print(conn.peer_address.host, conn.recv(timeout=WAIT) == host.encode() * 10000)
try:
    rdma.connect(url("127.0.1.1", 7472), timeout=WAIT)
except rdma.Refused:
    print("only a wildcard does")
""",
    )
    served = ["127.0.1.1 True", "127.0.0.7 True", "127.200.3.4 True", "only a wildcard does"]
    assert client.read().splitlines() == served


def test_a_timeout_on_a_device_that_the_route_avoids_names_both(hosts):
    near, far, aside = hosts.new(), hosts.new(), hosts.new()
    hosts.join("net0", 1500, (near, "10.47.1.1"), (far, "10.47.1.2"))
    hosts.join("net1", 1500, (near, "10.47.2.1"), (aside, "10.47.2.2"))
    script = """
try:
    rdma.connect(url("10.47.1.2"), device="roce-net1", timeout=0.5)
except rdma.Timeout as error:
    print(error)
"""
    error = hosts.start(near, script).read()
    assert "from 10.47.2.1 on device roce-net1" in error
    assert "leads through roce-net0" in error


@pytest.mark.network
@pytest.mark.parametrize("size", [6000, 1 << 20])
@pytest.mark.parametrize("hop", ["says so", "is silent"])
def test_a_narrow_hop_is_named_in_the_error(hosts, hop, size):
    near, router, far = hosts.new(), hosts.new(), hosts.new()
    hosts.join("net0", 9000, (near, "10.47.1.1"), (router, "10.47.1.254"))
    hosts.join("net1", 9000, (far, "10.47.2.1"), (router, "10.47.2.254"))
    near.ip("route add default via 10.47.1.254")
    far.ip("route add default via 10.47.2.254")
    router.ip("route replace 10.47.2.0/24 dev net1 mtu lock 1500")
    forward = "echo 1 > /proc/sys/net/ipv4/ip_forward"
    subprocess.run([*router.enter, "sh", "-c", forward], check=True)
    if hop == "is silent":
        rule = (
            "table ip t { chain c { type filter hook output priority 0; ip protocol icmp drop; }; }"
        )
        subprocess.run([*router.enter, "nft", rule], check=True)
    server = hosts.start(
        far,
        """
with rdma.listen(url("10.47.2.1")) as listener:
    print("listening")
    while True:
        try:
            with listener.accept(timeout=WAIT) as conn:
                conn.send(b"%d" % len(conn.recv(timeout=WAIT)))
        except rdma.ConnectionClosed:
            pass
""",
    )
    assert server.readline() == "listening\n"
    script = f"""
try:
    with rdma.connect(url("10.47.2.1"), timeout=WAIT, roce=settings) as conn:
        conn.send(bytes({size}), timeout=WAIT)
        print(int(conn.recv(timeout=WAIT)))
except rdma.ConnectionClosed as error:
    print(error)
"""
    assert "cannot carry the MTU of 4096" in hosts.start(near, "settings = {}" + script).read()
    # The route has learnt its MTU from a hop that says so. Otherwise the user must set it.
    remedy = {} if hop == "says so" else {"mtu": 1024}
    assert hosts.start(near, f"settings = {remedy}" + script).read() == f"{size}\n"
