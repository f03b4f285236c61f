import signal
from pathlib import Path

import pytest

from rdmacm_core.cli import rping
from tests.support.targets import SOFT_TARGETS

LOCAL = "iwarp://127.0.0.1:0"
CAPTURE = Path(__file__).parents[1] / "fixtures" / "captures" / "iwarp-rping.pcap"


def test_payloads_are_those_of_linux():
    assert [CAPTURE.read_bytes().count(rping.payload(n, 64)) for n in (0, 1)] == [2, 2]


@pytest.mark.parametrize(
    ("url", "size"),
    [*((target.url, 65535) for target in SOFT_TARGETS.values()), ("rdma://[::1]:0", 26)],
    ids=[*SOFT_TARGETS, "ipv6"],
)
def test_both_ends_verify_every_round(rdmacm, server, url, size):
    process, address = server("ping", url, "--count", 70)
    client = rdmacm("ping", address, "--count", 70, "--size", size)
    out, err = process.communicate(timeout=30)
    assert (client.code, client.err, process.returncode, err) == (0, "", 0, "")
    assert f"round 69: {size} bytes" in client.out
    assert "70 rounds verified" in client.out and "70 rounds verified" in out


def test_a_wrong_payload_fails_both_ends(rdmacm, server, monkeypatch):
    right = rping.payload
    monkeypatch.setattr(rping, "payload", lambda number, size: right(min(number, 1), size))
    process, address = server("ping", LOCAL)
    assert rdmacm("ping", address).code == 1
    assert "round 2: the payload is wrong from byte 10" in process.communicate(timeout=30)[1]
    assert process.returncode == 1


def test_the_client_checks_what_comes_back(rdmacm, server, monkeypatch):
    right, calls = rping.payload, iter([0, 1])
    monkeypatch.setattr(rping, "payload", lambda number, size: right(next(calls), size))
    client = rdmacm("ping", server("ping", LOCAL)[1], "--count", 1)
    assert client.code == 1 and "round 0: the payload is wrong" in client.err


@pytest.mark.parametrize(
    ("limit", "expected"), [("--count=9", "left after 5 rounds"), ("--size=32", "offers 64 bytes")]
)
def test_a_listener_fails_when_the_client_is_not_as_expected(rdmacm, server, limit, expected):
    process, address = server("ping", LOCAL, limit)
    rdmacm("ping", address)
    assert expected in process.communicate(timeout=30)[1]
    assert process.returncode == 1


def test_ctrl_c_ends_a_listener_quietly_and_then_nobody_listens(rdmacm, server):
    process, address = server("ping", LOCAL)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=30)[1].strip(), process.returncode) == ("", 130)
    client = rdmacm("ping", address)
    assert client.code == 1 and "nobody listens" in client.err
