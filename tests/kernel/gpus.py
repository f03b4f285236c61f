"""Device memory for tests: a file that stands for a dma-buf, and the stand-in's GPU."""

import ctypes
import gc
import mmap
import os

import pytest

SIZE = 1 << 20


@pytest.fixture
def dmabuf(tmp_path):
    """A descriptor, and the bytes behind it."""
    fd = os.open(tmp_path / "device memory", os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, SIZE)
    with mmap.mmap(fd, SIZE) as memory:
        yield fd, memory
    os.close(fd)


class GpuArray:
    def __init__(self, address, shape, typestr="|u1", strides=None, readonly=False):
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address, readonly),
            "shape": shape,
            "typestr": typestr,
            "strides": strides,
        }


class Gpu:
    """One allocation. `memory` is its bytes, and `[name]` is gpu.c's variable `gpu_name`."""

    def __init__(self, file, dmabuf):
        self._library = ctypes.CDLL(file)
        self._library.gpu_allocate.restype = ctypes.c_uint64
        self.memory = dmabuf[1]
        self.address = self._library.gpu_allocate(dmabuf[0], ctypes.c_size_t(SIZE))

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self._library, f"gpu_{name}").value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self._library, f"gpu_{name}").value = value

    def array(self, length, offset=0):
        return GpuArray(self.address + offset, (length,))

    def copy(self, data, offset=0):
        """As cuMemcpyHtoD."""
        pointer = ctypes.c_uint64(self.address + offset)
        self._library.gpu_copy(pointer, data, ctypes.c_size_t(len(data)))


@pytest.fixture
def gpu(standin, dmabuf, monkeypatch):
    """Name it before `adapter`, so that the regions are closed when it looks for leaks."""
    monkeypatch.setenv("RDMACM_LIBCUDA", str(standin.gpu_file))
    made = Gpu(standin.gpu_file, dmabuf)
    yield made
    for setting in "export_error", "has_peermem", "is_managed", "writes_ordering", "pci_bus":
        made[setting] = 0
    if made["retained_contexts"]:
        gc.collect()
    assert (made["retained_contexts"], made["own_allocations"]) == (0, 0)
