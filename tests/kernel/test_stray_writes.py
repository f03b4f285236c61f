"""What a peer can reach on an adapter, and what "done" means there."""

import asyncio
import errno
import mmap

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.side import pattern, same
from tests.kernel.fakes import on
from tests.kernel.test_connections import awaited_pair

SIZE = 20000
ORDERED_FOR_OWNER = 100


@pytest.fixture
def mapped_file(tmp_path):
    (tmp_path / "weights").write_bytes(pattern(SIZE))
    with open(tmp_path / "weights", "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


@on("mlx5-roce", "irdma")
@pytest.mark.parametrize("owner", ["connection", "domain"])
def test_a_writable_mapping_of_a_file_can_be_read_written_from_and_sent(
    adapter, mapped_file, owner
):
    domain = adapter.own(rdma.Domain())
    client, server = adapter.connect_to(adapter.listen(domain=domain))
    weights = (domain if owner == "domain" else server).register(mapped_file, "r")
    local = client.register(landing := bytearray(SIZE), "w")
    client.read(local[:100], server.export(weights)[:100])
    client.read(local[100:200], server.export(weights[100:200]))
    server.write(weights[200:], client.export(local)[200:])
    server.flush()
    assert same(landing, pattern(SIZE))
    sending = adapter.start(lambda: server.send(weights))
    assert same(client.recv(adapter.patience), pattern(SIZE))
    sending.result()


@on("mlx5-roce")
def test_an_adapter_that_would_write_to_a_mapped_file_says_why_it_cannot(adapter, mapped_file):
    client, server = adapter.connections()
    remote = server.export(server.register(bytes(SIZE), "r"))
    for call in (
        lambda: client.register(mapped_file, "w"),
        lambda: client.read(client.register(mapped_file), remote),
    ):
        with pytest.raises(rdma.RdmaOSError, match="shared mapping of a file") as caught:
            call()
        assert caught.value.errno == errno.EFAULT
    client.ping(adapter.patience)


@on("irdma", "cxgb4", "erdma")
@pytest.mark.parametrize("access", ["", "r"])
def test_a_peer_that_was_read_from_cannot_write_to_the_region(host, adapter, access):
    client, server = adapter.connections()
    remote = server.export(server.register(pattern(100), "r"))
    local = client.register(landing := bytearray(SIZE), access)
    with host.library.paused():
        transfer = client.start_read(local, remote, [(50, 0, 10), (9000, 10, 90)])
    outside = memoryview(landing)[60:9000]
    assert host.library.open_to_read_sources(outside) == 0
    transfer.wait(adapter.patience)
    assert landing[50:60] + landing[9000:9090] == pattern(100)
    assert host.library.open_to_read_sources(landing) == 0


@on("irdma")
def test_a_peer_that_was_read_from_cannot_write_to_gpu_memory(gpu, host, adapter):
    client, server = adapter.connections()
    local = client.register(gpu.array(SIZE))
    client.read(local[50:150], server.export(server.register(pattern(100), "r")))
    assert same(gpu.memory[50:150], pattern(100))
    assert host.library.lib.standin_open_to_read_sources(gpu.address, SIZE) == 0


@pytest.fixture(params=["host", "dma-buf", "Ampere", "Hopper"])
def target(request, gpu, dmabuf, host):
    """Registers memory that gets its writes as late as it may, and gives its bytes too."""
    host.library.settings.delays_writes = True
    gpu["writes_ordering"] = ORDERED_FOR_OWNER if request.param == "Hopper" else 0

    def register(connection, access):
        if request.param == "host":
            return connection.register(memory := bytearray(SIZE), access), memory
        if request.param == "dma-buf":
            return connection.register_dmabuf(dmabuf[0], SIZE, access=access), gpu.memory
        return connection.register(gpu.array(SIZE), access), gpu.memory

    return register


@on("mlx5-ib")
@pytest.mark.parametrize("proof", ["flush", "wait", "notify", "message", "close"])
def test_the_bytes_of_a_write_are_there_when_it_is_known_to_be_done(target, adapter, proof):
    client, server = adapter.connections()
    region, memory = target(server, "w")
    ends = client.register(pattern(SIZE)), server.export(region)
    if proof == "wait":
        client.start_write(*ends).wait(adapter.patience)
    elif proof == "notify":
        client.start_write(*ends, notify=b"done")
        server.recv(adapter.patience)
    elif proof == "message":
        client.write(*ends)
        client.send(b"done")
        server.recv(adapter.patience)
    else:
        client.write(*ends)
        getattr(client, proof)()
    assert same(memory[:SIZE], pattern(SIZE))


@on("mlx5-ib")
def test_a_flush_under_asyncio_follows_the_bytes_too(target, adapter):
    async def main():
        client, server = await awaited_pair(adapter)
        region, memory = target(server, "w")
        await client.write(client.register(pattern(SIZE)), server.export(region))
        await client.flush()
        assert same(memory[:SIZE], pattern(SIZE))
        await asyncio.gather(client.close(), server.close())

    asyncio.run(main())


@on("mlx5-ib")
def test_a_flush_in_raw_framing_follows_the_bytes_too(host, adapter):
    host.library.settings.delays_writes = True
    client, server = adapter.connections(framing="raw")
    remote = server.export(server.register(memory := bytearray(SIZE), "w"))
    client.write(client.register(pattern(SIZE)), remote)
    client.flush()
    assert same(memory, pattern(SIZE))


@on("mlx5-ib")
def test_nothing_of_a_cancelled_write_lands_later(target, host, adapter):
    client, server = adapter.connections()
    region, memory = target(server, "w")
    spans = [(at, at, 1) for at in range(0, SIZE, 2)]
    transfer = client.start_write(client.register(b"x" * SIZE), server.export(region), spans)
    assert adapter.eventually(lambda: host.library.counters.writes)
    transfer.cancel(adapter.patience)
    seen = memory[:SIZE]
    region.close()  # That lands whatever is still on its way.
    assert same(memory[:SIZE], seen)


@on("mlx5-ib", "irdma")
def test_writes_to_the_same_bytes_land_in_order(target, host, adapter):
    client, server = adapter.connections()
    region, memory = target(server, "w")
    remote, source = server.export(region), client.register(b"oldnew")
    with host.library.paused():
        client.start_write(source[:3], remote[:3])
        client.start_write(source[3:], remote[1:4])
    client.flush()
    assert memory[:4] == b"onew"


@on("mlx5-ib", "irdma")
def test_reads_into_the_same_bytes_land_in_order(host, adapter):
    host.library.settings.delays_writes = True
    client, server = adapter.connections()
    remote = server.export(server.register(b"oldnew", "r"))
    local = client.register(memory := bytearray(4), "w")
    with host.library.paused():
        client.start_read(local[:3], remote[:3])
        last = client.start_read(local[1:], remote[3:])
    last.wait(adapter.patience)
    assert memory == b"onew"


@on("mlx5-ib", "cxgb4")
def test_large_messages_pass_through_relaxed_pools_whole(host, adapter):
    host.library.settings.delays_writes = True
    client, server = adapter.connections()
    messages = [pattern(3 << 20, seed) for seed in range(3)]
    sending = adapter.start(lambda: [client.send(message) for message in messages])
    assert all(same(server.recv(adapter.patience), message) for message in messages)
    sending.result()


@on("mlx5-ib", "irdma")
@pytest.mark.parametrize("kind", ["host", "gpu"])
def test_the_key_of_a_slice_reaches_only_that_slice(gpu, adapter, kind):
    client, server = adapter.connections()
    memory = bytearray(SIZE) if kind == "host" else gpu.memory
    region = server.register(memory if kind == "host" else gpu.array(SIZE), "w")
    remote, source = server.export(region[5000:5004]), client.register(b"abcde")
    client.write(source[:4], remote)
    client.flush()
    with pytest.raises(rdma.RdmaError):
        client.write(source, rdma.RemoteRegion(remote.address, remote.rkey, 5))
        client.flush()
    assert memory[4999:5005] == b"\0abcd\0"
