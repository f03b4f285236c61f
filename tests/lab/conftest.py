"""The `lab` fixture. Every test in this folder gets the marker `lab`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.harness import PYTHON, ROOT, SCRIPT, Lab


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.lab)
            # The first test also builds and boots the lab. Each command has a limit of its own.
            item.add_marker(pytest.mark.timeout(900))


def _script(*words):
    return subprocess.run([SCRIPT, *words], cwd=ROOT, capture_output=True, text=True)


def _missing(why):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no lab: {why}")


@pytest.fixture(scope="session")
def booted_lab():
    """Boots the lab, unless the one called RDMA_LAB_NAME is up; that one is left running."""
    if os.geteuid() != 0:
        _missing("it needs root")
    # The guest cannot write bytecode, and compiles twenty times more slowly.
    sources = ["rdmacm_core", "plugins", "tests/lab", "tests/support"]
    subprocess.run([PYTHON, "-m", "compileall", "-qq", *sources], cwd=ROOT)
    ours = _script("guest", "true").returncode != 0
    try:
        if ours and (up := _script("up")).returncode:
            _missing(up.stderr)
        # A lab that outlives this run must go on seeing edits to the checkout.
        stable = [ROOT] * ours + [sys.base_prefix, sys.prefix]
        _script("cache", *map(os.path.realpath, stable)).check_returncode()
        yield Lab()
    finally:
        if ours:
            _script("down")


@pytest.fixture
def lab(booted_lab):
    """`lab.guest` and `lab.host` each have `run` and `spawn`."""
    yield booted_lab
    booted_lab.guest.stop_all()
    booted_lab.host.stop_all()
