"""What a `Connection` asks of an adapter, by the stand-in's counters."""

import asyncio
import resource

import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.runtime import memlock
from rdmacm_core.testing.side import pattern, same
from rdmacm_core.verbs import Access
from tests.kernel.fakes import on

KIB, MIB = 1 << 10, 1 << 20
STREAMS = pytest.mark.parametrize(("size", "count"), [(64 * KIB, 20), (MIB, 5), (64 * MIB, 1)])


@pytest.fixture
def steady(monkeypatch):
    """However slow the machine, no connection is idle for long enough to give its pools back."""
    monkeypatch.setattr("rdmacm_core.messaging.messenger.REST_INTERVAL", 600)


def stream(rig, client, server, message, landing, count=1):
    sending = rig.start(lambda: [client.send(message, rig.patience) for _ in range(count)])
    for _ in range(count):
        assert server.recv_into(landing, rig.patience) == len(message)
    sending.result()


async def awaited_pair(rig):
    async with await aio.listen(rig.new_config()) as listener:
        connecting = aio.connect(rig.client_config(listener.addresses[0]))
        return await asyncio.gather(connecting, listener.accept(rig.patience))


@on("mlx5-ib", "cxgb4")
@STREAMS
def test_a_steady_stream_registers_nothing(host, adapter, steady, size, count):
    client, server = adapter.connections()
    stream(adapter, client, server, bytes(64 * KIB), bytearray(64 * KIB))
    message, landing = pattern(size), bytearray(size)
    with host.library.counting() as grown:
        stream(adapter, client, server, message, landing, count)
    assert same(landing, message)
    assert (grown.registrations, grown.deregistrations) == (0, 0)
    assert grown.staged_bytes >= 2 * size * count


@on("mlx5-roce", "irdma")
@STREAMS
def test_a_steady_stream_under_asyncio_registers_nothing(host, adapter, steady, size, count):
    message, landing = pattern(size), bytearray(size)

    async def main():
        client, server = await awaited_pair(adapter)
        await asyncio.gather(client.send(bytes(64 * KIB)), server.recv())
        with host.library.counting() as grown:
            for _ in range(count):
                await asyncio.gather(client.send(message), server.recv_into(landing))
        await asyncio.gather(client.close(), server.close())
        return grown

    grown = asyncio.run(main())
    assert same(landing, message)
    assert (grown.registrations, grown.deregistrations) == (0, 0)


@pytest.mark.parametrize("api", ["blocking", "asyncio"])
@pytest.mark.parametrize("size", [8 * KIB, 5 * MIB])
@on("mlx5-ib", "cxgb4", "mana")
def test_a_message_from_a_region_to_a_region_is_never_copied(host, adapter, api, size):
    message, landing = bytearray(pattern(size + 7)), bytearray(size + 3)
    host.library.watch(message, landing)

    def regions(client, server):
        return client.register(message)[7:], server.register(landing, "w")[3:]

    async def main():
        client, server = await awaited_pair(adapter)
        source, sink = regions(client, server)
        with host.library.counting() as grown:
            receiving = asyncio.create_task(server.recv_into(sink))
            await asyncio.sleep(0)  # The task starts, and gives other tasks a turn before it waits.
            await asyncio.sleep(adapter.quiet)
            await client.send(source)
            assert await receiving == size
        await asyncio.gather(client.close(), server.close())
        return grown

    if api == "asyncio":
        grown = asyncio.run(main())
    else:
        client, server = adapter.connections()
        source, sink = regions(client, server)
        with host.library.counting() as grown:
            receiving = adapter.start(lambda: server.recv_into(sink, adapter.patience))
            adapter.pause()  # A message that nobody awaits is taken into the inbox.
            client.send(source, adapter.patience)
            assert receiving.result() == size
    assert same(landing[3:], message[7:])
    assert (grown.direct_bytes, grown.registrations) == (2 * size, 0)
    assert grown.staged_bytes < KIB  # The frames that offer and grant.


@on("mlx5-ib")
def test_no_registration_is_remembered_by_its_address(host, adapter):
    client, _ = adapter.connections()
    buffer = bytearray(MIB)
    with host.library.counting() as grown:
        for _ in range(3):
            client.register(buffer, "r").close()
    assert (grown.registrations, grown.deregistrations) == (3, 3)


