"""Protection domains, regions, windows and address handles on a kernel device."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.kernel import pinning
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.attributes import read_ah, write_ah
from rdmacm_core.kernel.handles import Handle, Owner
from rdmacm_core.kernel.library import failure
from rdmacm_core.kernel.pages import own_pages
from rdmacm_core.kernel.queues import KernelQueuePair, KernelSharedQueue
from rdmacm_core.verbs import (
    GRH_SIZE,
    Access,
    AddressHandle,
    AhAttr,
    BufferLike,
    Completion,
    MemoryRegion,
    MemoryWindow,
    ProtectionDomain,
    QpInit,
    as_bytes,
)
from rdmacm_core.verbs.device_memory import DeviceMemory

if TYPE_CHECKING:
    from rdmacm_core.kernel.device import KernelDevice

_LOCAL_WRITE, _REMOTE_WRITE = int(Access.LOCAL_WRITE), int(Access.REMOTE_WRITE)
_REMOTE = int(Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
_RELAXED = int(Access.RELAXED_ORDERING)

Pinned = tuple[Handle, int, int]
"""A registration's handle, lkey and rkey."""


def registrations_for(device: "KernelDevice", access: int, sink: bool) -> tuple[int | None, int]:
    """The flags for the key that peers get, if that is a key of its own, and for the local key.

    iWARP delivers a READ's data as a write, so on an adapter a `sink` must allow remote writes.
    Such a key is never exported: peers get another, or none.
    """
    needs_sink = sink and device.iwarp and not device.provider.emulated
    if not needs_sink or not access & _LOCAL_WRITE or access & _REMOTE_WRITE:
        return None, access
    if not access & _REMOTE:
        return None, access | _REMOTE_WRITE
    return access, access & _RELAXED | _LOCAL_WRITE | _REMOTE_WRITE


class KernelRegion(MemoryRegion):
    """Dropping it does not close it, since an `Sge` of it may be posted. Its domain does."""

    def __init__(
        self,
        pd: "KernelDomain",
        view: memoryview,
        access: Access,
        pin: Callable[[int], Pinned],
        sink: bool,
    ) -> None:
        super().__init__(view, access)
        self._pd = pd
        self.windows = weakref.WeakSet[KernelWindow]()
        """Those that were last bound to it. Verbs cannot deregister it while one is bound."""
        exported, local = registrations_for(pd.device, int(access), sink)
        self.handle, self.lkey, self.rkey = pin(local if exported is None else exported)
        pd.regions[self.handle] = weakref.ref(self)
        if exported is not None:
            try:
                second, self.lkey, _ = pin(local)
                self.handle.adopt(second)
            except BaseException:
                self.close()
                raise
        elif local != access:
            self.rkey = 0

    def close(self) -> None:
        for window in list(self.windows):
            window.revoke()
        self.handle.close()
        self._pd.regions.pop(self.handle, None)
        super().close()


class KernelWindow(Owner, MemoryWindow):
    pd: "KernelDomain"

    def __init__(self, pd: "KernelDomain") -> None:
        self.pd = pd
        self._region: KernelRegion | None = None
        self._allocate()

    def _allocate(self) -> None:
        device = self.pd.device
        with self.pd.handle as domain:
            if not (mw := device.context.ops.alloc_mw(domain, lib.IBV_MW_TYPE_2)):
                raise failure(f"allocate a memory window on {device.name}")
            self.rkey = mw.rkey
            destroy = device.context.ops.dealloc_mw
            self.handle = Handle(device, "memory window", mw, destroy, (self.pd.handle,))
        self.pd.windows.add(self)

    def revoke(self) -> None:
        """Take the key back with no queue pair's help. The next bind allocates a new window."""
        self.handle.close()

    @contextmanager
    def binding(self, region: KernelRegion) -> Iterator[tuple[Any, int, Any]]:
        """The window, its next key and the region, for a block that posts the bind."""
        if self.handle.closed and not self._closed:
            self._allocate()
        rkey = self._next_rkey()
        with self.handle as mw, region.handle as mr:
            yield mw, rkey, mr
            mw.rkey = rkey  # The provider names the window by it, and leaves this to us.
        if self._region:
            self._region.windows.discard(self)
        region.windows.add(self)
        self.rkey, self._region = rkey, region


