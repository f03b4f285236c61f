"""The pages on plugins and on testing say what the code does."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

from rdmacm_core import pure, testing, transport, verbs
from rdmacm_core.transport import hooks
from tests.plugins.signatures import signature
from tests.support.example import SOURCE

DOCS = Path(__file__).parents[2] / "docs/extending"
PLUGINS = (DOCS / "plugins.md").read_text()
TESTING = (DOCS / "testing.md").read_text() + (DOCS / "../using/testing.md").read_text()


def blocks(page):
    return re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)


def names_in(text):
    return set(re.findall(r"`(\w+)[`(]", text))


def listed_under(page, heading):
    """The names in the first column of the table under a heading."""
    section = page.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return names_in("".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))


def members(cls):
    own = {*vars(cls), *inspect.get_annotations(cls)}
    return {name for name in own if not name.startswith("_")}


def test_each_step_is_an_excerpt_of_the_example():
    files = "".join(path.read_text() for path in SOURCE.parent.glob("*.*"))
    assert len(blocks(PLUGINS)) >= 7
    assert [block for block in blocks(PLUGINS) if block not in files] == []


def test_each_hook_and_public_name_is_in_the_reference():
    specs = [name for name, value in vars(hooks).items() if hasattr(value, "rdmacm_spec")]
    mentioned = names_in(PLUGINS) | set(re.findall(r"^### (\w+)", PLUGINS, re.MULTILINE))
    assert {*specs, *transport.__all__, *pure.__all__} - mentioned == set()
    assert f"`CONTRACT_VERSION` is {transport.CONTRACT_VERSION}." in PLUGINS


@pytest.mark.parametrize(
    "name", ["Plugin", "BackendSpec", "Transport", "TransportId", "IdOwner", "Capabilities"]
)
def test_table_lists_exactly_the_members(name):
    assert listed_under(PLUGINS, name) == members(getattr(transport, name)) - {"require"}


def test_service_table_lists_exactly_its_calls():
    assert listed_under(PLUGINS, "Service") == members(type(transport.service)) | {"generation"}


@pytest.mark.parametrize("cls", [transport.Transport, transport.TransportId])
def test_required_methods_are_marked(cls):
    section = PLUGINS.partition(f"### {cls.__name__}\n")[2].partition("\n#")[0]
    marked = set(re.findall(r"^\| `(\w+)[^`]*` \| Required", section, re.MULTILINE))
    assert marked - {"capabilities"} == cls.__abstractmethods__


@pytest.mark.parametrize(
    "cls",
    [
        *(transport.Transport, transport.TransportId, transport.IdOwner, type(transport.service)),
        *(pure.PureDomain, pure.PureQueuePair, pure.FrameStream),
    ],
)
def test_each_method_in_a_table_has_its_signature(cls):
    methods = {name: getattr(cls, name, None) for name in listed_under(PLUGINS, cls.__name__)}
    wanted = [f"`{name}{signature(f)}`" for name, f in methods.items() if inspect.isfunction(f)]
    assert wanted and [each for each in wanted if each not in PLUGINS] == []


def test_each_value_has_its_signature():
    shown = dict(re.findall(r"^- `(\w+)(\(.*\))`$", PLUGINS, re.MULTILINE))
    values = vars(transport) | vars(verbs)
    assert shown  # A later field may be left to the reference.
    for name, parameters in shown.items():
        assert signature(values[name]).startswith(parameters.removesuffix(")")), name


def test_verbs_table_has_each_interface_and_its_required_methods():
    rows = re.findall(r"^\| `([A-Z]\w+)` \|(.*?)\|(.*?)\|$", PLUGINS, re.MULTILINE)
    interfaces = {name for name in verbs.__all__ if hasattr(getattr(verbs, name), "register")}
    assert {name for name, _, _ in rows} == interfaces
    for name, required, optional in rows:
        cls = getattr(verbs, name)
        assert names_in(required) == cls.__abstractmethods__
        assert all(hasattr(cls, each) or each in members(cls) for each in names_in(optional))


@pytest.mark.parametrize(
    ("cls", "interface"),
    [(pure.PureDomain, verbs.ProtectionDomain), (pure.PureQueuePair, verbs.QueuePair)],
)
def test_toolkit_table_lists_what_each_class_adds(cls, interface):
    added = members(cls) - set(dir(interface)) - members(interface)
    assert listed_under(PLUGINS, cls.__name__) - {"lock"} == added


def test_testing_page_lists_each_fault_and_target_field():
    assert listed_under(TESTING, "Faults on demand") == members(testing.Faults)
    fields = {field.name for field in dataclasses.fields(testing.Target)}
    assert listed_under(TESTING, "On a plugin") - {"Target", "CmId"} == fields


@pytest.mark.parametrize("block", blocks(TESTING), ids=range(len(blocks(TESTING))))
def test_testing_pages_examples_run(block):
    exec(block, {})
