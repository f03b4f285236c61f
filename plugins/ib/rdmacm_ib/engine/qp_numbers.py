"""QP numbers that nobody can guess, and that come again only after all 2**24 have been used.

Plain draws would now and then repeat one that a peer still has in time-wait, and be rejected as
stale. So a counter is shuffled under a random key, by a Feistel network.
"""

import hashlib
import itertools
import os

_HALF_BITS, _HALF = 12, 0xFFF
_ROUNDS = 6
_RESERVED = 0, 1, 0xFFFFFF


class QpNumbers:
    """An endless iterator, which any thread may use."""

    def __init__(self) -> None:
        self._key, self._counter = os.urandom(32), itertools.count()

    def __next__(self) -> int:
        while (number := self._shuffled(next(self._counter))) in _RESERVED:
            pass
        return number

    def _shuffled(self, count: int) -> int:
        left, right = count >> _HALF_BITS & _HALF, count & _HALF
        for turn in range(_ROUNDS):
            mixed = hashlib.blake2s(self._key + (turn << _HALF_BITS | right).to_bytes(2)).digest()
            left, right = right, left ^ int.from_bytes(mixed[:2]) & _HALF
        return left << _HALF_BITS | right
