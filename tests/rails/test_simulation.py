"""Seeded schedules of traffic and faults. The network checks each delivery and each landing."""

import random
from collections import Counter

import pytest

from rdmacm_core.endpoint.rails.machine import Machine
from rdmacm_core.errors import ConnectionClosed, InvalidArgument, PeerClosed
from tests.rails.network import UNKNOWN_HANDLE, Link, Network

NOISE = random.Random(0).randbytes(400_000)
CANCELLED = ConnectionClosed("cancelled")


def some_traffic(net, rng, serial):
    end = rng.choice(net.ends)
    label = b"%d " % serial
    match rng.choice(["small", "small", "large", "transfer", "transfer", "flush", "slow reader"]):
        case "small":
            for index in range(rng.randint(1, 5)):
                end.run(end.send_message, rng.choice([b"", label + bytes([index])]))
        case "large":
            end.run(end.send_message, label + NOISE[serial : rng.randrange(len(NOISE))])
        case "transfer":
            handles = [UNKNOWN_HANDLE] if rng.random() < 0.05 else rng.sample(range(5), 2)
            size = rng.choice([0, 1, 5000, 200_000, 1_000_000])
            job = end.transfer(size, rng.random() < 0.7, handles, rng.choice([None, label]))
            if rng.random() < 0.3:
                net.at(net.now + rng.expovariate(50), end.run, end.machine.stop, job, CANCELLED)
        case "flush":
            end.run(flush, end)
        case "slow reader":
            end.reads = False
            net.at(net.now + rng.random(), end.run, setattr, end, "reads", True)


def flush(end):
    sent, writes = len(end.sent), {job for job in end.open_jobs if job.writes}

    def check():
        assert len(end.peer.received) >= sent and not writes & end.open_jobs, "flushed too soon"

    end.machine.flush(check)


def some_fault(net, rng):
    link = rng.choice(list(net.links.values()))
    match rng.choice(["cut", "cut", "stall", "stall", "stall and cut", "cancel", "pause"]):
        case "cut":
            # A rail that is broken in silence while it is the last ends by its own keepalive.
            notices = [rng.choice([0, rng.expovariate(20), 5.0]) for _ in net.ends]
            net.cut(link, rng.expovariate(3), notices)
        case "stall":
            net.stall(link, rng.choice([0.05, 0.5, 1.5]) * (1 + rng.random()))
        case "stall and cut":  # One end gives up, while its WRITEs are still to be delivered.
            net.stall(link, rng.expovariate(10))
            net.cut(link, rng.expovariate(3), rng.sample([0, 5.0], 2))
        case "cancel":  # The moment at which a stale WRITE is likeliest.
            end = rng.choice(net.ends)
            job = end.transfer(1_000_000)
            net.run(rng.expovariate(100))
            end.run(end.machine.stop, job, CANCELLED)
            net.cut(link, rng.expovariate(3), [0 if other is end else 5.0 for other in net.ends])
        case "pause":
            rng.choice(net.ends).paused_until = net.now + rng.expovariate(3)


def play(seed, machine=Machine):
    rng = random.Random(seed)
    links = [
        Link(f"link {index}", rng.choice([5e6, 20e6, 1e9]), rng.choice([1e-5, 1e-3, 0.02]))
        for index in range(rng.randint(2, 4))
    ]
    limit, window = rng.randint(2, len(links)), rng.choice([1, 1 << 20])
    net = Network(links, limit=limit, window=window, machine=machine)
    for serial in range(rng.randint(5, 25)):
        net.run(rng.choice([0, 0.001, 0.01, 0.3]) * rng.random())
        some_traffic(net, rng, serial)
        # Faults come in bursts, so that one often falls within the failover from another.
        while rng.random() < 0.4:
            net.run(rng.expovariate(200))
            some_fault(net, rng)
    assert net.run(60, net.settled), "the work never finished"
    for end in net.ends:
        assert end.cause is None
        for job in end.finished_at:
            unknown = UNKNOWN_HANDLE in job.handles and job.size
            assert job.error is CANCELLED or isinstance(job.error, InvalidArgument) == bool(unknown)
    net.run(6)  # Whatever is still in the network arrives, or is known to be lost.
    assert net.run(5, lambda: len(net.client.up) == limit and net.client.up == net.server.up)

    closer = rng.choice(net.ends)
    closer.run(closer.send_message, b"the last")
    closer.run(closer.machine.close)
    assert net.run(5, lambda: closer.cause and closer.peer.cause)
    assert isinstance(closer.peer.cause, PeerClosed) and closer.peer.received == closer.sent
    return net


def play_all(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            net = play(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        seen["late"] += bool(net.late_arrivals)
        seen.update({str(cause)[:6] for end in net.ends for _, _, cause in end.losses})
    assert min(seen[kind] for kind in ("late", "reset", "silent", "the pe")) > len(seeds) / 10


def test_schedules_keep_order_deliver_once_and_let_no_stale_write_land():
    play_all(range(150))


@pytest.mark.rails
def test_thousands_of_schedules():
    play_all(range(150, 3150))


class Unfenced(Machine):
    """Repeats a lost rail's pieces without waiting for the peer, as other engines do."""

    def lose_rail(self, number, cause, now):
        super().lose_rail(number, cause, now)
        self._release(number)


def test_the_schedules_catch_a_machine_that_does_not_wait_for_the_fence():
    with pytest.raises(AssertionError, match="a stale piece"):
        for seed in range(150):
            play(seed, Unfenced)
