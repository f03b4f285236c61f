"""A peer that falls silent the moment that it is connected, at an address that is not loopback.

Only there does an iWARP client send early probes, which must not put off the keepalive's own.
"""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.namespaces import Namespace, require_namespaces

PROGRAM = """
import os, signal, sys
import rdmacm_core as rdma
from rdmacm_core.testing.processes import Peer
from tests.support.schedule import on_schedule

transport, silent = sys.argv[1:]
PATIENCE, settings = 30, {"keepalive": 0.5, "keepalive_timeout": 0.5, "backend": "soft"}

def server(other):
    with rdma.listen(f"{transport}://10.47.3.1:7471", **settings) as listener:
        other.tell("listening")
        return listener.get_request(PATIENCE).accept()

def client(other):
    other.hear()
    return rdma.connect(f"{transport}://10.47.3.1:7471", source="10.47.3.2", **settings)

def fall_silent(parent):
    conn = (server if silent == "server" else client)(parent)
    if silent == "client":
        parent.hear()
    os.kill(os.getpid(), signal.SIGSTOP)

peer = Peer(fall_silent, PATIENCE)
try:
    conn = (client if silent == "server" else server)(peer)
    with on_schedule(0.5, 1.25 * (0.5 + 0.5) + 0.1):  # It looks twice before it gives up.
        peer.tell("connected")
        try:
            conn.recv(PATIENCE)
        except rdma.ConnectionClosed as error:
            print(error)
finally:
    peer.close()
"""


@pytest.mark.network
@pytest.mark.parametrize("silent", ["server", "client"])
@pytest.mark.parametrize("transport", ["iwarp", "roce", "ib"])
def test_keepalive_ends_a_new_connection_on_time(transport, silent):
    require_namespaces()
    with ExitStack() as stack:
        host = Namespace(stack)
        host.ip("address add 10.47.3.1/32 dev lo", "address add 10.47.3.2/32 dev lo")
        command = [*host.enter, sys.executable, "-c", PROGRAM, transport, silent]
        root = Path(__file__).parents[2]
        printed = subprocess.check_output(command, cwd=root, text=True, timeout=100)
    assert "did not answer a keepalive probe within 0.5 s" in printed
