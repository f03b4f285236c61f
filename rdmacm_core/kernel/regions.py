"""Regions and windows on a kernel device."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.kernel._native import lib
from rdmacm_core.kernel.context import Context
from rdmacm_core.kernel.handles import Handle, Owner
from rdmacm_core.kernel.library import failure
from rdmacm_core.kernel.pages import own_pages
from rdmacm_core.kernel.pinning import pin
from rdmacm_core.verbs import Access, MemoryRegion, MemoryWindow, ProtectionDomain
from rdmacm_core.verbs.device_memory import DeviceMemory

_LOCAL_WRITE, _REMOTE_WRITE = int(Access.LOCAL_WRITE), int(Access.REMOTE_WRITE)
_REMOTE = int(Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
_RELAXED = int(Access.RELAXED_ORDERING)


def _registrations_for(context: Context, access: int, sink: bool) -> tuple[int | None, int]:
    """The flags for the key that peers get, if that is a key of its own, and for the local key.

    iWARP delivers a READ's data as a write, so on an adapter a `sink` must allow remote writes.
    Such a key is never exported: peers get another, or none.
    """
    needs_sink = sink and context.iwarp and not context.provider.emulated
    if not needs_sink or not access & _LOCAL_WRITE or access & _REMOTE_WRITE:
        return None, access
    if not access & _REMOTE:
        return None, access | _REMOTE_WRITE
    return access, access & _RELAXED | _LOCAL_WRITE | _REMOTE_WRITE


class KernelRegion(MemoryRegion):
    """Dropping it does not close it, since an `Sge` of it may be posted. Its domain does.

    So it is in `open_regions`, which is the domain's, until it is closed.
    """

    def __init__(
        self,
        domain: Handle,
        open_regions: "dict[Handle, weakref.ref[KernelRegion]]",
        memory: memoryview | DeviceMemory,
        access: Access,
        sink: bool,
    ) -> None:
        super().__init__(memory if isinstance(memory, memoryview) else memoryview(b""), access)
        if isinstance(memory, DeviceMemory):
            self.address, self.length = memory.address, memory.length
        self.domain, self._open_regions = domain, open_regions
        self.windows = weakref.WeakSet[KernelWindow]()
        """Those that were last bound to it. Verbs cannot deregister it while one is bound."""
        flags = int(access)
        if not memory:  # Verbs cannot register nothing. These keys open no byte to a peer.
            memory, flags = own_pages(1), 0
        exported, local = _registrations_for(domain.context, flags, sink)
        self.handle, self.lkey, self.rkey = pin(domain, memory, exported or local)
        open_regions[self.handle] = weakref.ref(self)
        if exported is not None:
            try:
                second, self.lkey, _ = pin(domain, memory, local)
                self.handle.adopt(second)
            except BaseException:
                self.close()
                raise
        elif local != flags:
            self.rkey = 0

    def close(self) -> None:
        for window in list(self.windows):
            window.revoke()
        self.handle.close()
        self._open_regions.pop(self.handle, None)
        super().close()


class KernelWindow(Owner, MemoryWindow):
    def __init__(self, pd: ProtectionDomain, domain: Handle) -> None:
        self.pd, self._domain = pd, domain
        self._region: KernelRegion | None = None
        self._allocate()

    def _allocate(self) -> None:
        context = self._domain.context
        with self._domain as pd:
            if not (mw := context.pointer.ops.alloc_mw(pd, lib.IBV_MW_TYPE_2)):
                raise failure(f"allocate a memory window on {context.name}")
            self.rkey = mw.rkey
            destroy = context.pointer.ops.dealloc_mw
            self.handle = Handle(context, "memory window", mw, destroy, (self._domain,))

    def revoke(self) -> None:
        """Take the key back with no queue pair's help. The next bind allocates a new window."""
        self.handle.close()

    @contextmanager
    def binding(self, region: MemoryRegion) -> Iterator[tuple[Any, int, Any]]:
        """The window, its next key and the region, for a block that posts the bind."""
        if not (isinstance(region, KernelRegion) and region.domain is self._domain):
            raise InvalidArgument("the region is from another protection domain")
        if self.handle.closed and not self._closed:
            self._allocate()
        rkey = self.next_rkey()
        with self.handle as mw, region.handle as mr:
            yield mw, rkey, mr
            mw.rkey = rkey  # The provider names the window by it, and leaves this to us.
        if self._region:
            self._region.windows.discard(self)
        region.windows.add(self)
        self.rkey, self._region = rkey, region
