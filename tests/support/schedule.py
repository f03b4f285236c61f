"""Checks that something happens on time, however busy the machine is."""

import threading
import time
from contextlib import contextmanager

BEAT = 0.005


@contextmanager
def on_schedule(earliest, latest):
    """The block must take between so many seconds.

    A thread keeps a beat meanwhile, and twice the time by which it falls behind is forgiven.
    """
    stop, beats = threading.Event(), 0

    def keep_the_beat():
        nonlocal beats
        while not stop.wait(BEAT):
            beats += 1

    began = time.monotonic()
    (thread := threading.Thread(target=keep_the_beat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    took = time.monotonic() - began
    behind = took - beats * BEAT
    assert earliest <= took <= latest + 2 * behind + 0.05, f"{took=:.3f} s, {behind=:.3f} s"
