"""A trainer that never pauses, beside readers that are slow, stopped and killed."""

import os
import random
import select
import signal
from pathlib import Path

import numpy as np
import pytest

import rdmacm_core as rdma
from rdmacm_core.tensors import Publisher, Shard, Subscriber
from rdmacm_core.tensors.choice import Choice
from rdmacm_core.tensors.formats import CLAIM
from rdmacm_core.tensors.retention import Retention
from tests.support.agents import PATIENCE, URL, pause, resume

LAYERS, WORDS = 8, 1 << 15
MODEL_BYTES = LAYERS * WORDS * 8


def resident(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * os.sysconf(
        "SC_PAGESIZE"
    )


def train_without_pause(url):
    def train(parent):
        signal.alarm(600)
        ranks = [Publisher(rdma.Agent(url)) for _ in range(2)]
        parent.tell([rank.handle for rank in ranks])
        half = np.zeros((LAYERS, WORDS // 2), int)
        while True:
            half += 1
            for index, rank in enumerate(ranks):
                start = [index * WORDS // 2]
                rank.publish({str(n): Shard(half[n], [WORDS], start) for n in range(LAYERS)})

    return train


def whole_versions(handles):
    model, version = np.zeros((LAYERS, WORDS), int), 0
    with rdma.Agent() as agent, Subscriber(agent, handles) as subscriber:
        while True:
            into = {str(n): layer for n, layer in enumerate(model)}
            version = subscriber.pull(into, after=version, timeout=PATIENCE)
            assert model.min() == model.max() == version
            yield version


@pytest.mark.parametrize(
    "url, pulls",
    [
        (URL, 20),
        pytest.param(URL, 1000, marks=pytest.mark.slow),
        pytest.param("shm://127.0.0.1:0", 200, marks=pytest.mark.slow),
    ],
)
@pytest.mark.timeout(600)
def test_no_version_is_torn_and_memory_stays_flat(agents, url, pulls):
    trainer = agents.fork(train_without_pause(url))
    handles, chance = trainer.hear(), random.Random(33)

    def victim(parent):
        for _ in whole_versions(handles):
            pass

    victims, sizes = [agents.fork(victim) for _ in range(2)], []
    pause(victims[1])
    for count, _ in zip(range(pulls), whole_versions(handles), strict=False):
        if count % 5 == 4:
            assert not select.select(victims, [], [], 0)[0], [each.hear() for each in victims]
            if chance.random() < 0.2:
                victims[0].close()
                victims[0] = agents.fork(victim)
            else:
                pause(victims[0])
                resume(victims[1])
                victims.reverse()
            sizes.append(resident(trainer))
    # It may go from two snapshots to four. The rest is for connections.
    assert max(sizes) - sizes[0] < 2 * MODEL_BYTES + (16 << 20), sizes


def claims(*versions):
    return b"".join(CLAIM.pack(version, 0, 1) for version in versions) + bytes(CLAIM.size)


def test_a_publisher_keeps_two_snapshots_and_more_only_for_readers():
    choose = Retention(4).choose
    assert [choose(held, claims(), 0) for held in ([], [1], [1, 2])] == [None, None, 1]
    assert choose([1, 2], claims(1), 0) is None
    assert choose([1, 2, 3], claims(1), 0) == 2
    assert choose([1, 3], claims(1), 61) == 1


def test_when_all_are_claimed_the_silent_give_way_and_then_the_latest():
    choose = Retention(4).choose
    assert choose([1, 2, 3, 4], claims(1, 2, 3, 4), 0) == 3
    moved_on = CLAIM.pack(1, 0, 2) + CLAIM.pack(4, 0, 2)
    assert choose([1, 2, 4, 5], moved_on + claims(2), 4) == 2


@pytest.mark.parametrize("skew", [0, 1, 7])
@pytest.mark.parametrize("pace", [1, 5, 50])
def test_a_reader_finishes_however_fast_the_publishers_are(pace, skew):
    """Each step of the reader takes as long as `pace` versions, and a read takes ten steps."""
    ranks = [(Retention(4), [1 + lead]) for lead in (0, skew)]
    choice, cell = Choice(after=0), claims()

    def step():
        for retention, held in ranks * pace:
            held.append(held[-1] + 1)
            if (old := retention.choose(held[:-1], cell, 0)) is not None:
                held.remove(old)

    for _ in range(10):
        version = choice.next([list(held) for _, held in ranks])
        step()
        cell = CLAIM.pack(version, choice.reserved, 1)
        for _ in range(10):
            step()
            if not all(version in held for _, held in ranks):
                break
        else:
            return
    pytest.fail("the reader starves")
