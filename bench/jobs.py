"""The jobs, and how each is timed. The runner names each in turn to both processes of a peer."""

import json
import os
import statistics
import sys
import time
from contextlib import contextmanager, suppress

SMALL = 64
LARGE = 1 << 20
READ_SIZE = 4096
READ_BATCH = 256

ROUND_TRIPS = 2000
WARM_UP = 200
LARGE_MESSAGES = 256
SMALL_MESSAGES = 10_000
CONNECTIONS = 100
READ_BATCHES = 40

_figures = {}
report = _figures.update


def announce(address):
    print(json.dumps(address), flush=True)


def turns():
    """Yield each job that comes on standard input, and answer with its figures."""
    cores = os.sched_getaffinity(0)
    for line in sys.stdin:
        job = line.strip()
        if job == "one_core":
            pin({min(cores)})
            yield "round_trip"
            pin(cores)
            figures = {job: _figures["round_trip"]} if _figures else {}
        else:
            yield job
            figures = _figures
        print(json.dumps(figures), flush=True)
        _figures.clear()


def pin(cores):
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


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
def cpu(name, amount):
    """The runner adds the two processes' figures."""
    began = time.process_time()
    yield
    report(**{name: (time.process_time() - began) / amount})


def cpu_per_gigabyte():
    return cpu("cpu", LARGE * LARGE_MESSAGES / 1e9)


def cpu_per_connection():
    return cpu("connection_cpu", CONNECTIONS)


def stream_rate():
    return rate("stream", LARGE * LARGE_MESSAGES / 1e9)
