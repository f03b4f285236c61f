"""Dask's worker-to-worker transfer over rdma:// beside tcp://, in one run.

Each protocol gets a cluster of two worker processes. One worker fetches arrays from the other with
the call that Dask itself uses for a task's inputs. The protocols take short turns, and the speed-up
is the median over pairs of turns, so that a host whose speed drifts treats both alike.

    python bench/dask_transfer.py [--transport shm] [--rounds 41] [--json] [CASE ...]
"""

import argparse
import json
import operator
import statistics
import time
from contextlib import ExitStack

import dask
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
    """Median seconds by protocol, and the quartiles of the speed-up."""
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
    tcp, rdma = times["tcp"][1:], times["rdma"][1:]
    low, middle, high = statistics.quantiles(map(operator.truediv, tcp, rdma))
    medians = {"tcp": statistics.median(tcp), "rdma": statistics.median(rdma)}
    return {**medians, "speed-up": middle, "low": low, "high": high}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--seconds", type=float, default=0.05, help="the length of a round")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--transport", default="iwarp", help="the one that rdma:// is held to")
    options = parser.parse_args()
    dask.config.set({"distributed.comm.rdma": {"transports": [options.transport]}})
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
            name: compare(clients, *CASES[name], options.rounds, options.seconds)
            for name in options.cases
        }
    if options.json:
        print(json.dumps(results, indent=2))
        return
    print(
        f"| Fetch | `tcp://`, ms | `rdma://` on {options.transport}, ms | Speed-up | Quartiles |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for name, row in results.items():
        print(
            f"| {name} | {row['tcp'] * 1e3:.2f} | {row['rdma'] * 1e3:.2f} | {row['speed-up']:.2f} "
            f"| {row['low']:.2f} to {row['high']:.2f} |"
        )


if __name__ == "__main__":
    main()
