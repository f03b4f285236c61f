"""The page on engines says what this plugin and the toolkit do."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/extending/engines.md").read_text()


def test_each_step_is_an_excerpt_of_the_plugin():
    files = [path for path in (ROOT / "plugins/shm").rglob("*") if path.suffix in (".c", ".py")]
    source = "".join(path.read_text() for path in files)
    blocks = re.findall(r"```(?:c|python)\n(.*?)```", PAGE, re.DOTALL)
    assert blocks and [block for block in blocks if block not in source] == []


@pytest.mark.parametrize("struct", ["soft_engine_ops", "soft_api"])
def test_table_lists_exactly_the_functions(struct):
    header = (ROOT / "rdmacm_core/soft/native/soft.h").read_text()
    declared = header.partition(f"struct {struct} {{")[2].partition("\n};")[0]
    table = PAGE.partition(f"| `{struct}` |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    assert sorted(listed) == sorted(re.findall(r"\(\*(\w+)\)\(", declared))
