"""What a backend implements to move data.

Any thread may call any method. `close` is safe twice; every other call on a closed object, or on
one inherited through fork, raises `InvalidState`. Objects may be closed in any order: a backend
keeps what is still in use underneath. What is dropped without `close` is freed by the collector,
but a region lasts as long as its domain, since work requests name it only by number.

Registering, closing a region, posting, polling, arming and waking may be called with or without
`service.lock`, and with locks that the service takes after it. So they must not take it.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing

from rdmacm_core.errors import InvalidArgument, Unsupported
from rdmacm_core.verbs.async_events import AsyncEvent, AsyncEventQueue
from rdmacm_core.verbs.buffers import BufferLike, address_of, as_bytes, byte_range
from rdmacm_core.verbs.capabilities import Capabilities
from rdmacm_core.verbs.device_memory import DeviceMemory, export_from_gpu, is_on_gpu
from rdmacm_core.verbs.queues import (
    AddressHandle,
    Closeable,
    CompletionQueue,
    ReceiveQueue,
    SharedReceiveQueue,
)
from rdmacm_core.verbs.requests import QpInit, SendRequest
from rdmacm_core.verbs.torch_storage import placement_check
from rdmacm_core.verbs.values import (
    Access,
    AhAttr,
    Completion,
    Opcode,
    QpAttr,
    QpState,
    Sge,
)

_NOTHING = memoryview(b"")
_WRITABLE = int(Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
_REMOTE = int(Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
_ANY_ACCESS = sum(Access)
_MW_BIND = int(Access.MW_BIND)
_RELAXED = int(Access.RELAXED_ORDERING)


class MemoryRegion(Closeable):
    """Registered memory. A backend sets the keys; its `close` revokes them and then calls ours."""

    lkey: int
    """The key by which our own requests name it."""
    rkey: int
    """The key by which a peer's requests name it."""
    _check_placement: Callable[[], None] | None = None

    def __init__(self, view: memoryview, access: Access) -> None:
        self.view = view
        """Its bytes."""
        self.access = access
        """What may be done to it."""
        self.address = address_of(view)
        """The address of its first byte, as requests give it."""
        self.length = len(view)
        """Its size in bytes."""

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: slice) -> Sge:
        if self._check_placement:
            self._check_placement()
        start, length = byte_range(index, self.length)
        return Sge(self.address + start, length, self.lkey)

    def close(self) -> None:
        self.view = _NOTHING


class MemoryWindow(Closeable):
    """A key to part of a region, for one queue pair's peer, that is cheap to give and take back.

    It is a window of type 2: `QueuePair.bind_window` opens it, and it is free to be bound again
    once `Opcode.LOCAL_INV` or the peer's SEND_WITH_INV has invalidated its key. Closing the window
    or its region revokes the key too.
    """

    pd: "ProtectionDomain"
    """The domain that it belongs to."""
    rkey: int
    """The key of the latest bind. Its low 8 bits count the binds."""

    def next_rkey(self) -> int:
        """The key that the next bind gets. It is for backends."""
        return self.rkey & ~0xFF | (self.rkey + 1) & 0xFF


