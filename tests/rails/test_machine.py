"""The machine's decisions, one at a time, on the virtual clock."""

import errno
import random

import pytest

from rdmacm_core.endpoint.rails import frames
from rdmacm_core.endpoint.rails.frames import Kind
from rdmacm_core.endpoint.rails.ordering import Reassembly
from rdmacm_core.endpoint.rails.paths import Paths
from rdmacm_core.errors import ConnectionClosed
from tests.rails.network import Link, Network

MB = 1_000_000


def joined(*rates, **settings):
    links = [Link(f"link {index}", rate) for index, rate in enumerate(rates)]
    net = Network(links, **settings)
    net.run(0.1)
    assert len(net.client.up) == net.limit
    return net, *links


def rate_of(net, work, size, count):
    """Bytes a second, with each of `count` done before the next starts."""
    began = net.now
    for _ in range(count):
        if work == "message":
            net.client.run(net.client.send_message, bytes(size))
        else:
            net.client.transfer(size, work == "write")
        assert net.run(100, net.settled)
    return size * count / (net.now - began)


@pytest.mark.parametrize("work", ["write", "read", "message"])
@pytest.mark.parametrize("rates", [(100, 100), (100, 25), (25, 100), (100, 50, 10)])
def test_rails_add_up(work, rates):
    net, *_ = joined(*(rate * MB for rate in rates))
    assert rate_of(net, work, 4 * MB, 10) > 0.93 * sum(rates) * MB


@pytest.mark.parametrize("size", [100, 50_000, 300_000, 4 * MB])
@pytest.mark.parametrize("rates", [(100, 0.5), (0.5, 100)])
def test_a_very_slow_rail_does_not_slow_the_whole(size, rates):
    net, *_ = joined(*(rate * MB for rate in rates))
    alone, _ = joined(100 * MB)
    rate_of(net, "write", MB, 2)
    assert rate_of(net, "write", size, 100) > 0.97 * rate_of(alone, "write", size, 100)


def test_the_shares_follow_a_change_of_speed():
    net, _, second = joined(100 * MB, MB)
    rate_of(net, "write", 4 * MB, 10)
    second.rate = 100 * MB
    rate_of(net, "write", 4 * MB, 200)
    assert rate_of(net, "write", 4 * MB, 10) > 180 * MB


def test_small_messages_take_the_quickest_rail():
    far, near = Link("far", delay=0.005), Link("near", delay=0.0001)
    net = Network([far, near])
    net.run(0.1)
    assert 100 / rate_of(net, "message", 100, 50) < 0.0002


@pytest.mark.parametrize(("fault", "limit"), [("cut", 0.005), ("stall", 0.8)])
def test_the_pause_of_a_failover(fault, limit):
    net, first, _ = joined(100 * MB, 100 * MB)
    rate_of(net, "write", MB, 5)
    net.client.transfer(200_000)
    net.run(0.0005)
    getattr(net, fault)(first, 100)
    assert net.run(limit, net.settled)
    assert [link for _, link, _ in net.client.losses] == [first]


@pytest.mark.parametrize("paused", [0, 1])
def test_an_end_that_is_paused_loses_no_rail(paused):
    net, *_ = joined(100 * MB, 10 * MB)
    for _ in range(5):
        for end in net.ends:
            end.transfer(20 * MB)
            end.run(end.send_message, bytes(MB))
        net.run(0.01)
        net.ends[paused].paused_until = net.now + 20
        assert net.run(30, net.settled)
    assert not net.client.losses and not net.server.losses


def test_an_idle_rail_that_falls_silent_is_noticed_and_comes_back():
    net, _, second = joined(MB, MB)
    net.stall(second, 5)
    assert net.run(2, lambda: len(net.client.up) == len(net.server.up) == 1)
    assert net.run(5, lambda: len(net.client.up) == len(net.server.up) == 2)


def test_a_spare_path_is_dialled_when_all_rails_are_silent():
    net, first, second, _ = joined(MB, MB, MB, limit=2)
    net.stall(first, 100)
    net.stall(second, 100)
    net.client.run(net.client.send_message, b"through")
    assert net.run(3, net.settled)


def test_with_no_rail_it_waits_and_then_ends_with_each_cause():
    net, first, second = joined(MB, MB, failover_timeout=3)
    job = net.client.transfer(100 * MB)
    net.cut(first, 100)
    net.cut(second, 100)
    assert not net.run(2.9, lambda: net.client.cause)
    assert net.run(0.2, lambda: net.client.cause and net.server.cause)
    assert "link 0: reset; link 1: reset" in str(net.client.cause)
    assert job.error is net.client.cause


