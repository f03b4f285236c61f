"""A peer of the release speaks another version of the protocol, and its client is told so."""

import re

import pytest

import rdmacm_core as rdma
from tests.support import released
from tests.support.targets import SOFT_TARGETS, own_loopback

pytestmark = pytest.mark.released

PATIENCE = 30
CONNECT = """
import sys, rdmacm_core as rdma
try:
    rdma.connect(sys.argv[1], timeout=30)
except rdma.RdmaError as error:
    print(error)
"""
LISTEN = """
import sys, rdmacm_core as rdma
with rdma.listen(sys.argv[1]) as listener:
    print(listener.addresses[0], flush=True)
    listener.accept(timeout=60)
"""


def versions_named(message):
    return set(re.findall(r"(?:version|we have) (\d+)", message))


@pytest.mark.parametrize("transport", ["iwarp", "roce", "ib"])
def test_a_released_client_is_refused_with_both_versions(transport):
    with rdma.listen(SOFT_TARGETS[transport].url) as listener:
        message = released.output("-c", CONNECT, listener.addresses[0])
        assert listener.stats.accepted == 0
    assert versions_named(message) == {"1", "2"}, message


@pytest.mark.parametrize("transport", ["iwarp", "roce", "ib"])
def test_a_released_servers_refusal_gets_both_versions(transport):
    host = own_loopback() if transport == "roce" else "127.0.0.1"
    with released.start("-c", LISTEN, f"{transport}://{host}:0?backend=soft") as server:
        address = server.stdout.readline().strip()
        with pytest.raises(rdma.Refused) as caught:
            rdma.connect(address, timeout=PATIENCE)
    assert versions_named(str(caught.value)) == {"1", "2"}, caught.value
