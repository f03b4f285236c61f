"""Processes that share a host and little else, as containers do."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

import rdmacm_core as rdma
from tests.support.namespaces import Namespace, require_namespaces, running

PATIENCE = 60
ECHO = """
import sys, rdmacm_core as rdma
with rdma.connect(sys.argv[1]) as conn:
    conn.send(conn.recv(60))
"""
APART = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
NO_DEV_SHM = ["sh", "-c", 'mount -t tmpfs -o ro none /dev/shm && exec "$@"', "-"]


@pytest.fixture(autouse=True)
def namespaces():
    require_namespaces()


def echoes(url, *prefix):
    message = bytes(range(256)) * 8192
    with (
        rdma.listen(url) as listener,
        running(*prefix, sys.executable, "-c", ECHO, listener.addresses[0]) as client,
        listener.accept(PATIENCE) as conn,
    ):
        conn.send(message)
        return conn.recv(PATIENCE) == message and client.wait(PATIENCE) == 0


def test_an_address_crosses_user_pid_ipc_and_mount_namespaces():
    assert echoes("shm://127.0.0.1:0", *APART, "--ipc", *NO_DEV_SHM)


def test_a_folder_crosses_a_network_namespace_too(tmp_path):
    assert echoes(f"shm://{tmp_path}/s", *APART, "--ipc", "--net", *NO_DEV_SHM)


WHOSE = """
import pathlib, rdmacm_core as rdma
pathlib.Path("/proc/sys/net/ipv4/ip_nonlocal_bind").write_text("1")
for host in "10.9.0.1", "10.9.0.2", "[fd09::1]", "[fe80::1%v0]", "10.9.0.3", "[fd09::2]":
    try:
        with rdma.CmId(transports="shm") as id:
            id.resolve_addr(f"{host}:7471")
            print(id.local_address.host)
    except rdma.RdmaOSError:
        print("elsewhere")
"""


def test_only_addresses_that_route_to_this_host_are_taken():
    with ExitStack() as stack:
        host = Namespace(stack)
        host.ip("link add v0 type veth peer v1", "link set v0 up", "link set v1 up")
        host.ip(*(f"addr add {each} dev v0" for each in ("10.9.0.1/24", "10.9.0.2/24")))
        host.ip(*(f"addr add {each}/64 dev v0 nodad" for each in ("fd09::1", "fe80::1")))
        sources = subprocess.check_output([*host.enter, sys.executable, "-c", WHOSE], text=True)
    assert sources.split() == ["10.9.0.1", "10.9.0.1", "fd09::1", "fe80::1%v0", *["elsewhere"] * 2]
