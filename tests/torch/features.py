"""Jobs for the parts of torch that reach past the collectives' plain calls."""

import copy
import gc
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed import ReduceOp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.torch.jobs import error_of, gloo, new_model, tags, train

MIXED = "cpu:rdmacm,cuda:gloo"
"""NCCL needs a GPU, so gloo takes its place."""


def compiled_data_parallel(rank, size):
    frames = []

    def compiler(graph, inputs):
        frames.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph.forward

    def trained(group):
        model = torch.nn.Sequential(new_model(), torch.nn.BatchNorm1d(30))
        wrapped = DistributedDataParallel(model, process_group=group)
        return train(torch.compile(wrapped, backend=compiler), rank)

    torch.testing.assert_close(trained(None), trained(gloo()), atol=1e-4, rtol=1e-4)

    @torch.compile(backend=compiler)
    def step(tensor):
        dist.all_reduce(tensor := tensor + 1)
        dist.broadcast(tensor, 0)
        return tensor * 2

    assert step(torch.zeros(3)).eq(2 * size).all()
    assert frames and not [frame for frame in frames if "rdmacm_core" in frame]


def uneven_inputs(rank, size):
    def trained(group, divide):
        model = DistributedDataParallel(new_model(), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join(divide_by_initial_world_size=divide):
            for _ in range(1 + rank):
                loss = model(torch.full((1, 20), rank + 1.0)).mean()
                gc.collect(1)
                loss.backward()
                optimizer.step()
        return list(model.parameters())

    for divide in True, False:
        torch.testing.assert_close(trained(None, divide), trained(gloo(), divide))


def checkpoints(rank, size, folder):
    whole = {key: value + 1 for key, value in new_model().state_dict().items()}
    model = fully_shard(new_model(), mesh=init_device_mesh("cpu", (size,)))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else copy.copy(whole), options=options)
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder).result()
    checkpoint.load(loaded := new_model().state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(dict(loaded), whole)


def short_forms(rank, size):
    """Each runs on gloo too, which so vouches for the form."""
    patience = timedelta(seconds=100)

    def play(group):
        made = []

        def new(count=2):
            made.append(torch.arange(count) + 10.0 * rank + 100 * len(made))
            return made[-1]

        def row(root=rank):
            tensors = [new() for _ in range(size)]
            return tensors if root == rank else []

        def spare():
            """gloo's `reduce` leaves partial results on the other ranks."""
            return new() if rank == 1 else new().clone()

        for call in (
            lambda: group.barrier(),
            lambda: group.barrier(patience),
            lambda: group.broadcast(new(), 1),
            lambda: group.broadcast([new()]),
            lambda: group.broadcast(root=1, tensor=new(), timeout=patience),
            lambda: group.allreduce(new()),
            lambda: group.allreduce([new()], ReduceOp.MAX, patience),
            lambda: group.allreduce(tensors=[new()], opts=dist.AllreduceOptions()),
            lambda: group.allreduce_coalesced([new(), new()]),
            lambda: group.reduce(spare(), 1),
            lambda: group.reduce(spare(), 1, op=ReduceOp.MIN),
            lambda: group.allgather(row(), new()),
            lambda: group.allgather(input_tensors=[new()], output_tensors=[row()]),
            lambda: group.allgather_coalesced([[each] for each in row()], [new()]),
            lambda: group._allgather_base(new(2 * size), new()),
            lambda: group.allgather_into_tensor_coalesced([new(2 * size)], [new()]),
            lambda: group.gather(row(1), new(), 1),
            lambda: group.scatter(new(), row(1), 1),
            lambda: group.reduce_scatter(new(), row(), ReduceOp.MAX),
            lambda: group._reduce_scatter_base(new(), new(2 * size)),
            lambda: group.reduce_scatter_tensor_coalesced([new()], [new(2 * size)]),
            lambda: group.alltoall(row(), row()),
            lambda: group.alltoall_base(new(size), new(size), [], [], patience),
        ):
            work = call()
            assert work.wait() and (group is gloo() or work.is_completed())
        group.monitored_barrier(patience)
        if hasattr(dist, "gather_single"):
            whole = torch.zeros(2 * size)
            dist.gather_single(torch.full((2,), rank + 0.0), whole if rank == 1 else None, 1)
            assert rank != 1 or whole.tolist() == sorted([*range(size)] * 2)
        return made

    torch.testing.assert_close(play(dist.group.WORLD), play(gloo()), rtol=0, atol=0)
    for call in (
        lambda: dist.group.WORLD.allreduce(),
        lambda: dist.group.WORLD.allreduce(torch.ones(1), opp=ReduceOp.MAX),
        lambda: dist.group.WORLD.broadcast(torch.ones(1)),
    ):
        with pytest.raises(TypeError):
            call()


def profiled(rank, size):
    """Rank 0's broadcast outlives the profiler."""
    side = gloo()
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1))
        dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(1), 1)
        work = None if rank else dist.broadcast(torch.ones(1), 1, async_op=True)
    names = {event.name for event in profile.events() if event.name.startswith("rdmacm:")}
    del profile
    dist.barrier(side)
    dist.broadcast(torch.ones(1), 1) if rank else work.wait()
    calls = ("all_reduce", "recv", "wait") if rank else ("all_reduce", "send", "broadcast")
    assert names >= {f"rdmacm:{call}" for call in calls}


