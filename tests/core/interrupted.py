"""Makes and ends connections while SIGALRM's handler raises, at moments that a seed chooses.

It runs as a process of its own: `python interrupted.py URL STEP TRIES`, against an echo server.
"""

import asyncio
import contextlib
import gc
import logging
import os
import random
import signal
import sys
import threading
import time

import rdmacm_core as rdma
from rdmacm_core import aio


class LimitReached(Exception):
    pass


KINDS = TimeoutError, LimitReached, KeyboardInterrupt, ValueError
raised = []
# Python drops what a handler raises inside a finalizer, and a Thread that is collected runs one.
clients = []


def interrupt(number, frame):
    raised.append(KINDS[len(raised) % len(KINDS)]("from the handler"))
    raise raised[-1]


def call_with_alarm(call, delay):
    before, result, caught = len(raised), None, []
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        result = call()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as error:
        caught.append(error)
    assert caught == raised[before:], f"the handler raised {raised[before:]}, and we saw {caught}"
    assert signal.getsignal(signal.SIGALRM) is interrupt
    for error in caught:
        error.__traceback__ = None
    return result


def descriptors_at_rest(expected=None):
    deadline = time.monotonic() + 30
    while True:
        gc.collect()
        time.sleep(0.01)
        found = len(os.listdir("/proc/self/fd"))
        at_rest = len(os.listdir("/proc/self/task")) == 1 and expected in (None, found)
        if at_rest or time.monotonic() > deadline:
            return found


def serve_one(step, delay):
    """Listen and take one client, with the alarm in `listen`, `accept` or a request's `accept`."""

    def client():
        with contextlib.suppress(rdma.RdmaError):
            rdma.connect(listener.addresses[0]).abort()

    def timed(name, call):
        nonlocal took
        if name != step:
            return call()
        began = time.monotonic()
        result = call_with_alarm(call, delay)
        took = time.monotonic() - began
        return result

    logging.getLogger("rdmacm.endpoint").setLevel(logging.ERROR)  # Clients are turned away.
    took = 0
    if listener := timed("listen", lambda: rdma.listen("iwarp://127.0.0.1:0")):
        with listener:
            clients.append(threading.Thread(target=client))
            clients[-1].start()
            taker = listener.get_request() if step == "request" else listener
            if conn := timed("request" if step == "request" else "accept", taker.accept):
                conn.abort()
            del taker
        clients[-1].join()
    return took


def attempt(url, step, delay):
    """Returns how long the step took."""
    if step in ("listen", "accept", "request"):
        return serve_one(step, delay)
    conn = rdma.connect(url) if step == "close" else None
    if conn:
        conn.send(b"something to linger for")
    began = time.monotonic()
    conn = call_with_alarm(conn.close if conn else lambda: rdma.connect(url), delay) or conn
    took = time.monotonic() - began
    if conn:
        conn.close()
    return took


async def echo_once(url):
    async with await aio.connect(url, timeout=30) as conn:
        await conn.send(b"still works")
        assert await conn.recv(30) == b"still works"


def main(url, step, tries):
    draw = random.Random(step).random
    signal.signal(signal.SIGALRM, interrupt)
    asyncio.run(echo_once(url))
    baseline = descriptors_at_rest()
    times = []
    while len(raised) < tries:
        if step == "start":  # Of the service thread, which has ended by now.
            while threading.active_count() > 1:
                time.sleep(0.005)
        if len(times) < 3:
            times.append(attempt(url, step, 0))
        else:
            attempt(url, step, 1e-6 + draw() * min(times))
    asyncio.run(echo_once(url))
    assert descriptors_at_rest(baseline) == baseline, os.listdir("/proc/self/fd")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