def test_a_cancel_waits_only_for_a_few_slices():
    net, *_ = joined(100 * MB, 100 * MB)
    job = net.client.transfer(1000 * MB, notify=b"never")
    net.run(1)
    net.client.run(net.client.machine.stop, job, ConnectionClosed("cancelled"))
    assert net.run(0.05, net.settled) and not net.server.received


def test_a_reader_that_stops_holds_the_sender_back_but_not_the_transfers():
    net, *_ = joined(100 * MB, 100 * MB, window=MB)
    net.server.reads = False
    for _ in range(50):
        net.client.run(net.client.send_message, bytes(100_000))
    job = net.client.transfer(MB)
    net.run(5)
    assert len(net.server.received) == 10 and job in net.client.finished_at
    net.server.run(setattr, net.server, "reads", True)
    assert net.run(1, net.settled)


def test_a_flush_succeeds_though_the_close_overtakes_the_acknowledgement():
    net, first, second = joined(MB, MB)
    flushed = []
    net.client.run(net.client.send_message, b"bye")
    net.client.run(net.client.machine.flush, lambda: flushed.append(True))
    before = first.carried
    net.run(1, lambda: net.server.received)
    net.stall(first if first.carried > before else second, 10)
    net.server.run(net.server.machine.close)
    assert net.run(0.1, lambda: net.client.cause) and flushed


def frame(kind, word=0, body=b"", acked=0, consumed=0):
    return frames.HEADER.pack(kind, acked, consumed, word) + body


@pytest.mark.parametrize(
    "data",
    [
        b"",
        frame(99),
        frame(Kind.HELLO, body=bytes(25)),
        frame(Kind.ACK, acked=1),
        frame(Kind.ACK, consumed=1),
        frame(Kind.MORE, body=b"tiny"),
        frame(Kind.FENCE, 0),
        frame(Kind.ASK, body=bytes(5)),
        frame(Kind.ASK, body=bytes(4 * 65)),
        frame(Kind.KEYS, body=frames.encode_keys([frames.Key(7, 1, (1 << 64) - 1, 2)])),
    ],
)
def test_a_frame_out_of_place_ends_the_connection(data):
    net, *_ = joined(MB, MB)
    net.server.machine.receive(0, data, net.now)
    assert net.server.cause.errno == errno.EPROTO


def test_fragments_behind_a_gap_count_against_the_window():
    inbound, body = Reassembly(MB, max_message_size=MB), memoryview(bytes(MB // 10))
    for number in range(1, 21):
        assert not inbound.add(number, body, False)
    with pytest.raises(frames.Violation, match="window"):
        inbound.add(21, body, False)


def test_random_frames_raise_nothing():
    rng, ended = random.Random(1), 0
    for _ in range(300):
        net, *_ = joined(MB, MB)
        net.server.deliver = lambda parts: None
        for _ in range(10):
            body = rng.randbytes(rng.choice([0, 4, 25, 26, 2000]))
            data = frame(rng.randrange(14), rng.randrange(3), body)
            net.server.machine.receive(rng.randrange(2), data, net.now)
            net.server.machine.advance(net.now)
        ended += net.server.cause is not None
    assert ended > 200


def two_by_two():
    paths = Paths(0.1, 1.0)
    paths.limit = 2
    for address in "ab":
        for transport in ("roce", "iwarp"):
            paths.add(address, transport)
    paths.add("a", "roce").rail = 0
    paths.up(0, 0)
    return paths


def dial_all(paths, now):
    return list(iter(lambda: paths.to_dial(now, stalled=False), None))


def test_another_address_is_preferred_to_another_transport():
    assert [(path.address, path.transport) for path in dial_all(two_by_two(), 0)] == [("b", "roce")]


def test_a_second_rail_to_one_address_gives_way_when_the_other_returns():
    paths = two_by_two()
    for _ in range(2):
        (path,) = dial_all(paths, 0)
        assert path.address == "b"
        paths.lost(path.rail, 0)
    (stand_in,) = dial_all(paths, 0)
    assert (stand_in.address, stand_in.transport) == ("a", "iwarp")
    paths.up(stand_in.rail, 0.01)
    assert not paths.surplus()
    paths.up(dial_all(paths, 1)[0].rail, 1)
    assert paths.surplus()[0] == stand_in.rail


def test_the_pause_before_each_new_try_doubles_up_to_its_limit():
    paths = Paths(0.1, 1.0)
    paths.add("a", "roce")
    now, pauses = 0, []
    for _ in range(6):
        paths.lost(paths.to_dial(now, stalled=False).rail, now)
        pauses.append(round(paths.next_due(stalled=False) - now, 6))
        now = paths.next_due(stalled=False)
    assert pauses == [0.1, 0.2, 0.4, 0.8, 1.0, 1.0]
