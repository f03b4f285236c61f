"""What the ranks do. Each job takes its rank and the group's size, and asserts as it goes."""

import functools
import json
import os
import signal
import struct
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP loads it, which is slow, so it is done once before the ranks fork.
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import rdmacm_core

INTEGERS = torch.uint8, torch.int8, torch.int32, torch.int64
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = torch.bool, *INTEGERS, *FLOATS
LARGE = 300_007
"""Elements. In float32 that is more than a segment, and no number of ranks divides it."""


@functools.cache
def gloo():
    return dist.new_group(backend="gloo")


class Maker:
    """Tensors that differ by rank and call, with values so small that no result is rounded."""

    def __init__(self, rank, count, dtype, strided=False):
        self._random = torch.Generator().manual_seed(rank)
        self.count, self._dtype, self._strided = count, dtype, strided

    def __call__(self, count=None):
        shape = (self.count if count is None else count, 2)
        low, high = {torch.bool: (0, 2), torch.uint8: (0, 4)}.get(self._dtype, (-3, 4))
        values = torch.randint(low, high, shape, generator=self._random)
        if self._dtype.is_complex:
            values = values + 1j * values.flip(1)
        column = values.to(self._dtype)[:, 0]
        return column if self._strided else column.clone(memory_format=torch.contiguous_format)

    def many(self, number):
        return [self() for _ in range(number)]


def all_reduce(new, rank, size, **how):
    dist.all_reduce(tensor := new(), **how)
    return tensor


def all_reduce_coalesced(new, rank, size, **how):
    dist.all_reduce_coalesced(tensors := [new(), new(3)], **how)
    return tensors


def reduce(new, rank, size, **how):
    dist.reduce(tensor := new(), size - 1, **how)
    return tensor if rank == size - 1 else []


def reduce_scatter(new, rank, size, **how):
    dist.reduce_scatter(output := new(), inputs := new.many(size), **how)
    return [output, inputs]


def reduce_scatter_single(new, rank, size, **how):
    dist.reduce_scatter_single(output := new(), whole := new(new.count * size), **how)
    return [output, whole]


def broadcast(new, rank, size, **how):
    tensors = new.many(size)
    for root, tensor in enumerate(tensors):
        dist.broadcast(tensor, root, **how)
    return tensors


def all_gather(new, rank, size, **how):
    dist.all_gather(outputs := new.many(size), new(), **how)
    return outputs


def all_gather_single(new, rank, size, **how):
    dist.all_gather_single(output := new(new.count * size), new(), **how)
    return output


def all_gather_coalesced(new, rank, size, **how):
    outputs = [[new(), new(3)] for _ in range(size)]
    dist.all_gather_coalesced(outputs, [new(), new(3)], **how)
    return outputs


def gather(new, rank, size, **how):
    outputs = new.many(size)
    dist.gather(new(), outputs if rank == 1 else None, 1, **how)
    return outputs


def scatter(new, rank, size, **how):
    dist.scatter(output := new(), new.many(size) if rank == 1 else None, 1, **how)
    return output


def all_to_all(new, rank, size, **how):
    dist.all_to_all(outputs := new.many(size), new.many(size), **how)
    return outputs


def all_to_all_single(new, rank, size, **how):
    dist.all_to_all_single(output := new(new.count * size), new(new.count * size), **how)
    return output


def all_to_all_uneven(new, rank, size, **how):
    sent = [new.count * ((rank + 2 * peer) % 3) for peer in range(size)]
    received = [new.count * ((peer + 2 * rank) % 3) for peer in range(size)]
    dist.all_to_all_single(output := new(sum(received)), new(sum(sent)), received, sent, **how)
    return output


def same_as_gloo(name, rank, size, count, dtype, strided=False, **how):
    """gloo gets contiguous tensors, since it refuses or garbles some others."""
    collective = globals()[name]
    ours = collective(Maker(rank, count, dtype, strided), rank, size, **how)
    theirs = collective(Maker(rank, count, dtype), rank, size, group=gloo(), **how)
    case = f"{name} of {count} {dtype}, {strided=}, {how}"
    if dtype is torch.bool:  # gloo adds them as bytes, and leaves such values as 2.
        ours, theirs = torch.utils._pytree.tree_map(
            lambda tensor: tensor.view(torch.uint8) != 0, (ours, theirs)
        )
    exact = {} if how.get("op") == ReduceOp.AVG else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(ours, theirs, msg=lambda text: f"{case}: {text}", **exact)


