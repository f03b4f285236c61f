import os
import pty
import re
import subprocess
import sys

import pytest

from rdmacm_core.cli.selftest import messages
from tests.support.example import SOURCE, load_example, registered
from tests.support.targets import own_loopback

SMALL = ("--largest", "65 KiB", "--timeout", "30s")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(messages, "_SPEED_SECONDS", 0.01)
    monkeypatch.setattr(messages, "_BURST", 50)


def named(verdict, report):
    return set(re.findall(rf"^{verdict} +(.+?) +\d+\.\d s", report, re.MULTILINE))


def test_a_device_that_has_everything_passes_everything_quietly(rdmacm, caplog):
    outcome = rdmacm("selftest", f"roce://{own_loopback()}", *SMALL)
    assert outcome.code == 0 and "0 failed, 0 skipped" in outcome.out, outcome.out
    assert "soft roce (no adapter is used)" in outcome.out
    assert caplog.messages == []


def test_a_device_that_spoils_one_bit_of_one_write_fails_that_check_alone(rdmacm, tmp_path):
    spoil = "target[:] = data[:-1] + bytes([data[-1] ^ 1]) if len(data) == 1023 else data"
    faulty = SOURCE.read_text().replace("target[:] = data", spoil)
    with registered(load_example(faulty)):
        outcome = rdmacm("selftest", f"unix://{tmp_path}/s", *SMALL)
    assert (outcome.code, named("FAILED", outcome.out)) == (1, {"write"}), outcome.out
    assert "a write of 1023 bytes" in outcome.out
    assert "atomics" in named("skipped", outcome.out) and "read" in named("ok", outcome.out)


@pytest.mark.parametrize(
    ("url", "code", "advice"),
    [("rdma://*:0", 2, "one address of this host"), ("iwarp://192.0.2.77", 1, "must be one of")],
)
def test_it_needs_one_of_the_hosts_own_addresses(rdmacm, url, code, advice):
    outcome = rdmacm("selftest", url)
    assert outcome.code == code and advice in outcome.out + outcome.err


def test_a_terminal_gets_a_progress_bar_which_stays_out_of_the_report():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "rdmacm_core.cli", "selftest", "iwarp://127.0.0.1", *SMALL]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as run:
        os.close(theirs)
        shown = b""
        while b"closed port" not in shown:
            shown += os.read(ours, 4096)
        run.kill()
        report = run.stdout.read()
    os.close(ours)
    assert b"ok      handshakes" in report and b"\x1b" not in report


def test_with_a_secret_it_skips_only_raw_framing(rdmacm, monkeypatch):
    monkeypatch.setenv("RDMACM_SECRET", "Zq7" * 11)
    outcome = rdmacm("selftest", f"roce://{own_loopback()}", *SMALL)
    assert (outcome.code, named("skipped", outcome.out)) == (0, {"raw framing", "protection"}), (
        outcome.out
    )
