"""Our calls of NVIDIA's real driver, with torch's CUDA tensors (`make test-gpu`).

They need a GPU and no adapter, so they stop where the adapter would be given the memory.
"""

import ctypes
import gc
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest

from rdmacm_core import InvalidArgument, RdmaOSError
from rdmacm_core.verbs.device_memory import GpuMemory, export_from_gpu

pytestmark = pytest.mark.gpu
SYNC_MEMOPS, IS_GLOBAL = 6, 1
FLUSH_WRITES_OPTIONS, WRITES_ORDERING, DMA_BUF_SUPPORTED = 117, 118, 124


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.delenv("RDMACM_LIBCUDA", raising=False)
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        pytest.skip(f"this host has no driver for an NVIDIA GPU: {error}")


@pytest.fixture(autouse=True)
def torch(cuda):
    torch = pytest.importorskip("torch", reason="needs a CUDA build of torch")
    if not torch.cuda.is_available():
        pytest.skip(f"torch {torch.__version__} finds no GPU")
    torch.zeros(1, device="cuda")  # Makes the context current.
    return torch


def number(function, *arguments):
    value = c_int()
    assert function(byref(value), *arguments) == 0
    return value.value


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float4_e2m1fn_x2", "int64"])
def test_a_tensor_of_any_dtype_is_its_bytes(torch, dtype):
    tensor = torch.empty(7, 33, dtype=getattr(torch, dtype), device="cuda")[2:]
    memory = export_from_gpu(tensor, writable=True)
    assert (memory.address, len(memory)) == (tensor.data_ptr(), tensor.nbytes)


def test_synchronous_copies_are_made_to_complete(torch, cuda):
    tensor = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    export_from_gpu(tensor[5000:], writable=False)
    assert number(cuda.cuPointerGetAttribute, SYNC_MEMOPS, c_uint64(tensor.data_ptr())) == 1


def test_the_middle_of_an_allocation_becomes_a_dmabuf_on_a_thread_with_no_context(torch, cuda):
    if not number(cuda.cuDeviceGetAttribute, DMA_BUF_SUPPORTED, 0):
        pytest.skip("this GPU, driver or kernel has no dma-buf")
    tensor = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")[100_001:300_000]

    def export():
        with export_from_gpu(tensor, writable=True).dmabuf() as (fd, offset):
            return offset, os.lseek(fd, 0, os.SEEK_END)

    with ThreadPoolExecutor(1) as pool:
        offset, size = pool.submit(export).result()
    assert offset == tensor.data_ptr() % mmap.PAGESIZE
    assert offset + tensor.nbytes <= size < offset + tensor.nbytes + mmap.PAGESIZE


def test_a_driver_without_dmabuf_raises_what_leads_to_peermem(torch, cuda):
    if number(cuda.cuDeviceGetAttribute, DMA_BUF_SUPPORTED, 0):
        pytest.skip("this host has dma-buf")
    memory = export_from_gpu(torch.empty(4096, device="cuda"), writable=True)
    with pytest.raises(RdmaOSError), memory.dmabuf():
        pass


def test_the_allocator_does_not_get_held_memory_back(torch):
    weight = torch.nn.Parameter(torch.empty(1 << 20, device="cuda"))
    memory = export_from_gpu(weight, writable=True)
    with pytest.raises(RuntimeError, match="not resizable"):
        weight.untyped_storage().resize_(0)
    weight.data = torch.empty(1, device="cuda")
    gc.collect()
    others = [torch.empty(1 << 20, device="cuda") for _ in range(8)]
    assert memory.address not in [other.data_ptr() for other in others]
    before = torch.cuda.memory_allocated()
    memory.close()
    gc.collect()
    assert before - torch.cuda.memory_allocated() >= 4 << 20


def test_a_tensor_is_as_it_was_afterwards(torch):
    tensor = torch.ones(1000, device="cuda")
    export_from_gpu(tensor, writable=True).close()
    assert tensor.resize_(1 << 20)[:1000].sum().item() == 1000


def test_the_pci_address_is_the_gpus(torch):
    memory = export_from_gpu(torch.ones(8, device="cuda"), writable=True)
    gpu = torch.cuda.get_device_properties(0)
    expected = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    assert memory.gpu.pci_address == expected


def test_managed_memory_is_refused(cuda):
    pointer = c_uint64()
    assert cuda.cuMemAllocManaged(byref(pointer), c_size_t(4096), IS_GLOBAL) == 0
    with pytest.raises(InvalidArgument, match="managed memory"):
        GpuMemory(pointer.value, 4096)
    cuda.cuMemFree_v2(pointer)


def test_a_witness_is_a_zero_on_the_gpu(torch, cuda):
    witness = export_from_gpu(torch.ones(8, device="cuda"), writable=True).witness()
    byte = ctypes.c_uint8(1)
    assert cuda.cuMemcpyDtoH_v2(byref(byte), c_uint64(witness.address), c_size_t(1)) == 0
    assert byte.value == 0


def test_a_gpu_that_needs_a_flush_takes_one_from_any_thread(torch, cuda):
    memory = export_from_gpu(torch.ones(8, device="cuda"), writable=True)
    ordered = number(cuda.cuDeviceGetAttribute, WRITES_ORDERING, 0) >= 100
    if ordered or not number(cuda.cuDeviceGetAttribute, FLUSH_WRITES_OPTIONS, 0) & 1:
        assert memory.gpu.flush_calls is None
        return
    context, *functions = memory.gpu.flush_calls
    push, flush, pop = map(ctypes.CFUNCTYPE(c_int), functions)

    def as_a_completion_does():
        return push(c_void_p(context)), flush(0, 100), pop(byref(c_void_p()))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(as_a_completion_does).result() == (0, 0, 0)
