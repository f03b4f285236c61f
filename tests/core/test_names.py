"""Host names as /etc/hosts really has them, wherever a name is taken."""

import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmacm_core as rdma

HOSTS = {
    "debian": ["127.0.1.1"],
    "zoneless": ["fe80::1", "127.0.0.1"],
    "only-zoneless": ["fe80::1"],
    "both": ["::1", "127.0.0.1"],
    "four": ["127.0.0.1"],
}


@pytest.fixture(autouse=True)
def hosts(monkeypatch):
    real = socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0):
        entries = [entry for ip in HOSTS.get(host, [host]) for entry in real(ip, port, 0, type)]
        return [entry for entry in entries if family in (0, entry[0])]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def connect(listener, host, **settings):
    """The addresses of the client's end."""
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(listener.accept, 10)
        url = f"iwarp://{host}:{listener.port}"
        with rdma.connect(url, **settings) as client, accepted.result():
            return client.local_address.host, client.peer_address.host


def test_a_star_listens_on_every_address():
    program = """
import rdmacm_core as rdma
with rdma.listen("iwarp://*:0") as listener, rdma.CmId(transports="iwarp") as id:
    id.bind_addr("*:0")
    print(listener.addresses[0].host, id.local_address.host)
"""
    assert run_without_ipv6(program) == "0.0.0.0 0.0.0.0\n"


@pytest.mark.parametrize(("name", "warnings"), [("debian", 1), ("localhost", 0), ("127.0.1.1", 0)])
def test_listening_on_a_name_that_is_loopback_by_surprise_warns(name, warnings, caplog):
    with rdma.listen(f"iwarp://{name}:0"):
        assert caplog.text.count("no other machine can connect") == warnings
    with rdma.CmId(transports="iwarp") as cm_id:
        cm_id.bind_addr(f"{name}:0")
        assert caplog.text.count("no other machine can connect") == 2 * warnings


def test_an_entry_with_no_zone_is_passed_over_everywhere():
    with rdma.listen("iwarp://zoneless:0") as listener:
        assert connect(listener, "zoneless", source="zoneless") == ("127.0.0.1", "127.0.0.1")
    with rdma.CmId(transports="iwarp") as bound, rdma.CmId(transports="iwarp") as resolved:
        bound.bind_addr("zoneless:0")
        resolved.resolve_addr("zoneless:9", timeout=10)
        assert bound.local_address.host == resolved.peer_address.host == "127.0.0.1"
    assert [each.destination.host for each in rdma.getaddrinfo("zoneless")] == ["127.0.0.1"]


@pytest.mark.parametrize("call", [rdma.listen, rdma.connect])
def test_a_name_with_no_usable_entry_gives_the_cause(call):
    with pytest.raises(rdma.Unreachable, match="fe80::1 is link-local and needs a zone"):
        call("iwarp://only-zoneless:9")


@pytest.mark.parametrize("peer", ["127.0.0.1", "four"])
def test_a_source_name_gives_the_entry_of_the_peers_family(peer):
    with rdma.listen("iwarp://127.0.0.1:0") as listener:
        assert connect(listener, peer, source="both") == ("127.0.0.1", "127.0.0.1")
    with rdma.CmId(transports="iwarp") as cm_id:
        cm_id.resolve_addr(f"{peer}:9", source="both", timeout=10)
        assert cm_id.local_address.host == "127.0.0.1"


def test_ipv6_loopback_is_passed_over_where_the_interface_lacks_it():
    program = """
import socket, rdmacm_core as rdma
real = socket.getaddrinfo
socket.getaddrinfo = lambda host, port, family, type: [
    entry
    for ip in ("::1", "127.0.0.1")
    for entry in real(ip, port, 0, type)
    if family in (0, entry[0])
]
for transport in ("iwarp", "roce", "ib"):
    with rdma.CmId(transports=transport) as server, rdma.CmId(transports=transport) as client:
        server.bind_addr("localhost:0")
        client.resolve_addr("localhost:9", source="localhost", timeout=10)
        with rdma.listen(f"{transport}://localhost:0") as listener:
            ends = server.local_address, client.peer_address, *listener.addresses
            print(*{address.host for address in ends})
"""
    assert run_without_ipv6(program) == "127.0.0.1\n" * 3


def run_without_ipv6(program):
    """In a network namespace whose only address is 127.0.0.1."""
    unshare = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*unshare, "ip", "link"], capture_output=True).returncode:
        if os.environ.get("CI"):
            pytest.fail("this needs network namespaces")
        pytest.skip("this needs network namespaces")
    script = 'ip link set lo up && ip -6 address flush dev lo && exec "$0" -c "$1"'
    with tempfile.TemporaryDirectory() as subnet:
        environment = os.environ | {"RDMACM_IB_DIR": subnet}
        command = [*unshare, "sh", "-c", script, sys.executable, program]
        return subprocess.check_output(command, text=True, env=environment, timeout=100)


def test_an_address_that_was_built_by_hand_is_checked_too():
    with rdma.CmId(transports="iwarp") as cm_id, pytest.raises(rdma.ConfigError, match="zeros"):
        cm_id.bind_addr(rdma.Address("127.0.0.010"))
