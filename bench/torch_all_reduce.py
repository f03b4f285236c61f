"""torch.distributed's all-reduce over rdmacm beside gloo, in one run.

The same ranks hold a group of gloo and one for each transport. The groups take short turns, and the
speed-up is the median over rounds of turns, so that a host whose speed drifts treats all alike.
Each rank has one thread for arithmetic, as under torchrun.

    python bench/torch_all_reduce.py [--ranks 2 4] [--rounds 11] [--seconds 0.1]
                                     [--transports shm iwarp] [CASE ...]
"""

import argparse
import operator
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing

CASES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}


def turn(group: dist.ProcessGroup, tensor: torch.Tensor, count: int) -> float:
    """Seconds for one all-reduce."""
    tensor.zero_()[-1] = 1
    dist.all_reduce(tensor, group=group)
    if tensor[-1] != group.size():
        raise RuntimeError("the sum is wrong")
    tensor[-1] = 0
    dist.barrier(group)
    started = time.perf_counter()
    for _ in range(count):
        dist.all_reduce(tensor, group=group)
    return (time.perf_counter() - started) / count


def run_rank(rank: int, size: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    groups = [dist.group.WORLD]
    for transport in options.transports:
        os.environ["RDMACM_TRANSPORTS"] = transport
        groups.append(dist.new_group(backend="rdmacm"))
    for name in options.cases:
        tensor = torch.zeros(CASES[name] // 4)
        count = torch.tensor(max(int(options.seconds / turn(groups[0], tensor, 1)), 1))
        dist.broadcast(count, 0)
        rounds = options.rounds if count > 1 else options.rounds // 2
        turns = [[turn(group, tensor, int(count)) for group in groups] for _ in range(rounds)]
        gloo, *others = zip(*turns, strict=True)
        for transport, ours in zip(options.transports, others, strict=True):
            low, middle, high = statistics.quantiles(map(operator.truediv, gloo, ours))
            times = (f"{statistics.median(each) * 1e3:.3f}" for each in (gloo, ours))
            cells = size, name, transport, *times, f"{middle:.2f}", f"{low:.2f} to {high:.2f}"
            if rank == 0:
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of a turn")
    parser.add_argument("--transports", nargs="+", default=["shm", "iwarp"])
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RDMACM_INTERFACE="lo")
    heading = "| Ranks | All-reduce | Transport | gloo, ms | rdmacm, ms | Speed-up | Quartiles |"
    print(heading, "|---" * 7 + "|", sep="\n", flush=True)
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            arguments = size, f"file://{folder}/store", options
            torch.multiprocessing.start_processes(run_rank, arguments, size, start_method="fork")


if __name__ == "__main__":
    main()
