"""What was written or stored for the release works with today's code."""

import json
import pickle
from pathlib import Path

import pytest

import rdmacm_core as rdma
from tests.support import released

pytestmark = pytest.mark.released

STORED = """[
    rdma.EndpointConfig(),
    rdma.EndpointConfig(
        address=["roce://10.0.0.1:7471", "iwarp://[fe80::1%lo]:7471"], source="10.0.0.2",
        allow="10.0.0.0/8", linger="250 ms", roce={"mtu": 1024}, iwarp={"crc": False},
    ),
    rdma.EndpointConfig(address="ib://10.0.0.1:7471?backend=soft", ib={"pkey": 0x8001}),
    rdma.Address("10.0.0.1", 7471, "roce"),
    rdma.RemoteRegion(0x1000, 7, 64),
    rdma.PortSpace.UDP,
]"""
NONE_NEEDED = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(scope="module")
def surfaces():
    script = Path(__file__).with_name("surface.py")
    return [json.loads(released.output(script, released=which)) for which in (True, False)]


def test_every_public_name_is_where_it_was(surfaces):
    old, new = surfaces
    assert "rdmacm_core.aio.Connection.recv_into" in old
    assert sorted(old.keys() - new.keys()) == []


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


def test_every_public_call_takes_the_arguments_that_it_took(surfaces):
    old, new = surfaces
    # Only `connect` and `listen` make these.
    old = {n: p for n, p in old.items() if not n.endswith((".Connection", ".Listener", ".Request"))}
    assert [n for n, p in old.items() if p and not takes_all_calls(p, new.get(n))] == []


def test_pickles_load_as_the_same_values():
    script = f"import pickle, rdmacm_core as rdma; print(pickle.dumps({STORED}).hex())"
    loaded = pickle.loads(bytes.fromhex(released.output("-c", script)))
    assert loaded == eval(STORED)
    with rdma.listen("iwarp://127.0.0.1:0", config=loaded[0]) as listener:
        assert listener.port


@pytest.mark.timeout(400)
def test_the_example_plugin_as_released_passes_todays_suite(tmp_path):
    released.export(tmp_path, "examples/unix-transport")
    folder = str(tmp_path / "examples" / "unix-transport")
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", "--rootdir", folder, folder]
    script = (
        f"import sys, pytest; sys.path.insert(0, {folder!r}); import rdmacm_unix; "
        "from rdmacm_core.transport import register_plugin; register_plugin(rdmacm_unix); "
        f"sys.exit(pytest.main({arguments}))"
    )
    assert int(released.output("-c", script, released=False).split(" passed")[0].split()[-1]) > 150
