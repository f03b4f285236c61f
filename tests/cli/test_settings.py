"""The commands check the configuration that the program has."""

import json

import pytest

import rdmacm_core as rdma
from tests.kernel.fakes import host, standin
from tests.support import gpu_node

__all__ = ["host", "standin"]

SECRET = "Zq7" * 11


@pytest.fixture
def site(tmp_path):
    def write(text):
        (tmp_path / "site.toml").write_text(text)
        return tmp_path / "site.toml"

    return write


@pytest.mark.parametrize("url", [(), ("rdma://127.0.0.1:7471",)])
def test_doctor_reads_the_variables(rdmacm, host, monkeypatch, url):
    monkeypatch.setenv("RDMACM_BACKEND", "kernel")
    outcome = rdmacm("doctor", *url)
    assert outcome.code == 1 and "RDMACM_BACKEND" in outcome.out


def test_doctor_takes_a_file_and_an_endpoint(rdmacm, site):
    path = site(
        '[endpoints.a]\naddress = ["127.0.0.1:1", "127.0.0.2:1"]\ntransports = "iwarp:soft"\n'
        '[endpoints.b]\naddress = "127.0.0.1:1"\ntransports = "roce:kernel"\n'
    )

    def chosen(*arguments):
        choices = json.loads(rdmacm("doctor", "--json", "--config", path, *arguments).out)[
            "choices"
        ]
        return [(it["address"], it["fabric"]) for it in choices if it["verdict"] == "chosen"]

    assert chosen("a") == [("127.0.0.1:1", "soft iwarp"), ("127.0.0.2:1", "soft iwarp")]
    assert chosen("--endpoint", "a", "127.0.0.3:1") == [("127.0.0.3:1", "soft iwarp")]
    assert chosen("b") == []
    for arguments, complaint in ((), "'a', 'b'; name one"), (("c",), "has no endpoint 'c'"):
        outcome = rdmacm("doctor", "--config", path, *arguments)
        assert outcome.code == 2 and complaint in outcome.err


def test_doctor_says_which_adapters_a_listener_could_offer(rdmacm, host):
    host.add_roce("mlx5_0", ["192.0.2.10"])
    choices = json.loads(rdmacm("doctor", "127.0.0.1:7471", "--json").out)["choices"]
    [adapter] = (each for each in choices if each["fabric"] == "kernel roce")
    assert adapter["verdict"] == "if offered" and "moves to mlx5_0" in adapter["reason"]
    pinned = rdmacm("doctor", "roce://127.0.0.1:7471").out
    assert "if offered" not in pinned and "pins the path" in " ".join(pinned.split())


def test_devices_shows_the_order_and_where_each_adapter_sits(rdmacm, host, monkeypatch):
    gpu_node.build(host, [f"192.0.2.1{rank}" for rank in range(8)])
    monkeypatch.setenv("RDMACM_TRANSPORTS", "roce:kernel,iwarp")
    printed = rdmacm("devices").out
    assert printed.startswith("kernel roce  choice 1 of 3")
    assert "400 Gb/s" in printed
    assert "PCI 0000:64:00.0, NUMA node 1, beside GPU 0000:63:00.0" in printed
    [port] = json.loads(rdmacm("devices", "--json").out)["fabrics"][0]["devices"][0]["ports"]
    assert (port["numa_node"], port["rate"], port["neighbours"]) == (0, 400, ["GPU 0000:13:00.0"])


@pytest.mark.parametrize("command", ["devices", "doctor"])
def test_a_device_that_no_transport_claims_is_listed_with_the_reason(rdmacm, host, command):
    host.write(host.port("rdmap16s27") / "link_layer", "Unknown")
    host.write(host.sys / "class/infiniband/rdmap16s27/node_type", "7: unspecified")
    printed = rdmacm(command).out
    assert "rdmap16s27" in printed and "EFA" in printed


@pytest.mark.parametrize("options", [(), ("--service",)])
def test_ping_checks_a_service_that_never_hears_of_it(rdmacm, caplog, options):
    with rdma.listen("iwarp://127.0.0.1:0") as listener:
        before = listener.stats
        outcome = rdmacm("ping", f"rdma://127.0.0.1:{listener.port}", "-c", 2, *options)
        assert (outcome.code, outcome.err, listener.stats) == (0, "", before)
    assert outcome.out.count("over soft iwarp") == 1 and "2 rounds answered" in outcome.out
    assert not caplog.messages


def test_a_probe_may_use_the_services_own_file(rdmacm, site):
    with rdma.listen("iwarp://*:0", secret=SECRET) as listener:
        path = site(f'[endpoints.a]\naddress = "iwarp://*:{listener.port}"\nsecret = "{SECRET}"')
        assert rdmacm("ping", "--config", path, "-c", 1).code == 0
        stranger = rdmacm("ping", f"iwarp://127.0.0.1:{listener.port}")
    assert stranger.code == 1 and "secret" in stranger.err
    assert rdmacm("ping", "--config", path).code == 1


@pytest.mark.parametrize(("command", "option"), [("ping", "--count=1"), ("perf", "--duration=1ms")])
def test_a_command_that_listens_demands_the_secret(rdmacm, server, monkeypatch, command, option):
    monkeypatch.setenv("RDMACM_SECRET", SECRET)
    _, address = server(command, "iwarp://127.0.0.1:0")
    assert rdmacm(command, address, option).code == 0
    monkeypatch.delenv("RDMACM_SECRET")
    stranger = rdmacm(command, address, option)
    assert stranger.code == 1 and "secret" in stranger.err


@pytest.mark.parametrize("command", ["doctor", "doctor --json", "devices", "config check"])
def test_no_command_shows_the_secret_or_passes_an_unreadable_one(rdmacm, site, command):
    words = command.split() + ["--config"] * (command != "config check")
    outcome = rdmacm("-v", *words, site(f'[endpoints.a]\nsecret = "{SECRET}"'))
    assert outcome.code == 0 and SECRET[:6] not in outcome.out + outcome.err
    outcome = rdmacm(*words, site('[endpoints.a]\nsecret_file = "/nowhere/key"'))
    assert outcome.code == 2 and "/nowhere/key" in outcome.err
