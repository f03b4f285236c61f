"""Protection domains, regions and address handles on a kernel device."""

import weakref
from typing import TYPE_CHECKING

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.attributes import read_ah, write_ah
from rdmacm_core.kernel.handles import Handle, Owner
from rdmacm_core.kernel.library import failure, pinning_failure
from rdmacm_core.kernel.queues import KernelQueuePair, KernelSharedQueue
from rdmacm_core.verbs import (
    GRH_SIZE,
    Access,
    AddressHandle,
    AhAttr,
    BufferLike,
    Completion,
    MemoryRegion,
    ProtectionDomain,
    QpInit,
    as_bytes,
)
from rdmacm_core.verbs.buffers import address_of

if TYPE_CHECKING:
    from rdmacm_core.kernel.device import KernelDevice

_LOCAL_WRITE = int(Access.LOCAL_WRITE)
_REMOTE_WRITE = int(Access.REMOTE_WRITE)


class KernelRegion(MemoryRegion):
    """Dropping it does not close it, since an `Sge` of it may be posted. Its domain does."""

    def __init__(self, pd: "KernelDomain", view: memoryview, access: Access) -> None:
        super().__init__(view, access)
        self._pd = pd
        flags, device = int(access), pd.device
        if not view:
            # Verbs cannot register nothing. These keys open no byte to a peer.
            view, flags = memoryview(bytearray(1)), 0
        # iWARP delivers a READ's data as a write, and adapters want the sink to allow that. Such a
        # key must never be exported, so the one that is exported is another, or none.
        needs_sink = (
            device.iwarp and not device.siw and flags & _LOCAL_WRITE and not flags & _REMOTE_WRITE
        )
        if needs_sink and flags == _LOCAL_WRITE:
            self._handle, self.lkey, _ = pd.pin(view, flags | _REMOTE_WRITE)
            self.rkey = 0
        else:
            self._handle, self.lkey, self.rkey = pd.pin(view, flags)
        pd.regions[self._handle] = weakref.ref(self)
        if needs_sink and flags != _LOCAL_WRITE:
            try:
                sink, self.lkey, _ = pd.pin(view, _LOCAL_WRITE | _REMOTE_WRITE)
                self._handle.adopt(sink)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._handle.close()
        self._pd.regions.pop(self._handle, None)
        super().close()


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
        if not (pd := device.verbs.ibv_alloc_pd(device.context)):
            raise failure(f"allocate a protection domain on {device.name}")
        self.handle = Handle(device, "protection domain", pd, device.verbs.ibv_dealloc_pd, ())

    def close(self) -> None:
        super().close()
        for handle, reference in self.regions.copy().items():
            (handle if (region := reference()) is None else region).close()
        self.regions.clear()

    def register_view(self, view: memoryview, access: Access) -> KernelRegion:
        return KernelRegion(self, view, access)

    def pin(self, view: memoryview, flags: int) -> tuple[Handle, int, int]:
        """Register a buffer, and return its handle, lkey and rkey."""
        device = self.device
        with self.handle as pd:
            memory = ffi.cast("void *", address_of(view))
            if not (mr := device.verbs.ibv_reg_mr(pd, memory, len(view), flags)):
                raise pinning_failure(f"register {len(view)} bytes on {device.name}")
            keys = mr.lkey, mr.rkey
            handle = Handle(device, "region", mr, device.verbs.ibv_dereg_mr, (self.handle,))
            handle.keep = view[:]  # Our own, which the caller cannot release.
        return handle, *keys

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
