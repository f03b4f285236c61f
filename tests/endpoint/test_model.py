"""Seeded mixes of messages, timeouts, cancellations and transfers, checked against a model."""

import asyncio
import contextlib
import random
import time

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
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        await asyncio.sleep(rng.choice([0, 0, 0, 0, 0.0005]))
    time.sleep(rng.choice([0, 0.003]))  # The loop is busy, and the connection carries on.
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
            if rng.random() < 0.2:
                await give_up(rng, task)
            elif rng.random() < 0.3:
                await asyncio.sleep(0.002)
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
        while b"end" not in received:
            while rng.random() < 0.9 and await conn.poll():  # Most faults need an empty inbox.
                await receive(False, 0)
            task = tasks.create_task(receive(rng.random() < 0.5, rng.choice([0, 0.001, 0.05])))
            if rng.random() < 0.7:
                await give_up(rng, task)
                await receive(rng.random() < 0.5, rng.choice([0, 0.001]))
            else:
                await task
    assert received.pop() == b"end"
    return received


class Model:
    """What both ends' memory would hold if transfers took effect one by one.

    A byte that a stopped transfer may or may not have changed is -1.
    """

    def __init__(self, real):
        self.real, self.model = real, real.astype(np.int16)

    def apply(self, reads, here, there, size, stopped):
        here, there = self.model[0, here : here + size], self.model[1, there : there + size]
        source, sink = (there, here) if reads else (here, there)
        sink[:] = np.where(sink == source, sink, -1) if stopped else source

    def check(self):
        wrong = np.argwhere((self.model != self.real) & (self.model != -1))
        assert not len(wrong), f"{len(wrong)} bytes are wrong, the first at {wrong[0]}"
        self.model[:] = self.real


async def transfer_all(rng, conn, regions, model, rounds):
    """Returns the numbers of the transfers that finished."""
    finished, numbers = [], iter(range(1 << 30))
    for _ in range(rounds):
        started = []
        for _ in range(rng.randrange(2, 7)):
            reads, size, number = rng.random() < 0.5, rng.choice(SPAN_SIZES), next(numbers)
            span = rng.randint(0, MEMORY - size), rng.randint(0, MEMORY - size), size
            start = conn.start_read if reads else conn.start_write
            transfer = start(*regions, [span], notify=message(b"n", number))
            started.append((number, transfer, reads, span))
        if rng.random() < 0.3:
            rng.choice(started)[1].stop()
        for number, transfer, reads, span in started:
            try:
                await transfer.wait(PATIENCE)
                finished.append(number)
            except rdma.RdmaOSError:
                assert transfer.cancelled
            model.apply(reads, *span, transfer.cancelled)
        model.check()
    return finished


async def play_client(seed, settings, memory):
    async with await aio.connect(**settings) as conn, asyncio.timeout(PATIENCE):
        regions = conn.register(memory[0]), rdma.RemoteRegion.from_bytes(await conn.recv())
        results = await asyncio.gather(
            send_all(random.Random(f"{seed} sends"), conn, 300),
            transfer_all(random.Random(f"{seed} transfers"), conn, regions, Model(memory), 15),
        )
        await conn.send(b"end")
        await conn.recv()
        return results


async def play(seed, settings):
    """The client has a loop of its own, so that its messages come while ours is busy."""
    memory = np.random.default_rng(seed).integers(0, 256, (2, MEMORY), np.uint8)

    async def serve(listener):
        async with await listener.accept(PATIENCE) as conn, asyncio.timeout(PATIENCE):
            await conn.send(conn.export(conn.register(memory[1], "rw")).to_bytes())
            received = await receive_all(random.Random(f"{seed} receives"), conn)
            await conn.send(b"thanks")
            return received

    async with await aio.listen(**settings) as listener:
        client = play_client(seed, settings | {"address": listener.addresses}, memory)
        return await asyncio.gather(asyncio.to_thread(asyncio.run, client), serve(listener))


SEEDS = [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("setup", SETUPS)
def test_a_connection_does_what_the_model_does(setup, seed):
    (sent, finished), received = asyncio.run(play(seed, SETUPS[setup]))
    numbers = {b"m": [], b"n": []}
    for each in received:
        assert each == each[:5] * (len(each) // 5)
        numbers[each[:1]].append(int.from_bytes(each[1:5]))
    assert numbers[b"m"] == sorted(set(numbers[b"m"]))
    assert sent <= set(numbers[b"m"])
    assert numbers[b"n"] == finished