class QueuePair(ReceiveQueue):
    """After an error, or `set_error`, all requests complete with WR_FLUSH_ERR, later ones too."""

    qp_num: int
    """Its number, by which the peer and its completions name it."""
    pd: "ProtectionDomain"
    """The domain whose regions it may use."""
    init: QpInit
    """What it was made with."""

    @property
    @abstractmethod
    def state(self) -> QpState:
        """Its present state."""

    @property
    def retransmits(self) -> int | None:
        """Packets sent again so far, or None where the backend cannot tell."""
        return None

    @property
    def failure(self) -> str:
        """Why the QP is in the error state, in words, if the backend knows."""
        return ""

    @abstractmethod
    def post_send(self, *requests: SendRequest) -> None:
        """Post in order, as one batch. Regions stay open until their requests complete.

        Raises `InvalidState` before the QP is connected, `Unsupported` for an opcode that the
        device lacks, and `RdmaOSError` with ENOMEM when the queue is full.
        """

    @abstractmethod
    def send_inline(self, data: bytes, wr_id: int = 0, signaled: bool = False) -> None:
        """SEND a copy of up to `max_inline_data` bytes, which need no region."""

    def post_spans(
        self, opcode: Opcode, local: Sge, address: int, rkey: int, spans: memoryview, wr_id: int
    ) -> None:
        """Post a READ or WRITE for each span, all with `wr_id`, and signal only the last.

        `spans` is a flat view of format "q": local offset, remote offset, length, and so on. The
        offsets count from `local.address` and `address`, and the caller has checked them.
        """
        self.post_send(
            *(
                SendRequest(
                    opcode,
                    (Sge(local.address + spans[at], spans[at + 2], local.lkey),),
                    wr_id,
                    at + 3 == len(spans),
                    address + spans[at + 1],
                    rkey,
                )
                for at in range(0, len(spans), 3)
            )
        )

    def bind_window(
        self,
        window: MemoryWindow,
        region: MemoryRegion,
        access: Access,
        part: slice = slice(None),
        *,
        wr_id: int = 0,
        signaled: bool = True,
    ) -> int:
        """Post a request that opens `part` of `region` to this QP's peer, and return its new key.

        The peer names the bytes by their addresses in the region. The key works for whatever is
        posted after this call, so a SEND that carries it may follow at once. Binding a window whose
        last key is still valid completes with MW_BIND_ERR.

        Raises `InvalidArgument` unless `access` holds only remote rights and the region has
        `Access.MW_BIND`, with `LOCAL_WRITE` if the peer may write. Otherwise it raises as
        `post_send` does.
        """
        self.pd.device.capabilities.require("memory_windows", self.pd.device.name)
        start, length = byte_range(part, region.length)
        if window.pd is not self.pd:
            raise InvalidArgument("the window is from another protection domain")
        if int(access) & ~_REMOTE:
            raise InvalidArgument(f"a window takes only remote access, not {access!r}")
        needed = Access(_MW_BIND | bool(access & _WRITABLE))
        if region.access & needed != needed:
            raise InvalidArgument(f"this window needs a region registered with {needed.name}")
        if not length:
            raise InvalidArgument("a window needs at least one byte")
        self._post_bind(window, region, region.address + start, length, access, wr_id, signaled)
        return window.rkey

    def _post_bind(
        self,
        window: MemoryWindow,
        region: MemoryRegion,
        address: int,
        length: int,
        access: Access,
        wr_id: int,
        signaled: bool,
    ) -> None:
        """The backend's half of `bind_window`, which also sets `window.rkey`."""
        raise Unsupported("this queue pair cannot bind a window")

    def give_to_messenger(self) -> tuple[int, int, int, int, int] | None:
        """Let a Messenger post and poll from C, with this QP and its one queue to itself.

        Returns the addresses of a `struct verbs` (verbs/native/verbs.h) and of the qp, cq and
        pd that its calls take, and how many bytes can go inline. None leaves it to the rings.
        """
        return None

    def modify(self, attr: QpAttr) -> None:
        """Apply what `CmId.init_qp_attr` gave to a QP from `ProtectionDomain.create_qp`."""
        raise Unsupported("only the connection manager can change this device's queue pairs")

    @abstractmethod
    def set_error(self) -> None:
        """Move to the error state, and flush."""


