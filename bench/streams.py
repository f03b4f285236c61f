"""asyncio streams over RDMA beside asyncio's own over TCP, in one run.

One server process and one client run the same code on both. The two take short turns, and the
speed-up is the median over pairs of turns, so that a host whose speed drifts treats both alike.

    python bench/streams.py [--transport iwarp] [--rounds 21] [--seconds 0.1] [CASE ...]
"""

import argparse
import asyncio
import multiprocessing
import operator
import statistics
import struct
import time
from multiprocessing.connection import Connection

from rdmacm_core import aio

CASES = {
    "64 B round trip": (64, 1),
    "64 KiB round trip": (64 << 10, 1),
    "1 KiB writes": (1 << 10, 1000),
    "64 KiB writes": (64 << 10, 100),
    "1 MiB writes": (1 << 20, 16),
}
"""The size of a write, and how many the server awaits before it answers."""
PLAN = struct.Struct("<II")


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    size, count = PLAN.unpack(await reader.readexactly(PLAN.size))
    reply, left = bytes(size if count == 1 else 1), size * count
    while data := await reader.read(left):
        if not (left := left - len(data)):
            writer.write(reply)
            await writer.drain()
            left = size * count
    writer.close()


def serve(pipe: Connection, transport: str) -> None:
    async def both() -> None:
        tcp = await asyncio.start_server(answer, "127.0.0.1", 0)
        rdma = await aio.start_server(answer, f"{transport}://127.0.0.1:0")
        pipe.send((tcp.sockets[0].getsockname()[1], str(rdma.addresses[0])))
        await rdma.serve_forever()

    asyncio.run(both())


async def turn(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, size: int, count: int, span: float
) -> float:
    """Seconds for one write."""
    data, writes, started = bytes(size), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < span:
        for _ in range(count):
            writer.write(data)
            await writer.drain()
        await reader.readexactly(size if count == 1 else 1)
        writes += count
    return elapsed / writes


async def compare(places: tuple[int, str], name: str, rounds: int, seconds: float) -> None:
    streams = [
        await asyncio.open_connection("127.0.0.1", places[0]),
        await aio.open_connection(places[1]),
    ]
    for _, writer in streams:
        writer.write(PLAN.pack(*CASES[name]))
    turns = [[await turn(*each, *CASES[name], seconds) for each in streams] for _ in range(rounds)]
    for _, writer in streams:
        writer.close()
        await writer.wait_closed()
    tcp, rdma = zip(*turns, strict=True)
    low, middle, high = statistics.quantiles(map(operator.truediv, tcp, rdma))
    times = " | ".join(f"{statistics.median(each) * 1e6:.1f}" for each in (tcp, rdma))
    print(f"| {name} | {times} | {middle:.2f} | {low:.2f} to {high:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--transport", default="iwarp")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of a turn")
    options = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs, options.transport), daemon=True).start()
    theirs.close()
    places = ours.recv()
    print(
        f"| Streams | TCP, us | `{options.transport}://`, us | Speed-up | Quartiles |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for name in options.cases:
        asyncio.run(compare(places, name, options.rounds, options.seconds))


if __name__ == "__main__":
    main()
