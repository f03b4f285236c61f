"""Dask's worker-to-worker transfer over rdma:// beside tcp://, in one run.

Each protocol gets a cluster of two worker processes. One worker fetches arrays from the other with
the call that Dask itself uses for a task's inputs. The protocols take turns, and medians are shown.

    python bench/dask_transfer.py [--rounds 7] [--seconds 0.3] [--json]
"""

import argparse
import json
import statistics
import time
from contextlib import ExitStack

import numpy as np
from distributed import Client, LocalCluster, Worker, wait
from distributed.worker import get_data_from_worker

PROTOCOLS = ("tcp", "rdma")
CASES = {
    "1 KiB": (1, 1 << 10),
    "64 KiB": (1, 64 << 10),
    "1 MiB": (1, 1 << 20),
    "16 MiB": (1, 16 << 20),
    "128 MiB": (1, 128 << 20),
    "100 x 64 KiB": (100, 64 << 10),
}


def make_array(seed: int, size: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 256, size, dtype="u1")


async def fetch(
    holder: str, keys: list[str], size: int, seconds: float, dask_worker: Worker
) -> float:
    """Seconds for one fetch of all the keys."""
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        reply = await get_data_from_worker(dask_worker.rpc, keys, holder, who=dask_worker.address)
        count += 1
    if reply["status"] != "OK" or not np.array_equal(reply["data"][keys[0]], make_array(0, size)):
        raise RuntimeError("the fetched data is wrong")
    return elapsed / count


def compare(
    clients: dict[str, Client], count: int, size: int, rounds: int, seconds: float
) -> dict[str, float]:
    held = {}
    for protocol, client in clients.items():
        holder = min(client.nthreads())
        held[protocol] = client.map(make_array, range(count), size=size, workers=[holder])
        wait(held[protocol])
    times: dict[str, list[float]] = {protocol: [] for protocol in clients}
    for _ in range(rounds + 1):
        for protocol, client in clients.items():
            holder, fetcher = sorted(client.nthreads())
            keys = [future.key for future in held[protocol]]
            result = client.run(fetch, holder, keys, size, seconds, workers=[fetcher])
            times[protocol].append(result[fetcher])
    # The first round opens the connection.
    return {protocol: statistics.median(found[1:]) for protocol, found in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a round")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        clients = {}
        for protocol in PROTOCOLS:
            cluster = LocalCluster(
                protocol=protocol,
                n_workers=2,
                threads_per_worker=1,
                dashboard_address="127.0.0.1:0",
            )
            clients[protocol] = stack.enter_context(Client(stack.enter_context(cluster)))
        results = {
            name: compare(clients, count, size, options.rounds, options.seconds)
            for name, (count, size) in CASES.items()
        }
    if options.json:
        print(json.dumps(results, indent=2))
        return
    print(f"{'fetch':>14}{'tcp':>12}{'rdma':>12}{'speed-up':>10}")
    for name, times in results.items():
        tcp, rdma = times["tcp"], times["rdma"]
        print(f"{name:>14}{tcp * 1e3:9.3f} ms{rdma * 1e3:9.3f} ms{tcp / rdma:9.2f}x")


if __name__ == "__main__":
    main()
