"""Pulling a model beside one large READ of its size, and beside a broadcast by gloo.

    python bench/weight_sync.py [--rounds 7] [URL ...]

The model has distilgpt2's shapes, 328 MB in 77 tensors of which two are tied. The same trainer and
three workers do each job in turn. gloo sends each distinct tensor once, with all under way at once.
A ratio is of speeds, so above 1 the pull is faster.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing
from pairs import RATIO_HEADING, ratio_row

import rdmacm_core as rdma
from rdmacm_core.tensors import Publisher, Subscriber

WORKERS, WIDTH = 3, 768


def new_state():
    shapes = [(50257, WIDTH), (1024, WIDTH), (WIDTH,), (WIDTH,)]
    for rows, columns in [(1, 3), (1, 1), (1, 4), (4, 1)] * 6:
        shapes += (rows * WIDTH, columns * WIDTH), (columns * WIDTH,), (WIDTH,)
    state = {str(index): torch.zeros(shape) for index, shape in enumerate(shapes)}
    return state | {"head": state["0"]}


def timed(job):
    """Seconds until every rank has done its part."""
    dist.barrier()
    began = time.perf_counter()
    if job:
        job()
    dist.barrier()
    return time.perf_counter() - began


def run_rank(rank, store, url, rounds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=1 + WORKERS)
    state = new_state()
    distinct = list(state.values())[:-1]
    size = sum(tensor.nbytes for tensor in distinct)
    flat = torch.ones(size if rank < 2 else 1, dtype=torch.uint8)

    def broadcast():
        for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in distinct]:
            work.wait()

    with rdma.Agent(url) as agent, rdma.listen(url) as listener:
        publisher = Publisher(agent)
        offer = [publisher.handle, listener.addresses[0]]
        dist.broadcast_object_list(offer, 0)
        subscriber = Subscriber(agent, offer[0])
        jobs = dict.fromkeys(["publish", "pull all", "pull one", "read"]) | {"gloo": broadcast}
        if rank == 0:
            conn = listener.accept()
            path = f"{conn.backend} {conn.transport}"
            conn.send(conn.export(conn.register(flat, "r")).to_bytes())
            jobs["publish"] = lambda: publisher.publish(state)
        else:
            jobs["pull all"] = lambda: subscriber.pull(state)
        if rank == 1:
            conn = rdma.connect(offer[1])
            pair = conn.register(flat), rdma.RemoteRegion.from_bytes(conn.recv())
            jobs |= {"pull one": jobs["pull all"], "read": lambda: conn.read(*pair)}
        times = {name: [] for name in jobs}
        for step in range(1, rounds + 3):  # The first two make the snapshots.
            if rank == 0:
                distinct[-1].fill_(step)
            for name, job in jobs.items():
                times[name] += [timed(job)][: step > 2]
                assert name == "publish" or distinct[-1][0] == step
        dist.barrier()
    if rank == 0:
        report(path, times)
    dist.destroy_process_group()


def report(path, times):
    times["both"] = list(map(sum, zip(times["publish"], times["pull all"], strict=True)))
    ms = {name: f"{statistics.median(each) * 1e3:.0f} ms" for name, each in times.items()}
    for ours, title, other, other_title, target in [
        ("pull one", "One worker pulls", "read", "One large READ", ">= 0.85"),
        ("pull all", "Three workers pull", "gloo", "gloo's broadcast", ">= 1"),
        ("both", "Publishing, and three pull", "gloo", "gloo's broadcast", ""),
    ]:
        titles = path, f"{title}: {ms[ours]}", f"{other_title}: {ms[other]}"
        print(ratio_row(titles, times[other], times[ours], target), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("urls", nargs="*", default=["shm://127.0.0.1:0", "iwarp://127.0.0.1:0"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(RATIO_HEADING, flush=True)
    for url in options.urls:
        with tempfile.TemporaryDirectory() as folder:
            arguments = run_rank, (f"file://{folder}/store", url, options.rounds), 1 + WORKERS
            torch.multiprocessing.start_processes(*arguments, start_method="fork")


if __name__ == "__main__":
    main()
