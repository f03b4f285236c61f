"""dma-buf and CUDA memory, on the stand-in and a stand-in driver. No GPU has run this."""

import gc
import os
import subprocess
import sys
import weakref

import pytest

from rdmacm_core import CmId, Domain, InvalidArgument, RdmaOSError, Unsupported
from rdmacm_core.testing import connected_pair
from rdmacm_core.testing.processes import holdings
from rdmacm_core.testing.side import READ_WRITE, pattern, rdma, same
from rdmacm_core.verbs import Opcode
from tests.kernel.fakes import on
from tests.kernel.gpus import GpuArray


@on("mlx5-ib", "irdma", "bnxt_re", "mana")
@pytest.mark.parametrize("address", [None, 0x7000_0000_0064])
def test_part_of_a_dmabuf_is_read_written_and_sent_from(adapter, dmabuf, address):
    fd, memory = dmabuf
    client, server = adapter.pair()
    region = server.pd.register_dmabuf(fd, 5000, offset=4196, address=address, access=READ_WRITE)
    assert (region.address, len(region), len(region.view)) == (address or 4196, 5000, 0)
    source, landing = client.region(pattern(5000)), client.region(5000)
    client.qp.post_send(
        rdma(Opcode.WRITE, [source[:]], region), rdma(Opcode.READ, [landing[:]], region)
    )
    client.successes(2)
    assert same(memory[4195:9197], b"\0" + pattern(5000) + b"\0")
    assert same(landing.view, pattern(5000))
    server.qp.post_send(rdma(Opcode.READ, [region[:3]], client.region(b"abc", READ_WRITE)))
    server.successes()
    assert memory[4196:4199] == b"abc"


@on("mlx5-ib")
@pytest.mark.parametrize(
    "numbers",
    [{"length": 0}, {"offset": -1}, {"address": 1}, {"address": 1 << 64}, {"fd": -1}, {"fd": 9999}],
)
def test_numbers_that_cannot_be_right_are_refused(adapter, dmabuf, numbers):
    with pytest.raises(InvalidArgument):
        adapter.bound().id.pd.register_dmabuf(**{"fd": dmabuf[0], "length": 8} | numbers)


@on("cxgb4", "erdma")
def test_an_adapter_without_dmabuf_says_so(adapter, dmabuf):
    with pytest.raises(Unsupported, match="device_memory"):
        adapter.bound().id.pd.register_dmabuf(dmabuf[0], 8)


@pytest.mark.parametrize("transport", ["iwarp", "ib"])
def test_a_soft_backend_has_no_device_memory(transport, dmabuf):
    with CmId(transports=transport, backend="soft") as cm_id:
        cm_id.bind_addr("127.0.0.1:0")
        with pytest.raises(Unsupported, match="device_memory"):
            cm_id.pd.register_dmabuf(dmabuf[0], 8)
        with pytest.raises(Unsupported, match="device_memory"):
            cm_id.pd.register(GpuArray(4096, (8,)))


@on("mlx5-roce")
def test_a_cuda_array_is_registered_under_its_own_address_and_kept_alive(gpu, adapter):
    client, server = adapter.pair()
    array = GpuArray(gpu.address + 512, (50, 100), "<f4", strides=(400, 4))
    alive, before = weakref.ref(array), holdings()
    region = server.pd.register(array, READ_WRITE)
    del array
    assert (region.address, len(region)) == (gpu.address + 512, 20000)
    assert not [held for held in holdings() - before if "device memory" in held]
    client.qp.post_send(rdma(Opcode.WRITE, [client.region(pattern(20000))[:]], region))
    client.successes()
    assert same(gpu.memory[512:20512], pattern(20000))
    assert alive()
    region.close()
    gc.collect()
    assert not alive()


@on("mlx5-roce")
def test_a_cuda_array_that_cannot_be_registered_says_why(gpu, adapter, monkeypatch):
    pd = adapter.bound().id.pd
    for array, why in (
        (GpuArray(gpu.address, (4, 4), strides=(1, 4)), "Fortran order"),
        (GpuArray(gpu.address, (4,), strides=(2,)), "strided"),
        (GpuArray(4096, (4,)), "does not know this memory"),
        (GpuArray(gpu.address, (0,)), "empty"),
        (GpuArray(gpu.address, (4,), readonly=True), "read-only"),
    ):
        with pytest.raises(InvalidArgument, match=why):
            pd.register(array)
    gpu["export_error"] = 1
    with pytest.raises(
        RdmaOSError, match=r"5\.12.*ForAddressRange gave CUDA_ERROR.*nvidia-peermem"
    ):
        pd.register(gpu.array(4))
    gpu["is_managed"] = True
    with pytest.raises(InvalidArgument, match="managed memory"):
        pd.register(gpu.array(4))
    monkeypatch.setenv("RDMACM_LIBCUDA", "libnot-there.so.1")
    with pytest.raises(Unsupported, match="libnot-there"):
        pd.register(GpuArray(gpu.address, (4,)))


def test_the_driver_is_not_loaded_for_host_memory(standin):
    program = """if True:
        import rdmacm_core as rdma
        with rdma.CmId(transports="iwarp", backend="soft") as cm_id:
            cm_id.bind_addr("127.0.0.1:0")
            cm_id.pd.register(bytearray(8))
        assert "standin-gpu" not in open("/proc/self/maps").read()
    """
    env = os.environ | {"RDMACM_LIBCUDA": str(standin.gpu_file)}
    subprocess.run([sys.executable, "-c", program], env=env, check=True)


@on("mlx5-ib", "irdma")
@pytest.mark.parametrize("rails", [1, 2])
@pytest.mark.parametrize("owner", ["connection", "domain"])
def test_a_connection_transfers_from_and_to_a_dmabuf(adapter, dmabuf, owner, rails):
    fd, memory = dmabuf
    domain = adapter.own(Domain())
    client, server = adapter.connect_to(adapter.listen(domain=domain, rails=rails), rails=rails)
    before, copy = holdings(), os.dup(fd)
    registrar = domain if owner == "domain" else server
    region = registrar.register_dmabuf(copy, 5000, offset=4196, access="rw")
    os.close(copy)
    client.write(client.register(pattern(4990)), server.export(region[10:]))
    client.flush()
    server.read(region[:3], client.export(client.register(b"abc", "r")))
    assert same(memory[4196:9196], b"abc" + bytes(7) + pattern(4990))
    for call in server.send, server.recv_into:
        with pytest.raises(Unsupported, match="read or write"):
            call(region, 1)
    region.close()
    assert not [held for held in holdings() - before if "device memory" in held]


@on("mlx5-roce")
def test_a_connection_registers_a_cuda_array(gpu, adapter):
    client, server = adapter.connections()
    gpu.memory[512:612] = pattern(100)
    region = server.register(GpuArray(gpu.address + 512, (25,), "<f4", readonly=True), "r")
    client.read(client.register(landing := bytearray(100)), server.export(region))
    assert same(landing, pattern(100))
    with pytest.raises(InvalidArgument, match="read-only"):
        server.register(GpuArray(gpu.address, (4,), readonly=True), "w")


def test_a_soft_connection_has_no_device_memory(dmabuf):
    with connected_pair() as (client, _):
        before = holdings()
        with pytest.raises(Unsupported, match="device_memory"):
            client.register_dmabuf(dmabuf[0], 8)
        with pytest.raises(Unsupported, match="device_memory"):
            client.register(GpuArray(4096, (8,)))
        assert not [held for held in holdings() - before if "device memory" in held]
