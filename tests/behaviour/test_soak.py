"""The soak runs, and its verdict can be trusted either way."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SABOTAGE = """
import sys
from rdmacm_core import Connection
from tests.soak.__main__ import main
recv = Connection.recv
{}
sys.exit(main(["--seconds", "1", "--patience", "6", "iwarp://127.0.0.1:0"]))
"""


def soak(sabotage):
    command = [sys.executable, "-c", SABOTAGE.format(sabotage)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=110)


def test_short_soak_passes():
    run = soak("")
    assert run.returncode == 0, run.stdout + run.stderr


def test_soak_reports_a_damaged_message():
    run = soak(
        "def damaging(self, timeout):\n"
        "    message = recv(self, timeout)\n"
        "    message[-1] ^= len(message) % 8 == 0\n"
        "    return message\n"
        "Connection.recv = damaging"
    )
    assert run.returncode == 1
    assert "is damaged" in run.stdout
