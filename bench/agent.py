"""What an Agent costs beside a bare connection, and with many peers and many shares.

python bench/agent.py [--url URL] [--rounds 11] [blocks] [peers] [shares]
"""

import argparse
import functools
import multiprocessing
import resource
import time
from contextlib import contextmanager

import numpy as np
import psutil
from pairs import RATIO_HEADING, ratio_row

import rdmacm_core as rdma

BLOCKS, LAYERS = 128, 32


@contextmanager
def other_process(run, *arguments):
    """Yields our end of a pipe to `run`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join(10)
        process.kill()


def seconds(call, count=1):
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def new_cache(size):
    return np.zeros((LAYERS, 2 * BLOCKS, size), np.uint8)


def own_blocks(pipe, url, size):
    cache = new_cache(size) + np.arange(2 * BLOCKS, dtype=np.uint8)[:, None]
    with rdma.Agent(url) as agent, rdma.listen(url) as listener:
        pipe.send(
            ([agent.share(agent.register(each, "r")) for each in cache], listener.addresses[0])
        )
        with listener.accept() as conn:
            pipe.send([conn.export(conn.register(each, "r")) for each in cache])
            pipe.poll(None)


def blocks(url, rounds):
    """Each of 32 layers gives 128 scattered blocks. The two ways take turns."""
    yield RATIO_HEADING
    for size in 4096, 65536:
        cache, random = new_cache(size), np.random.default_rng(0)
        ours, theirs = (random.permutation(2 * BLOCKS)[:BLOCKS] for _ in range(2))
        spans = np.column_stack([ours, theirs, np.ones(BLOCKS, int)]) * size
        with other_process(own_blocks, url, size) as pipe:
            handles, address = pipe.recv()
            with rdma.Agent() as agent, rdma.connect(address) as conn:
                ways = [
                    (agent.read, [agent.register(each) for each in cache], handles),
                    (conn.read_many, [conn.register(each) for each in cache], pipe.recv()),
                ]
                whole = [functools.partial(*way, spans) for way in ways]
                for read in whole:
                    cache[:] = 0
                    read()
                    assert (cache[:, ours] == theirs[:, None]).all()
                count = max(int(0.1 / seconds(whole[1])), 1)
                times = [[seconds(read, count) for read in whole] for _ in range(rounds)]
                single = [functools.partial(read, a[0], b[0], spans[:1]) for read, a, b in ways]
                delays = [[seconds(read, 200) for read in single] for _ in range(rounds)]
        rates = LAYERS * BLOCKS * size / 1e9 / np.array(times).T
        agents, bare = np.median(rates, axis=1)
        titles = (
            "Agent",
            f"Blocks of {size >> 10} KiB: {agents:.2f} GB/s",
            f"Connection: {bare:.2f}",
        )
        yield ratio_row(titles, *rates, ">= 0.95")
        agents, bare = np.median(delays, axis=0) * 1e6
        titles = "Agent", f"One such block: {agents:.0f} us", f"Connection: {bare:.0f}"
        yield ratio_row(titles, *np.array(delays).T)


def resident():
    return psutil.Process().memory_info().rss


def own_many(pipe, url, count):
    owners = [rdma.Agent(url) for _ in range(count)]
    pipe.send([owner.share(owner.register(b"x", "r")) for owner in owners])
    pipe.poll(None)


def read_from_all(pipe, handles):
    with rdma.Agent(connect_timeout=60) as agent:
        local = agent.register(bytearray(len(handles)))

        def read(indices):
            for transfer in [agent.start_read(local[n : n + 1], handles[n]) for n in indices]:
                transfer.wait()

        read([0])
        others, before = range(1, len(handles)), resident()
        first, again = seconds(lambda: read(others)), seconds(lambda: read(others), 10)
        pipe.send(np.array([first * 1e3, again * 1e6, (resident() - before) / 1024]) / len(others))


def peers(url, rounds):
    yield "\n| Peers | Each: first read, ms | Later, us | Memory, KiB |\n|---|---|---|---|"
    for count in 20, 200:
        with (
            other_process(own_many, url, count + 1) as owners,
            other_process(read_from_all, owners.recv()) as reader,
        ):
            yield "| {} | {:.2f} | {:.0f} | {:.0f} |".format(count, *reader.recv())


def share_many(pipe, url, count):
    with rdma.Agent(url) as agent:
        region, before = agent.register(bytearray(count), "r"), resident()
        began = time.perf_counter()
        handles = [agent.share(region[n : n + 1], ttl=1000) for n in range(count)]
        sharing, memory = time.perf_counter() - began, resident() - before
        revoking = seconds(lambda: agent.revoke(handles.pop()), count)
        pipe.send((sharing / count * 1e6, revoking * 1e6, memory / count))


def shares(url, rounds):
    yield "\n| Live shares | For each: share, us | revoke, us | Memory, bytes |\n|---|---|---|---|"
    for count in 10_000, 100_000:
        with other_process(share_many, url, count) as pipe:
            yield "| {} | {:.0f} | {:.0f} | {:.0f} |".format(count, *pipe.recv())


def main():
    parts = {"blocks": blocks, "peers": peers, "shares": shares}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--url", default="iwarp://127.0.0.1:0")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for name in options.parts:
        print(*parts[name](options.url, options.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
