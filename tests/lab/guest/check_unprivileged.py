"""Run as a user who may lock 8 MiB."""

import os
import resource

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.processes import eventually, holdings
from rdmacm_core.testing.side import pattern
from tests.lab.guest.support import PATIENCE, assert_carries, connect_to

LIMIT = 8 << 20


def pinned():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmPin"))


def test_the_limit_is_real(link, own):
    assert os.getuid() != 0
    assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (LIMIT, LIMIT)
    cm_id = own(rdma.CmId(backend="kernel"))
    cm_id.bind_addr((link.guest, 0))
    with pytest.raises(rdma.RdmaOSError, match=f"register {2 * LIMIT} bytes.* {LIMIT} bytes"):
        cm_id.pd.register(bytearray(2 * LIMIT))


def test_a_message_of_twice_the_limit_passes(link, own):
    listener = own(rdma.listen(f"{link.transport}://{link.guest}:0?backend=kernel"))
    client, server = map(own, connect_to(listener, str(listener.addresses[0]), backend="kernel"))
    assert_carries(client, server, pattern(2 * LIMIT))


def test_100_connections_work_within_the_limit(link, own):
    listener = own(rdma.listen(f"{link.transport}://{link.guest}:0?backend=kernel"))
    address = str(listener.addresses[0])
    pairs = [tuple(map(own, connect_to(listener, address, backend="kernel"))) for _ in range(50)]
    for client, server in pairs:  # Both ends of each count against our one limit.
        assert_carries(client, server, pattern(40_000))


def test_a_limit_of_16_kib_is_explained_and_nothing_leaks(link):
    def attempt():
        with (
            rdma.listen(f"{link.transport}://{link.guest}:0?backend=kernel") as listener,
            pytest.raises(OSError, match=r" 16384 bytes.*ulimit -l.*locks \d+ KiB.*recv_size"),
        ):
            rdma.connect(str(listener.addresses[0]), backend="kernel", timeout=PATIENCE)

    resource.setrlimit(resource.RLIMIT_MEMLOCK, (16384, LIMIT))
    try:
        before = holdings()
        attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (LIMIT, LIMIT))
    assert eventually(lambda: not pinned() and holdings() <= before, PATIENCE)
    assert not rdma.resources()
