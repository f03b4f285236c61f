import asyncio
import inspect
import os
import pickle
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, Scheduler, Worker
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import to_serialize

from rdmacm_core import ConfigError, aio
from rdmacm_core.integrations.dask import RdmaBackend
from tests.support.targets import SOFT_TARGETS, own_loopback

STRANGER = """
import asyncio, sys
from distributed.comm.core import FatalCommClosedError, connect
for address in sys.argv[1:]:
    try:
        asyncio.run(connect(address))
    except FatalCommClosedError as error:
        print(error)
"""


def in_loop(test):
    def run():
        asyncio.run(asyncio.wait_for(test(), 60))

    return run


@asynccontextmanager
async def pair(host="127.0.0.1"):
    accepted = asyncio.Queue()
    async with listen(f"rdma://{host}", accepted.put) as listener:
        comms = await connect(listener.contact_address), await accepted.get()
        try:
            yield comms  # The listener stays open, since further rails join through it.
        finally:
            for comm in comms:
                await comm.close()


def owner(array):
    while (base := array.obj if isinstance(array, memoryview) else array.base) is not None:
        array = base
    return array


@pytest.mark.parametrize("transport", SOFT_TARGETS)
def test_arrays_arrive_writable_and_each_in_memory_of_its_own(transport):
    host = SOFT_TARGETS[transport].url.split("://")[1].partition(":")[0]
    arrays = [np.arange(500_000), np.zeros(0), np.ones((30, 40), "f4").T, np.arange(9)[::2]]

    async def exchange():
        async with pair(host) as (client, server):
            assert client.extra_info["transport"] == transport
            await client.write({"a": list(map(to_serialize, arrays)), "b": b"x" * 100_000})
            return await server.read()

    settings = {"distributed.comm.rdma.transports": transport, "distributed.comm.shard": "1 MiB"}
    with dask.config.set(settings):
        message = asyncio.run(exchange())
    assert message["b"] == b"x" * 100_000
    for sent, received in zip(arrays, message["a"], strict=True):
        np.testing.assert_array_equal(sent, received, strict=True)
        assert received.flags.writeable and received.flags.aligned
        assert not received.size or owner(received).nbytes == received.nbytes


@in_loop
async def test_small_arrays_are_aligned_and_apart_too():
    async with pair() as (client, server):
        await client.write([to_serialize(np.arange(3, dtype=kind)) for kind in ("u1", "f8")])
        for array in await server.read():
            assert list(array) == [0, 1, 2]
            assert array.flags.aligned and owner(array).nbytes == array.nbytes


@in_loop
async def test_writers_at_once_do_not_mix_their_frames():
    async with pair() as (client, server):
        arrays = [to_serialize(np.full(300_000, n)) for n in range(8)]
        writes = asyncio.gather(*(client.write({"n": n, "a": a}) for n, a in enumerate(arrays)))
        messages = [await server.read() for _ in arrays]
        await writes
    assert [(each["n"], set(each["a"])) for each in messages] == [(n, {n}) for n in range(8)]


@in_loop
async def test_addresses_are_true():
    async with pair("[::1]") as (client, server):
        assert client.local_address == server.peer_address != server.local_address
        assert client.peer_address == server.local_address
        assert client.peer_address.startswith("rdma://[::1]:")


@in_loop
async def test_last_words_arrive_and_an_idle_comm_notices_the_end():
    async with pair() as (client, server):
        await server.write("bye")
        await server.close()
        while not client.closed():
            await asyncio.sleep(0.01)
        with pytest.raises(CommClosedError):
            await client.write("wait")
        assert await client.read() == "bye"
        with pytest.raises(CommClosedError):
            await client.read()


@in_loop
async def test_abort_wakes_a_reader():
    async with pair() as (client, _):
        reading = asyncio.create_task(client.read())
        await asyncio.sleep(0)
        client.abort()
        with pytest.raises(CommClosedError):
            await reading


@in_loop
async def test_a_stranger_is_dropped_and_the_listener_carries_on():
    accepted = asyncio.Queue()
    async with listen("rdma://127.0.0.1", accepted.put) as listener:
        for junk in (b"", b"\xff" * 40, bytes(12)):
            async with await aio.connect(listener.contact_address) as stranger:
                await stranger.send(junk)
                with pytest.raises(ConnectionError):
                    while True:
                        await stranger.recv()
        assert accepted.empty()
        (await connect(listener.contact_address)).abort()
        (await accepted.get()).abort()


