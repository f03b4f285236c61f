"""The docs' examples run, and every link in the docs leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(block, id=f"{page.stem}-{index}")
    for page in PAGES
    if page.stem not in ("plugins", "dask")  # Excerpts, and a cluster: both have their own tests.
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_runs_without_a_warning(example):
    command = [sys.executable, "-W", "error", "-c", example]
    result = subprocess.run(command, capture_output=True, cwd=ROOT)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
