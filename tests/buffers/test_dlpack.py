import gc
import weakref

import numpy as np
import pytest

from rdmacm_core import InvalidArgument
from rdmacm_core.verbs.buffers import as_bytes


class Tensor:
    """Offers DLPack alone, as a torch tensor does."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OldTensor:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("wrap", [Tensor, OldTensor])
@pytest.mark.parametrize("dtype", ["u1", "f2", "i8", "c16", "?"])
def test_the_view_is_the_tensors_own_memory(wrap, dtype):
    array = np.arange(24).reshape(4, 1, 6).astype(dtype)
    view = as_bytes(wrap(array[1:]), writable=True)
    assert (view.format, bytes(view)) == ("B", array[1:].tobytes())
    view[:] = bytes(len(view))
    assert array[0].any() and not array[1:].any()


@pytest.mark.parametrize("array", [np.zeros((0, 3)), np.array(7.0)])
def test_empty_and_scalar_tensors(array):
    assert bytes(as_bytes(Tensor(array))) == array.tobytes()


@pytest.mark.parametrize("wrap", [Tensor, OldTensor])
def test_the_tensor_lives_as_long_as_any_slice_of_the_view(wrap):
    array = np.ones(1000)
    alive = weakref.ref(array)
    part = as_bytes(wrap(array))[8:16]
    del array
    gc.collect()
    assert alive() is not None
    del part
    assert alive() is None


def test_a_read_only_tensor_is_never_written():
    tensor = Tensor(np.frombuffer(b"abcd", "u1"))
    assert as_bytes(tensor) == b"abcd"
    with pytest.raises(InvalidArgument, match="read-only"):
        as_bytes(tensor, writable=True)


@pytest.mark.parametrize("array", [np.ones(8)[::2], np.ones(8)[::-1], np.ones((4, 3))[::2].T])
def test_a_strided_tensor_is_refused(array):
    with pytest.raises(InvalidArgument, match="strided"):
        as_bytes(Tensor(array))


def test_a_gpu_tensor_is_refused():
    tensor = Tensor(np.ones(1))
    tensor.__dlpack_device__ = lambda: (2, 0)
    with pytest.raises(InvalidArgument, match="not in CPU memory"):
        as_bytes(tensor)
