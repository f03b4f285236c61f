"""An agent's READs and WRITEs while all is well."""

import errno
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.processes import eventually, holdings
from tests.support.agents import PATIENCE, URL, fetch, notices, pause, resume, share
from tests.support.targets import SOFT_TARGETS, own_loopback

URLS = {name: target.url for name, target in SOFT_TARGETS.items()}
URLS |= {"shm": "shm://127.0.0.1:0", "any": f"rdma://{own_loopback()}:0"}


def readable(agent, timeout=0):
    return bool(select.select([agent], [], [], timeout)[0])


@pytest.mark.parametrize("url", URLS.values(), ids=URLS)
def test_reads_writes_and_notices_on_each_transport(agents, url):
    owner, other = agents(url), agents()
    theirs, ours = bytearray(b"aabbccdd"), bytearray(b"1234")
    handle, local = share(owner, theirs, "rw"), other.register(ours)
    other.write(local, handle[4:], notify=b"written", timeout=PATIENCE)
    assert theirs == b"aabb1234"
    other.read(local, handle, [(0, 6, 2), (2, 0, 2)], notify=b"", timeout=PATIENCE)
    assert ours == b"34aa"
    assert notices(owner, 2) == [rdma.Notice(b"written", other.id), rdma.Notice(b"", other.id)]
    assert other.stats == rdma.AgentStats(
        peers=1,
        shares=0,
        dials=1,
        transfers=2,
        failures=0,
        bytes_read=4,
        bytes_written=4,
        notices_dropped=0,
    )
    assert (owner.stats.peers, owner.stats.shares) == (1, 1)


def test_two_rails_come_from_the_config(agents):
    owner = agents(["iwarp://127.0.0.1:0", "iwarp://127.0.0.2:0"], rails=2)
    content = np.random.default_rng(0).bytes(8 << 20)
    assert fetch(agents(rails=2), share(owner, content)) == content


def test_our_own_choice_of_transports_holds(agents):
    with pytest.raises(OSError, match="shm"):
        fetch(agents(transports=["shm"]), share(agents(URL), b"abc"))


def test_transfers_that_wait_for_their_connection_keep_their_order_and_arguments(agents):
    process, handle = agents.owner(bytes(4), access="rw")
    pause(process)
    agent, back = agents(), bytearray(4)
    source = agent.register(b"abcdWXYZ")
    spans, regions = np.array([[0, 0, 4]]), [source]
    transfers = [agent.start_write(regions, [handle], spans)]
    spans[0], regions[0] = (4, 1, 2), source[1:]
    transfers.append(agent.start_write(regions, [handle], spans))
    spans[0] = 0
    dropped = agent.start_write(source[4:], handle)
    transfers.append(agent.start_read(agent.register(back), handle))
    dropped.cancel(0)
    assert [each.done() for each in transfers] == [False] * 3
    with pytest.raises(rdma.Timeout, match="still under way"):
        transfers[0].wait(0.01)
    resume(process)
    transfers[-1].wait(PATIENCE)
    assert (back, dropped.cancelled) == (b"aXYd", True)
    with pytest.raises(rdma.RdmaOSError) as caught:
        dropped.wait()
    assert caught.value.errno == errno.ECANCELED


@pytest.mark.parametrize("connected", [False, True])
def test_a_bad_call_raises_at_once_whether_or_not_there_is_a_connection(agents, connected):
    owner, agent = agents(URL), agents()
    handle, local = share(owner, bytes(8)), agent.register(bytearray(8))
    if connected:
        fetch(agent, handle)
    for arguments, complaint in [
        ((local[1:], handle), "equal lengths"),
        ((local, handle, [(0, 0, 1), (0, 5, 4)]), "span 1 ends at byte 9 of a remote"),
        ((local, handle, [(1, 0, 0, 1)]), "span 0 names pair 1"),
        ((local, handle, [(0, -1, 1)]), "negative"),
        (([local, local], [handle]), "lacks a side"),
        (([local, local], [handle, share(agents(URL), bytes(8))]), "one agent"),
        (([], []), "at least one handle"),
        ((agent.register(bytes(8)), handle), "read-only"),
        ((owner.register(bytearray(8)), handle), "another"),
    ]:
        with pytest.raises(rdma.InvalidArgument, match=complaint):
            agent.start_read(*arguments)
    with pytest.raises(rdma.InvalidArgument, match="at most 65536"):
        agent.start_read(local, handle, notify=bytes(65537))
    with pytest.raises(TypeError, match="from_bytes"):
        agent.start_read(local, handle.to_bytes())
    assert agent.stats.dials == agent.stats.transfers == connected
    agent.read(local, handle, notify=bytes(65536), timeout=PATIENCE)
    assert len(notices(owner, 1)[0].data) == 65536


