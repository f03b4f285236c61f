"""A client speaks only to a listener that has a right to the address."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing import Target
from rdmacm_core.testing.rig import Rig
from tests.shm.peer import name_of
from tests.support.namespaces import require_namespaces

STRANGER = 54321


@pytest.fixture
def rig():
    require_namespaces()  # which is to say root
    with Rig(Target("rdma://127.0.0.1:0", patience=20)) as rig:
        rig.connections()  # All is imported now, which another user might not be allowed to do.
        yield rig


@contextmanager
def as_user(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def squat(rig, name):
    with as_user(STRANGER):
        sock = rig.enter_context(socket.socket(socket.AF_UNIX))
    sock.bind(name)
    with as_user(STRANGER):
        sock.listen()
    sock.settimeout(rig.patience)
    return sock


def heard_by(squatter):
    with squatter.accept()[0] as sock:
        return sock.recv(1)


def test_a_strangers_name_gets_nothing_and_the_client_falls_back(rig):
    listener = rig.listen("iwarp://127.0.0.1:0")
    address = listener.addresses[0].on(None)
    squatter = squat(rig, name_of(address))
    accepting = rig.start(lambda: rig.accept(listener))
    assert rig.connect(address).transport == accepting.result().transport == "iwarp"
    assert heard_by(squatter) == b""


def test_a_strangers_name_does_not_stop_a_listener(rig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = rdma.Address(*free.getsockname())
    squat(rig, name_of(address))
    listener = rig.listen(f"rdma://{address}")
    rig.start(lambda: rig.accept(listener))
    assert rig.connect(address).transport == "iwarp"


def test_a_strangers_name_does_not_hide_a_wildcard_listener(rig):
    listener = rig.listen("shm://*:0")
    address = rdma.Address("127.0.0.1", listener.port)
    squatter = squat(rig, name_of(address))
    rig.start(lambda: rig.accept(listener))
    assert rig.connect(address).transport == "shm"
    assert heard_by(squatter) == b""


def test_a_strangers_socket_in_a_folder_gets_nothing(rig, tmp_path):
    squatter = squat(rig, str(tmp_path / "s"))
    with pytest.raises(rdma.Unreachable, match=f"user {STRANGER}.*trusted_users"):
        rdma.connect(f"shm://{tmp_path}/s")
    assert heard_by(squatter) == b""


@pytest.mark.parametrize("host", ["127.0.0.1", "*", "[::]"])
def test_another_user_who_has_the_tcp_port_is_reached(rig, host):
    with as_user(STRANGER):
        listener = rig.listen(f"rdma://{host}:0")
    rig.start(lambda: rig.accept(listener))
    assert rig.connect(rdma.Address("127.0.0.1", listener.port)).transport == "shm"


def test_another_user_who_has_no_tcp_port_must_be_trusted(rig):
    with as_user(STRANGER):
        listener = rig.listen("shm://127.0.0.1:0")
    with pytest.raises(rdma.Unreachable, match="trusted_users"):
        rdma.connect(listener.addresses[0])
    rig.start(lambda: rig.accept(listener))
    rig.adopt(rdma.connect(f"{listener.addresses[0]}?shm.trusted_users={STRANGER}")).flush()


def test_users_that_a_namespace_cannot_tell_apart_are_not_trusted(rig):
    address = rig.listen("iwarp://127.0.0.1:0").addresses[0].on("shm")
    squatter = squat(rig, name_of(address))
    code = f"import rdmacm_core; rdmacm_core.connect('{address}', timeout=20)"
    client = subprocess.run(["unshare", "--user", sys.executable, "-c", code], capture_output=True)
    assert b"trusted_users" in client.stderr
    assert heard_by(squatter) == b""
