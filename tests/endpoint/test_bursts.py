"""A server under load: clients that come all at once or are slow, and too few descriptors."""

import asyncio
import errno
import logging
import os
import resource
import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from rdmacm_core.testing.processes import Peer
from tests.endpoint.scripted import PATIENCE
from tests.support.targets import SOFT_TARGETS, own_loopback

pytestmark = pytest.mark.parametrize("name", SOFT_TARGETS)
EACH_API = pytest.mark.parametrize("api", ["blocking", "asyncio"])


def fork(ends, run):
    peer = Peer(run, PATIENCE)
    ends.stack.callback(peer.close)
    return peer


def echo_server(ends, name, api, **settings):
    """Another process, and its address. It greets each client, and keeps the connection."""
    url = f"{name}://{own_loopback() if name == 'roce' else '127.0.0.1'}:0?backend=soft"

    def blocking(parent):
        with rdma.listen(url, **settings) as listener:
            parent.tell(listener.addresses[0])
            kept = []
            while True:
                kept.append(listener.accept())
                with suppress(rdma.ConnectionClosed):
                    kept[-1].send(b"welcome")

    async def asynchronous(parent):
        async with aio.listen(url, **settings) as listener:
            parent.tell(listener.addresses[0])
            kept = []
            async for conn in listener:
                kept.append(conn)
                with suppress(rdma.ConnectionClosed):
                    await conn.send(b"welcome")

    run = blocking if api == "blocking" else lambda parent: asyncio.run(asynchronous(parent))
    return fork(ends, run).hear()


async def burst(address, count, pause=0):
    """How each client fared. With `pause`, their process is busy that long once all have asked."""
    kept = []

    async def client():
        deadline = time.monotonic() + 2 * PATIENCE
        try:
            kept.append(conn := await aio.connect(address, timeout=2 * PATIENCE))
        except rdma.RdmaError as error:
            return type(error)
        if time.monotonic() >= deadline:
            return "a connection, but only once its time was up"
        try:
            return bytes(await conn.recv(2 * PATIENCE))
        except rdma.RdmaError as error:
            return f"a dead connection: {type(error).__name__}"

    clients = [asyncio.create_task(client()) for _ in range(count)]
    await asyncio.sleep(0)
    time.sleep(pause)
    fates = Counter(await asyncio.gather(*clients))
    for conn in kept:
        conn.abort()
    return fates


@pytest.mark.burst
@EACH_API
def test_1000_clients_at_once_all_get_a_working_connection(ends, name, api):
    address = echo_server(ends, name, api)
    assert asyncio.run(burst(address, 1000, pause=1.2)) == {b"welcome": 1000}


@pytest.mark.burst
def test_of_2000_clients_at_once_each_is_served_or_refused(ends, name):
    fates = asyncio.run(burst(echo_server(ends, name, "asyncio"), 2000, pause=2.5))
    assert fates.keys() <= {b"welcome", rdma.Refused}
    assert fates[b"welcome"] >= rdma.EndpointConfig().backlog


@EACH_API
def test_a_client_whose_handshake_was_dropped_connects_again(ends, name, api):
    async def ask(address):
        async with aio.connect(address, timeout=PATIENCE) as conn:
            return await conn.recv(PATIENCE)

    def client(parent):
        if api == "asyncio":
            return asyncio.run(ask(parent.hear()))
        return rdma.connect(parent.hear(), timeout=PATIENCE).recv(PATIENCE)

    peer = fork(ends, client)
    listener = ends.listen(SOFT_TARGETS[name].url)
    peer.tell(listener.addresses[0])
    request = listener.get_request(PATIENCE)
    os.kill(peer.pid, signal.SIGSTOP)
    os.waitpid(peer.pid, os.WUNTRACED)
    with pytest.raises(rdma.Timeout):
        request.accept(timeout=0.26)
    os.kill(peer.pid, signal.SIGCONT)
    ends.keep(listener.accept(PATIENCE)).send(b"at last")
    assert peer.hear() == b"at last"
    assert (listener.stats.failed, listener.stats.accepted) == (1, 1)


@pytest.mark.parametrize("end", ["close", "abort"])
def test_a_slow_handshake_is_not_repeated_when_the_server_is_quick_to_end_it(ends, name, end):
    listener = ends.listen(SOFT_TARGETS[name].url)
    connecting = ends.submit(rdma.connect, listener.addresses[0], timeout=PATIENCE)
    request = listener.get_request(PATIENCE)
    time.sleep(0.26)
    getattr(request.accept(), end)()
    with pytest.raises(rdma.ConnectionClosed):
        ends.keep(connecting.result()).recv(PATIENCE)
    assert listener.stats.waiting == 0


