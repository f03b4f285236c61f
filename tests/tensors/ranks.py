"""An FSDP2 job of two ranks, a whole model and a job of three: python ranks.py FOLDER

torch loads once, and all fork from it. Each exits with an error if its own check fails.
"""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import rdmacm_core as rdma
from rdmacm_core.tensors import Publisher, Subscriber

STEPS, PATIENCE, READERS = 3, 100, 4
TOKENS = torch.arange(10).reshape(2, 5)


def new_model():
    """Its sizes divide by neither 2 nor 3, and one bias leaves ranks with nothing."""
    nn = torch.nn
    model = nn.Sequential(
        nn.Embedding(1009, 37), nn.Linear(37, 1), nn.Linear(1, 37), nn.Linear(37, 1009)
    )
    model[3].weight = model[0].weight
    model.register_buffer("steps", torch.tensor(0))
    return model


def join(folder, job, rank, size):
    dist.init_process_group("gloo", f"file://{folder}/{job}", rank=rank, world_size=size)
    return dist.init_device_mesh("cpu", (size,))


def train(folder, turn, rank):
    torch.manual_seed(0)
    model = fully_shard(new_model(), mesh=join(folder, "trainer", rank, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with rdma.Agent("rdma://127.0.0.1:0") as agent:
        publisher = Publisher(agent)
        torch.save(publisher.handle.to_bytes(), f"{folder}/handle{rank}")
        turn.wait(PATIENCE)
        for _ in range(STEPS):
            model(TOKENS + rank).square().mean().backward()
            optimizer.step()
            model.steps += 1
            state = model.state_dict()
            full = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in state.items()}
            if rank == 0:
                torch.save(full, f"{folder}/full{publisher.version + 1}")
            publisher.publish(state)
            turn.wait(PATIENCE)


def pulls(folder, turn, into):
    """Yields the trainer's own whole tensors after each pull, and the bytes that it took."""
    turn.wait(PATIENCE)
    handles = [rdma.Handle.from_bytes(torch.load(f"{folder}/handle{rank}")) for rank in range(2)]
    with rdma.Agent() as agent, Subscriber(agent, handles) as subscriber:
        for step in range(1, STEPS + 1):
            assert subscriber.pull(into, after=step - 1, timeout=PATIENCE) == step
            before = agent.stats.bytes_read + sum(map(len, handles))
            subscriber.pull(into, timeout=PATIENCE)
            yield torch.load(f"{folder}/full{step}"), agent.stats.bytes_read - before
            turn.wait(PATIENCE)


def serve_whole(folder, turn):
    model = new_model()
    for full, size in pulls(folder, turn, model.state_dict()):
        torch.testing.assert_close(dict(model.state_dict()), full, rtol=0, atol=0)
        assert size == sum(each.nbytes for each in (*model.parameters(), model.steps))


def serve_shard(folder, turn, rank):
    mesh, into = join(folder, "servers", rank, 3), {}
    for name, tensor in new_model().state_dict().items():
        placement = Shard(tensor.ndim - 1) if tensor.ndim else Replicate()
        into[name] = distribute_tensor(tensor, mesh, [placement])
    into["3.weight"] = into["0.weight"]
    for full, size in pulls(folder, turn, into):
        gathered = {name: tensor.full_tensor() for name, tensor in into.items()}
        torch.testing.assert_close(gathered, full, rtol=0, atol=0)
        assert size == sum(
            each.to_local().nbytes for name, each in into.items() if name != "3.weight"
        )

    with rdma.Agent("rdma://127.0.0.1:0") as agent:
        for placement, complaint in (
            (Partial(), "partial"),
            (_StridedShard(0, split_factor=2), "strided"),
        ):
            odd = DTensor.from_local(torch.ones(4), mesh, [placement])
            with pytest.raises(rdma.InvalidArgument, match=f"'odd' .* {complaint}"):
                Publisher(agent).publish({"odd": odd})


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    shared = sys.argv[1], context.Barrier(2 + READERS)
    roles = [(train, 0), (train, 1), (serve_whole,), *((serve_shard, rank) for rank in range(3))]
    running = [
        context.Process(target=role, args=(*shared, *rank), daemon=True) for role, *rank in roles
    ]
    for process in running:
        process.start()
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running])
        for process in [each for each in running if not each.is_alive()]:
            running.remove(process)
            assert process.exitcode == 0
