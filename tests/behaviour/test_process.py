"""Importing and exiting, each in an interpreter of its own."""

import subprocess
import sys
import textwrap

import pytest

from rdmacm_core.testing.rig import Rig
from tests.support.targets import SOFT_TARGETS


def run_quietly(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.stderr, run.returncode) == ("", 0)


def test_importing_starts_no_thread_and_opens_no_descriptor():
    run_quietly("""
        import os
        def held():
            return [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]
        before = held()
        from rdmacm_core import *
        import rdmacm_core.aio, rdmacm_core.pure, rdmacm_ib, rdmacm_iwarp, rdmacm_roce
        assert held() == before
    """)


@pytest.mark.parametrize("target", SOFT_TARGETS.values(), ids=SOFT_TARGETS)
def test_exiting_with_a_live_connection_is_quiet_and_loses_nothing(target):
    script = """
        import sys, threading, rdmacm_core as rdma
        connection = rdma.connect(sys.argv[1])
        def wait():
            try:
                connection.recv()
            except rdma.ConnectionClosed:
                pass
        threading.Thread(target=wait, daemon=True).start()
        connection.send(b"last words")
    """
    with Rig(target) as rig:
        listener = rig.listen()
        accepting = rig.start(lambda: rig.adopt(listener.accept(timeout=60)))
        run_quietly(script, str(listener.addresses[0]))
        assert accepting.result().recv(timeout=rig.patience) == b"last words"
