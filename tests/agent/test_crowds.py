"""Many peers and many shares. bench/agent.py has what they cost."""

import threading

import pytest

from tests.support.agents import PATIENCE, URL, fetch, notices, share

pytestmark = pytest.mark.slow


def test_200_peers_need_no_thread_each(agents):
    def many_owners(parent):
        owners = [agents(URL) for _ in range(200)]
        parent.tell([share(owner, bytes([n])) for n, owner in enumerate(owners)])
        return [notices(owner, 1)[0].data for owner in owners]

    process = agents.fork(many_owners)
    handles, buffer = process.hear(), bytearray(200)
    agent, threads = agents(connect_timeout=PATIENCE), threading.active_count()
    local = agent.register(buffer)
    transfers = [
        agent.start_read(local[n : n + 1], handle, notify=bytes([n]))
        for n, handle in enumerate(handles)
    ]
    assert threading.active_count() < threads + 20
    for transfer in transfers:
        transfer.wait(PATIENCE)
    assert buffer == b"".join(process.hear()) == bytes(range(200))


def test_100000_live_shares(agents):
    owner, agent = agents(URL), agents()
    region = owner.register(b"".join(n.to_bytes(4) for n in range(100_000)), "r")
    handles = [owner.share(region[4 * n :][:4], ttl=1000) for n in range(100_000)]
    assert owner.stats.shares == 100_000
    assert all(fetch(agent, handles[n]) == n.to_bytes(4) for n in range(0, 100_000, 997))
    for handle in handles:
        owner.revoke(handle)
    assert owner.stats.shares == 0