@pytest.mark.parametrize("framing", ["message", "raw"])
def test_a_busy_client_may_find_its_connection_both_made_and_ended(ends, name, framing):
    """The service thread sees the queue pair fail before the event loop has read ESTABLISHED."""
    listener = ends.listen(SOFT_TARGETS[name].url, framing=framing)

    async def main():
        opening = aio.connect(listener.addresses[0], framing=framing, timeout=PATIENCE)
        connecting = asyncio.ensure_future(opening)
        while not listener.stats.waiting:
            await asyncio.sleep(0.001)
        if framing == "message":
            with pytest.raises(rdma.Timeout):
                listener.get_request(PATIENCE).accept(timeout=0.05)
            second = ends.submit(listener.accept, PATIENCE)
            second.add_done_callback(lambda done: ends.keep(done.result()).send(b"hello"))
        else:
            with listener.accept(PATIENCE) as conn:
                conn.send(b"hello")
        time.sleep(0.1)
        async with await connecting as conn:
            return await conn.recv(PATIENCE)

    assert asyncio.run(main()) == b"hello"


@contextmanager
def descriptors_left(count):
    """Use up all descriptors of this process but so many."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 20, limits[1]))
        taken = []
        with suppress(OSError):
            while True:
                taken.append(os.eventfd(0))
        for fd in taken[count:]:
            stack.callback(os.close, fd)
        for fd in taken[:count]:
            os.close(fd)
        if not count:  # Not even one that is closed meanwhile.
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        yield


@EACH_API
def test_a_server_out_of_descriptors_warns_keeps_its_connections_and_recovers(
    ends, name, api, caplog
):
    def clients(parent):
        address = parent.hear()
        with rdma.connect(address, timeout=PATIENCE) as first:
            others, failures = [], 0
            while (timeout := parent.hear()) is not None:
                try:
                    others.append(rdma.connect(address, timeout=timeout))
                except rdma.RdmaError:
                    failures += 1
                first.send(bytes(100_000))
                assert first.recv(PATIENCE) == b"still here"
            with rdma.connect(address, timeout=PATIENCE, private_data=b"last") as last:
                assert last.recv(PATIENCE) == b"recovered"
            return failures

    async def call(method, *arguments):
        result = method(*arguments)
        return await result if api == "asyncio" else result

    async def serve():
        listener = await call((aio if api == "asyncio" else rdma).listen, SOFT_TARGETS[name].url)
        ends.stack.callback(listener.close)
        peer.tell(listener.addresses[0])
        first = ends.keep(await call(listener.accept, PATIENCE))
        for left in range(3):
            with descriptors_left(left):
                peer.tell(0.2 if name == "iwarp" else PATIENCE)
                while True:
                    with suppress(rdma.Timeout):
                        ends.keep(await call(listener.accept, 0.02))
                    with suppress(rdma.Timeout):
                        assert len(await call(first.recv, 0.02)) == 100_000
                        break
                await call(first.send, b"still here")
        peer.tell(None)
        while (conn := ends.keep(await call(listener.accept, PATIENCE))).private_data != b"last":
            pass
        await call(conn.send, b"recovered")
        return peer.hear()

    peer = fork(ends, clients)
    failures = asyncio.run(serve())
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert failures or name != "iwarp"  # The others need no descriptor to take a request.
    assert not failures or any("ulimit -n" in warning for warning in warnings), warnings


def test_a_client_out_of_descriptors_gets_our_error_with_the_remedy(ends, name):
    address = echo_server(ends, name, "blocking")
    rdma.connect(address, timeout=PATIENCE).abort()  # Nothing can be imported without one.
    for left in range(20):
        try:
            with descriptors_left(left):
                conn = ends.keep(rdma.connect(address, timeout=PATIENCE))
            break
        except rdma.RdmaOSError as error:
            assert error.errno == errno.EMFILE and "ulimit -n" in str(error)
    assert left > 0 or name != "iwarp"
    with descriptors_left(0):
        assert conn.recv(PATIENCE) == b"welcome"
        with pytest.raises(rdma.Timeout):
            conn.recv(0.02)
        conn.flush(PATIENCE)
