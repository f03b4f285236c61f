"""Every public name has a docstring, and is in the reference."""

import re

import pytest

from tests.docs.public import ROOT, public_modules, public_names


def test_every_public_module_is_on_a_page_of_the_reference():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = re.findall(r"^::: (\S+)$", pages, re.MULTILINE)
    assert sorted(listed) == sorted(module.path for module in public_modules())


@pytest.mark.docs
def test_every_public_name_is_in_the_built_reference():
    from mkdocstrings import Inventory

    with open(ROOT / "build/docs/objects.inv", "rb") as file:
        built = Inventory.parse_sphinx(file)
    assert [path for path, _ in public_names() if path not in built] == []