def compare_shapes(rank, size, name):
    for dtype in DTYPES:
        same_as_gloo(name, rank, size, 5, dtype)
    for count in 0, 1, 16384, 16385, LARGE:
        same_as_gloo(name, rank, size, count, torch.float32)
    same_as_gloo(name, rank, size, LARGE, torch.bfloat16)
    for count in 5, 20_000:
        same_as_gloo(name, rank, size, count, torch.float32, strided=True)


def compare_operations(rank, size, name):
    for op, dtypes in {
        ReduceOp.PRODUCT: DTYPES,
        ReduceOp.MIN: DTYPES,
        ReduceOp.MAX: DTYPES,
        ReduceOp.AVG: FLOATS,
        ReduceOp.BAND: (torch.bool, *INTEGERS),
        ReduceOp.BOR: (torch.bool, *INTEGERS),
        ReduceOp.BXOR: (torch.bool, *INTEGERS),
    }.items():
        for dtype in dtypes:
            same_as_gloo(name, rank, size, 9, dtype, op=op)
        same_as_gloo(name, rank, size, 20_001, dtypes[-1], op=op)


def other_kinds_of_tensor(rank, size):
    for name in "all_reduce", "all_gather", "broadcast":
        same_as_gloo(name, rank, size, 7, torch.complex64)
    entries = [[0, rank + 1][: rank + 1]], torch.full((min(rank + 1, 2), 3), rank + 1.0)
    ours, theirs = (torch.sparse_coo_tensor(*entries, (6, 3)).clone() for _ in range(2))
    dist.all_reduce(ours)
    dist.all_reduce(theirs, group=gloo())
    assert ours.is_sparse and torch.equal(ours.to_dense(), theirs.to_dense())

    with torch.inference_mode():
        inference = torch.ones(4, 2).t()
    for tensor in inference, torch.ones(3, requires_grad=True), torch.tensor(1.0):
        dist.all_reduce(tensor, async_op=True).wait()
        assert tensor.eq(size).all()

    dist.all_reduce(scaled := torch.ones(3), ReduceOp.PREMUL_SUM(0.5))
    assert scaled.eq(size / 2).all()
    scaled.untyped_storage().resize_(0)

    whole = torch.zeros(size, LARGE)
    dist.all_gather_single(whole, whole[rank].fill_(rank))
    dist.reduce_scatter_single(whole[rank], whole)
    assert whole[rank].eq(rank * size).all()

    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * each} for each in range(size)]
    dist.group.WORLD.allreduce(short_form := torch.ones(2)).wait()
    assert short_form.eq(size).all()


def rounding(rank, size):
    tensors = [torch.randn(count, generator=torch.manual_seed(rank)) for count in (100, LARGE)]
    for tensor in tensors:
        dist.all_reduce(tensor)
    return [tensor.numpy().tobytes() for tensor in tensors]


