"""Soft RoCE on the lab's host side against Linux's rxe in its guest, in both roles."""

import re

import pytest

from tests.lab.harness import PYTHON, RDMACM, ROCE
from tests.roce.peer import LOSSY_TOS, SCENARIOS, UDADDY_PORT

PEER = (PYTHON, "-m", "tests.roce.peer")
ROUNDS = 5

FILTER = "table ip soft_roce {{ {} }}".format(
    " ".join(
        f"chain {hook} {{ type filter hook {hook} priority 0; udp dport 4791 "
        f"ip dscp {LOSSY_TOS >> 2} numgen random mod 100 == 0 counter drop; }};"
        for hook in ("input", "postrouting")
    )
)

each_rping = pytest.mark.parametrize(
    ("version", "size", "port"), [(4, 64, 7600), (4, 65000, 7601), (6, 64, 7602), (6, 65000, 7603)]
)


def url(host, port):
    return f"roce://{f'[{host}]' if ':' in host else host}:{port}?backend=soft"


@each_rping
def test_we_ping_rping(lab, version, size, port):
    guest = ROCE.guest if version == 4 else ROCE.guest6
    server = lab.guest.spawn("rping", "-s", "-v", "-a", guest, "-p", port, "-S", size)
    lab.wait_for_listener(port)
    lab.host.run(RDMACM, "ping", url(guest, port), "--count", ROUNDS, "--size", size)
    assert server.wait().output.count("server ping data: rdma-ping-") == ROUNDS


@each_rping
def test_rping_pings_us(lab, version, size, port):
    host = ROCE.host if version == 4 else ROCE.host6
    server = lab.host.spawn(RDMACM, "ping", url(host, port), "--listen", "--count", ROUNDS)
    server.expect("listening")
    client = lab.guest.run(
        "rping", "-c", "-V", "-v", "-a", host, "-p", port, "-S", size, "-C", ROUNDS
    )
    assert client.output.count("ping data: rdma-ping-") == ROUNDS
    server.wait()


def test_linux_takes_our_smaller_mtu_and_is_refused_its_larger(lab):
    server = lab.guest.spawn("rping", "-s", "-a", ROCE.guest, "-p", 7604, "-S", 513)
    lab.wait_for_listener(7604)
    lab.host.run(RDMACM, "ping", url(ROCE.guest, 7604) + "&roce.mtu=512", "--size", 513)
    server.wait()

    listener = lab.host.spawn(RDMACM, "ping", url(ROCE.host, 7604) + "&roce.mtu=512", "--listen")
    listener.expect("listening")
    client = lab.guest.run("rping", "-c", "-a", ROCE.host, "-p", 7604, check=False)
    assert "REJECTED, error 26" in client.output


def test_we_call_udaddy(lab):
    server = lab.guest.spawn("udaddy", "-b", ROCE.guest)
    lab.wait_for_listener(UDADDY_PORT)
    lab.host.run(*PEER, "udaddy-client", "soft", ROCE.host, ROCE.guest)
    assert "data transfers complete" in server.wait().output


def test_udaddy_calls_us(lab):
    server = lab.host.spawn(*PEER, "udaddy-server", "soft", ROCE.host, ROCE.guest)
    server.expect("listening")
    assert "data transfers complete" in lab.guest.run("udaddy", "-s", ROCE.host).output
    server.wait()


@pytest.fixture(scope="module")
def played(booted_lab):
    """Both sides' output, and how many packets the filter dropped in each direction."""
    host, guest = booted_lab.host, booted_lab.guest
    host.run("nft", FILTER)
    try:
        with host.spawn(*PEER, "follow", "soft", ROCE.host, ROCE.guest) as soft:
            soft.expect("listening")
            kernel = guest.run(*PEER, "lead", "kernel", ROCE.guest, ROCE.host, timeout=400)
            soft.wait()
        rules = host.run("nft", "list table ip soft_roce").output
    finally:
        host.run("nft", "delete table ip soft_roce")
    return soft.output, kernel.output, [int(n) for n in re.findall(r"packets (\d+)", rules)]


@pytest.mark.parametrize(("ours", "theirs"), [("client", "server"), ("server", "client")])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_against_our_kernel_backend(played, scenario, ours, theirs):
    soft, kernel, _ = played
    print(soft, kernel, sep="\n")
    assert f"passed {scenario} as {ours}" in soft
    assert f"passed {scenario} as {theirs}" in kernel


def test_the_loss_was_real(played):
    inward, outward = played[2]
    assert min(inward, outward) > 100