def test_one_descriptor_tells_of_all_peers(agents):
    agent, owners = agents(URL), [agents(URL) for _ in range(3)]
    local = agent.register(bytearray(3))
    assert not readable(agent) and not agent.poll()
    handles = [share(owner, b"x") for owner in owners]
    held = {agent.start_read(local[at : at + 1], handle) for at, handle in enumerate(handles)}
    assert {transfer.peer for transfer in held} == {owner.id for owner in owners}
    unlisted = agent.start_read(local[:1], handles[0], listed=False)
    while held:
        assert readable(agent, PATIENCE)
        for transfer in agent.finished():
            held.remove(transfer)
    seen = agent.start_read(local[:1], handles[0])
    seen.wait(PATIENCE)
    assert eventually(lambda: agent.stats.transfers == 5, PATIENCE)
    assert not readable(agent) and agent.finished() == [] and unlisted.done()

    fetch(owners[0], share(agent, b"y"), notify=b"thanks")
    assert readable(agent, PATIENCE) and agent.poll()
    assert [notice.data for notice in agent.notices()] == [b"thanks"]
    assert not readable(agent) and agent.stats.peers == 3


def test_many_threads_share_an_agent(agents):
    agent, owners = agents(), [agents(URL) for _ in range(2)]
    handles = [share(owners[n % 2], bytes([n]) * 1000) for n in range(8)]

    def read(n):
        return all(
            fetch(agent, handles[n], notify=b"%d" % i) == bytes([n]) * 1000 for i in range(20)
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, range(8)))
    assert [len(notices(owner, 80)) for owner in owners] == [80, 80]
    assert agent.stats.dials == 2


def test_unread_notices_are_bounded(agents):
    owner, agent = agents(URL, receive_limit=10_000), agents()
    handle = share(owner, b"x")
    for n in range(20):
        fetch(agent, handle, notify=bytes([n]) * 872)
    assert eventually(lambda: owner.stats.notices_dropped == 10, PATIENCE)
    assert [notice.data[0] for notice in owner.notices()] == list(range(10))


def test_idle_connections_close_and_come_back(agents):
    owner, agent = agents(URL), agents(idle_timeout=0.05)
    handle = share(owner, b"abc")
    for dials in 1, 2:
        assert fetch(agent, handle, notify=b"") == b"abc"
        assert eventually(lambda: agent.stats.peers == owner.stats.peers == 0, PATIENCE)
        assert (agent.stats.dials, agent.stats.bytes_read) == (dials, 3 * dials)
    assert len(owner.notices()) == 2


def test_past_max_peers_the_connection_that_was_used_longest_ago_closes(agents):
    agent = agents(max_peers=2)
    handles = [share(agents(URL), b"x") for _ in range(3)]
    for index in 0, 1, 0, 2, 0:
        fetch(agent, handles[index])
    assert (agent.stats.peers, agent.stats.dials) == (2, 3)


def test_close_finishes_what_was_started_and_leaves_nothing(agents):
    owner, landed = agents(URL), bytearray(1 << 20)
    handle = share(owner, landed, "w")
    before = holdings()
    with rdma.Agent(URL) as agent:
        region = agent.register(b"x" * len(landed))
        agent.start_write(region, handle, notify=b"last")
    assert landed == b"x" * len(landed) and notices(owner, 1)[0].data == b"last"
    assert agent.closed and region.closed and agent.fileno() == -1 and agent.poll(None)
    agent.close()
    for call in lambda: agent.start_read(region, handle), lambda: agent.register(b"x"):
        with pytest.raises(rdma.InvalidState, match="agent is closed"):
            call()
    assert eventually(lambda: holdings() <= before, PATIENCE), holdings() - before


def test_an_agent_that_is_dropped_closes():
    before = holdings()
    rdma.Agent(URL)
    assert eventually(lambda: holdings() <= before, PATIENCE), holdings() - before


def test_a_program_that_exits_finishes_its_writes(agents):
    owner, landed = agents(URL), bytearray(4)
    program = """import sys, rdmacm_core as rdma
agent = rdma.Agent()
handle = rdma.Handle.from_bytes(sys.stdin.buffer.read())
agent.start_write(agent.register(b"last"), handle, notify=b"bye")"""
    ticket = share(owner, landed, "w").to_bytes()
    result = subprocess.run([sys.executable, "-c", program], input=ticket, capture_output=True)
    assert (result.returncode, result.stderr, landed) == (0, b"", b"last")
    assert notices(owner, 1)[0].data == b"bye"


def test_a_forked_child_cannot_use_or_disturb_an_agent(agents):
    owner, agent = agents(URL), agents()
    handle, local = share(owner, b"abc"), agent.register(bytearray(3))
    fetch(agent, handle)

    def child(parent):
        for call in lambda: agent.start_read(local, handle), lambda: owner.revoke(handle):
            with pytest.raises(rdma.InvalidState, match="fork"):
                call()
        owner.close()
        agent.close()
        with rdma.Agent() as own:
            return fetch(own, handle)

    assert agents.fork(child).hear() == fetch(agent, handle) == b"abc"


@pytest.mark.parametrize("settings", [{"max_peers": 0}, {"idle_timeout": 0}, {"framing": "raw"}])
def test_bad_settings_are_named(settings):
    with pytest.raises(rdma.ConfigError, match=next(iter(settings))):
        rdma.Agent(URL, **settings)
