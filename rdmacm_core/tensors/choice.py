"""Which version a pull tries next.

The newest version that every publisher has may be gone before our claim on it arrives. So a pull
that has lost one also reserves a version that is yet to come, as far ahead as the publishers got
since its last look. It goes on trying the newest meanwhile, since they may stop short of that one.
"""

from collections.abc import Collection, Sequence

from rdmacm_core.tensors.formats import MAX_VERSION


def common_versions(offers: Sequence[Collection[int]]) -> set[int]:
    return set(offers[0]).intersection(*offers[1:])


class Choice:
    def __init__(self, after: int) -> None:
        self._after = after
        self._newest = 0
        self.reserved = 0
        """The version to claim ahead, or 0."""

    def next(self, offers: Sequence[Collection[int]]) -> int:
        """From the versions that each publisher has now: the one to read, or 0 to look again."""
        newest_of_each = [max(offer, default=0) for offer in offers]
        if max(newest_of_each) <= self._after:
            return 0
        common = {version for version in common_versions(offers) if version > self._after}
        if self.reserved in common:
            self._newest = max(newest_of_each)
            return self.reserved
        last, self._newest = self._newest, max(newest_of_each)
        missed = any(
            newest >= self.reserved and self.reserved not in offer
            for newest, offer in zip(newest_of_each, offers, strict=True)
        )
        if last and missed and self._newest > last:
            self.reserved = min(2 * self._newest - last + 1, MAX_VERSION)
        return max(common, default=0)
