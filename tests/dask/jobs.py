"""The client of test_namespaces.py: `python jobs.py SCHEDULER [kill]` prints JSON."""

import hashlib
import json
import os
import signal
import sys
import time

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, wait


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array)).hexdigest()


def transpose_and_sum():
    x = da.random.default_rng(1).integers(0, 1000, (2000, 2000), chunks=500)
    return digest((x + x.T).sum(axis=0).compute())


def shuffle():
    rows = np.arange(200_000)
    frame = dd.from_pandas(pd.DataFrame({"key": rows * 7919 % 1000, "row": rows}), npartitions=8)
    # Grouping inside each partition gives a row for each key only if the shuffle was right.
    sums = frame.shuffle("key").map_partitions(lambda part: part.groupby("key").sum()).compute()
    return [len(sums), digest(sums.sort_index()["row"])]


def slow_block(number):
    time.sleep(0.1)
    return np.full(100_000, number)


def survive_a_kill(client):
    victim, pid = min(client.run(os.getpid).items())
    blocks = client.map(slow_block, range(24))
    total = client.submit(lambda parts: int(np.sum(parts)), blocks)
    while not client.has_what()[victim]:
        time.sleep(0.01)
    was_running = not total.done()
    os.kill(pid, signal.SIGKILL)
    wait(total)
    return {"was_running": was_running, "total": total.result(), "left": len(client.nthreads())}


def bytes_fetched(dask_worker):
    return sum(entry["total"] for entry in dask_worker.transfer_incoming_log)


if __name__ == "__main__":
    with Client(sys.argv[1], timeout=60) as client:
        client.wait_for_workers(2, timeout=60)
        report = {"array": transpose_and_sum(), "shuffle": shuffle()}
        report["fetched"] = client.run(bytes_fetched)
        if "kill" in sys.argv:
            report["kill"] = survive_a_kill(client)
        print(json.dumps(report))
