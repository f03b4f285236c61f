"""`rdmacm ping` on soft iWARP, against Linux's rping on siw.

RDMA_LAB_REPEAT says how many times in a row each case runs. siw's race for the first frame shows
only now and then, so set it to 20 after a change to how connections start.
"""

import itertools
import os

import pytest

from tests.lab.harness import IWARP, RDMACM

REPEAT = int(os.environ.get("RDMA_LAB_REPEAT", "1"))
COUNT = 3
ports = itertools.count(7200)

pytestmark = [
    pytest.mark.parametrize("size", [64, 65000]),
    pytest.mark.parametrize("version", ["ipv4", "ipv6"]),
]


def url(host, port):
    return f"iwarp://[{host}]:{port}" if ":" in host else f"iwarp://{host}:{port}"


def rping(role, host, port, size):
    return "rping", role, "-V", "-a", host, "-p", port, "-C", COUNT, "-S", size


def test_as_client(lab, version, size):
    guest = IWARP.guest if version == "ipv4" else IWARP.guest6
    for port in itertools.islice(ports, REPEAT):
        server = lab.guest.spawn(*rping("-s", guest, port, size))
        lab.wait_for_listener(port)
        client = lab.host.run(RDMACM, "ping", url(guest, port), "--count", COUNT, "--size", size)
        assert f"{COUNT} rounds verified" in client.output
        server.wait()


def test_as_server(lab, version, size):
    host = IWARP.host if version == "ipv4" else IWARP.host6
    for port in itertools.islice(ports, REPEAT):
        server = lab.host.spawn(RDMACM, "ping", url(host, port), "--listen", "--count", COUNT)
        server.expect("listening")
        client = lab.guest.run(*rping("-c", host, port, size))
        assert "mismatch" not in client.output
        assert f"{COUNT} rounds verified" in server.wait().output
