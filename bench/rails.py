"""Two rails beside one, between two network namespaces whose links have limited rates.

It needs root, `tc` and `nft`.

    python -m bench.rails [--turns 21] [--megabits 1000] [--json]
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import rdmacm_core as rdma
from tests.rails.cables import SERVER_HOSTS, Cables, Program
from tests.support.namespaces import running

URLS = [f"iwarp://{host}:7471" for host in SERVER_HOSTS]
SIZE = 8 << 20
PATIENCE = 30
WAYS = "write", "read", "send"
IDLE_CONNECTIONS, IDLE_SECONDS = 1000, 40  # Longer than `keepalive`, so that each rail is probed.
SPIN = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"


def serve() -> None:
    """Export a buffer to each client, echo its small messages and swallow the others."""
    buffer = bytearray(SIZE)

    def echo(conn: rdma.Connection) -> None:
        conn.send(conn.export(conn.register(buffer, "rw")).to_bytes())
        with suppress(rdma.ConnectionClosed):
            while True:
                if (size := conn.recv_into(buffer)) < 100:
                    conn.send(buffer[:size])

    with rdma.listen(address=URLS, rails=2) as listener:
        print("null", flush=True)
        while True:
            threading.Thread(target=echo, args=[listener.accept()], daemon=True).start()


class Client:
    """Each public method is an order that the parent may give."""

    def __init__(self) -> None:
        self._data = os.urandom(SIZE)
        self._buffer, self._ends = bytearray(self._data), {}
        for rails in 1, 2:
            conn = rdma.connect(address=URLS[:rails], rails=rails)
            remote = rdma.RemoteRegion.from_bytes(conn.recv(PATIENCE))
            self._ends[rails] = conn, conn.register(self._buffer), remote
            self.use(rails)
            self.await_rails(rails)

    def use(self, rails: float) -> None:
        self._conn, self._local, self._remote = self._ends[int(rails)]

    def await_rails(self, count: float) -> None:
        deadline = time.monotonic() + PATIENCE
        while sum(rail.up for rail in self._conn.rails) != count:
            assert time.monotonic() < deadline, self._conn.rails
            time.sleep(0.01)

    def write(self, seconds: float) -> float:
        return self._rate(lambda: self._conn.write(self._local, self._remote), seconds)

    def read(self, seconds: float) -> float:
        return self._rate(lambda: self._conn.read(self._local, self._remote), seconds)

    def send(self, seconds: float) -> float:
        return self._rate(lambda: self._conn.send(self._data), seconds)

    def round_trip(self, seconds: float) -> float:
        return statistics.median(self._times(self._echo, seconds))

    def pause(self, seconds: float) -> float:
        """The longest that a striped WRITE of 512 KiB took, beyond the usual."""
        local, remote = self._local[: 512 << 10], self._remote[: 512 << 10]
        times = self._times(lambda: self._conn.write(local, remote), seconds)
        return max(times) - statistics.median(times)

    def losses(self, seconds: float) -> int:
        """How often a rail was down after a WRITE."""
        down = []

        def step() -> None:
            self._conn.write(self._local[: 512 << 10], self._remote[: 512 << 10])
            down.append(not all(rail.up for rail in self._conn.rails))

        self._times(step, seconds)
        return sum(down)

    def _echo(self) -> None:
        self._conn.send(b"ping")
        self._conn.recv()

    def _rate(self, step: Callable[[], object], seconds: float) -> float:
        began = time.perf_counter()
        count = len(self._times(step, seconds))
        self._echo()
        return count * SIZE / (time.perf_counter() - began)

    def _times(self, step: Callable[[], object], seconds: float) -> list[float]:
        times, deadline = [], time.perf_counter() + seconds
        while (began := time.perf_counter()) < deadline:
            step()
            times.append(time.perf_counter() - began)
        return times


def obey() -> None:
    client = Client()
    for line in sys.stdin:
        order, *arguments = line.split()
        print(json.dumps(getattr(client, order)(*map(float, arguments))), flush=True)


def gain(client: Program, way: str, turns: int, seconds: float) -> float:
    """Two rails' figure over one's: the median over pairs of short turns, after one to settle."""

    def turn(rails: int) -> float:
        client.ask("use", rails)
        return client.ask(way, seconds)

    return statistics.median([1 / turn(1) * turn(2) for _ in range(turns + 1)][1:])


def pause(cables: Cables, client: Program, cut: Callable[[int], None], seconds: float) -> float:
    pauses = []
    for link in 0, 1, 0:
        client.tell("pause", seconds)
        time.sleep(0.2)
        cut(link)
        pauses.append(client.hear())
        client.ask("await_rails", 1)
        cables.restore(link)
        client.ask("await_rails", 2)
    return statistics.median(pauses)


def measure(turns: int, megabits: int) -> dict[str, float]:
    with ExitStack() as stack:
        cables = Cables(stack)
        cables.start(cables.server, "bench.rails", "--role", "server").hear()
        client = cables.start(cables.client, "bench.rails", "--role", "client")
        results = {
            f"no limit, {way}: two rails / one": gain(client, way, turns, 0.1)
            for way in (*WAYS, "round_trip")
        }
        cables.limit(0, megabits)
        for label, rate in ("4 to 1", megabits // 4), ("equal rates", megabits):
            cables.limit(1, rate)
            for way in WAYS:
                name = f"{label}, {way}: two rails / the faster alone"
                results[name] = gain(client, way, turns // 7, 0.5)
        results["pause after a reset, ms"] = 1e3 * pause(
            cables, client, cables.reset_connections, 0.5
        )
        results["pause after silence, ms"] = 1e3 * pause(cables, client, cables.drop_packets, 1.2)
        for _ in range(4 * len(os.sched_getaffinity(0))):
            stack.enter_context(running(sys.executable, "-c", SPIN))
        results["false alarms with four busy processes a core"] = client.ask("losses", 5)
        return results


def idle_cost() -> float:
    """The share of a core that one end of many idle connections takes. Both ends are in here."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    urls = ["iwarp://127.0.0.1:0", "iwarp://127.0.0.2:0"]
    with rdma.listen(address=urls, rails=2) as listener, ThreadPoolExecutor(1) as pool:
        ends = []
        for _ in range(IDLE_CONNECTIONS):
            accepted = pool.submit(listener.accept, PATIENCE)
            ends += rdma.connect(address=listener.addresses, rails=2), accepted.result()
        time.sleep(2)
        assert all(sum(rail.up for rail in conn.rails) == 2 for conn in ends)
        began = time.process_time()
        time.sleep(IDLE_SECONDS)
        cost = (time.process_time() - began) / IDLE_SECONDS / 2
        for conn in ends:
            conn.close()
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=21, help="at least 7")
    parser.add_argument("--megabits", type=int, default=1000, help="the rate of the faster link")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--role", choices=["server", "client"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        return serve() if options.role == "server" else obey()
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        return print("Rails are not measured, since network namespaces need root.")
    results = measure(options.turns, options.megabits)
    results[f"{IDLE_CONNECTIONS:,} idle connections on two rails, % of a core"] = 100 * idle_cost()
    if options.json:
        return print(json.dumps(results, indent=2))
    print("| Rails | |", "|---|---|", sep="\n")
    for name, value in results.items():
        print(f"| {name} | {value:.2f} |")


if __name__ == "__main__":
    main()
