"""Signal handlers that use the connections which they interrupt, or raise half way through."""

import os
import random
import signal
import time
from contextlib import suppress

import pytest

import rdmacm_core as rdma
from tests.endpoint.scripted import PATIENCE

# These tests have SIGALRM to themselves.
pytestmark = pytest.mark.timeout(120, method="thread")


class TimeIsUp(Exception):
    pass


@pytest.fixture
def alarm():
    """Runs a handler on this thread after a delay."""

    def set_alarm(handler, delay):
        signal.signal(signal.SIGALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_REAL, delay)

    before = signal.getsignal(signal.SIGALRM)
    yield set_alarm
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def raise_time_is_up():
    raise TimeIsUp


def drain(conn):
    messages = []
    with suppress(rdma.PeerClosed):
        while True:
            messages.append(conn.recv(PATIENCE))
    return messages


@pytest.mark.parametrize("seed", range(3))
def test_a_handler_closes_twenty_connections_that_are_being_sent_on(ends, alarm, seed):
    listener = ends.listen()
    pairs = [ends.join(listener) for _ in range(20)]
    alarm(
        lambda: [client.close() for client, _ in pairs], 0.001 + random.Random(seed).random() / 200
    )
    with pytest.raises(rdma.ConnectionClosed, match="closed from this side"):
        while True:
            for client, _ in pairs:
                client.send(b"x" * 5000)
    for client, server in pairs:
        assert len(drain(server)) == client.stats.messages_sent


def test_a_handler_sends_while_its_thread_waits_in_recv(ends, alarm):
    client, server = ends.pair()
    ends.submit(lambda: server.send(server.recv(PATIENCE)))
    alarm(lambda: client.send(b"x" * 100_000, PATIENCE), 0.02)
    assert client.recv(PATIENCE) == b"x" * 100_000


@pytest.mark.parametrize("size", [10, 20_000, 300_000])
def test_a_handler_sends_while_its_thread_is_sending(ends, alarm, size):
    client, server = ends.pair()
    received, chance, handled = ends.submit(drain, server), random.Random(size), []
    sent = 0
    for round in range(20):
        alarm(lambda: handled.append(client.send(b"h" * size)), 1e-5 + chance.random() / 2000)
        while len(handled) == round:
            client.send(b"m" * size)
            sent += 1
    client.close()
    assert sorted(received.result()) == [b"h" * size] * 20 + [b"m" * size] * sent


@pytest.mark.parametrize("size", [10, 20_000, 3 << 20])
def test_an_interrupted_send_goes_whole_or_not_at_all_and_the_counter_tells(ends, alarm, size):
    client, server = ends.pair()
    received, chance, expected = ends.submit(drain, server), random.Random(size), []
    for number in range(30):
        message, before = bytes([number]) * size, client.stats.messages_sent
        with pytest.raises(TimeIsUp):
            alarm(raise_time_is_up, 1e-5 + chance.random() / 2000)
            while True:
                client.send(message)
        expected += [message] * (client.stats.messages_sent - before)
    client.close()
    assert received.result() == expected


def test_a_send_that_is_interrupted_while_it_waits_delivers_nothing(ends, alarm):
    client, server = ends.pair(receive_limit=1)
    client.send(b"fills the inbox")
    alarm(raise_time_is_up, 0.05)
    with pytest.raises(TimeIsUp):
        client.send(bytes(1 << 20))
    received = ends.submit(drain, server)
    client.send(b"next", PATIENCE)
    client.close()
    assert received.result() == [b"fills the inbox", b"next"]


@pytest.mark.parametrize("into", [False, True])
def test_a_message_that_comes_while_a_handler_runs_outlasts_its_exception(ends, alarm, into):
    client, server = ends.pair()
    message, buffer = random.Random(0).randbytes(1 << 20), bytearray(1 << 20)

    def handler():
        server.send(message, PATIENCE)
        server.flush(PATIENCE)
        client.poll()
        raise TimeIsUp

    alarm(handler, 0.02)
    with pytest.raises(TimeIsUp):
        client.recv_into(buffer) if into else client.recv()
    buffer.clear()
    assert client.recv(PATIENCE) == message


def test_a_paused_peer_gets_its_time_however_often_a_read_is_interrupted(ends, client, alarm):
    process, conn = client("""
        conn.send(conn.export(conn.register(bytearray(100), "r")).to_bytes())
        input()
    """)
    remote = rdma.RemoteRegion.from_bytes(conn.recv(PATIENCE))
    conn.read(local := conn.register(bytearray(100)), remote, PATIENCE)
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    interruptions = []

    def interrupt():
        interruptions.append(None)
        if len(interruptions) < 3:
            alarm(interrupt, 0.02)
        else:
            ends.submit(lambda: (time.sleep(0.02), os.kill(process.pid, signal.SIGCONT)))
        raise TimeIsUp

    alarm(interrupt, 0.02)
    with pytest.raises(TimeIsUp):
        conn.read(local, remote)
    assert len(interruptions) == 3
    conn.read(local, remote, PATIENCE)
