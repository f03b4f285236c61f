"""Devices, protection domains and regions of the soft backends."""

from typing import Any

from rdmacm_core.errors import InvalidArgument, InvalidState
from rdmacm_core.soft._native import ffi, lib
from rdmacm_core.soft.completion import SoftCompletionQueue
from rdmacm_core.soft.handles import created, failure
from rdmacm_core.soft.receive_queue import SoftSharedReceiveQueue
from rdmacm_core.verbs import (
    Access,
    Capabilities,
    Device,
    MemoryRegion,
    MemoryWindow,
    ProtectionDomain,
)


class SoftRegion(MemoryRegion):
    def __init__(self, pd: "SoftDomain", view: memoryview, access: Access) -> None:
        self._registration: list[Any] = []
        super().__init__(view, access)
        key = lib.soft_pd_register(pd.native, self.address, self.length, access)
        if key < 0:
            raise failure(key, "protection domain")
        self.lkey = self.rkey = key
        self._pd = pd
        # A list, so that of two threads that close at once only one can take it.
        self._registration.append(pd.native)
        pd._regions.add(self)

    def close(self, revoke: Any = lib.soft_pd_revoke) -> None:
        try:
            native = self._registration.pop()
        except IndexError:
            return
        revoke(native, self.lkey)
        self._pd._regions.discard(self)
        super().close()

    __del__ = close


class SoftWindow(MemoryWindow):
    def __init__(self, pd: "SoftDomain") -> None:
        self._registration: list[Any] = []
        key = lib.soft_pd_alloc_window(pd.native)
        if key < 0:
            raise failure(key, "protection domain")
        self.pd = self._pd = pd
        self.rkey = key
        self._registration.append(pd.native)
        pd._regions.add(self)

    def close(self, revoke: Any = lib.soft_pd_revoke) -> None:
        try:
            native = self._registration.pop()
        except IndexError:
            return
        revoke(native, self.rkey)
        self._pd._regions.discard(self)

    def next_rkey(self) -> int:
        if not self._registration:
            raise InvalidState("the window is closed")
        return super().next_rkey()

    __del__ = close


class SoftDomain(ProtectionDomain):
    """Its keys are 32 random bits. Closing it revokes them all."""

    native: Any = ffi.NULL
    """The domain's handle in C, for an engine."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.native = created(lib.soft_pd_create(), "protection domain")
        self._regions: set[SoftRegion | SoftWindow] = set()

    def register_view(self, view: memoryview, access: Access) -> MemoryRegion:
        return SoftRegion(self, view, access)

    def holds(self, region: MemoryRegion) -> bool:
        """Whether the region is this domain's, and still open."""
        return region in self._regions

    def alloc_window(self) -> MemoryWindow:
        self.device.capabilities.require("memory_windows", self.device.name)
        return SoftWindow(self)

    def create_srq(self, max_wr: int = 256, max_sge: int = 1) -> SoftSharedReceiveQueue:
        self.device.capabilities.require("shared_receive_queues", self.device.name)
        return SoftSharedReceiveQueue(self, max_wr, max_sge)

    def close(self) -> None:
        lib.soft_pd_close(self.native)
        for region in list(self._regions):
            region.close()

    def __del__(self, put: Any = lib.soft_pd_put, null: Any = ffi.NULL) -> None:
        native, self.native = self.native, null
        put(native)


class SoftDevice(Device):
    """The base of a device whose engine is in C, and shares the soft core's queues and domains."""

    pd_class: type[SoftDomain] = SoftDomain
    """The class of the domains that `alloc_pd` makes."""

    def __init__(self, name: str, capabilities: Capabilities) -> None:
        self.name = name
        self.capabilities = capabilities

    def alloc_pd(self) -> SoftDomain:
        return self.pd_class(self)

    def create_cq(self, depth: int = 256) -> SoftCompletionQueue:
        if depth < 1:
            raise InvalidArgument(f"a completion queue's depth must be at least 1, not {depth}")
        return SoftCompletionQueue(self.capabilities.solicited_events)
