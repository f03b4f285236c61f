"""A program that follows the release's manual works today, unless the changelog says otherwise."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import released

pytestmark = pytest.mark.released

NONE_NEEDED = ("VAR_POSITIONAL", "VAR_KEYWORD")
# Only the library makes these.
NEVER_CALLED = (".Connection", ".Listener", ".Request", ".Region", ".Server", ".Transfer")
OVER_THE_EXAMPLE_PLUGIN = """
import threading, rdmacm_core as rdma, rdmacm_unix
from rdmacm_core.transport import register_plugin
register_plugin(rdmacm_unix)
with rdma.listen("unix://socket") as listener:
    def echo():
        with listener.accept(timeout=30) as conn:
            conn.send(conn.recv(timeout=30))
    threading.Thread(target=echo).start()
    with rdma.connect("unix://socket") as conn:
        conn.send(bytes(100_000))
        assert conn.recv(timeout=30) == bytes(100_000)
"""


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """A folder with the release's manual and examples, the tests that run them, and no library."""
    folder = tmp_path_factory.mktemp("manual")
    pages = "README.md", "docs/using", "docs/operating"
    released.export(folder, *pages, "examples", "tests/docs", "tests/support")
    return folder


def words_of_code(pages):
    spans = re.findall(r"```.*?```|`[^`]*`", "\n".join(map(Path.read_text, pages)), re.DOTALL)
    return set(re.findall(r"\w+", " ".join(spans)))


@pytest.fixture(scope="module")
def surfaces(manual):
    """The release's public names that its manual shows to users, and all of today's."""
    script = Path(__file__).with_name("surface.py")
    old, new = [json.loads(released.output(script, released=which)) for which in (True, False)]
    pages = [manual / "README.md", *manual.glob("docs/*/*.md")]
    shown = words_of_code(pages)
    toolkits = ("rdmacm_core.kernel.", "rdmacm_core.soft.", "rdmacm_ib.cma.", "rdmacm_ib.engine.")
    return {
        name: parameters
        for name, parameters in old.items()
        if name.rpartition(".")[2] in shown and not name.startswith(toolkits)
    }, new


def lacking_an_upgrade_step(names):
    explained = words_of_code([released.ROOT / "CHANGELOG.md"])
    return [name for name in sorted(names) if name.rpartition(".")[2] not in explained]


def test_every_name_in_the_manual_is_where_it_was(surfaces):
    old, new = surfaces
    assert "rdmacm_core.aio.Connection.recv_into" in old
    gone = old.keys() - new.keys()
    assert lacking_an_upgrade_step(n for n in gone if n.rpartition(".")[0] not in gone) == []


def takes_all_calls(old, new):
    """Whether any call that fits the old parameters fits the new."""
    if new is None or any(kind in NONE_NEEDED for _, kind, _ in new + old):
        return True
    names = [name for name, _, _ in new]
    positional = [name for name, kind, _ in old if kind != "KEYWORD_ONLY"]
    needed = {name for name, _, optional in new if not optional}
    return (
        names[: len(positional)] == positional
        and {name for name, _, _ in old} <= set(names)
        and needed <= {name for name, _, optional in old if not optional}
    )


def test_every_call_in_the_manual_takes_the_arguments_that_it_took(surfaces):
    old, new = surfaces
    calls = {name: took for name, took in old.items() if took and not name.endswith(NEVER_CALLED)}
    assert [name for name, took in calls.items() if not takes_all_calls(took, new.get(name))] == []


@pytest.mark.timeout(400)
def test_the_manuals_examples_and_tutorial_run(manual):
    (manual / "tests/__init__.py").touch()
    tutorial = manual / "docs/using/tutorial.md"
    # As the changelog says, rdma:// now takes shared memory on one host.
    tutorial.write_text(tutorial.read_text().replace("over soft iwarp", "over soft shm"))
    tests = ["test_manual.py::test_example_runs_without_a_warning", "test_tutorial.py"]
    command = [sys.executable, "-m", "pytest", "-q", *(f"tests/docs/{each}" for each in tests)]
    subprocess.run(command, cwd=manual, check=True)


def test_the_example_plugin_carries_messages(manual):
    command = [sys.executable, "-c", OVER_THE_EXAMPLE_PLUGIN]
    subprocess.run(command, cwd=manual / "examples/unix-transport", check=True)
