import logging

from rdmacm_core.runtime.throttle import ThrottledLog


def test_each_kind_has_its_share_of_a_period_and_the_next_says_what_was_left_out(caplog):
    now = 0
    log = ThrottledLog(logging.getLogger("rdmacm"), lambda: now)
    for number in range(8):
        log.warning("one %s", number)
    log.warning("another %s", "%s")
    now = 9.9
    log.warning("one %s", "late")
    now = 10
    log.warning("one %s", "again")
    log.warning("one %s", "more")
    first = [f"one {number}" for number in range(5)]
    assert caplog.messages == [*first, "another %s", "one again (after 4 more like it)", "one more"]
