"""`connect_retries` covers the time in which there is no route, on every transport."""

import subprocess
import sys

from tests.support.namespaces import require_namespaces

CLIENT = """
import logging, rdmacm_core as rdma
retries = []
handler = logging.Handler()
handler.emit = lambda record: retries.append("trying again" in record.getMessage())
logging.getLogger("rdmacm").addHandler(handler)
logging.getLogger("rdmacm").setLevel(logging.INFO)
for scheme in "iwarp", "roce", "rdma":
    retries.clear()
    try:
        rdma.connect(f"{scheme}://192.0.2.1:7471", connect_retries=2, retry_backoff=0, timeout=60)
    except rdma.Unreachable:
        print(sum(retries))
"""


def test_each_transport_tries_again_while_there_is_no_route():
    require_namespaces()
    # The namespace has no interface that is up, so nothing is sent.
    command = ["unshare", "--net", sys.executable, "-c", CLIENT]
    assert subprocess.check_output(command, text=True, timeout=100).split() == ["2"] * 3
