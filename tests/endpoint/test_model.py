"""Seeded mixes of messages, timeouts, cancellations and transfers, checked against a model."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core import aio

PATIENCE = 30
MEMORY = 1 << 20
MESSAGE_SIZES = [5, 5, 5, 100, 3000, 20_000, 200_000]
SPAN_SIZES = [4, 4096, 100_000, MEMORY // 2, MEMORY]
SETUPS = {
    "iwarp": {"address": "iwarp://127.0.0.1:0"},
    "roce": {"address": "roce://127.0.0.1:0"},
    "shm": {"address": "shm://127.0.0.1:0"},
    "two rails": {"address": ["iwarp://127.0.0.1:0", "iwarp://127.0.0.2:0"], "rails": 2},
}


def message(kind, number, size=5):
    return (kind + number.to_bytes(4)) * (size // 5)


async def give_up(rng, task):
    """Cancel the task at some point of its life, and then await it or not."""
    for _ in range(rng.randrange(4)):
        await asyncio.sleep(rng.choice([0, 0, 0.0005]))
    task.cancel()
    if rng.random() < 0.3:
        await asyncio.wait([task])


async def send_all(rng, conn, count):
    """Returns the numbers whose `send` returned. Each of the others may arrive or not."""
    sent = set()

    async def send(number, timeout):
        with contextlib.suppress(rdma.Timeout):
            await conn.send(message(b"m", number, rng.choice(MESSAGE_SIZES)), timeout)
            sent.add(number)

    async with asyncio.TaskGroup() as tasks:
        for number in range(count):
            task = tasks.create_task(send(number, rng.choice([None, None, None, 0.001])))
            await (give_up(rng, task) if rng.random() < 0.2 else asyncio.sleep(0.0002))
    return sent


async def receive_all(rng, conn):
    """Returns the messages in the order in which calls returned them."""
    received, buffer = [], bytearray(max(MESSAGE_SIZES))

    async def receive(into, timeout):
        with contextlib.suppress(rdma.Timeout):
            if into:
                size = await conn.recv_into(buffer, timeout)
                received.append(bytes(buffer[:size]))
            else:
                received.append(bytes(await conn.recv(timeout)))

    async with asyncio.TaskGroup() as tasks:
        while b"end" not in received[-3:]:
            task = tasks.create_task(receive(rng.random() < 0.5, rng.choice([0, 0.001, 0.05])))
            if rng.random() < 0.7:
                await give_up(rng, task)
                await receive(rng.random() < 0.5, rng.choice([0, 0.001]))
            else:
                await task
    assert received.pop() == b"end"
    return received


class Memories:
    """Both ends' memory, beside what it would hold if transfers took effect one by one.

    In the model, -1 is a byte that a stopped transfer may or may not have changed.
    """

    def __init__(self, seed, client, server):
        self.real = np.random.default_rng(seed).integers(0, 256, (2, MEMORY), np.uint8)
        self.model = self.real.astype(np.int16)
        self.local = client.register(self.real[0])
        self.remote = server.export(server.register(self.real[1], "rw"))

    def apply(self, reads, here, there, size, stopped):
        here, there = self.model[0, here : here + size], self.model[1, there : there + size]
        source, sink = (there, here) if reads else (here, there)
        sink[:] = np.where(sink == source, sink, -1) if stopped else source

    def check(self):
        wrong = np.argwhere((self.model != self.real) & (self.model != -1))
        assert not len(wrong), f"{len(wrong)} bytes are wrong, the first at {wrong[0]}"
        self.model[:] = self.real


async def transfer_all(rng, conn, memories, rounds):
    """Returns the numbers of the transfers that finished."""
    finished, numbers = [], iter(range(1 << 30))
    for _ in range(rounds):
        started = []
        for _ in range(rng.randrange(2, 7)):
            reads, size, number = rng.random() < 0.5, rng.choice(SPAN_SIZES), next(numbers)
            span = rng.randint(0, MEMORY - size), rng.randint(0, MEMORY - size), size
            start = conn.start_read if reads else conn.start_write
            transfer = start(memories.local, memories.remote, [span], notify=message(b"n", number))
            started.append((number, transfer, reads, span))
        if rng.random() < 0.3:
            rng.choice(started)[1].stop()
        for number, transfer, reads, span in started:
            try:
                await transfer.wait(PATIENCE)
                finished.append(number)
            except rdma.RdmaOSError:
                assert transfer.cancelled
            memories.apply(reads, *span, transfer.cancelled)
        memories.check()
    return finished


async def play(seed, settings):
    rngs = [random.Random(f"{seed} {part}") for part in range(3)]
    async with await aio.listen(**settings) as listener:
        settings = settings | {"address": list(map(str, listener.addresses))}
        client, server = await asyncio.gather(aio.connect(**settings), listener.accept())
    async with client, server, asyncio.timeout(PATIENCE):
        receiving = asyncio.create_task(receive_all(rngs[0], server))
        sent, finished = await asyncio.gather(
            send_all(rngs[1], client, 150),
            transfer_all(rngs[2], client, Memories(seed, client, server), 12),
        )
        await client.send(b"end")
        return sent, finished, await receiving


SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("setup", SETUPS)
def test_a_connection_does_what_the_model_does(setup, seed):
    sent, finished, received = asyncio.run(play(seed, SETUPS[setup]))
    numbers = {b"m": [], b"n": []}
    for each in received:
        assert each == each[:5] * (len(each) // 5)
        numbers[each[:1]].append(int.from_bytes(each[1:5]))
    assert numbers[b"m"] == sorted(set(numbers[b"m"]))
    assert sent <= set(numbers[b"m"])
    assert numbers[b"n"] == finished
