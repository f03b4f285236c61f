"""A pytest plugin for runs under ASan: fork only while the process's other threads sleep.

gcc 12's ASan does not take its allocator's locks for a fork. A child that is forked while another
thread holds one, as a thread does while it starts, hangs in a later malloc.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

PATIENCE = 1.0


def _another_thread_runs():
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state != "S" and int(task.name) != threading.get_native_id():
                return True
    return False


def _wait_for_quiet():
    deadline = time.monotonic() + PATIENCE
    while _another_thread_runs() and time.monotonic() < deadline:
        time.sleep(0.001)


os.register_at_fork(before=_wait_for_quiet)
