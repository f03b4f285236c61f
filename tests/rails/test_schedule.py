"""Which paths are dialled, and when, on a virtual clock."""

import math

import pytest

from rdmacm_core.endpoint.connecting.schedule import (
    RESTART_TIME,
    VERDICT_TIME,
    Failure,
    Schedule,
    Slot,
)

STAGGER = 0.25


def schedule_of(limit, *paths):
    """A path is the letters of its two NICs, with "~" if it is soft. The first is up."""
    schedule = Schedule(limit, STAGGER, 0.1, 1.0)
    schedule.slots = [Slot(it, 2 * ("~" in it), frozenset(it[0]), it[1]) for it in paths]
    schedule.on_up(schedule.slots[0], -9)
    return schedule, {slot.path: slot for slot in schedule.slots}


def dial_all(schedule, now):
    dialled = []
    while slot := schedule.to_dial(now):
        schedule.on_dial(slot, now)
        dialled.append(slot.path)
    return dialled


def given_up(schedule, now):
    return [slot.path for slot in schedule.to_give_up(now)]


def test_nics_of_its_own_count_for_more_than_rank_and_rank_for_more_than_order():
    assert dial_all(schedule_of(3, "aA", "aB", "bA", "mM~", "cC")[0], 0) == ["cC", "mM~"]


def test_a_connection_that_has_its_rails_needs_no_timer():
    schedule, slots = schedule_of(2, "aA", "bB", "mM~")
    dial_all(schedule, 0)
    assert not dial_all(schedule, 2)  # A slow adapter keeps its place.
    schedule.on_up(slots["bB"], 2)
    assert schedule.next_due(2) == math.inf


def test_a_stand_in_comes_after_the_stagger_and_gives_way_to_the_adapter():
    schedule, slots = schedule_of(1, "aA", "mM~")
    schedule.on_loss(slots["aA"], 0)
    assert (dial_all(schedule, 0), schedule.next_due(0)) == (["aA"], STAGGER)
    assert dial_all(schedule, STAGGER) == ["mM~"]
    schedule.on_up(slots["mM~"], 1)
    schedule.on_failure(slots["aA"], Failure.OTHER, 3)
    assert dial_all(schedule, schedule.next_due(3)) == ["aA"] and not given_up(schedule, 4)
    schedule.on_up(slots["aA"], 4)
    assert given_up(schedule, 4) == ["mM~"]


def test_a_soft_path_that_has_failed_is_tried_again_while_the_adapter_is_dead():
    schedule, slots = schedule_of(1, "aA", "mM~")
    schedule.on_loss(slots["aA"], 0)
    for path in slots:
        assert dial_all(schedule, 0) == [path]
        schedule.on_failure(slots[path], Failure.OTHER, 0)
    assert sorted(dial_all(schedule, 0.1)) == ["aA", "mM~"]


def test_a_first_rail_that_crosses_two_pairs_gives_way_to_them():
    schedule, slots = schedule_of(2, "aB", "aA", "bB")
    schedule.slots.append(schedule.slots.pop(0))
    for path in dial_all(schedule, 0):
        schedule.on_up(slots[path], 0)
    assert given_up(schedule, 0) == ["aB"]


def test_the_pause_before_each_new_try_doubles_up_to_its_limit():
    schedule, slots = schedule_of(2, "aA", "bB")
    now, pauses = 0, []
    for _ in range(6):
        assert dial_all(schedule, now) == ["bB"]
        schedule.on_failure(slots["bB"], Failure.OTHER, now)
        pauses.append(round(schedule.next_due(now) - now, 6))
        now = schedule.next_due(now)
    assert pauses == [0.1, 0.2, 0.4, 0.8, 1.0, 1.0]


@pytest.mark.parametrize(
    ("paths", "pauses"), [(["aA"], [0.1] * 3), (["aA", "bB"], [0.1, 0.2, 0.4])]
)
def test_a_rail_that_flaps_waits_for_longer_each_time_only_beside_another(paths, pauses):
    schedule, slots = schedule_of(len(paths), *paths)
    for now, pause in enumerate(pauses):
        schedule.on_up(slots[paths[-1]], now)
        schedule.on_loss(slots[paths[-1]], now)
        assert not dial_all(schedule, now)
        assert schedule.next_due(now) == pytest.approx(now + pause)


def test_a_stall_brings_a_spare_which_stays_until_the_silent_rail_has_been_judged():
    schedule, slots = schedule_of(1, "aA", "mM~")
    schedule.set_stalled(True, 0)
    assert dial_all(schedule, 0) == ["mM~"]
    schedule.on_up(slots["mM~"], 1)
    schedule.set_stalled(False, 1)
    assert not given_up(schedule, 1)
    assert (
        given_up(schedule, schedule.next_due(1)) == ["mM~"]
        and schedule.next_due(1) == 1 + VERDICT_TIME
    )


def test_the_peer_is_gone_only_when_every_path_that_worked_refuses():
    schedule, slots = schedule_of(2, "aA", "bB", "mM~")
    schedule.on_up(slots["bB"], -9)
    for path in "aA", "bB":
        schedule.on_loss(slots[path], 0)
    schedule.on_failure(slots["aA"], Failure.NOBODY_LISTENS, 0)
    schedule.on_failure(slots["mM~"], Failure.UNKNOWN_CONNECTION, 0)  # It may be another host.
    assert not schedule.peer_is_gone(0)
    schedule.on_failure(slots["bB"], Failure.NOBODY_LISTENS, 0)
    assert schedule.peer_is_gone(0)


def test_a_nic_that_comes_back_may_refuse_for_a_while():
    schedule, slots = schedule_of(1, "aA")
    schedule.on_loss(slots["aA"], 0)
    schedule.on_failure(slots["aA"], Failure.OTHER, 3)
    schedule.on_failure(slots["aA"], Failure.NOBODY_LISTENS, 4)
    assert not schedule.peer_is_gone(4) and schedule.peer_is_gone(4 + RESTART_TIME)
