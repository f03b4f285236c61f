"""Resharding, held to numpy's own slicing."""

from itertools import pairwise, product

import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core.tensors import Publisher, Shard, Subscriber
from tests.support.agents import PATIENCE, URL


def shard(array, index):
    return Shard(array[(*index, ...)].copy(), array.shape, [each.start for each in index])


def cuts(random, extent, count):
    return [
        slice(*ends)
        for ends in pairwise([0, *sorted(random.integers(0, extent + 1, count - 1)), extent])
    ]


def test_any_box_comes_from_any_grid_and_nothing_more_is_read(agents):
    random, owner, reader = np.random.default_rng(33), agents(URL), agents()
    publishers = [Publisher(owner) for _ in range(5)]
    published, into, expected = [{} for _ in publishers], {}, {}
    for name in map(str, range(200)):
        shape = random.integers(1, 9, random.integers(0, 5))
        array = random.integers(1, 100, shape).astype(random.choice(["u1", "f4", "c16"]))
        halved = random.permutation(len(shape))[:2]
        grid = [cuts(random, extent, 1 + (axis in halved)) for axis, extent in enumerate(shape)]
        # One more shard overlaps the others, as a replica does.
        indices = [*product(*grid), [cuts(random, extent, 3)[1] for extent in shape]]
        for rank, index in zip(random.permutation(5), indices, strict=False):
            published[rank][name] = shard(array, index)
        wanted = [
            cuts(random, extent, 3)[1] if random.random() < 0.4 else slice(0, extent)
            for extent in shape
        ]
        into[name], expected[name] = shard(np.zeros_like(array), wanted), array[tuple(wanted)]
    for publisher, tensors in zip(publishers, published, strict=True):
        publisher.publish(tensors)
    subscriber = Subscriber(reader, [publisher.handle for publisher in publishers])
    assert subscriber.pull(into, timeout=PATIENCE) == 1
    for name in into:
        np.testing.assert_array_equal(into[name].local, expected[name])

    before = reader.stats.bytes_read
    subscriber.pull(into, timeout=PATIENCE)
    boards = sum(len(publisher.handle) for publisher in publishers)
    assert reader.stats.bytes_read - before == boards + sum(a.nbytes for a in expected.values())


def test_more_runs_than_one_transfer_takes(agents):
    publisher, array = Publisher(agents(URL)), np.arange(140_000).reshape(-1, 2)
    publisher.publish({"w": array})
    column = np.zeros((70_000, 1), int)
    Subscriber(agents(), publisher.handle).pull(
        {"w": Shard(column, array.shape, (0, 1))}, timeout=100
    )
    np.testing.assert_array_equal(column, array[:, 1:])


def test_ranks_give_one_version_however_far_each_has_got(agents):
    owner, target = agents(URL), np.zeros(2)
    publishers = [Publisher(owner), Publisher(owner)]
    subscriber = Subscriber(agents(), [publisher.handle for publisher in publishers])

    def step(rank):
        value = np.full(1, publishers[rank].version + 1.0)
        publishers[rank].publish({"w": Shard(value, [2], [rank])})

    for rank in 0, 1, 0:
        step(rank)
    assert subscriber.pull({"w": target}, timeout=PATIENCE) == 1 and (target == 1).all()
    with pytest.raises(rdma.Timeout, match=r"newest: 2, 1"):
        subscriber.pull({"w": target}, after=1, timeout=0.3)
    step(1)
    assert subscriber.pull({"w": target}, after=1, timeout=PATIENCE) == 2 and (target == 2).all()


def test_a_missing_rank_and_a_shard_out_of_bounds_are_named(agents):
    publisher = Publisher(agents(URL))
    for start in (3, 0), (-1, 0), (0,):
        with pytest.raises(rdma.InvalidArgument, match="'w' has a shard"):
            publisher.publish({"w": Shard(np.ones((2, 3)), (4, 3), start)})
    publisher.publish({"w": Shard(np.ones((2, 3)), (4, 3), (0, 0))})
    with pytest.raises(rdma.InvalidArgument, match=r"no publisher has \[2:4, 0:3\] of tensor 'w'"):
        Subscriber(agents(), publisher.handle).pull({"w": np.zeros((4, 3))}, timeout=PATIENCE)
