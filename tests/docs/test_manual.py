"""The docs' examples run, and every link in the docs leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TESTED_ELSEWHERE = ("dask", "engines", "plugins", "testing", "tutorial")
EXAMPLES = [
    pytest.param(block, id=f"{page.stem}-{index}")
    for page in PAGES
    if page.stem not in TESTED_ELSEWHERE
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
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("examples/**/*.md")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_and_paths_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []
    folders = "bench|docs|examples|fuzz|lab|plugins|rdmacm_core|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./-]*)`", prose(page))
    assert [path for path in paths if not any(ROOT.glob(path.replace("NAME", "*")))] == []


def test_readme_and_contents_list_every_page():
    readme, contents = (ROOT / "README.md").read_text(), (ROOT / "mkdocs.yml").read_text()
    pages = [str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/*/*.md")]
    assert [page for page in pages if f"- {page}\n" not in contents] == []
    written = [page for page in pages if not page.startswith("reference/")]
    assert [page for page in written if f"(docs/{page})" not in readme] == []


def test_contributors_guide_names_every_check():
    declared = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    guide = (ROOT / "docs/internals/contributing.md").read_text()
    assert set(declared.split()) - set(re.findall(r"`make ([\w-]+)", guide)) == {"demo"}
