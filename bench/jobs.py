"""The jobs, and how each is timed. Both processes of a peer run them in the same order."""

import json
import statistics
import time
from contextlib import contextmanager

SMALL = 64
LARGE = 1 << 20
READ_SIZE = 4096
READ_BATCH = 256

ROUND_TRIPS = 10_000
WARM_UP = 500
LARGE_MESSAGES = 1024
SMALL_MESSAGES = 50_000
CONNECTIONS = 500
READ_BATCHES = 100


def report(**figures):
    print(json.dumps(figures), flush=True)


def report_round_trips(stamps):
    """`stamps` are clock readings between consecutive round trips."""
    times = sorted(b - a for a, b in zip(stamps[WARM_UP:], stamps[WARM_UP + 1 :], strict=False))
    report(round_trip=statistics.median(times) * 1e6, p99=times[len(times) * 99 // 100] * 1e6)


@contextmanager
def rate(name, amount):
    began = time.perf_counter()
    yield
    report(**{name: amount / (time.perf_counter() - began)})


@contextmanager
def cpu_per_gigabyte():
    """The runner adds the two processes' figures."""
    began = time.process_time()
    yield
    report(cpu=(time.process_time() - began) / (LARGE * LARGE_MESSAGES / 1e9))


def stream_rate():
    return rate("stream", LARGE * LARGE_MESSAGES / 1e9)
