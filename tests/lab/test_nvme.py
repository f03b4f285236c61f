"""Linux's NVMe-oF host uses examples/nvme_target as a disk."""

import hashlib
import random
import shlex

import pytest

from tests.lab.harness import IWARP, PYTHON, ROCE

SIZE = 16 << 20
NQN = "nqn.2026-01.org.example:rdmacm"
HOST_NQN = "nqn.2026-01.org.example:guest"
TRACING = "/sys/kernel/tracing"
# The guest's own count of the keys that were invalidated, and of those it had to invalidate itself.
INVALIDATES = {"roce": "rxe_invalidate_mr", "iwarp": "siw_invalidate_stag"}
INVALIDATED_LOCALLY = "nvme_rdma_inv_rkey_done"


@pytest.fixture
def shell(lab):
    def run(script):
        return lab.guest.run("bash", "-eo", "pipefail", "-c", script, timeout=240).output

    run(f"mountpoint -q {TRACING} || mount -t tracefs none {TRACING}")
    yield run
    run(f"nvme disconnect-all; cd {TRACING}; echo 0 > events/enable; echo > kprobe_events")


@pytest.mark.parametrize("link", [ROCE, IWARP], ids=lambda link: link.transport)
def test_linux_writes_resets_and_reads_back(lab, shell, link, tmp_path):
    disk, source = tmp_path / "disk", tmp_path / "source"
    disk.write_bytes(bytes(2 * SIZE))
    source.write_bytes(data := random.Random(link.transport).randbytes(SIZE))
    url = f"{link.transport}://{link.host}:4420?backend=soft"
    target = lab.host.spawn(PYTHON, "examples/nvme_target/target.py", url, disk)
    target.expect("listening")
    shell(f"""
        cd {TRACING}
        echo 'p:all {INVALIDATES[link.transport]}' >> kprobe_events
        echo 'p:local {INVALIDATED_LOCALLY}' >> kprobe_events
        echo 1 > events/kprobes/enable""")

    where = f"--transport rdma --traddr {link.host} --trsvcid 4420 --hostnqn {HOST_NQN}"
    found = shell(f"nvme discover {where}").split()
    assert {NQN, link.host, "4420"} <= set(found)
    device = shell(f"""
        nvme connect {where} --nqn {NQN} >&2
        until [ -b /dev/nvme*n1 ]; do sleep 0.1; done
        echo /dev/nvme*n1""").split()[-1]
    assert int(shell(f"blockdev --getsize64 {device}")) == 2 * SIZE

    shell(f"dd if={shlex.quote(str(source))} of={device} bs=1M seek=1 oflag=direct conv=fsync")
    assert disk.read_bytes() == bytes(1 << 20) + data + bytes(SIZE - (1 << 20))
    shell(f"nvme reset {device.removesuffix('n1')}")
    read = shell(f"dd if={device} bs=1M skip=1 count=16 iflag=direct status=none | md5sum")
    assert read.split()[0] == hashlib.md5(data).hexdigest()

    profile = map(str.split, shell(f"cat {TRACING}/kprobe_profile").splitlines())
    hits = {name: int(count) for name, count, _ in profile}
    assert hits["all"] >= 2 * SIZE // (256 << 10) and hits["local"] == 0, hits
    shell(f"nvme disconnect --nqn {NQN}")
    assert target.returncode is None and target.output.count("\n") == 1, target
