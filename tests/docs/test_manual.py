"""The docs' examples run, and every link in the docs leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize(
    "page", [*PAGES, *ROOT.glob("examples/**/*.md")], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_and_paths_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []
    folders = "bench|docs|examples|fuzz|lab|plugins|rdmacm_core|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./-]*)`", prose(page))
    assert [path for path in paths if not any(ROOT.glob(path.replace("NAME", "*")))] == []
