"""A device, and domains that check each key, range and permission."""

import secrets
import threading

from rdmacm_core.pure.completion import PureCompletionQueue
from rdmacm_core.pure.lifetime import Lifetime
from rdmacm_core.verbs import (
    Access,
    Capabilities,
    CompletionQueue,
    Device,
    MemoryRegion,
    ProtectionDomain,
)


class PureDevice(Device):
    """A device of that name and those capabilities, whose domains and queues are plain Python."""

    def __init__(self, name: str, capabilities: Capabilities) -> None:
        self.name = name
        self.capabilities = capabilities

    def alloc_pd(self) -> "PureDomain":
        return PureDomain(self)

    def create_cq(self, depth: int = 256) -> CompletionQueue:
        return PureCompletionQueue()


class PureDomain(ProtectionDomain):
    """Keys are 32 random bits, so a peer cannot derive one from another."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = threading.RLock()
        """Guards the domain's regions and queue pairs."""
        self._life = Lifetime("protection domain")
        self._regions: dict[int, _Region] = {}

    def check_open(self) -> None:
        """Raise `InvalidState` if the domain is closed, or was inherited through fork."""
        self._life.check()

    def register_view(self, view: memoryview, access: Access) -> MemoryRegion:
        with self._life.holding(self.lock):
            while not (key := secrets.randbits(32)) or key in self._regions:
                pass
            region = self._regions[key] = _Region(self, key, view, access)
            return region

    def resolve(self, key: int, address: int, length: int, access: Access) -> memoryview | None:
        """The bytes that a request names, or None if its key, range or permission is wrong.

        Zero bytes always pass. Hold `lock` for as long as you have the view.
        """
        if length == 0:
            return memoryview(bytearray())
        region = self._regions.get(key)
        if region is None or access not in region.access:
            return None
        start = address - region.address
        if not 0 <= start < start + length <= region.length:
            return None
        return region.view[start : start + length]

    def close(self) -> None:
        if self._life.end():
            with self.lock:
                for region in list(self._regions.values()):
                    region.close()


class _Region(MemoryRegion):
    def __init__(self, domain: PureDomain, key: int, view: memoryview, access: Access) -> None:
        super().__init__(view, access)
        self.lkey = self.rkey = key
        self._domain = domain

    def close(self) -> None:
        if self._domain._life.inherited:
            return super().close()
        with self._domain.lock:
            if self._domain._regions.get(self.rkey) is self:
                del self._domain._regions[self.rkey]
            super().close()
