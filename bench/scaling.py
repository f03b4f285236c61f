"""Checks that costs stay flat as things grow, and times start-up. Soft iWARP, two processes."""

import asyncio
import logging
import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import rdmacm_core as rdma
from rdmacm_core import aio

MIB = 1 << 20
SIZES = 0, 100, 20_000, 100_000, MIB, 5 * MIB  # Each way that a message can go.
IDLE_SECONDS = 30  # Long enough to take in keepalive.


def resident_kib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 1024


def count_of(what):
    return len(list(Path("/proc/self", what).iterdir()))


async def echo_server(pipe):
    async def echo(conn):
        try:
            while True:
                await conn.send(await conn.recv())
        except rdma.ConnectionClosed:
            await conn.close()

    async def accept_all():
        async for conn in listener:
            tasks.append(asyncio.create_task(echo(conn)))

    logging.disable()  # The clients that time a first connection leave with no goodbye.
    tasks = []
    async with aio.listen("iwarp://127.0.0.1:0") as listener:
        tasks.append(asyncio.create_task(accept_all()))
        pipe.send(listener.port)
        while await asyncio.to_thread(pipe.recv):
            pipe.send((resident_kib(), count_of("fd"), count_of("task"), time.process_time()))


def sink(pipe, size):
    with rdma.listen("iwarp://127.0.0.1:0") as listener:
        buffer = bytearray(b"x") * size
        pipe.send(listener.port)
        with listener.accept() as conn:
            while conn.recv_into(buffer):
                conn.send(b"!")


def run_echo_server(pipe):
    asyncio.run(echo_server(pipe))


def start(target, *arguments):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=target, args=(theirs, *arguments))
    process.start()
    return process, ours, f"iwarp://127.0.0.1:{ours.recv()}"


def many_connections(count):
    server, pipe, url = start(run_echo_server)

    def ask():
        pipe.send(True)
        return pipe.recv()

    rdma.connect(url).close()  # The first loads what all share.
    empty, own_descriptors = ask()[:2]
    began = time.perf_counter()
    conns = [rdma.connect(url) for _ in range(count)]
    per_connection = (time.perf_counter() - began) / count
    message, times = bytes(4096), []
    for _ in range(80):  # Enough to touch every receive slot.
        for conn in conns:
            began = time.perf_counter()
            conn.send(message)
            conn.recv()
            times.append(time.perf_counter() - began)
    for size in SIZES:
        for conn in conns:
            conn.send(bytes(size))
            conn.recv()
    time.sleep(2)
    before = ask()[3]
    time.sleep(IDLE_SECONDS)
    memory, descriptors, thread_count, after = ask()
    idle = (after - before) / IDLE_SECONDS
    print(
        f"| {count:,} | {per_connection * 1e6:.0f} | {statistics.median(times) * 1e6:.0f} "
        f"| {(memory - empty) / count:.0f} | {(descriptors - own_descriptors) / count:.1f} "
        f"| {thread_count} | {idle:.1%} |"
    )
    for conn in conns:
        conn.close()
    pipe.send(False)
    server.join()


def large_message(size):
    server, _, url = start(sink, size)
    message, rates = b"x" * size, []
    with rdma.connect(url) as conn:
        for _ in range(5):
            began = time.perf_counter()
            conn.send(message)
            conn.recv()
            rates.append(size / (time.perf_counter() - began) / 1e9)
        conn.send(b"")
    server.join()
    print(f"| {size // MIB:,} MiB | {statistics.median(rates):.2f} |")


def start_up():
    server, pipe, url = start(run_echo_server)
    programs = {
        "Python alone": "pass",
        "`import rdmacm_core`": "import rdmacm_core",
        "First connection": f"import rdmacm_core, os; rdmacm_core.connect({url!r}); os._exit(0)",
    }
    for label, program in programs.items():
        times = []
        for _ in range(9):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", program], check=True)
            times.append(time.perf_counter() - began)
        print(f"| {label} | {statistics.median(times) * 1e3:.0f} |")
    pipe.send(False)
    server.join()


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Connections | Connect, us | 4 KiB round trip, us ", end="")
    print("| KiB each | Descriptors each | Threads | Idle CPU |\n" + "|---" * 7 + "|")
    for count in (200, 2000):
        many_connections(count)
    print("\n| One message | GB/s |\n|---|---|")
    for size in (100 * MIB, 1024 * MIB):
        large_message(size)
    print("\n| From starting Python | ms |\n|---|---|")
    start_up()


if __name__ == "__main__":
    main()