class ProtectionDomain(Closeable):
    """Keys work only on the queue pairs of the domain that issued them."""

    device: "Device"
    """The device that it belongs to."""

    def register(self, buffer: BufferLike, access: Access = Access.LOCAL_WRITE) -> MemoryRegion:
        """Register any contiguous buffer, even an empty one. Remote writing implies local.

        On a device with the capability `device_memory` it may be a CUDA tensor or array. Raises
        `InvalidArgument` for bits that `Access` does not name, and for a read-only buffer that
        `access` would let be written.
        """
        access = self._checked_access(access)
        writable = bool(int(access) & _WRITABLE)
        if self.takes_from_gpu(buffer):
            with closing(export_from_gpu(buffer, writable=writable)) as memory:
                region = self.register_memory(memory, access, sink=True)
        else:
            region = self.register_memory(as_bytes(buffer, writable=writable), access, sink=True)
        region._check_placement = placement_check(buffer)
        return region

    def register_dmabuf(
        self,
        fd: int,
        length: int,
        *,
        offset: int = 0,
        address: int | None = None,
        access: Access = Access.LOCAL_WRITE,
    ) -> MemoryRegion:
        """Register `length` bytes of a dma-buf from `offset` on, such as a GPU's memory.

        Work requests name the first byte by `address`, which is `offset` by default and must lie at
        the same place in a page. The region's `view` is empty, and the descriptor may be closed
        once this returns. Raises `Unsupported` without the capability `device_memory`, and
        `InvalidArgument` for a number that cannot be right.
        """
        with closing(DeviceMemory(fd, length, offset, address)) as memory:
            return self.register_memory(memory, self._checked_access(access), sink=True)

    def _checked_access(self, access: Access) -> Access:
        flags, capabilities = int(access), self.device.capabilities
        if flags & ~_ANY_ACCESS:
            raise InvalidArgument(
                f"access {flags:#x} has bits that mean nothing; combine the members of Access"
            )
        if flags & _MW_BIND:
            capabilities.require("memory_windows", self.device.name)
        if not capabilities.relaxed_ordering:
            flags &= ~_RELAXED
        return Access(flags | bool(flags & _WRITABLE))

    def takes_from_gpu(self, buffer: BufferLike) -> bool:
        """Whether the buffer is a CUDA tensor or array that this device can reach."""
        # Elsewhere a GPU's tensor is left to `as_bytes`, which says to copy it to the CPU.
        if not is_on_gpu(buffer):
            return False
        if not hasattr(buffer, "__dlpack__"):
            self.device.capabilities.require("device_memory", self.device.name)
        return self.device.capabilities.device_memory

    def register_memory(
        self, memory: memoryview | DeviceMemory, access: Access, *, sink: bool = False
    ) -> MemoryRegion:
        """Register a flat view or device memory with exactly this access, which is not checked.

        With `sink` it also gets what the device needs of a READ's destination.
        """
        if isinstance(memory, DeviceMemory):
            raise Unsupported(f"device {self.device.name} lacks the capability 'device_memory'")
        return self.register_view(memory, access)

    @abstractmethod
    def register_view(self, view: memoryview, access: Access) -> MemoryRegion:
        """The backend's half of `register`: a flat view and flags that are already checked."""

    def alloc_window(self) -> MemoryWindow:
        """Return a window that is bound to nothing. It needs the capability `memory_windows`."""
        raise Unsupported(f"device {self.device.name} lacks the capability 'memory_windows'")

    def create_qp(self, init: QpInit) -> QueuePair:
        """A QP in the RESET state that no id owns."""
        raise Unsupported(f"device {self.device.name} lacks the capability 'external_qp'")

    def create_srq(self, max_wr: int = 256, max_sge: int = 1) -> SharedReceiveQueue:
        """Return a receive queue for several QPs to share.

        It holds `max_wr` requests of up to `max_sge` pieces. Raises `Unsupported` without the
        capability `shared_receive_queues`.
        """
        raise Unsupported(f"device {self.device.name} lacks the capability 'shared_receive_queues'")

    def create_ah(self, attr: AhAttr) -> AddressHandle:
        """Return a handle for sending datagrams that way, or raise `Unsupported`."""
        raise Unsupported(f"device {self.device.name} lacks the capability 'datagrams'")

    def create_reply_ah(self, completion: Completion, grh: BufferLike) -> AddressHandle:
        """The way back to a datagram's sender, given the start of its receive buffer."""
        raise Unsupported(f"device {self.device.name} lacks the capability 'datagrams'")


class Device(ABC):
    """An adapter, real or soft. All ids on one adapter give the same object."""

    name: str
    """Its name, such as "mlx5_0"."""
    capabilities: Capabilities
    """What it can do."""
    removed = False
    """True once the device has been taken out of the host."""

    @property
    def link_rate(self) -> float:
        """The bits a second of its fastest port that is up, or 0 if that is not known."""
        return 0

    @abstractmethod
    def alloc_pd(self) -> ProtectionDomain:
        """Return a new protection domain, which the caller closes."""

    @abstractmethod
    def create_cq(self, depth: int = 256) -> CompletionQueue:
        """Return a new queue with room for at least `depth` completions."""

    def open_events(self) -> AsyncEventQueue:
        """Return a new queue that gets each of the device's asynchronous events from now on.

        Raises `Unsupported` without the capability `async_events`.
        """
        self.capabilities.require("async_events", self.name)
        queue = AsyncEventQueue()
        # Made here, since a plugin's device calls no constructor of ours.
        queues = vars(self).setdefault("_event_queues", set())
        queues.add(weakref.ref(queue, queues.discard))
        return queue

    def report_event(self, event: AsyncEvent) -> None:
        """Give an event to every open queue. Backends call it, from any thread."""
        for reference in list(vars(self).get("_event_queues", ())):
            if queue := reference():
                queue.put(event)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"
