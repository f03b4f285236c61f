"""Protection domains and address handles on a kernel device."""

import weakref

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.attributes import read_ah, write_ah
from rdmacm_core.kernel.context import Context
from rdmacm_core.kernel.handles import Handle, Owner
from rdmacm_core.kernel.library import failure
from rdmacm_core.kernel.queues import KernelQueuePair, KernelSharedQueue
from rdmacm_core.kernel.regions import KernelRegion, KernelWindow
from rdmacm_core.verbs import (
    GRH_SIZE,
    Access,
    AddressHandle,
    AhAttr,
    BufferLike,
    Completion,
    Device,
    ProtectionDomain,
    QpInit,
    as_bytes,
)
from rdmacm_core.verbs.device_memory import DeviceMemory


class KernelAddressHandle(Owner, AddressHandle):
    def __init__(self, domain: Handle, attr: AhAttr) -> None:
        self.attr = attr
        context, native = domain.context, ffi.new("struct ibv_ah_attr *")
        write_ah(native, attr)
        with domain as pd:
            if not (ah := context.verbs.ibv_create_ah(pd, native)):
                raise failure(f"create an address handle on {context.name}")
            destroy = context.verbs.ibv_destroy_ah
            self.handle = Handle(context, "address handle", ah, destroy, (domain,))


class KernelDomain(Owner, ProtectionDomain):
    def __init__(self, device: Device, context: Context) -> None:
        self.device = device
        self._regions: dict[Handle, weakref.ref[KernelRegion]] = {}
        self._windows = weakref.WeakSet[KernelWindow]()
        if not (pd := context.verbs.ibv_alloc_pd(context.pointer)):
            raise failure(f"allocate a protection domain on {context.name}")
        self.handle = Handle(context, "protection domain", pd, context.verbs.ibv_dealloc_pd, ())

    def close(self) -> None:
        super().close()
        for window in list(self._windows):
            window.close()
        for handle, reference in self._regions.copy().items():
            (handle if (region := reference()) is None else region).close()
        self._regions.clear()

    def register_view(self, view: memoryview, access: Access) -> KernelRegion:
        return self.register_memory(view, access)

    def register_memory(
        self, memory: memoryview | DeviceMemory, access: Access, *, sink: bool = False
    ) -> KernelRegion:
        return KernelRegion(self.handle, self._regions, memory, access, sink)

    def alloc_window(self) -> KernelWindow:
        self.device.capabilities.require("memory_windows", self.device.name)
        self._windows.add(window := KernelWindow(self, self.handle))
        return window

    def create_qp(self, init: QpInit) -> KernelQueuePair:
        return KernelQueuePair(self, self.handle, init)

    def create_srq(self, max_wr: int = 256, max_sge: int = 1) -> KernelSharedQueue:
        self.device.capabilities.require("shared_receive_queues", self.device.name)
        return KernelSharedQueue(self.handle, max_wr, max_sge)

    def create_ah(self, attr: AhAttr) -> KernelAddressHandle:
        self.device.capabilities.require("datagrams", self.device.name)
        return KernelAddressHandle(self.handle, attr)

    def create_reply_ah(self, completion: Completion, grh: BufferLike) -> KernelAddressHandle:
        context = self.handle.context
        context.capabilities.require("datagrams", context.name)
        header = bytes(as_bytes(grh)[:GRH_SIZE])
        receiver = context.queue_pairs.get(completion.qp_num)
        if len(header) < GRH_SIZE or receiver is None:
            raise InvalidArgument(
                f"a reply needs the first {GRH_SIZE} bytes of the receive, and the completion of "
                f"an open queue pair of {context.name}"
            )
        flags = lib.IBV_WC_GRH if completion.has_grh else 0
        wc = ffi.new(
            "struct ibv_wc *", {"slid": completion.slid, "sl": completion.sl, "wc_flags": flags}
        )
        attr, copy = ffi.new("struct ibv_ah_attr *"), ffi.new("char[]", header)
        with self.handle:
            if code := context.verbs.ibv_init_ah_from_wc(
                context.pointer, receiver.port_num, wc, ffi.cast("void *", copy), attr
            ):
                raise failure("find the way back to the datagram's sender", code)
        return KernelAddressHandle(self.handle, read_ah(attr))
