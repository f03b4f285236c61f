import random

import pytest

from rdmacm_iwarp.soft.engine import lib
from tests.iwarp.wire import crc32c

METHODS = range(lib.crc32c_methods())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("data", "expected"),
    [  # RFC 3720, B.4
        (bytes(32), 0x8A9136AA),
        (b"\xff" * 32, 0x62A8AB43),
        (bytes(range(32)), 0x46DD794E),
        (bytes(reversed(range(32))), 0x113FDB5C),
    ],
)
def test_known_answers(method, data, expected):
    assert lib.crc32c_by(method, data, len(data)) == expected


def test_every_method_agrees_with_the_portable_one_at_every_size():
    data = random.Random(1).randbytes(70_000)
    assert lib.crc32c_by(0, data, len(data)) == crc32c(data)
    for size in [*range(2100), 65_535, 70_000]:
        assert len({lib.crc32c_by(method, data, size) for method in METHODS}) == 1, size