def operators(rank, size):
    group = dist.group.WORLD.boxed()
    _, work = torch.ops.c10d.broadcast_([tensor := torch.tensor(rank)], group, 1, 0)
    dist.Work.unbox(work).wait()
    assert tensor == 1


def mixed_group(rank, size):
    group = dist.new_group(backend=MIXED)
    backends = [group._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")]
    assert backends == ["rdmacm", "gloo"]
    expected = train(DistributedDataParallel(new_model(), process_group=gloo()), rank)
    ours = train(DistributedDataParallel(new_model(), process_group=group), rank)
    torch.testing.assert_close(ours, expected)
    sharded = train(fully_shard(new_model(), mesh=DeviceMesh.from_group(group, "cpu")), rank)
    torch.testing.assert_close([each.full_tensor() for each in sharded], expected)
    dist.monitored_barrier(group)
    work = dist.all_reduce(sparse := torch.eye(2).to_sparse(), group=group, async_op=True)
    assert work.get_future().wait() and sparse.to_dense().equal(torch.eye(2) * size)

    # The limits that torch.md names, so that we learn when torch lifts them.
    assert work.get_future().done() and not work.is_completed()
    if rank == 0:
        assert "sourceRank" in error_of(dist.recv, torch.ones(1), None, group)
    elif rank == 1:
        dist.send(torch.ones(1), 0, group)
    whole = None if rank else torch.ones(size)
    assert "support" in error_of(dist.gather_single, torch.ones(1), whole, 0, group)

    split(rank, size, group)
    dist.destroy_process_group(group)


def split(rank, size, group=None):
    ranks = [*range(size)][rank // 2 * 2 :][:2]
    part = (group or dist.group.WORLD).split_group(ranks, group_name=f"part {ranks}")
    part.allreduce(tensor := torch.tensor(rank + 1)).wait()
    assert tensor == sum(ranks) + len(ranks) and part.group_name == f"part {ranks}"
    part.shutdown()
    if group:
        with pytest.raises(ValueError, match="cannot leave a rank out"):
            group.split_group([(rank + 1) % size])
    else:
        assert dist.group.WORLD.split_group([(rank + 1) % size]) is None


def mixed_default_group(rank, size, path):
    dist.destroy_process_group()
    dist.init_process_group(MIXED, f"file://{path}", rank=rank, world_size=size)
    tags(rank, size)


def shortened_timeout(rank, size):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    return error_of(dist.barrier) if rank == 0 else None


def some_miss_a_monitored_barrier(rank, size, name_all):
    if rank < 2:
        return error_of(dist.group.WORLD.monitored_barrier, timedelta(seconds=3), name_all)
