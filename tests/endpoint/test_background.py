"""What goes on while the user is not waiting, or has been interrupted."""

import asyncio
import os
import select
import signal
import time

import pytest

import rdmacm_core as rdma
from rdmacm_core import aio
from tests.endpoint.scripted import PATIENCE, eventually


def test_flush_covers_a_send_that_is_still_in_the_background(ends):
    client, server = ends.pair()
    client.send(bytes(100_000), timeout=0)
    client.flush(PATIENCE)
    client.abort()
    assert len(server.recv(PATIENCE)) == 100_000


def test_a_large_send_goes_on_once_the_receiver_has_made_room(ends):
    client, server = ends.pair(receive_limit=100_000)
    client.send(bytes(200_000), PATIENCE)
    blocked = ends.submit(client.send, bytes(50_000), 10)
    time.sleep(0.1)
    assert not blocked.done()
    server.recv(PATIENCE)
    blocked.result()


def test_messages_are_still_taken_in_after_ctrl_c(ends):
    client, server = ends.pair()
    ends.submit(lambda: (time.sleep(0.2), os.kill(os.getpid(), signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        server.recv(PATIENCE)
    for _ in range(100):
        client.send(b"x", 10)
    eventually(lambda: server.stats.messages_received == 100)


def test_keepalive_does_not_mistake_our_own_blocked_loop_for_a_dead_peer():
    async def main():
        async with aio.listen("iwarp://127.0.0.1:0") as listener:
            dial = aio.connect(listener.addresses[0], keepalive=0.05, keepalive_timeout=0.5)
            client, server = await asyncio.gather(dial, listener.accept())
        receiving = asyncio.create_task(client.recv(PATIENCE))
        await asyncio.sleep(0.05)
        time.sleep(1)
        await server.send(b"alive")
        assert await receiving == b"alive"
        await asyncio.gather(client.close(), server.close())

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_the_parents_descriptor_alone(ends):
    client, _ = ends.pair()
    client.fileno()
    if not (child := os.fork()):
        try:
            client.send(b"x", timeout=0)
        except rdma.InvalidState:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(TimeoutError):
        client.recv(0)
    assert not select.select([client], [], [], 0)[0]