@in_loop
async def test_encryption_and_bad_settings_are_refused():
    with pytest.raises(RuntimeError, match="encryption required"):
        listen("rdma://127.0.0.1", print, require_encryption=True)
    async with listen("rdma://127.0.0.1", print) as listener:
        with pytest.raises(RuntimeError, match="encryption required"):
            await connect(listener.contact_address, require_encryption=True)
        with (
            dask.config.set({"distributed.comm.rdma.recv-dept": 8}),
            pytest.raises(ConfigError, match="did you mean 'recv_depth'"),
        ):
            await connect(listener.contact_address)


def test_a_local_cluster_works_with_a_secret_and_refuses_a_client_without_it(monkeypatch):
    monkeypatch.setenv("RDMACM_SECRET", "Zq7" * 11)
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(protocol="rdma", **options) as cluster, Client(cluster) as client:
        assert client.submit(np.arange, 100_000).result().sum() == 4_999_950_000
        addresses = [cluster.scheduler_address, *client.nthreads()]
        stranger = [sys.executable, "-c", STRANGER, *addresses]
        variables = {name: value for name, value in os.environ.items() if name != "RDMACM_SECRET"}
        complaints = subprocess.check_output(stranger, env=variables, text=True, timeout=60)
        assert [("secret" in line) for line in complaints.splitlines()] == [True, True]
    assert [address[:17] for address in addresses] == ["rdma://127.0.0.1:"] * 2


@in_loop
async def test_dask_still_reads_a_comms_addresses_by_their_private_names():
    async with listen("rdma://127.0.0.1", lambda comm: comm.close()) as listener:
        comm = await connect(listener.contact_address)
        await comm.close()
    assert comm.local_info["address"] == comm.local_address
    assert comm.remote_info["address"] == comm.peer_address == listener.contact_address
    assert set(re.findall(r"comm\.(_\w+)", inspect.getsource(connect))) == {
        "_local_addr",
        "_peer_addr",
    }


@in_loop
async def test_a_workers_handler_still_leads_to_its_schedulers_address():
    """The adapter has no public way to learn it, and needs it for a worker on the wildcard."""
    real = RdmaBackend.get_listener
    spy = mock.patch.object(RdmaBackend, "get_listener", autospec=True, side_effect=real)
    options = {"protocol": "rdma", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with Scheduler(**options) as scheduler:
        with spy as get_listener:
            async with Worker(scheduler.address, **options):
                _, _, handler, _ = get_listener.call_args.args
                assert handler.__self__.scheduler.address == scheduler.address


def test_dask_takes_the_setting_for_rails():
    array = np.arange(2_000_000)

    async def exchange():
        async with pair(own_loopback()) as (client, server):
            while len(client._conn.rails) < 2:
                await asyncio.sleep(0.01)
            await client.write(to_serialize(array))
            return await server.read(), client._conn.rails

    with dask.config.set({"distributed.comm.rdma": {"rails": 2, "transports": ["iwarp", "roce"]}}):
        received, rails = asyncio.run(asyncio.wait_for(exchange(), 60))
    np.testing.assert_array_equal(received, array)
    assert all(rail.bytes_sent for rail in rails)


@pytest.mark.parametrize("never", [sys.maxsize, "30d"])
@pytest.mark.parametrize("key", ["connect", "tcp"])
def test_a_timeout_that_means_never_is_taken(key, never):
    async def exchange():
        async with pair() as (client, server):
            await client.write("hello")
            return await server.read()

    with dask.config.set({f"distributed.comm.timeouts.{key}": never}):
        assert asyncio.run(exchange()) == "hello"


class Columns:
    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Columns, (pickle.PickleBuffer(self.data),)


@in_loop
async def test_a_frame_in_fortran_order_arrives_as_its_raw_bytes():
    array = np.arange(60_000).reshape(300, 200).T
    async with pair() as (client, server):
        await client.write(to_serialize(Columns(array)))
        assert bytes((await server.read()).data) == array.tobytes("F")
