"""Protection domains, and the registrations that some bytes have in them."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from rdmacm_core.errors import Unsupported
from rdmacm_core.messaging import _native
from rdmacm_core.messaging.pools import exposes_sinks, map_region
from rdmacm_core.verbs import Access, Device, MemoryRegion
from rdmacm_core.verbs.buffers import address_of
from rdmacm_core.verbs.device_memory import DeviceMemory

Memory = memoryview | DeviceMemory

_NO_WITNESS = 0, 0, 0


class Pd:
    """The protection domain on one device. Messengers find a region's keys by its number."""

    def __init__(self, device: Device, number: int) -> None:
        self.device, self.number = device, number
        self.capabilities = capabilities = device.capabilities
        self.verbs = device.alloc_pd()
        self.relaxed = Access.RELAXED_ORDERING if capabilities.relaxed_ordering else Access.NONE
        self.exposes_sinks = exposes_sinks(capabilities)
        self._witness: MemoryRegion | None = None
        self._lock = threading.RLock()

    def host_witness(self) -> MemoryRegion:
        """A byte whose READ is answered only once earlier WRITEs to host memory have landed."""
        with self._lock:
            if self._witness is None:
                self._witness = map_region(self.verbs, 1, Access.REMOTE_READ)
            return self._witness

    def close(self) -> None:
        if self._witness is not None:
            self._witness.close()
        self.verbs.close()


class Pds:
    """One for each device that a connection, or any of a domain's, has had a rail on.

    They last until their last user has left.
    """

    def __init__(self) -> None:
        self._of_device: dict[Device, Pd] = {}
        self._users = 0
        self._lock = threading.RLock()

    def join(self) -> None:
        with self._lock:
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            while not self._users and self._of_device:
                self._of_device.popitem()[1].close()

    def on(self, device: Device) -> Pd:
        with self._lock:
            if device not in self._of_device:
                self._of_device[device] = Pd(device, len(self._of_device))
            return self._of_device[device]


def on_each(pds: Iterable[Pd], pin: Callable[[Pd], object]) -> None:
    """Pin on the devices that can reach the memory, and raise if there are some but none can."""
    pds = list(pds)
    pds = [pd for pd in pds if not pd.device.removed] or pds
    for index, pd in enumerate(pds):
        try:
            pin(pd)
        except Unsupported:
            if index == len(pds) - 1:
                raise
        else:
            for other in pds[index + 1 :]:
                with suppress(Unsupported):
                    pin(other)
            return


class Pins:
    """The registrations of some bytes. `keys` gives them to Messengers. Its owner locks it."""

    def __init__(self, memory: Memory) -> None:
        on_host = isinstance(memory, memoryview)
        place = address_of(memory) if isinstance(memory, memoryview) else memory.address
        self.keys = _native.Keys(place, len(memory), on_host)
        self.newest: dict[Pd, MemoryRegion] = {}
        self._regions: list[MemoryRegion] = []

    def add(self, pd: Pd, region: MemoryRegion, witness: MemoryRegion | None = None) -> None:
        """Take the region over."""
        self.keep(region)
        self.newest[pd] = region
        target = _NO_WITNESS if witness is None else (witness.address, witness.rkey, 1)
        self.keys.add(pd.number, region.access, region.address, region.lkey, region.rkey, target)

    def keep(self, region: MemoryRegion) -> MemoryRegion:
        """Close it with the others."""
        self._regions.append(region)
        return region

    def close(self) -> None:
        self.keys.close()
        self.newest.clear()
        while self._regions:
            self._regions.pop().close()
