"""CUDA memory as programs have it, on the stand-in's driver. No GPU has run this."""

import errno
import gc
import os
import weakref

import pytest

from rdmacm_core import Domain, InvalidArgument
from rdmacm_core.testing.side import READ_WRITE, pattern, rdma, same
from rdmacm_core.verbs import Access, Opcode
from rdmacm_core.verbs.cuda import latest_gpu_address
from rdmacm_core.verbs.device_memory import export_from_gpu
from tests.kernel.fakes import on

NOT_SUPPORTED, ORDERED_FOR_OWNER = 801, 100


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@on("mlx5-roce")
@pytest.mark.parametrize("lack", [None, "the driver's dma-buf", "the kernel's dma-buf"])
def test_an_array_from_the_middle_of_an_allocation_is_reached(gpu, host, adapter, lack):
    client, server = adapter.connections()
    gpu["has_peermem"] = bool(lack)
    if lack == "the driver's dma-buf":
        gpu["export_error"] = NOT_SUPPORTED
    elif lack:
        host.library.fail("ibv_reg_dmabuf_mr", errno.EPROTONOSUPPORT)
    start = 3 * 4096 - 512
    region = server.register(gpu.array(5000, start), "w")
    client.write(client.register(pattern(5000)), server.export(region))
    client.flush()
    assert same(gpu.memory[start - 1 : start + 5001], b"\0" + pattern(5000) + b"\0")


@on("mlx5-roce")
def test_the_dmabuf_has_all_the_pages_that_an_array_touches(gpu, adapter):
    adapter.bound().id.pd.register(gpu.array(5000, 3 * 4096 - 512))
    assert gpu["exported_bytes"] == 3 * 4096


@on("mlx5-roce")
def test_a_synchronous_copy_is_in_place_for_a_peer_that_reads_next(gpu, adapter):
    client, server = adapter.connections()
    remote = server.export(server.register(gpu.array(5, 8192), "r"))
    gpu.copy(b"fresh", 8192)
    client.read(client.register(landing := bytearray(5)), remote)
    assert landing == b"fresh"


@on("mlx5-roce")
@pytest.mark.parametrize("owner", ["connection", "domain"])
def test_regions_do_not_each_keep_a_descriptor(gpu, dmabuf, adapter, owner):
    domain = adapter.own(Domain())
    _, server = adapter.connect_to(adapter.listen(domain=domain))
    registrar, before = domain if owner == "domain" else server, descriptors()
    for number in range(50):
        server.export(registrar.register(gpu.array(100, 512 * number), "r"))
        server.export(registrar.register_dmabuf(dmabuf[0], 100, offset=number, access="r"))
    assert descriptors() <= before + 3


@on("mlx5-ib", "irdma")
def test_a_completion_follows_what_was_written_to_the_gpu(gpu, host, adapter):
    host.library.settings.delays_writes = True
    client, server = adapter.pair()
    region = server.pd.register(gpu.array(8), READ_WRITE)
    client.qp.post_send(rdma(Opcode.WRITE, [client.region(b"sent")[:]], region, signaled=False))
    client.deliver(server)
    assert gpu.memory[:4] == b"sent"
    server.qp.post_send(rdma(Opcode.READ, [region[4:]], client.region(b"read", READ_WRITE)))
    server.successes()
    assert gpu.memory[:8] == b"sentread"


@on("mlx5-ib")
@pytest.mark.parametrize("case", ["only read", "closed", "Hopper"])
def test_no_flush_is_paid_for_where_none_is_needed(gpu, host, adapter, case):
    client, server = adapter.pair()
    gpu["writes_ordering"] = ORDERED_FOR_OWNER if case == "Hopper" else 0
    access = Access.REMOTE_READ if case == "only read" else READ_WRITE
    region = server.pd.register(gpu.array(8), access)
    if case == "closed":
        region.close()
    with host.library.counting() as grown:
        client.deliver(server)
    assert grown.device_flushes == 0


@on("mlx5-ib")
def test_a_witness_lands_earlier_writes_and_shows_nothing(gpu, host, adapter):
    host.library.settings.delays_writes, gpu["writes_ordering"] = True, ORDERED_FOR_OWNER
    client, server = adapter.pair()
    memory = export_from_gpu(gpu.array(100), writable=True)
    part = server.pd.register_memory(memory[10:16], Access.LOCAL_WRITE | Access.REMOTE_WRITE)
    witness = server.pd.register_memory(memory.witness(), Access.REMOTE_READ)
    client.qp.post_send(
        rdma(Opcode.WRITE, [client.region(b"secret")[:]], part),
        rdma(Opcode.READ, [(landing := client.region(b"?"))[:]], witness),
    )
    client.successes(2)
    assert (gpu.memory[9:17], landing.view) == (b"\0secret\0", b"\0")


def test_the_gpu_in_use_is_known_by_its_pci_address(gpu):
    gpu["pci_bus"] = 0x3B
    assert latest_gpu_address() is None
    with Domain() as domain:
        domain.register(gpu.array(8))
        assert latest_gpu_address() == "0000:3b:00.0"
    assert latest_gpu_address() is None


@pytest.fixture
def on_gpu(gpu):
    """Makes a real torch tensor say that it lies on the stand-in's GPU."""
    import torch

    class Cuda(torch.Tensor):
        is_cuda = True

        def data_ptr(self):
            return gpu.address

    return lambda tensor: torch.Tensor._make_subclass(Cuda, tensor, tensor.requires_grad)


@pytest.mark.torch
@on("mlx5-roce")
def test_tensors_of_every_dtype_are_registered_as_their_bytes(on_gpu, adapter):
    import torch

    client, _ = adapter.connections()
    for name in "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2", "complex64":
        tensor = torch.empty(4, 6, dtype=getattr(torch, name))
        assert len(client.register(on_gpu(tensor))) == tensor.nbytes
    assert len(client.register(on_gpu(torch.ones(3, requires_grad=True)))) == 12
    for unfit, why in (tensor.T, "Fortran"), (tensor[:, ::2], "strided"), (tensor.conj(), "conj"):
        with pytest.raises(InvalidArgument, match=why):
            client.register(on_gpu(unfit))


@pytest.mark.torch
@on("mlx5-roce")
def test_a_region_keeps_a_tensors_storage_allocated_and_unresizable(on_gpu, adapter):
    import torch

    client, _ = adapter.connections()
    weight = on_gpu(torch.empty(4096))
    storage = weakref.ref(weight.untyped_storage())
    with client.register(weight, "w"):
        with pytest.raises(RuntimeError, match="not resizable"):
            weight.untyped_storage().resize_(0)
        weight.data = torch.empty(4096)
        gc.collect()
        assert storage() is not None
    gc.collect()
    assert storage() is None
