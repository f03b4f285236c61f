"""The released rdmacm, built from this repository's history, to run beside today's.

`start(script, ...)` runs a Python file on it. Mark tests that use it `released`.
"""

import fcntl
import functools
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMIT = "d957924"
HOME = ROOT / "build" / f"released-{COMMIT}"


def export(folder, *paths):
    """Write the released tree, or those paths of it, into a folder."""
    archive = subprocess.check_output(["git", "archive", COMMIT, *paths], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


@functools.cache
def site():
    """Where it is installed. The first call in a checkout builds it."""
    HOME.parent.mkdir(exist_ok=True)
    with open(HOME.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not HOME.exists():
            with tempfile.TemporaryDirectory(dir=HOME.parent) as scratch:
                export(scratch)
                offline = ["--no-deps", "--no-index", "--no-build-isolation"]
                pip = [sys.executable, "-m", "pip", "install", "-q", *offline]
                subprocess.run([*pip, "--target", "site", "."], cwd=scratch, check=True)
                Path(scratch, "site").rename(HOME)
    return HOME


@contextmanager
def start(*arguments, released=True):
    """Run Python with these arguments, on the release or on this tree. Its pipes carry text."""
    home = site() if released else ROOT
    command = [sys.executable, "-P", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(home)}, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def output(*arguments, released=True):
    """What Python prints when it is run so. It must succeed."""
    with start(*arguments, released=released) as process:
        printed = process.communicate(timeout=400)[0]
    assert process.returncode == 0, printed
    return printed
