"""Two ranks all-reduce on the kernel backend: `torch_job.py HOST`. Each prints its devices."""

import os
import signal
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing

import rdmacm_core


def run_rank(rank, store):
    dist.init_process_group("rdmacm", store, rank=rank, world_size=2)
    for count in 1000, 600_000:
        dist.all_reduce(tensor := torch.arange(count) * (rank + 1))
        assert torch.equal(tensor, torch.arange(count) * 3)
    print("summed on", *{each.device for each in rdmacm_core.resources()}, flush=True)
    dist.barrier()  # A rank that leaves ends the connection, which frees what the other would list.
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(RDMACM_ADDRESS=sys.argv[1], RDMACM_BACKEND="kernel")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The guest's commands start with it ignored.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        store = f"file://{folder}/store"
        torch.multiprocessing.start_processes(run_rank, (store,), 2, start_method="fork")
