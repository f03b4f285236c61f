"""Soft iWARP against Debian's iwpmd, which runs in the guest beside siw."""

import re
from contextlib import contextmanager

import pytest

from tests.lab.harness import IWARP, PYTHON, RDMACM


@pytest.fixture
def iwpmd(lab):
    daemon = lab.guest.spawn("/usr/sbin/iwpmd", "--systemd")  # That keeps it in the foreground.
    bound = f"until grep -q ' {daemon.pid} ' /proc/net/netlink; do sleep 0.1; done"
    lab.guest.run("bash", "-c", bound)
    return daemon


@contextmanager
def rules(lab, kind, *lines):
    """nftables rules on the host side. The list gets the packet counts of those with a counter."""
    counts = []
    lab.host.run("nft", f"table inet mapper {{ chain only {{ {kind}; {'; '.join(lines)}; }}; }}")
    try:
        yield counts
        listed = lab.host.run("nft", "list table inet mapper").output
        counts += map(int, re.findall(r"packets (\d+)", listed))
    finally:
        lab.host.run("nft", "delete table inet mapper")


@pytest.mark.parametrize(
    ("host", "listening", "port"),
    [(IWARP.host, IWARP.host, 7800), (IWARP.host, "[::]", 7801), (IWARP.host6, "[::]", 7802)],
)
def test_iwpmd_takes_our_answer(lab, iwpmd, host, listening, port):
    server = lab.host.spawn(RDMACM, "ping", f"iwarp://{listening}:{port}", "--listen", "--count", 1)
    server.expect("listening")
    # It acknowledges only an answer that it has matched to its question and given to the kernel.
    acks = "udp dport 3935 @th,66,2 2 counter"
    with rules(lab, "type filter hook input priority 0", acks) as counts:
        lab.guest.run("rping", "-c", "-V", "-a", host, "-p", port, "-C", 1)
    assert "verified" in server.wait().output
    assert counts[0] > 0


def test_we_find_a_listener_that_iwpmd_has_moved(lab, iwpmd):
    script = "tests/lab/guest/map_port.py"
    moved = int(lab.guest.run(PYTHON, "-S", script, iwpmd.pid, IWARP.guest, 7803).output)
    # An adapter would listen on the port that iwpmd holds. siw cannot, so the wire redirects it.
    server = lab.guest.spawn("rping", "-s", "-V", "-a", IWARP.guest, "-p", 7804, "-C", 1)
    lab.wait_for_listener(7804)
    redirect = f"ip daddr {IWARP.guest} tcp dport {moved} dnat ip to {IWARP.guest}:7804"
    url = f"iwarp://{IWARP.guest}:7803"
    with rules(lab, "type nat hook output priority 0", redirect):
        without = lab.host.run(RDMACM, "ping", f"{url}?iwarp.port_mapper=false", check=False)
        assert "nobody listens" in without.output
        assert "verified" in lab.host.run(RDMACM, "ping", url, "--count", 1).output
    server.wait()


def test_a_port_that_iwpmd_does_not_know_is_refused(lab, iwpmd):
    rejects = "udp sport 3935 @th,66,2 3 counter"
    with rules(lab, "type filter hook input priority 0", rejects) as counts:
        client = lab.host.run(RDMACM, "ping", f"iwarp://{IWARP.guest}:7805", check=False)
    assert "nobody listens" in client.output and counts[0] > 0
