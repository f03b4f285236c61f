"""Times what a caller can still do while a transfer of 1 GiB is under way, and starting one."""

import statistics
import threading
import time
from contextlib import suppress

import jobs
import numpy

import rdmacm_core as rdma

REGION = 128 << 20
GIBIBYTE = [(0, 0, REGION)] * 8
MANY_SPANS = 100_000


def serve(_):
    listener = rdma.listen("iwarp://127.0.0.1:0")
    jobs.announce(f"iwarp://127.0.0.1:{listener.port}")
    conn = listener.accept()
    conn.send(conn.export(conn.register(numpy.ones(REGION, "u1"), "rw")).to_bytes())

    def echo():
        with suppress(rdma.ConnectionClosed):
            while True:
                conn.send(conn.recv())

    threading.Thread(target=echo).start()
    for _ in jobs.turns():
        pass


def milliseconds(call):
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1e3


def run(url):
    with rdma.connect(url) as conn:
        regions = conn.register(numpy.ones(REGION, "u1")), rdma.RemoteRegion.from_bytes(conn.recv())
        for way in jobs.turns():
            figures = measure(conn, getattr(conn, f"start_{way}"), regions)
            jobs.report({f"{way} {name}": value for name, value in figures.items()})


def measure(conn, start, regions):
    whole = milliseconds(lambda: start(*regions, GIBIBYTE).wait())

    transfer, round_trips = start(*regions, GIBIBYTE), []
    while not transfer.done():
        round_trips.append(milliseconds(lambda: (conn.send(b"ping"), conn.recv())))

    transfer = start(*regions, GIBIBYTE)
    time.sleep(whole / 3e3)
    cancel = milliseconds(transfer.cancel)
    assert transfer.cancelled

    offsets = numpy.random.default_rng(0).permutation(MANY_SPANS) * 1024
    spans = numpy.stack([offsets, offsets[::-1], numpy.full(MANY_SPANS, 1024)], axis=1)
    copy, started = statistics.median(milliseconds(spans.copy) for _ in range(5)), []
    starting = milliseconds(lambda: started.append(start(*regions, spans)))
    started[0].wait()
    round_trip = statistics.median(round_trips)
    return {
        "whole": whole,
        "round_trip": round_trip,
        "cancel": cancel,
        "copy": copy,
        "start": starting,
    }
