"""Plugins that are found through their entry points, in a process of their own."""

import ast
import importlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.example import EXAMPLES


class Environment:
    """An interpreter that has rdmacm, and a folder of further packages."""

    def __init__(self, python, folder):
        self.python, self.folder = python, folder
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("RDMACM_")}
        self.variables["PYTHONPATH"] = str(folder / "site")

    def start(self, *arguments):
        return subprocess.Popen(
            [self.python, *map(str, arguments)],
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments):
        with self.start(*arguments) as process:
            try:
                output = process.communicate(timeout=100)[0]
            finally:
                process.kill()
        assert process.returncode == 0, output
        return output

    def script(self, text):
        return self.run("-c", textwrap.dedent(text))

    def rdmacm(self, *arguments):
        return self.run(Path(self.python).with_name("rdmacm"), *arguments)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The example, built by pip, beside our wheel if CI has one installed and else this tree."""
    folder = tmp_path_factory.mktemp("installed")
    source = shutil.copytree(EXAMPLES / "unix-transport", folder / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    Environment(sys.executable, folder).run(
        "-m", "pip", "install", *offline, "--target", folder / "site", source
    )
    venv = os.environ.get("RDMACM_WHEEL_VENV")
    return Environment(str(Path(venv, "bin/python").absolute()) if venv else sys.executable, folder)


def test_unix_urls_and_config_files_work(installed):
    (installed.folder / "endpoints.toml").write_text(
        '[endpoints.local]\naddress = "unix://local.sock"\n'
        '[endpoints.local.unix]\nmode = 0o640\nhandshake_timeout = "5s"\n'
    )
    output = installed.script("""
        import os, threading, rdmacm_core as rdma
        with rdma.listen(rdma.load_config("endpoints.toml")["local"]) as listener:
            print(oct(os.stat("local.sock").st_mode & 0o777))
            def serve():
                with listener.accept(timeout=20) as server:
                    server.send(bytes(server.recv()).upper())
            (serving := threading.Thread(target=serve)).start()
            with rdma.connect("unix://local.sock") as client:
                client.send(b"hello")
                print(client.transport, bytes(client.recv(timeout=20)))
            serving.join()
        print(os.path.exists("local.sock"))
    """)
    assert output.splitlines() == ["0o640", "unix b'HELLO'", "False"]


def test_schema_has_the_plugins_settings(installed):
    schema = json.dumps(json.loads(installed.rdmacm("config", "schema")))
    assert "The permissions of a listener's socket file." in schema


def test_devices_lists_the_plugins_device(installed):
    assert '"unix0"' in installed.rdmacm("devices", "--json")


def test_ping_works(installed):
    command = Path(installed.python).with_name("rdmacm")
    with installed.start(command, "ping", "unix://ping.sock", "--listen") as server:
        try:
            assert "ping.sock" in server.stdout.readline()
            installed.rdmacm("ping", "unix://ping.sock", "--count", "3")
        finally:
            server.kill()


@pytest.mark.slow
def test_example_passes_the_suite_as_its_author_runs_it(installed):
    # A clean environment need not have pytest, so lend it ours, after its own packages.
    lend = f"import sys; sys.path.append({str(Path(pytest.__file__).parents[1])!r})"
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", "source/test_unix.py"]
    output = installed.script(
        f"import os; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'; {lend}; "
        f"import pytest; sys.exit(pytest.main({arguments}))"
    )
    assert int(output.split(" passed")[0].split()[-1]) > 150


def test_example_is_short_and_imports_only_public_names():
    source = (EXAMPLES / "unix-transport/rdmacm_unix.py").read_text()
    assert len(source.splitlines()) < 300
    public = {f"rdmacm_core{part}" for part in ("", ".transport", ".verbs", ".pure")}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rdmacm"):
            assert node.module in public
            exported = importlib.import_module(node.module).__all__
            for name in (alias.name for alias in node.names):
                assert name in exported or f"{node.module}.{name}" in public


HOOK = """
from rdmacm_core.transport import Plugin, hookimpl
@hookimpl
def rdmacm_plugin():
    return Plugin(name={name!r}, contract_version={version}, backends=[])
"""
BROKEN = {
    "missing": ("import a_module_that_is_not_installed", "a_module_that_is_not_installed"),
    "quitter": ("raise SystemExit(3)", "SystemExit"),
    "hookless": ("", "rdmacm_plugin"),
    "future": (HOOK.format(name="future", version=99), "contract version 99"),
    "misnamed": (HOOK.format(name="other", version=1), "its name is 'other'"),
    "iwarp": (HOOK.format(name="iwarp", version=1), "already has that name"),
}


@pytest.fixture(scope="module")
def with_broken_plugins(tmp_path_factory):
    """They come early on the path, so the duplicate is found before the plugin that it shadows."""
    folder = tmp_path_factory.mktemp("broken")
    metadata = folder / "site" / "broken-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    entries = "".join(f"{name} = broken_{name}\n" for name in BROKEN)
    (metadata / "entry_points.txt").write_text(f"[rdmacm]\n{entries}")
    for name, (source, _) in BROKEN.items():
        (folder / "site" / f"broken_{name}.py").write_text(source)
    return Environment(sys.executable, folder)


def test_broken_plugins_do_not_stop_the_others(with_broken_plugins):
    output = with_broken_plugins.script("""
        import rdmacm_core as rdma
        from rdmacm_core.testing import connected_pair
        for url in "rdma://127.0.0.1:0", "ib://127.0.0.1:0":
            with connected_pair(url) as (client, server):
                client.send(b"works")
                print(client.transport, bytes(server.recv(timeout=20)))
        try:
            rdma.connect("future://127.0.0.1:1")
        except rdma.ConfigError as error:
            print("raised:", error)
    """)
    assert "iwarp b'works'" in output
    assert "ib b'works'" in output
    assert "'future' is written for contract version 99" in output.partition("raised:")[2]


def test_devices_says_why_each_broken_plugin_failed(with_broken_plugins):
    output = with_broken_plugins.rdmacm("devices", "--json")
    for _, cause in BROKEN.values():
        assert cause in output
