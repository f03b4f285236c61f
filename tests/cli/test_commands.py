import json
import socket
from pathlib import Path

import pytest

import rdmacm_core as rdma
from rdmacm_core.cli import measure
from rdmacm_core.transport.registry import registry
from tests.support.example import load_example, registered

SAMPLE = Path(__file__).parents[1] / "config" / "fixtures" / "v1.toml"
COMMANDS = ["", "demo", "ping", "perf", "devices", "doctor", "config check", "config schema"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(rdmacm, command):
    outcome = rdmacm(*command.split(), "--help")
    assert outcome.code == 0 and f"rdmacm {command}" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("pong", "pong"),
        ("ping", "URL"),
        ("ping rocee://127.0.0.1:1", "did you mean 'roce'"),
        ("ping rdma://127.0.0.1", "needs the listener's port"),
        ("ping rdma://127.0.0.1:0 --size 25", "from 26 to 65535"),
        ("ping rdma://127.0.0.1:0 --timeout soon", "must be a duration"),
        ("ping rdma://127.0.0.1:0?linger=1", "cannot honour linger"),
        ("perf rdma://127.0.0.1", "needs the listener's port"),
        ("doctor rdma://[fe80::1]:1", "needs a zone"),
        ("config check /nowhere/\x1b[2J.toml", "/nowhere/\\x1b[2J.toml: cannot read it"),
    ],
)
def test_a_mistake_exits_with_2_and_says_what_it_is(rdmacm, arguments, expected):
    outcome = rdmacm(*arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert expected in outcome.err


def test_config_check_prints_a_config_with_the_same_meaning(rdmacm, tmp_path):
    printed = rdmacm("config", "check", SAMPLE).out
    storage = json.loads(printed)["endpoints"]["storage"]
    assert (storage["linger"], storage["roce"]["mtu"], storage["iwarp"]["crc"]) == (10, 1024, True)
    (tmp_path / "again.json").write_text(printed)
    assert rdmacm("config", "check", tmp_path / "again.json").out == printed


def test_an_installed_plugin_is_in_the_schema_and_the_devices(rdmacm):
    with registered(load_example()):
        schema = json.loads(rdmacm("config", "schema").out)
        fabrics = json.loads(rdmacm("devices", "--json").out)["fabrics"]
    assert {"ib", "iwarp", "roce", "unix"} <= set(schema["$defs"]["EndpointConfig"]["properties"])
    by_name = {(each["backend"], each["transport"]): each for each in fabrics}
    assert by_name["soft", "unix"]["devices"]
    [device] = by_name["soft", "iwarp"]["devices"]
    assert device["capabilities"]["read"] and "127.0.0.1" in device["ports"][0]["addresses"]


def test_a_broken_plugin_is_reported_as_plain_text(rdmacm, monkeypatch):
    monkeypatch.setitem(registry.failures, "odd", "[/bold]\x1b[2J")
    for command in ("devices", "doctor"):
        outcome = rdmacm(command)
        assert outcome.code == 0
        assert "failed to load: [/bold]\\x1b[2J" in outcome.out and "soft iwarp" in outcome.out


def test_demo_verifies_every_transport(rdmacm):
    outcome = rdmacm("demo")
    assert outcome.code == 0, outcome.out
    for word in ("ESTABLISHED", "DISCONNECTED", "WRITE", "READ"):
        assert outcome.out.count(word) >= 3
    assert "Data verified on ib, iwarp, roce" in outcome.out


def test_perf_as_json_and_as_a_table(rdmacm, server):
    process, address = server("perf", "rdma://127.0.0.1:0")
    with pytest.raises(rdma.Rejected):
        rdma.connect(address)
    with rdma.connect(address, private_data=measure.GREETING) as stranger:
        stranger.send(b"no order")
    result = json.loads(rdmacm("perf", address, "-d", "20ms", "--json").out)
    times = list(result["round_trip"]["seconds"].values())
    assert times == sorted(times) and times[0] > 0
    assert list(result["bandwidth"]["bytes_per_second"]) == ["send", "write", "read"]
    assert result["connections"]["per_second"] > 0
    table = rdmacm("perf", address, "-d", "20ms", "--size", "64 KiB")
    assert table.code == 0 and "bandwidth, 64 KiB" in table.out and "p99" in table.out
    assert process.poll() is None


def test_perf_shows_the_share_of_each_rail(rdmacm, server):
    _, first = server("perf", "iwarp://127.0.0.1:0", "iwarp://127.0.0.2:0")
    second = first.replace("127.0.0.1", "127.0.0.2")
    rails = json.loads(rdmacm("perf", first, second, "-d", "50ms", "--json").out)["rails"]
    assert {rail["peer"] for rail in rails} == {first, second}
    assert all(rail["share"] > 0 for rail in rails)
    assert sum(rail["share"] for rail in rails) == pytest.approx(1)
    assert second in rdmacm("perf", first, second, "-d", "1ms").out


def test_a_perf_server_can_leave_after_one_client(rdmacm, server):
    process, address = server("perf", "rdma://127.0.0.1:0", "--once")
    assert rdmacm("perf", address, "-d", "1ms").code == 0
    assert process.wait(timeout=30) == 0


@pytest.mark.parametrize("call", ["read", "write"])
def test_perf_fails_when_data_does_not_move(rdmacm, server, monkeypatch, call):
    monkeypatch.setattr(rdma.Connection, call, lambda *arguments, **options: None)
    outcome = rdmacm("perf", server("perf", "rdma://127.0.0.1:0")[1], "-d", "1ms")
    assert outcome.code == 1 and f"after {call.upper()}, the server's data differs" in outcome.err


def test_a_taken_port_is_a_failure_with_a_message(rdmacm):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = rdmacm("perf", f"iwarp://127.0.0.1:{taken.getsockname()[1]}", "--listen")
    assert outcome.code == 1 and "in use" in outcome.err
