"""The NVMe-oF target's answers to what Linux's host, in tests/lab, never sends."""

import struct

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing import Target
from rdmacm_core.testing.rig import Rig
from rdmacm_core.testing.side import READ_WRITE
from rdmacm_core.verbs import Access
from tests.examples.test_examples import run, serving

URL = "iwarp://127.0.0.1:0?backend=soft"
NQN = b"nqn.2026-01.org.example:rdmacm"
WRITE, READ, FABRICS = 1, 2, 0x7F


class HostQueue:
    def __init__(self, rig, address):
        self.side = side = rig.ready(address)
        side.id.connect(struct.pack("<4H24x", 0, 0, 32, 31))
        side.expect(rdma.EventType.ESTABLISHED)
        self.window = rig.own(side.pd.alloc_window())

    def command(self, opcode, namespace, words, data):
        """The status, the result and the buffer."""
        side = self.side
        buffer, response = side.region(data, READ_WRITE | Access.MW_BIND), side.receive(16)
        remote = Access.REMOTE_READ | Access.REMOTE_WRITE
        rkey = side.qp.bind_window(self.window, buffer, remote, signaled=False)
        sgl = buffer.address, len(data).to_bytes(3, "little"), rkey, 0x4F
        side.send(struct.pack("<BxHI16xQ3sIB3I12x", opcode, 7, namespace, *sgl, *words))
        assert rkey in [each.invalidated_rkey for each in side.successes(2)]
        result, command_id, status = struct.unpack("<Q4xHH", response.view)
        assert command_id == 7
        return status >> 1 & 0x7FF, result, bytes(buffer.view)

    def connect(self, queue_id, controller=0xFFFF, nqn=NQN):
        data = struct.pack("<16xH238x768s", controller, nqn)
        return self.command(FABRICS, 1, (queue_id << 16, 31, 0), data)[:2]


def test_bad_commands_get_their_status_and_leave_the_file_alone(tmp_path):
    disk, block = tmp_path / "disk", b"x" * 4096
    disk.write_bytes(bytes(8192))
    with serving("nvme_target/target.py", URL, disk) as urls, Rig(Target(URL)) as rig:
        address = rig.new_address(urls[0])
        stranger = rig.ready(address)
        stranger.id.connect(b"not NVMe")
        assert stranger.expect(rdma.EventType.REJECTED).private_data == b"\0\0\2\0"

        admin, io = HostQueue(rig, address), HostQueue(rig, address)
        assert io.command(WRITE, 1, (0, 0, 0), block)[0] == 0x0C
        assert admin.connect(0, nqn=b"nqn.other")[0] == 0x182
        status, controller = admin.connect(0)
        assert (status, io.connect(1, controller + 1)[0]) == (0, 0x182)
        assert io.connect(1, controller) == (0, controller)
        assert io.command(WRITE, 1, (2, 0, 0), block)[0] == 0x80
        assert io.command(WRITE, 2, (0, 0, 0), block)[0] == 0x0B
        assert io.command(WRITE, 1, (0, 0, 1), block)[0] == 0x0F
        assert io.command(0x09, 1, (0, 0, 0), block)[0] == 0x01
        assert disk.read_bytes() == bytes(8192)
        assert io.command(WRITE, 1, (1, 0, 0), block)[0] == 0
        assert io.command(READ, 1, (0, 0, 1), b"?" * 8192) == (0, 0, bytes(4096) + block)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("empty", "one block")])
def test_unusable_file_is_named(tmp_path, name, cause):
    (tmp_path / "empty").touch()
    result = run("nvme_target/target.py", URL, tmp_path / name)
    assert result.returncode == 1 and cause in result.stderr and name in result.stderr
