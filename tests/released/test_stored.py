"""What the release stored means the same today: config files, pickles and region tokens."""

import json
import pickle
from itertools import product

import pytest
import yaml

import rdmacm_core as rdma
from tests.support import released

pytestmark = pytest.mark.released

LOAD_EACH = """
import json, pathlib, sys, rdmacm_core as rdma
loaded = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        loaded[path.name] = rdma.load_config(path)["a"].model_dump(mode="json", exclude_unset=True)
    except rdma.ConfigError:
        pass
print(json.dumps(loaded))
"""
PICKLED = """[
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
ADDRESSES = [
    *(None, "h", "a:1,b:2", ":7471", " RoCE://h:1/", "[fe80::1%25lo]:1", "fe80::1%eth0", "::1"),
    *("iwarp://[::1]:7?linger=2+s&iwarp.crc=no", [], ["roce://a:1", "iwarp://b:2"]),
    *("10.0.0.0/8, ::1", "10.0.0.0/255.0.0.0"),
]
KEYS = [
    *("transports", "backend", "device", "framing", "Linger", "max-message-size", "recv_size"),
    *("backlog", "roce", "roce.mtu", "ib.pkey", "ib.subnet", "iwarp.crc", "iwarp.ready_to_receive"),
]
VALUES = [
    *(None, True, 0, 1, 0.1, 1e6, 1024, "", "none", " Yes ", " 9 ", "010", "0x10", "1_024", "1e3"),
    *("0.1ms", " 1.5 Min ", "40µs", "5.", "64kb", "1.5Mi", "300 bytes", "Raw", " Soft", "IB, roce"),
    *("Read, write", [], ["roce", "roce"], {}, {"TOS": "4"}, {"Name": " x "}),
]
REFUSED_SINCE = [("max-message-size", 0)]
"""The changelog has an upgrade step for each."""
SECTIONS = ["version", " Version", "$schema", "$Schema", "Defaults"]


def documents():
    for key, value in [*product(KEYS, VALUES), *product(("address", "source", "allow"), ADDRESSES)]:
        if (key, value) in REFUSED_SINCE:
            continue
        yield {"defaults": {"roce": {"gso": False}}, "endpoints": {"a": {key: value}}}
    for key, value in product(SECTIONS, [*VALUES, 1.0, "1.0", " 1 ", {"linger": 1}]):
        yield {key: value, "Endpoints": {" a ": None}}


def loaded_today(path):
    try:
        return rdma.load_config(path)["a"].model_dump(mode="json", exclude_unset=True)
    except rdma.ConfigError as error:
        return str(error)


def test_each_spelling_that_the_release_takes_means_the_same(tmp_path):
    for number, document in enumerate(documents()):
        (tmp_path / f"{number}.json").write_text(json.dumps(document))
        (tmp_path / f"{number}.yaml").write_text(yaml.safe_dump(document))
    before = json.loads(released.output("-c", LOAD_EACH, tmp_path))
    assert len(before) > 200
    changed = {
        (tmp_path / name).read_text(): (settings, today)
        for name, settings in before.items()
        if (today := loaded_today(tmp_path / name)) != settings
    }
    assert changed == {}


def made_by_the_release(expression):
    script = f"import pickle, rdmacm_core as rdma; print(({expression}).hex())"
    return bytes.fromhex(released.output("-c", script))


def test_pickles_load_as_the_same_values():
    loaded = pickle.loads(made_by_the_release(f"pickle.dumps({PICKLED})"))
    assert loaded == eval(PICKLED)
    with rdma.listen("iwarp://127.0.0.1:0", config=loaded[0]) as listener:
        assert listener.port


def test_a_region_token_names_the_same_memory():
    token = made_by_the_release("rdma.RemoteRegion(0x1000, 7, 64).to_bytes()")
    remote = rdma.RemoteRegion.from_bytes(token)
    assert (remote.address, remote.rkey, remote.length) == (0x1000, 7, 64)
