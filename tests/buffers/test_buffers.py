"""Buffers as people have them: arrays and tensors, through a real connection."""

import asyncio
import ctypes
import gc
import weakref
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
    with pytest.raises(rdma.InvalidArgument, match="Fortran order"):
        as_bytes(times.T)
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


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDlpack])
def test_fortran_order_is_refused_wherever_a_buffer_is_taken(pair, wrap):
    client, server = pair
    array = np.arange(6, dtype="u1").reshape(2, 3)
    client.send(array)
    for call in (
        server.send,
        lambda buffer: server.send([b"head", buffer]),
        server.recv_into,
        server.register,
        rdma.Domain().register,
        rdma.RemoteRegion.from_bytes,
        lambda buffer: rdma.connect("iwarp://127.0.0.1:1", private_data=buffer),
    ):
        with pytest.raises(rdma.InvalidArgument, match=r"Fortran order.*ascontiguousarray"):
            call(wrap(array.T))
    assert server.recv(timeout=30) == array.tobytes()
    server.send(wrap(array[:1].T))  # A single column is in both orders.
    assert client.recv(timeout=30) == array[0].tobytes()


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
        remote, back = server.export(region)[:4], bytearray(4)
        tensor.share_memory_()
        gc.collect()
        client.write(client.register(b"abcd"), remote, timeout=30)
        client.read(client.register(back), remote, timeout=30)
    assert back == b"abcd" and tensor.is_shared() and tensor[:4].tolist() == [1] * 4


def may_grow(tensor):
    try:
        tensor.untyped_storage().resize_(1 << 20)
    except RuntimeError as error:
        assert "not resizable" in str(error)
        return False
    return True


@pytest.mark.torch
def test_a_numpy_view_from_while_it_was_registered_never_dangles(pair, torch):
    tensor = torch.ones(1000)
    with pair[0].register(tensor):
        array = tensor.numpy()
    assert not may_grow(tensor)
    pair[0].send(tensor)
    assert not may_grow(tensor)
    assert array.ctypes.data == tensor.data_ptr() and array.sum() == 1000


@pytest.mark.torch
def test_a_numpy_view_from_during_a_call_never_dangles(torch):
    tensor = torch.ones(1000)
    with as_bytes(tensor):
        array = tensor.numpy()
    assert not may_grow(tensor) and array.sum() == 1000


@pytest.mark.torch
def test_views_that_are_known_or_were_there_do_not_keep_a_tensor_from_growing(pair, torch):
    parameter, whole = torch.nn.Parameter(torch.ones(1000)), torch.ones(1000)
    pair[0].register(parameter).close()
    chunks = whole.chunk(4)
    pair[0].send(chunks[1])
    assert may_grow(parameter) and may_grow(whole)


@pytest.mark.torch
@pytest.mark.parametrize("shared", [False, True])
def test_a_tensor_whose_data_is_replaced_leaves_its_old_memory_alive(pair, torch, shared):
    tensor = torch.ones(1000).share_memory_() if shared else torch.ones(1000)
    storage = weakref.ref(tensor.untyped_storage())
    with pair[0].register(tensor, "w"):
        tensor.data = torch.zeros(1000)
        gc.collect()
        assert storage() is not None
    gc.collect()
    assert storage() is None


@pytest.mark.torch
@pytest.mark.parametrize("move", ["share_memory_", "set_"])
@pytest.mark.parametrize("part", [lambda it: it, lambda it: it[10:]], ids=["whole", "view"])
def test_no_request_can_be_made_from_the_region_of_a_tensor_that_has_moved(torch, move, part):
    tensor = torch.ones(100)
    with rdma.CmId(transports="iwarp", backend="soft") as cm_id:
        cm_id.bind_addr("127.0.0.1:0")
        region = cm_id.pd.register(registered := part(tensor))
        assert region[:].length == registered.nbytes
        getattr(registered if move == "set_" else tensor, move)()
        with pytest.raises(rdma.InvalidState, match="has moved"):
            region[:]


@pytest.mark.torch
def test_a_shared_tensor_stays_shared_and_in_place(pair, torch):
    tensor = torch.ones(1000).share_memory_()
    address = tensor.data_ptr()
    with pair[0].register(tensor):
        assert tensor.is_shared() and tensor.share_memory_().data_ptr() == address