@on("mlx5-ib")
def test_a_process_that_may_lock_freely_is_not_held_to_its_ulimit(host, adapter, monkeypatch):
    real, limit = resource.getrlimit, {resource.RLIMIT_MEMLOCK: (64 * KIB, 64 * KIB)}
    monkeypatch.setattr(resource, "getrlimit", lambda it: limit.get(it) or real(it))
    monkeypatch.setattr(memlock, "_may_lock_freely", lambda: True)
    client, server = adapter.connections()
    with host.library.counting() as grown:
        stream(adapter, client, server, bytes(16 * MIB), bytearray(16 * MIB))
    assert grown.registrations == 2  # One pool at each end.
    assert grown.writes <= 32


@pytest.mark.slow
def test_100_connections_work_within_8_mib(host, adapter):
    host.limit_locked_memory(8 * MIB)
    listener = adapter.listen()
    pairs = [adapter.connect_to(listener) for _ in range(50)]  # Both ends count against us.
    for message in b"short", pattern(100 * KIB):
        for client, server in pairs:
            stream(adapter, client, server, message, landing := bytearray(len(message)))
            assert same(landing, message)
    assert host.library.counters.peak_pinned_bytes <= 8 * MIB


@on("mlx5-ib", "erdma")
def test_at_the_limit_the_error_says_what_a_connection_takes_and_how_to_lower_it(host, adapter):
    listener = adapter.listen()
    host.limit_locked_memory(16 * KIB)
    with pytest.raises(rdma.RdmaOSError, match=r"ulimit -l.*locks \d+ KiB.*recv_size.*recv_depth"):
        adapter.connect(listener.addresses[0])


@on("cxgb4", "erdma", "mana")
def test_what_was_delivered_before_the_peer_closed_reaches_the_application(adapter):
    messages = [b"message %d" % number for number in range(30)]
    client, server = adapter.connections()
    for message in messages:
        client.send(message)
    client.close()
    assert adapter.eventually(lambda: server.closed)
    assert [server.recv(adapter.patience) for _ in messages] == messages


@on("mlx5-roce")
def test_pools_and_regions_have_relaxed_ordering_and_receive_slots_do_not(host, adapter):
    def orderings(step):
        known = len(host.library.registrations)
        step()
        return {
            each.access & Access.RELAXED_ORDERING for each in host.library.registrations[known:]
        }

    host.library.settings.records = True
    ends = []
    assert orderings(lambda: ends.extend(adapter.connections())) == {0}
    relaxed = {Access.RELAXED_ORDERING}
    assert orderings(lambda: ends[0].register(bytearray(64), "rw")) == relaxed
    assert orderings(lambda: stream(adapter, *ends, bytes(MIB), bytearray(MIB))) == relaxed


@pytest.mark.parametrize("framing", ["message", "raw"])
@on("irdma", "cxgb4", "erdma")
def test_a_probe_gives_the_peer_no_key_to_more_than_a_spare_byte(host, adapter, framing):
    host.library.settings.records = True
    client, _ = adapter.connections(framing=framing)
    client.ping(adapter.patience)
    writable = [each for each in host.library.registrations if each.access & Access.REMOTE_WRITE]
    assert {each.length for each in writable} == {2}


@on("mlx5-roce")
def test_a_region_that_is_only_exported_is_locked_once(host, adapter):
    _, server = adapter.connections()
    host.library.settings.records = True
    region = server.register(pattern(5000), "r")
    assert server.export(region) == server.export(region[:])
    assert [each.access & Access.REMOTE_READ for each in host.library.registrations] == [
        Access.REMOTE_READ
    ]


@on("mlx5-ib")
def test_messages_in_the_heap_are_never_registered(host, adapter):
    """So `RDMAV_FORK_SAFE` takes no page of the heap away from a child."""
    host.library.settings.records = True
    client, server = adapter.connections()
    for size in 1, 20 * KIB, MIB:
        stream(adapter, client, server, bytes(size), bytearray(size))
    with open("/proc/self/maps") as maps:
        shared = {int(line.split("-")[0], 16) for line in maps if line.split()[1] == "rw-s"}
    registered = {each.address for each in host.library.registrations}
    assert registered and registered <= shared