def mistakes(rank, size):
    for message, call in {
        "BAND with torch.float32": lambda: dist.all_reduce(torch.ones(1), ReduceOp.BAND),
        "AVG with torch.int64": lambda: dist.all_reduce(torch.tensor(1), ReduceOp.AVG),
        "dense CPU": lambda: dist.all_reduce(torch.ones(1, device="meta")),
        "1 entries": lambda: dist.all_gather([torch.ones(1)], torch.ones(1)),
        "does not match": lambda: dist.all_gather([torch.ones(2)] * size, torch.ones(1)),
        "are not": lambda: dist.all_gather_single(torch.ones(1), torch.ones(1)),
        "cannot be split": lambda: dist.all_to_all_single(torch.ones(7), torch.ones(7)),
        "no rank 9": lambda: dist.broadcast(torch.ones(1), 9),
        "to itself": lambda: dist.isend(torch.ones(1), rank),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor == size


def traffic(rank, size, count):
    """The messages and bytes that this rank sends in one all-reduce."""
    sizes, send = [], rdmacm_core.Connection.send

    def counted(self, data, *arguments, **keywords):
        sizes.append(sum(map(len, data)) if isinstance(data, list) else len(data))
        send(self, data, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rdmacm_core.Connection, "send", counted)
        dist.all_reduce(tensor := torch.ones(count))
    assert tensor.eq(size).all()
    return len(sizes), sum(sizes)


def tags(rank, size):
    right, left = (rank + 1) % size, (rank - 1) % size
    counts = {7: 3, 8: LARGE, 9: 0, -1: LARGE}
    sends = [
        dist.isend(torch.full((count,), rank * 100.0 + tag + copy), right, tag=tag)
        for tag, count in counts.items()
        for copy in (0, 0.5)
    ]
    dist.barrier()
    for tag, count in reversed(counts.items()):
        for copy in 0, 0.5:
            assert dist.recv(tensor := torch.empty(count, 2)[:, 0], left, tag=tag) == left
            assert tensor.eq(left * 100 + tag + copy).all()
    for send in sends:
        send.wait()
    incoming, outgoing = torch.empty(LARGE), torch.full((LARGE,), float(rank))
    batch = [dist.P2POp(dist.irecv, incoming, left), dist.P2POp(dist.isend, outgoing, right)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert incoming.eq(left).all()


def from_any_rank(rank, size):
    if rank:
        return dist.send(torch.full((LARGE if rank == 1 else 1,), rank), 0, tag=rank == 1)
    large = dist.irecv(tensor := torch.empty(LARGE, dtype=torch.int64), tag=1)
    for_each = {dist.recv(one := torch.tensor([0])): one for _ in range(2, size)}
    assert for_each == {source: source for source in range(2, size)}
    assert large.wait() and large._source_rank() == 1 and tensor.eq(1).all()


def receive_mistakes(rank, size):
    if rank == 1:
        for count in 3, LARGE:
            dist.send(torch.ones(count), 0)
            dist.send(torch.ones(count, dtype=torch.float16), 0)
        dist.send(torch.ones(2), 0)
        dist.send(torch.arange(2.0), 0)
        dist.send(torch.ones(2), 0)
    elif rank == 0:
        with pytest.raises(dist.DistBackendError, match="waiting for rank 1 with tag 5"):
            dist.irecv(torch.ones(2), 1, tag=5).wait(timedelta(milliseconds=10))
        for count in 3, LARGE:
            with pytest.raises(dist.DistBackendError, match=f"rank 1 sent {count * 4} bytes"):
                dist.recv(torch.zeros(2), 1)
            with pytest.raises(dist.DistBackendError, match=r"of float16 .* of bfloat16"):
                dist.recv(tensor := torch.zeros(count, dtype=torch.bfloat16), 1)
            assert not tensor.any()
        dist.recv(tensor := torch.zeros(1).expand(2), 1)
        assert tensor.eq(1).all()
        with pytest.raises(dist.DistBackendError, match="expanded tensor cannot hold"):
            dist.recv(tensor, 1)
        dist.recv(tensor := torch.zeros(2), 1)
        assert tensor.eq(1).all()


def overlap(rank, size):
    """Rank 0's calls return before the others have made theirs, and finish with no `wait`."""
    tensors = [torch.full((count,), float(rank)) for count in (LARGE, 2, LARGE)]
    side = gloo()
    if rank:
        dist.barrier(side)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    finished = threading.Event()
    works[-1].get_future().then(lambda _: finished.set())
    if rank == 0:
        assert not works[0].is_completed()
        with pytest.raises(dist.DistBackendError, match="still running"):
            works[0].wait(timedelta(milliseconds=1))
        dist.barrier(side)
    assert finished.wait(100)
    assert all(work.is_completed() for work in works)
    assert all(tensor.eq(sum(range(size))).all() for tensor in tensors)
    assert works[0].get_future().wait()[0] is tensors[0]


def subgroups(rank, size):
    halves = [list(range(start, size, 2)) for start in (0, 1)]
    groups = [dist.new_group(half) for half in halves]
    half, group = halves[rank % 2], groups[rank % 2]
    assert dist.get_backend(group) == "rdmacm"
    works = [
        dist.all_reduce(of_half := torch.full((LARGE,), rank), group=group, async_op=True),
        dist.all_reduce(of_all := torch.full((LARGE,), rank), async_op=True),
    ]
    dist.broadcast(last := torch.tensor(rank), half[-1], group)
    assert all(work.wait() for work in works)
    assert of_half.eq(sum(half)).all() and of_all.eq(sum(range(size))).all() and last == half[-1]
    dist.destroy_process_group(group)


def new_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(20, 1000), torch.nn.Tanh(), torch.nn.Linear(1000, 30)
    return torch.nn.Sequential(*layers)


def train(model, rank):
    optimizer, random = torch.optim.SGD(model.parameters(), lr=0.1), torch.manual_seed(rank)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(8, 20, generator=random)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def data_parallel(rank, size):
    def trained(group):
        model = new_model()
        model[0].bias.data += rank  # DDP must start from rank 0's.
        return train(DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.1), rank)

    ours = trained(None)
    torch.testing.assert_close(ours, trained(gloo()))
    assert not torch.allclose(ours[0], train(new_model(), rank)[0])
    sharded = train(fully_shard(new_model(), mesh=init_device_mesh("cpu", (size,))), rank)
    torch.testing.assert_close([each.full_tensor() for each in sharded], ours)


def hook_that_waits_in_a_callback(rank, size):
    def trained(group):
        model = DistributedDataParallel(new_model(), process_group=group)
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(model, rank)

    torch.testing.assert_close(trained(None), trained(gloo()), atol=1e-4, rtol=1e-4)


def dtensor(rank, size):
    mesh = DeviceMesh("cpu", list(range(size)))
    torch.manual_seed(0)
    left, right = torch.randn(12, 24), torch.randn(24, 12)
    product = distribute_tensor(left, mesh, [Shard(1)]) @ distribute_tensor(right, mesh, [Shard(0)])
    assert product.placements == (Partial(),)
    for placement in Replicate(), Shard(0):
        moved = product.redistribute(mesh, [placement]).redistribute(mesh, [Shard(1)])
        torch.testing.assert_close(moved.full_tensor(), left @ right)
    if size == 4:
        grid = init_device_mesh("cpu", (2, 2))
        total = DTensor.from_local(torch.tensor([rank]), grid, [Shard(0), Partial()])
        assert total.full_tensor().tolist() == [1, 5]


def error_of(call, *arguments):
    with pytest.raises(RuntimeError) as caught:
        call(*arguments)
    return str(caught.value)


@functools.cache
def wrapped_model():
    return DistributedDataParallel(new_model())


def prepare_model(rank, size):
    wrapped_model()


def one_dies(rank, size, how):
    if rank == size - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return error_of(
        {
            "small": lambda: dist.all_reduce(torch.ones(1)),
            "large": lambda: dist.all_reduce(torch.ones(LARGE), async_op=True).wait(),
            "recv": lambda: dist.recv(torch.ones(1), size - 1),
            "any": lambda: dist.recv(torch.ones(1)),
            "ddp": lambda: train(wrapped_model(), rank),
        }[how]
    )


def one_differs(rank, size, name, usual, odd):
    new = Maker(rank, odd if rank == size - 1 else usual, torch.float32)
    first = error_of(globals()[name], new, rank, size)
    assert error_of(dist.barrier) == first
    return first


def one_has_another_dtype(rank, size, names):
    errors = []
    for name in names:
        new = Maker(rank, 4, torch.bfloat16 if rank else torch.float16)
        group = dist.new_group()
        with pytest.raises(dist.DistBackendError) as caught:
            globals()[name](new, rank, size, group=group)
            dist.barrier(group)  # A rank that only sends hears of it here.
        errors.append(str(caught.value))
    return errors


def long_lists_differ_at_their_ends(rank, size):
    inputs = [torch.ones(1)] * 20 + [torch.ones(1, dtype=torch.int32 if rank else torch.float32)]
    outputs = [[each.clone() for each in inputs] for _ in range(size)]
    return error_of(lambda: dist.group.WORLD.allgather_coalesced(outputs, inputs).wait())


def one_calls_another_collective(rank, size):
    return error_of(dist.barrier if rank else functools.partial(dist.all_reduce, torch.ones(1)))


def one_stalls(rank, size):
    return error_of(dist.barrier) if rank == 0 else None


def abort_wakes_everyone(rank, size):
    if rank:
        return error_of(dist.recv, torch.ones(1), 0)
    works = dist.irecv(torch.ones(1), 1), dist.barrier(async_op=True)
    dist.group.WORLD.abort()
    return [error_of(work.wait) for work in works]


def destroy_and_start_again(rank, size, path):
    store = dist.FileStore(path, size)
    for _ in range(3):
        work = dist.all_reduce(tensor := torch.ones(LARGE), async_op=True)
        dist.isend(tensor.clone(), 1 - rank)
        dist.recv(torch.ones(LARGE), 1 - rank)
        dist.destroy_process_group()
        assert work.is_completed() and tensor.eq(size).all()
        assert not [each for each in threading.enumerate() if "torch" in each.name]
        time.sleep(0.05 * rank)  # So that rank 0 would find the old address, were it still there.
        dist.init_process_group("rdmacm", store=store, rank=rank, world_size=size)


def join_over_old_cards(rank, size, path):
    """The store has what a job that died left in it. The ranks then come one by one."""
    store = dist.FileStore(path, size)
    with rdmacm_core.listen("rdma://127.0.0.1:0") as closed:
        card = {"urls": [str(closed.addresses[0])], "number": 1, "secret": "x" * 64}
    if rank == 0:
        for each in range(size):
            store.set(f"0//cpu//rdmacm/{each}", json.dumps(card))
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5 * rank)
    dist.init_process_group("rdmacm", store=store, rank=rank, world_size=size)
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor == size
    assert not [key for key in store.list_keys() if "rdmacm" in key]


