"""Buffers as people have them: arrays and tensors, through a real connection."""

import asyncio
import ctypes
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.verbs import as_bytes


@pytest.fixture
def pair():
    with rdma.listen("iwarp://127.0.0.1:0") as listener, ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(listener.accept, 30)
        with rdma.connect(listener.addresses[0]) as client, accepted.result() as server:
            yield client, server


@pytest.mark.parametrize(
    "dtype",
    [
        "datetime64[ns]",
        "timedelta64[s]",
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        [("when", "datetime64[s]"), ("x", "u1")],
        [("Open", "f4"), ("O", "f4")],
        ">u2",
        "U3",
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(), (0,), (3, 4)], ids=str)
def test_any_plain_dtype_is_sent_filled_and_registered_as_its_bytes(pair, dtype, shape):
    client, server = pair
    sent = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    filled, read = np.zeros_like(sent), np.zeros_like(sent)
    client.send(sent)
    assert server.recv_into(filled, timeout=30) == sent.nbytes
    if sent.size:
        with client.register(sent, access="r") as source, server.register(read) as sink:
            server.read(sink, client.export(source), timeout=30)
    assert filled.tobytes() == read.tobytes() == sent.tobytes()


def test_an_array_with_no_format_is_checked_like_any_other():
    times = np.arange(6).reshape(2, 3).astype("datetime64[s]")
    assert as_bytes(times.T) == times.tobytes()
    with pytest.raises(rdma.InvalidArgument, match="strided"):
        as_bytes(times[:, ::2])
    times.flags.writeable = False
    with pytest.raises(rdma.InvalidArgument, match="read-only"):
        as_bytes(times, writable=True)


OBJECTS = {
    "array": lambda: np.array([1, "a"], object),
    "view": lambda: memoryview(np.array([1, "a"], object)),
    "field": lambda: np.zeros(2, [("x", "f8"), ("y", object)]),
    "field beside a date": lambda: np.zeros(2, [("x", "datetime64[s]"), ("y", object)]),
    "strings": lambda: np.array(["a" * 40], np.dtypes.StringDType()),
    "ctypes": lambda: (ctypes.py_object * 2)(1, 2),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_python_objects_are_refused_and_the_message_stays(pair, kind):
    client, server = pair
    client.send(b"\xff" * 16)
    for call in (server.send, server.recv_into, server.register):
        with pytest.raises(rdma.InvalidArgument, match="Python objects"):
            call(OBJECTS[kind]())
    assert server.recv(timeout=30) == b"\xff" * 16


BAD_IN_A_LIST = [
    ("send", np.ones(8)[::2], "strided"),
    ("send", np.array([1], object), "Python objects"),
    ("send", "text", "str"),
    ("recv_into", b"fixed", "read-only"),
    ("recv_into", np.array([1], object), "Python objects"),
]


@pytest.mark.parametrize("rails", [1, 2])
@pytest.mark.parametrize("api", ["blocking", "asyncio"])
def test_an_error_says_which_buffer_of_a_list_and_moves_nothing(api, rails):
    async def call(method, *arguments, **keywords):
        if api == "asyncio":
            return await method(*arguments, **keywords)
        return await asyncio.to_thread(method, *arguments, **keywords)

    async def main():
        module, times = aio if api == "asyncio" else rdma, np.arange(2).astype("datetime64[s]")
        listener = await call(module.listen, "iwarp://127.0.0.1:0", rails=rails)
        connecting = call(module.connect, listener.addresses[0], rails=rails)
        client, server = await asyncio.gather(connecting, call(listener.accept, 30))
        listener.close()
        await call(client.send, [b"", times])
        for name, bad, cause in BAD_IN_A_LIST:
            with pytest.raises((TypeError, rdma.InvalidArgument), match=f"buffer 2 .*{cause}"):
                await call(getattr(server, name), [bytearray(8), bytearray(8), bad])
        await call(server.recv_into, [filled := np.zeros_like(times)], timeout=30)
        await call(server.send, b"first")
        assert (filled == times).all() and await call(client.recv, 30) == b"first"
        await asyncio.gather(call(client.close), call(server.close))

    asyncio.run(main())


def test_fortran_order_goes_in_memory_order_with_one_warning():
    program = """
import asyncio, numpy as np
from rdmacm_core import aio

async def main():
    async with aio.listen("iwarp://127.0.0.1:0") as listener:
        ends = await asyncio.gather(aio.connect(listener.addresses[0]), listener.accept())
        async with ends[0], ends[1]:
            a = np.arange(6, dtype="u1").reshape(2, 3)
            for array in (a.T, memoryview(a.T), [a.T]):
                await ends[0].send(array)
                assert await ends[1].recv() == a.tobytes()

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("Fortran order")) == (0, 1), done.stderr


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.torch
def test_a_parameter_needs_no_detach(pair, torch):
    client, server = pair
    sent, filled = (torch.nn.Linear(4, 4, dtype=torch.bfloat16).weight for _ in range(2))
    client.send(sent)
    server.recv_into(filled, timeout=30)
    assert torch.equal(sent, filled) and filled.requires_grad


@pytest.mark.torch
def test_a_registered_tensor_cannot_grow_until_its_last_region_closes(pair, torch):
    tensor = torch.ones(1000)
    first, second = pair[0].register(tensor[:10]), pair[0].register(tensor)
    for region in (first, second):
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.view(-1).resize_(1 << 20)
        region.close()
    assert tensor.resize_(1 << 20)[:1000].sum() == 1000


@pytest.mark.torch
def test_a_tensor_that_was_sent_is_as_it_was(pair, torch):
    tensor = torch.ones(100)
    pair[0].send(tensor)
    assert tensor.resize_(1000)[:100].sum() == 100


@pytest.mark.torch
@pytest.mark.parametrize("from_numpy", [False, True])
def test_a_registered_tensor_that_moves_leaves_its_old_memory_alive(pair, torch, from_numpy):
    client, server = pair
    size = 40 << 20  # Past malloc's largest threshold, so that freeing it would unmap it.
    tensor = torch.from_numpy(np.ones(size, "u1")) if from_numpy else torch.ones(size).byte()
    with server.register(tensor, access="rw") as region:
        tensor.share_memory_()
        gc.collect()
        remote, back = server.export(region)[:4], bytearray(4)
        client.write(client.register(b"abcd"), remote, timeout=30)
        client.read(client.register(back), remote, timeout=30)
    assert back == b"abcd" and tensor.is_shared() and tensor[:4].tolist() == [1] * 4


@pytest.mark.torch
def test_a_shared_tensor_stays_shared_and_in_place(pair, torch):
    tensor = torch.ones(1000).share_memory_()
    address = tensor.data_ptr()
    with pair[0].register(tensor):
        assert tensor.is_shared() and tensor.share_memory_().data_ptr() == address
