"""What a connection and a listener hold, and what they leave."""

import errno
import os
import signal
import socket
import stat
from pathlib import Path

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing import Target, connected_pair
from rdmacm_core.testing.rig import Rig


@pytest.fixture
def rig():
    with Rig(Target("shm://127.0.0.1:0", patience=20)) as rig:
        yield rig


def resident_rings():
    """The KiB of each ring that this process has mapped."""
    mappings = Path("/proc/self/smaps").read_text().split("memfd:rdmacm-ring")[1:]
    return [int(each.partition("\nRss:")[2].split()[0]) for each in mappings]


def test_a_killed_peer_is_noticed_and_leaves_no_ring(rig):
    before = len(resident_rings())

    def die(connection, _):
        connection.send(connection.recv(rig.patience))
        connection.recv(rig.patience)
        os.kill(os.getpid(), signal.SIGKILL)

    server, _ = rig.remote(die, keepalive=0)
    server.send(b"alive")
    assert server.recv(rig.patience) == b"alive"
    assert len(resident_rings()) == before + 2
    server.send(b"die")
    with pytest.raises(rdma.ConnectionClosed):
        server.recv(rig.patience)
    assert rig.eventually(lambda: len(resident_rings()) <= before)


def test_an_idle_connection_gives_its_pages_back_each_time(rig):
    client, server = rig.connections()
    for fill in b"ab":
        message = bytes([fill]) * (1 << 20)
        sending = rig.start(lambda: client.send(message))  # noqa: B023
        assert server.recv(rig.patience) == message
        sending.result()
        assert rig.eventually(lambda: max(resident_rings()) <= 3 * os.sysconf("SC_PAGESIZE") >> 10)


def test_a_forked_child_has_none_of_its_parents_rings(rig):
    rig.connections()
    assert resident_rings()
    assert rig.fork(lambda parent: parent.tell(resident_rings())).hear() == []


def test_a_socket_file_is_private_and_goes_with_its_listener(tmp_path):
    with rdma.listen(f"shm://{tmp_path}/a"), rdma.listen(f"shm://{tmp_path}/b?shm.mode=0o666"):
        assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in "ab"] == [0o600, 0o666]
    assert list(tmp_path.iterdir()) == []


def test_a_killed_listeners_file_is_taken_over(tmp_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(tmp_path / "s"))
    with pytest.raises(rdma.Refused):
        rdma.connect(f"shm://{tmp_path}/s")
    with connected_pair(f"shm://{tmp_path}/s") as (client, _):
        client.flush()


def test_a_file_that_is_no_socket_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(rdma.RdmaOSError) as caught:
        rdma.listen(f"shm://{tmp_path}/notes")
    assert caught.value.errno == errno.EADDRINUSE
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_closing_listener_leaves_its_successors_file(tmp_path):
    with rdma.listen(f"shm://{tmp_path}/s") as first:
        (tmp_path / "s").unlink()
        with rdma.listen(f"shm://{tmp_path}/s"):
            first.close()
            assert (tmp_path / "s").is_socket()


def test_a_folder_may_have_a_long_path_with_spaces(tmp_path):
    (folder := tmp_path / ("my volume " * 20)).mkdir()
    with connected_pair(f"shm://{folder}/s") as (client, _):
        client.flush()


@pytest.mark.parametrize(
    ("path", "cause"),
    [("missing/s", "No such file"), ("", "names a folder"), ("s" * 100, "too long")],
)
def test_a_path_that_cannot_be_bound_says_why(tmp_path, path, cause):
    with pytest.raises(rdma.RdmaError, match=cause):
        rdma.listen(f"shm://{tmp_path}/{path}")