def send_and_exit(rank, size, count):
    """Rank 0 leaves as a worker does whose function returns. Rank 1 is in no hurry."""
    if rank == 0:
        for _ in range(3):
            dist.isend(torch.ones(count), 1)
        raise SystemExit
    time.sleep(1)
    for _ in range(3):
        dist.recv(tensor := torch.zeros(count), 0)
        assert tensor.eq(1).all()


def destroy_while_the_others_are_paused(rank, size, pids):
    if rank == 0:
        for peer, pid in enumerate(pids[1:], 1):
            os.kill(pid, signal.SIGSTOP)
            dist.send(torch.ones(1), peer)
        began = time.monotonic()
        dist.destroy_process_group()
        seconds = time.monotonic() - began
        for pid in pids[1:]:
            os.kill(pid, signal.SIGCONT)
        return seconds


def one_dies_while_all_is_quiet(rank, size):
    if rank:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    return error_of(dist.recv, torch.ones(1), 1)


def joining_fails(rank, size, variables):
    os.environ.update(variables)
    if rank == 0:
        with pytest.raises(Exception) as caught:
            dist.new_group(timeout=timedelta(seconds=0.5))
        return str(caught.value)


def a_stranger_calls(rank, size, path):
    """It knows all that is on rank 1's card but the secret, and claims to be rank 0."""
    dist.destroy_process_group()
    store = dist.FileStore(path, size)
    if rank == 0:
        card = json.loads(store.get("0//cpu//rdmacm/1"))
        assert (card["secret"] is None) == ("RDMACM_SECRET" in os.environ)
        greeting = struct.pack("<QIB", card["number"], 0, 0)
        with pytest.raises(rdmacm_core.errors.Unauthorized):
            rdmacm_core.connect(card["urls"][0], secret="x" * 32, private_data=greeting)
    dist.init_process_group("rdmacm", store=store, rank=rank, world_size=size)
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor == size


def join_with_a_secret_each(rank, size):
    os.environ["RDMACM_SECRET"] = str(rank) * 32
    return error_of(lambda: dist.new_group(timeout=timedelta(seconds=3)))


def transports(rank, size):
    dist.all_reduce(tensor := torch.ones(LARGE))
    assert tensor.eq(size).all()
    return {each.transport for each in rdmacm_core.resources()}
