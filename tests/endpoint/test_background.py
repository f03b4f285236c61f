"""What goes on while the user is not waiting, or has been interrupted."""

import asyncio
import os
import select
import selectors
import signal
import time
from pathlib import Path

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


def test_the_tail_of_a_burst_goes_with_no_further_call(ends):
    client, server = ends.pair()
    for length in range(1, 31):
        for _ in range(length):
            client.send(b"x")
        assert [server.recv(PATIENCE) for _ in range(length)] == [b"x"] * length


def test_a_user_who_only_ever_sends_still_takes_large_messages_in(ends):
    client, server = ends.pair()
    sent, deadline = ends.submit(server.send, bytes(1 << 20), PATIENCE), time.monotonic() + PATIENCE
    while not sent.done() and time.monotonic() < deadline:
        client.send(b"")
        server.recv(PATIENCE)
    sent.result(0)


def test_a_selector_lets_go_of_a_closed_connection(ends):
    client, _ = ends.pair()
    with selectors.DefaultSelector() as selector:
        selector.register(client, selectors.EVENT_READ)
        client.close()
        assert selector.unregister(client).fileobj is client


def test_a_refused_send_makes_the_descriptor_readable_once_there_is_room(ends):
    client, server = ends.pair(recv_depth=2, receive_limit=1)
    client.send(b"1"), client.send(b"2")
    client.flush(PATIENCE)
    with pytest.raises(TimeoutError):
        while True:
            client.send(b"3", timeout=0)
    assert not select.select([client], [], [], 0.02)[0]
    while server.poll():
        server.recv()
    assert select.select([client], [], [], PATIENCE)[0]
    client.send(b"4", timeout=0)
    assert not select.select([client], [], [], 0)[0]


def test_an_end_that_is_not_in_good_order_is_logged(ends, caplog, monkeypatch):
    monkeypatch.setattr("rdmacm_core.runtime.throttle.BURST", 1 << 30)
    listener = ends.listen()
    for how in "close", "abort":
        client, server = ends.join(listener)
        getattr(client, how)()
        assert server.poll(PATIENCE)
        ours = [r for r in caplog.records if f":{client.local_address.port} " in r.getMessage()]
        assert [record.levelname for record in ours] == ["WARNING"] * (how == "abort")


def test_one_large_message_leaves_no_mapping_behind(ends):
    def mapped():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmData:")[2].split()[0]) << 10

    listener = ends.listen()
    pairs = [ends.join(listener) for _ in range(50)]
    before = mapped()
    for client, server in pairs:
        client.send(bytes(100_000), timeout=0)
        server.recv(PATIENCE)
    assert mapped() - before < 10 << 20
