from itertools import pairwise

from rdmacm_ib.engine.qp_numbers import QpNumbers


def test_numbers_do_not_repeat_and_follow_no_order():
    ours, theirs = QpNumbers(), QpNumbers()
    drawn = [next(ours) for _ in range(20_000)]  # Plain draws would have 12 repeats.
    assert len(set(drawn)) == len(drawn) and all(2 <= number < 0xFFFFFF for number in drawn)
    assert len({after - before for before, after in pairwise(drawn)}) > 19_000
    assert [next(theirs) for _ in range(4)] != drawn[:4]
