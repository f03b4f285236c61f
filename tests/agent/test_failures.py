"""A peer that is dead, stalled or restarted fails its own transfers, and no others."""

import gc
import signal

import pytest

import rdmacm_core as rdma
from rdmacm_core.testing.processes import Peer, eventually, holdings
from tests.support.agents import PATIENCE, URL, fetch, pause, resume, share

QUICK = {"connect_timeout": 1, "keepalive": 0.2, "keepalive_timeout": 1, "failover_timeout": 0.2}


def test_a_peer_that_dies_fails_only_its_own(agents):
    process, doomed = agents.owner(bytes(8))
    healthy, agent = share(agents(URL), b"abc"), agents()
    fetch(agent, doomed)
    pause(process)
    transfer = agent.start_read(agent.register(bytearray(8)), doomed)
    assert fetch(agent, healthy) == b"abc"
    process.kill()
    assert agent.poll(PATIENCE) and agent.finished() == [transfer]
    with pytest.raises(rdma.ConnectionClosed):
        transfer.wait()
    with pytest.raises(rdma.Refused):
        fetch(agent, doomed)
    assert fetch(agent, healthy) == b"abc"
    assert (agent.stats.failures, agent.stats.peers) == (2, 1)


def test_peers_that_stall_before_they_answer_hold_up_no_other(agents):
    def many_owners(parent):
        owners = [rdma.Agent(URL) for _ in range(20)]
        parent.tell([share(owner, b"x") for owner in owners])
        signal.pause()

    process = agents.fork(many_owners)
    handles = process.hear()
    pause(process)
    agent = agents(connect_timeout=100, max_peers=4)
    stalled = [agent.start_read(agent.register(bytearray(1)), handle) for handle in handles]
    assert fetch(agent, share(agents(URL), b"abc")) == b"abc"
    assert not any(transfer.done() for transfer in stalled)
    resume(process)
    for transfer in stalled:
        transfer.wait(PATIENCE)
    assert eventually(lambda: agent.stats.peers == 4, PATIENCE)


@pytest.mark.slow
def test_a_stalled_peer_fails_by_itself_and_is_dialled_again(agents):
    process, handle = agents.owner(b"abc")
    agent = agents(**QUICK)
    fetch(agent, handle)
    pause(process)
    for expected in rdma.ConnectionClosed, rdma.Timeout:
        transfer = agent.start_read(agent.register(bytearray(3)), handle)
        assert eventually(transfer.done, PATIENCE)
        with pytest.raises(expected):
            transfer.wait()
    resume(process)
    assert fetch(agent, handle) == b"abc"


def test_a_read_that_times_out_touches_no_more_memory(agents):
    process, handle = agents.owner(b"abc")
    agent, buffer = agents(), bytearray(3)
    fetch(agent, handle)
    pause(process)
    with pytest.raises(rdma.Timeout, match=f"agent {handle.owner}"):
        agent.read(agent.register(buffer), handle, timeout=0.05)
    resume(process)
    assert (fetch(agent, handle), buffer) == (b"abc", bytes(3))


def test_stop_returns_at_once_and_spares_the_connection(agents):
    process, handle = agents.owner(bytes(32 << 20))
    agent = agents()
    fetch(agent, handle[:1])
    pause(process)
    transfer = agent.start_read(agent.register(bytearray(len(handle))), handle)
    transfer.stop()
    assert not transfer.done()
    resume(process)
    assert agent.poll(PATIENCE) and agent.finished() == [transfer] and transfer.cancelled
    fetch(agent, handle[:1])
    assert (agent.stats.dials, agent.stats.failures) == (1, 0)


@pytest.mark.parametrize("settings", [{}, {"secret": "s" * 32}], ids=["own", "configured"])
def test_a_handle_from_before_a_restart_never_reaches_the_new_process(agents, settings):
    process, old = agents.owner(b"old", access="rw", **settings)
    url = repr(old).rpartition(" at ")[2].removesuffix(">")
    agent = agents(**settings)
    assert fetch(agent, old) == b"old"
    process.kill()
    _, new = agents.owner(b"new", url, access="rw", **settings)
    assert eventually(lambda: agent.stats.peers == 0, PATIENCE)
    assert fetch(agent, new) == b"new"
    with pytest.raises(rdma.Unauthorized, match="is gone"):
        agent.write(agent.register(b"bad"), old, timeout=PATIENCE)
    assert fetch(agent, new) == b"new"


def test_close_says_when_it_leaves_transfers_unfinished(agents):
    process, handle = agents.owner(b"abc")
    pause(process)
    agent = agents()
    transfer = agent.start_read(agent.register(bytearray(3)), handle)
    with pytest.raises(rdma.Timeout, match="1 of its transfers"):
        agent.close(0.05)
    with pytest.raises(rdma.InvalidState, match="closed"):
        transfer.wait(0)


@pytest.mark.parametrize("fate", [pytest.param(pause, marks=pytest.mark.slow), Peer.kill])
def test_a_lost_reader_keeps_nothing_open_once_the_owner_has_closed(agents, fate):
    def read(parent):
        agent = rdma.Agent()
        parent.tell(fetch(agent, parent.hear()))
        signal.pause()

    process = agents.fork(read)
    before = holdings()
    with rdma.Agent(URL, linger=1000, failover_timeout=1000, keepalive=0) as owner:
        process.tell(share(owner, b"abc"))
        assert process.hear() == b"abc"
        fate(process)
    assert eventually(lambda: holdings() <= before, PATIENCE), holdings() - before


def test_ctrl_c_stops_a_read_and_leaves_the_agent_usable(agents):
    process, handle = agents.owner(b"abc")
    pause(process)

    def reader(parent):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with rdma.Agent() as agent:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                fetch(agent, handle)
            resume(process)
            return fetch(agent, handle)

    assert agents.fork(reader).hear() == b"abc"


def test_failure_is_logged_only_if_nobody_waited_for_it(agents, caplog):
    owner, agent = agents(URL), agents()
    owner.revoke(handle := share(owner, bytearray(8), "rw"))
    local = agent.register(bytearray(8))
    with pytest.raises(rdma.InvalidArgument):
        agent.start_read(local, handle).wait(PATIENCE)
    agent.start_read(local, handle, listed=False)
    agent.start_write(local, handle)
    assert eventually(lambda: "nobody waited for the write" in caplog.text, PATIENCE)
    gc.collect()
    agent.close()
    assert "nobody waited for the read" not in caplog.text
