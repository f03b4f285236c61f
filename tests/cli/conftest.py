import subprocess
import sys
from typing import NamedTuple

import pytest

from rdmacm_core.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def rdmacm(monkeypatch, capsys):
    """Run the command in this process. An exception other than its exit fails the test."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rdmacm", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return Outcome(caught.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def server():
    """Start the command with --listen in another process. Gives that, and its address."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "rdmacm_core.cli", *map(str, arguments), "--listen"]
        pipe = subprocess.PIPE
        started.append(process := subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True))
        line = process.stdout.readline()
        assert line.startswith("listening on "), process.communicate(timeout=30)
        return process, line.split()[-1]

    yield start
    for process in started:
        with process:
            process.kill()
