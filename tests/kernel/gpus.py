"""Device memory for tests: a file that stands for a dma-buf, and the stand-in's GPU."""

import ctypes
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
    def __init__(self, file, dmabuf):
        self._library = ctypes.CDLL(file)
        self._library.gpu_allocate.restype = ctypes.c_uint64
        self.memory = dmabuf[1]
        self.address = self._library.gpu_allocate(dmabuf[0], ctypes.c_size_t(SIZE))
        self.export_error = ctypes.c_int.in_dll(self._library, "gpu_export_error")
        self.contexts = ctypes.c_int.in_dll(self._library, "gpu_retained_contexts")


@pytest.fixture
def gpu(standin, dmabuf, monkeypatch):
    monkeypatch.setenv("RDMACM_LIBCUDA", str(standin.gpu_file))
    made = Gpu(standin.gpu_file, dmabuf)
    yield made
    made.export_error.value = 0
    assert made.contexts.value == 0
