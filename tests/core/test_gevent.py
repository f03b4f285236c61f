import subprocess
import sys

import pytest

PROGRAM = """
from gevent import monkey
monkey.patch_all({arguments})
import threading, rdmacm_core as rdma

def echo():
    with listener.accept(30) as conn:
        conn.send(conn.recv(30))

for transport in ("iwarp", "roce", "ib"):
    try:
        with rdma.listen(transport + "://127.0.0.1:0") as listener:
            (server := threading.Thread(target=echo)).start()
            with rdma.connect(listener.addresses[0]) as conn:
                conn.send(b"works")
                print(conn.recv(30).decode())
            server.join()
    except rdma.RdmaError as error:
        print(error)
    try:
        rdma.connect(transport + "://localhost:9", timeout=0.1)
    except rdma.RdmaError:
        pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "outcome"),
    [
        ("", "gevent or eventlet has patched"),
        ("select=False", "gevent or eventlet has patched"),
        ("thread=False, select=False, queue=False", "works"),
    ],
)
def test_under_gevent_it_works_or_says_why_not(arguments, outcome):
    command = [sys.executable, "-c", PROGRAM.format(arguments=arguments)]
    assert subprocess.check_output(command, text=True, timeout=100).count(outcome) == 3
