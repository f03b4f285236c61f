"""The stand-in's rules about memory, at QP level. Tests of `Connection` rest on them."""

import errno
import mmap

import pytest

from rdmacm_core import RdmaOSError
from rdmacm_core.testing.side import READ_WRITE, rdma
from rdmacm_core.verbs import Access, Opcode, SendRequest
from tests.kernel.fakes import on

RELAXED = READ_WRITE | Access.RELAXED_ORDERING


def write(side, data, target):
    side.qp.post_send(rdma(Opcode.WRITE, [side.region(data)[:]], target))
    side.successes()


def read_a_byte(side, source):
    side.qp.post_send(rdma(Opcode.READ, [side.region(1)[:]], source))
    side.successes()


@on("mlx5-ib", "irdma")
@pytest.mark.parametrize("cause", ["read", "message"])
def test_relaxed_writes_land_late_and_in_the_wrong_order(host, adapter, cause):
    host.library.settings.delays_writes = True
    client, server = adapter.pair()
    target, other = server.region(3, RELAXED), server.region(1, READ_WRITE)
    write(client, b"old", target)
    write(client, b"new", target)
    client.qp.post_send(SendRequest(Opcode.READ))
    client.successes()
    assert target.view == bytes(3)
    if cause == "read":
        read_a_byte(client, other)
    else:
        client.deliver(server)
    assert target.view == b"old"


@on("mlx5-ib")
def test_only_a_read_of_device_memory_lands_the_writes_to_it(host, adapter, dmabuf):
    host.library.settings.delays_writes = True
    (fd, memory), (client, server) = dmabuf, adapter.pair()
    target = server.pd.register_dmabuf(fd, 3, access=READ_WRITE)
    write(client, b"old", target)
    write(client, b"new", target)
    read_a_byte(client, server.region(1, READ_WRITE))
    client.deliver(server)
    assert memory[:3] == bytes(3)
    read_a_byte(client, server.pd.register_dmabuf(fd, 1, offset=8192, access=Access.REMOTE_READ))
    assert memory[:3] == b"new"


@on("cxgb4")
def test_the_key_of_an_iwarp_reads_destination_lasts_as_long_as_its_region(host, adapter):
    client, server = adapter.pair()
    sink = client.pd.register(landing := bytearray(100))
    assert host.library.open_to_read_sources(landing) == 0
    client.qp.post_send(rdma(Opcode.READ, [sink[:1]], server.region(1, READ_WRITE)))
    client.successes()
    assert host.library.open_to_read_sources(landing) == 100
    sink.close()
    assert host.library.open_to_read_sources(landing) == 0


@on("mlx5-ib")
@pytest.mark.parametrize("access", [Access.LOCAL_WRITE, Access.MW_BIND])
def test_a_shared_mapping_of_a_file_is_pinned_only_for_reading(adapter, tmp_path, access):
    pd = adapter.bound().id.pd
    (tmp_path / "weights").write_bytes(bytes(8192))
    with open(tmp_path / "weights", "r+b") as file:
        shared, private = (
            mmap.mmap(file.fileno(), 0, flags) for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE)
        )
    pd.register(shared, Access.REMOTE_READ).close()
    pd.register(private, access).close()
    with pytest.raises(RdmaOSError) as caught:
        pd.register(shared, access)
    assert caught.value.errno == errno.EFAULT
