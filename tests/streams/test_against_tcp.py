"""Random scripts: we never deliver less than asyncio's TCP, nor an error where it has none."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("first", "count"), [(16, 8), pytest.param(24, 72, marks=pytest.mark.slow)]
)
@pytest.mark.timeout(600)
def test_no_script_goes_worse_than_on_tcp(first, count):
    command = [sys.executable, "-m", "tests.streams.differential", str(first), str(count)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.stderr == ""
    assert len(results) == count
    assert [result for result in results if result["worse"]] == []
    assert any(side["read"] for result in results for side in result["tcp"].values())