class KernelAddressHandle(Owner, AddressHandle):
    def __init__(self, pd: "KernelDomain", attr: AhAttr) -> None:
        self.attr = attr
        device, native = pd.device, ffi.new("struct ibv_ah_attr *")
        write_ah(native, attr)
        with pd.handle as domain:
            if not (ah := device.verbs.ibv_create_ah(domain, native)):
                raise failure(f"create an address handle on {device.name}")
            destroy = device.verbs.ibv_destroy_ah
            self.handle = Handle(device, "address handle", ah, destroy, (pd.handle,))


class KernelDomain(Owner, ProtectionDomain):
    device: "KernelDevice"

    def __init__(self, device: "KernelDevice") -> None:
        self.device = device
        self.regions: dict[Handle, weakref.ref[KernelRegion]] = {}
        self.windows = weakref.WeakSet[KernelWindow]()
        if not (pd := device.verbs.ibv_alloc_pd(device.context)):
            raise failure(f"allocate a protection domain on {device.name}")
        self.handle = Handle(device, "protection domain", pd, device.verbs.ibv_dealloc_pd, ())

    def close(self) -> None:
        super().close()
        for window in list(self.windows):
            window.close()
        for handle, reference in self.regions.copy().items():
            (handle if (region := reference()) is None else region).close()
        self.regions.clear()

    def register_view(self, view: memoryview, access: Access) -> KernelRegion:
        return self.register_memory(view, access)

    def register_memory(
        self, memory: memoryview | DeviceMemory, access: Access, *, sink: bool = False
    ) -> KernelRegion:
        view = memory if isinstance(memory, memoryview) else memoryview(b"")
        if memory:
            region = KernelRegion(self, view, access, functools.partial(self.pin, memory), sink)
        else:
            # Verbs cannot register nothing. These keys open no byte to a peer.
            region = KernelRegion(self, view, access, lambda _: self.pin(own_pages(1), 0), False)
        if isinstance(memory, DeviceMemory):
            region.address, region.length = memory.address, memory.length
        return region

    def pin(self, memory: memoryview | DeviceMemory, flags: int) -> Pinned:
        """Register memory with exactly these flags."""
        with self.handle as pd:
            mr, deregister, keep = pinning.pin(self.device, pd, memory, flags)
            keys = mr.lkey, mr.rkey
            handle = Handle(self.device, "region", mr, deregister, (self.handle,))
            handle.keep = keep
            return handle, *keys

    def alloc_window(self) -> KernelWindow:
        self.device.capabilities.require("memory_windows", self.device.name)
        return KernelWindow(self)

    def binding(
        self, window: MemoryWindow, region: MemoryRegion
    ) -> AbstractContextManager[tuple[Any, int, Any]]:
        """`KernelWindow.binding`, once both are known to be this domain's."""
        if not (isinstance(region, KernelRegion) and region._pd is self):
            raise InvalidArgument("the region is from another protection domain")
        assert isinstance(window, KernelWindow)
        return window.binding(region)

    def create_qp(self, init: QpInit) -> KernelQueuePair:
        return KernelQueuePair(self, init)

    def create_srq(self, max_wr: int = 256, max_sge: int = 1) -> KernelSharedQueue:
        self.device.capabilities.require("shared_receive_queues", self.device.name)
        return KernelSharedQueue(self, max_wr, max_sge)

    def create_ah(self, attr: AhAttr) -> KernelAddressHandle:
        self.device.capabilities.require("datagrams", self.device.name)
        return KernelAddressHandle(self, attr)

    def create_reply_ah(self, completion: Completion, grh: BufferLike) -> KernelAddressHandle:
        device = self.device
        device.capabilities.require("datagrams", device.name)
        header = bytes(as_bytes(grh)[:GRH_SIZE])
        receiver = device.queue_pairs.get(completion.qp_num)
        if len(header) < GRH_SIZE or receiver is None:
            raise InvalidArgument(
                f"a reply needs the first {GRH_SIZE} bytes of the receive, and the completion of "
                f"an open queue pair of {device.name}"
            )
        flags = lib.IBV_WC_GRH if completion.has_grh else 0
        wc = ffi.new(
            "struct ibv_wc *", {"slid": completion.slid, "sl": completion.sl, "wc_flags": flags}
        )
        attr, copy = ffi.new("struct ibv_ah_attr *"), ffi.new("char[]", header)
        with self.handle:
            if code := device.verbs.ibv_init_ah_from_wc(
                device.context, receiver.port_num, wc, ffi.cast("void *", copy), attr
            ):
                raise failure("find the way back to the datagram's sender", code)
        return KernelAddressHandle(self, read_ah(attr))
