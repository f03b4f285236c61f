"""Once a share has ended no peer touches its bytes, and a reader never gets a mix."""

import ctypes
import errno
import time
import tracemalloc
from contextlib import suppress

import pytest

import rdmacm_core as rdma
from rdmacm_core.agent.leases import OwnerClock
from rdmacm_core.testing.processes import eventually
from tests.support.agents import PATIENCE, URL, fetch, pause, resume, share


def test_shares_of_the_same_bytes_end_separately(agents):
    owner, agent = agents(URL), agents()
    region = owner.register(b"abcdef", "r")
    first, second = owner.share(region[1:4]), owner.share(region[1:4])
    assert fetch(agent, first) == b"bcd"
    owner.revoke(first[1:])
    owner.revoke(first)
    with pytest.raises(rdma.InvalidArgument, match=owner.id):
        fetch(agent, first)
    assert (fetch(agent, second), owner.stats.shares) == (b"bcd", 1)
    region.close()
    with pytest.raises(rdma.InvalidArgument):
        fetch(agent, second)
    owner.revoke(second)
    assert (owner.stats.shares, agent.stats.dials, agent.stats.failures) == (0, 1, 2)


def test_a_share_gives_only_its_regions_access(agents):
    owner, agent, content = agents(URL), agents(), bytearray(b"abc")
    handle = share(owner, content, "r")
    with pytest.raises(rdma.InvalidArgument):
        agent.write(agent.register(b"xyz"), handle, timeout=PATIENCE)
    assert fetch(agent, handle) == content == b"abc"


def test_what_cannot_be_shared_or_revoked_says_why(agents):
    owner, other = agents(URL), agents()
    for ttl in 0, -1, float("nan"):
        with pytest.raises(rdma.InvalidArgument, match="ttl"):
            share(owner, b"x", ttl=ttl)
    with pytest.raises(rdma.InvalidArgument, match="access"):
        share(owner, b"x", "")
    with pytest.raises(rdma.InvalidArgument, match="another"):
        owner.share(other.register(b"x", "r"))
    with pytest.raises(rdma.InvalidState, match="no address"):
        share(other, b"x")
    with pytest.raises(rdma.InvalidArgument, match="alone can revoke"):
        other.revoke(share(owner, b"x"))


def test_a_share_expires_in_its_turn(agents):
    owner, agent = agents(URL), agents()
    long, short = share(owner, b"long", ttl=1000), share(owner, b"short", ttl=0.05)
    assert eventually(lambda: owner.stats.shares == 1, PATIENCE)
    with pytest.raises(rdma.InvalidArgument, match="expired") as caught:
        fetch(agent, short)
    assert (caught.value.errno, fetch(agent, long)) == (errno.EKEYEXPIRED, b"long")


@pytest.mark.parametrize("url", [URL, "ib://127.0.0.1:0", "shm://127.0.0.1:0"])
def test_revoking_under_a_reader_gives_it_all_or_an_error_and_spares_its_other_reads(agents, url):
    owner, agent = agents(url), agents()
    content, buffer = bytearray(8 << 20), bytearray(8 << 20)
    region, local, bystander = (
        owner.register(content, "r"),
        agent.register(buffer),
        share(owner, b"ok"),
    )
    beside = bytearray(2)
    fetch(agent, bystander)
    for turn in range(1, 7):
        handle = owner.share(region)
        transfer = agent.start_read(local, handle)
        other = agent.start_read(agent.register(beside), bystander)
        time.sleep(turn * 0.0005)
        owner.revoke(handle)
        content[-1] = content[0] = turn
        with suppress(rdma.InvalidArgument):
            transfer.wait(PATIENCE)
            assert buffer[0] == buffer[-1] == turn - 1
        other.wait(PATIENCE)
    assert agent.stats.dials == 1


def test_revoke_waits_for_no_stopped_writer_and_no_byte_lands_after_it(agents):
    owner, content = agents(URL), bytearray(4 << 20)
    handle = share(owner, content, "w")

    def write_on(parent):
        with rdma.Agent() as agent, pytest.raises(rdma.InvalidArgument):
            region = agent.register(b"x" * len(handle))
            while True:
                agent.write(region, handle)

    writer = agents.fork(write_on)
    assert eventually(lambda: content[-1], PATIENCE)
    pause(writer)
    owner.revoke(handle)
    content[:] = bytes(len(content))
    resume(writer)
    writer.hear()
    assert not any(content)


def test_a_lease_ends_though_its_owner_holds_the_gil(agents):
    def own(parent):
        with rdma.Agent(URL) as agent:
            region = agent.register(b"abc", "r")
            parent.tell(agent.share(region))
            parent.hear()
            parent.tell(agent.share(region, ttl=0.5))
            ctypes.PyDLL(None).sleep(PATIENCE)

    process, agent = agents.fork(own), agents()
    lasting = process.hear()
    fetch(agent, lasting)
    process.tell()
    leased = process.hear()
    time.sleep(0.5)
    assert fetch(agent, lasting) == b"abc"
    with pytest.raises(rdma.InvalidArgument, match="expired"):
        fetch(agent, leased)


@pytest.mark.parametrize("offset", [-1e6, 0, 1e6])
@pytest.mark.parametrize("rate", [0.99991, 1, 1.00009])
def test_a_reader_never_thinks_a_lease_longer_than_it_is(offset, rate):
    clock = OwnerClock()
    for asked_at, delay in (5000, 2), (5010, 0.001), (5020, 0.3):
        clock.learn(asked_at, offset + rate * (asked_at + delay))
    assert 5049.98 < clock.earliest(offset + rate * 5050) <= 5050


def test_shares_that_have_ended_cost_nothing(agents):
    owner = agents(URL)

    def churn():
        for _ in range(500):
            with owner.register(b"x", "r") as region:
                owner.revoke(owner.share(region, ttl=1000))
                owner.share(region)

    churn()
    tracemalloc.start()
    try:
        churn()
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()
