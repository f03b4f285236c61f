"""The memory that we register for a rail, and the two pools that it has only while it is busy.

- All of it is mapped for the purpose, in whole pages, so that a forked child that loses those pages
  loses nothing else. Pinned ones are shared, since no fork moves such a page.
- Only the pools have relaxed ordering. A frame lands in strict order, so it follows all WRITEs.
- The service lock guards this.
"""

import logging
import mmap
import os
from collections.abc import Callable

from rdmacm_core.errors import RdmaOSError
from rdmacm_core.messaging import _native
from rdmacm_core.messaging.layout import KIB
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.verbs import Access, Capabilities, MemoryRegion, ProtectionDomain
from rdmacm_core.verbs.buffers import address_of

log = ThrottledLog(logging.getLogger("rdmacm.endpoint"))

Memory = tuple[int, int, int, int, int]
"""As `struct memory` in messenger.h."""

WRITABLE = Access.LOCAL_WRITE | Access.REMOTE_WRITE
_SMALLEST_POOL = 8 * KIB
_RETRY = 0.1
_NOTHING = 0, 0, 0, 0, 0
_WINDOWS, _STAGING = _native.NOTICE_WANTS_WINDOWS, _native.NOTICE_WANTS_STAGING

_holders: set["Pools"] = set()
os.register_at_fork(after_in_child=_holders.clear)


def exposes_sinks(capabilities: Capabilities) -> bool:
    """On an iWARP adapter the key of a READ's destination travels, and lets the peer write."""
    return capabilities.pins_memory and capabilities.active_sends_first


def map_region(pd: ProtectionDomain, size: int, access: Access) -> MemoryRegion:
    pinned = pd.device.capabilities.pins_memory
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_SHARED if pinned else mmap.MAP_PRIVATE)
    except OSError as error:
        raise RdmaOSError(f"cannot map {size} bytes: {error.strerror}", error.errno) from error
    return pd.register_view(memoryview(memory), access)


def describe(region: MemoryRegion) -> Memory:
    return address_of(region.view), region.length, region.address, region.lkey, region.rkey


def part_of(memory: Memory, start: int, length: int) -> Memory:
    place, _, address, lkey, rkey = memory
    return place + start, length, address + start, lkey, rkey


def reclaim_pools() -> bool:
    """Take back the pools that nothing is using just now, and say whether there were any."""
    held = len(_holders)
    for holder in list(_holders):
        _ = holder.try_rest() or holder.try_rest()  # The first only takes note of past traffic.
    return len(_holders) < held


class Pools:
    """`try_rest` is the Messenger's, which calls `drop` when it succeeds."""

    def __init__(
        self, rail: _native.Rail, pd: ProtectionDomain, size: int, try_rest: Callable[[], bool]
    ) -> None:
        self.try_rest = try_rest
        self._rail, self._pd, self._size = rail, pd, size
        self._regions: dict[int, MemoryRegion] = {}
        self._retries: dict[int, Timer] = {}

    def on_notice(self, notice: int, least: int) -> None:
        pool = _WINDOWS if notice == _WINDOWS else _STAGING
        try:
            self._provide(pool, least)
        except RdmaOSError as error:
            log.warning("large messages are held up: %s", error)
            if notice == _STAGING:  # The sender can do without.
                self._rail.provide(pool, _NOTHING)
            else:
                self._retries[pool] = service.call_later(
                    _RETRY, lambda: self.on_notice(notice, least)
                )

    def prepare_staging(self) -> None:
        """Provide it before it is asked for, or raise why there is none."""
        if _STAGING not in self._regions:
            self._provide(_STAGING, 0)

    def drop(self) -> None:
        _holders.discard(self)
        while self._retries:
            self._retries.popitem()[1].cancel()
        while self._regions:
            self._regions.popitem()[1].close()

    def _provide(self, pool: int, least: int) -> None:
        if (region := self._regions.get(pool)) is None or region.length < least:
            if region is not None:
                self._regions.pop(pool).close()
            written = pool == _WINDOWS or exposes_sinks(self._pd.device.capabilities)
            region = self._map(max(least, _SMALLEST_POOL), WRITABLE if written else Access.NONE)
            self._regions[pool] = region
            _holders.add(self)
        self._rail.provide(pool, describe(region))

    def _map(self, least: int, access: Access) -> MemoryRegion:
        size = max(self._size, least)
        if self._pd.device.capabilities.relaxed_ordering:
            access |= Access.RELAXED_ORDERING
        while True:
            try:
                return map_region(self._pd, size, access)
            except RdmaOSError:
                if reclaim_pools():
                    continue
                if size == least:
                    raise
                size = max(size // 4, least)
