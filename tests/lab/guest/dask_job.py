"""A small Dask job on the kernel backend: `dask_job.py HOST`. It prints each comm's fabric."""

import asyncio
import operator
import sys

import dask.config
from distributed import Client, Scheduler, Worker

SIZE = 300_000


async def main(host):
    where = {"protocol": "rdma", "host": host, "dashboard_address": None}
    async with (
        Scheduler(port=0, **where) as scheduler,
        Worker(scheduler.address, nthreads=1, **where) as first,
        Worker(scheduler.address, nthreads=1, **where) as second,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        left = client.submit(operator.mul, b"ab", SIZE, workers=[first.address])
        right = client.submit(operator.mul, b"cd", SIZE, workers=[second.address])
        joined = client.submit(operator.add, left, right, workers=[second.address])
        assert await joined.result(timeout=120) == b"ab" * SIZE + b"cd" * SIZE
        assert second.transfer_incoming_log[0]["who"] == first.address
        for worker in first, second:
            print(
                "{backend} {transport} on {device}".format(**worker.batched_stream.comm.extra_info)
            )


if __name__ == "__main__":
    dask.config.set(
        {
            "distributed.comm.rdma": {"backend": "kernel"},
            "distributed.comm.timeouts.connect": "120s",
            "distributed.comm.timeouts.tcp": "120s",
            # Whatever imports or samples for the dashboard takes too long in the guest.
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
            "distributed.worker.profile.enabled": False,
            "distributed.admin.system-monitor.interval": "1h",
            "distributed.admin.tick.interval": "1s",
        }
    )
    asyncio.run(main(sys.argv[1]))
