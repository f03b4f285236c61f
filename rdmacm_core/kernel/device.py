"""An open adapter: its limits, its objects, and letting go of it when it is removed."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rdmacm_core.errors import DeviceRemoved, InvalidState, RdmaOSError
from rdmacm_core.events import EventType, PortSpace
from rdmacm_core.kernel import sysfs
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.async_events import DeviceEvents
from rdmacm_core.kernel.channel import CmEvent, RawId
from rdmacm_core.kernel.completions import KernelCompletionQueue
from rdmacm_core.kernel.context import Context
from rdmacm_core.kernel.domain import KernelDomain
from rdmacm_core.kernel.library import failure, libraries
from rdmacm_core.kernel.providers import provider_of
from rdmacm_core.kernel.queues import KernelQueuePair
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.workers import LINGER
from rdmacm_core.verbs import Capabilities, Device

_TYPE_2_WINDOWS = lib.IBV_DEVICE_MEM_WINDOW_TYPE_2A | lib.IBV_DEVICE_MEM_WINDOW_TYPE_2B
_DEEPEST_READS = 254  # To librdmacm, 255 means "the most".

_devices: dict[tuple[Any, str], "KernelDevice"] = {}
os.register_at_fork(after_in_child=_devices.clear)


def query(verbs: Any, context: Any, port: int) -> tuple[Any, Any]:
    """The attributes of a device, and of one of its ports."""
    attr, port_attr = ffi.new("struct ibv_device_attr *"), ffi.new("struct ibv_port_attr *")
    code = verbs.ibv_query_device(context, attr) or verbs.ibv_query_port(context, port, port_attr)
    if code:
        raise failure("query the device", code)
    return attr, port_attr


def capabilities_of(most: Capabilities, attr: Any, port_attr: Any) -> Capabilities:
    """What a transport can do at most, cut down to what one device reports."""
    read_depth = min(attr.max_qp_rd_atom, attr.max_qp_init_rd_atom, _DEEPEST_READS)
    max_sge = min(attr.max_sge, lib.KERNEL_MAX_SGE)
    provider, libs = provider_of(attr.vendor_id), libraries()
    windows = provider.memory_windows and bool(attr.device_cap_flags & _TYPE_2_WINDOWS)
    return replace(
        most,
        read=most.read and read_depth > 0,
        atomics=most.atomics and attr.atomic_cap != lib.IBV_ATOMIC_NONE,
        shared_receive_queues=most.shared_receive_queues and attr.max_srq > 0,
        datagrams=most.datagrams and provider.datagrams and attr.max_ah > 0,
        multicast=most.multicast and attr.max_mcast_grp > 0,
        ipv6=most.ipv6 and provider.ipv6,
        ece=most.ece and bool(libs.cm.rdma_set_local_ece),
        send_with_invalidate=most.send_with_invalidate and provider.send_with_invalidate,
        memory_windows=most.memory_windows and windows,
        solicited_events=most.solicited_events and provider.solicited_events,
        unreliable_connections=most.unreliable_connections and provider.unreliable_connections,
        reports_read_depths=provider.reports_read_depths,
        relaxed_ordering=bool(libs.verbs.ibv_reg_mr_iova2) and not provider.emulated,
        device_memory=provider.device_memory,
        max_read_depth=read_depth,
        max_sge=max_sge,
        max_read_sge=min(max(attr.max_sge_rd, 1), max_sge),
        max_queue_depth=min(attr.max_qp_wr, most.max_queue_depth),
        max_transfer_size=min(port_attr.max_msg_sz or 1 << 31, most.max_transfer_size),
    )


def device_of(raw: RawId, most: Capabilities, iwarp: bool) -> "KernelDevice":
    key = raw.pointer.verbs, raw.device_name
    if key not in _devices:
        _devices[key] = KernelDevice(raw, most, iwarp)
    return _devices[key]


class KernelDevice(Device):
    """librdmacm owns the context, and only an id keeps it valid or hears of its removal.

    So while anything uses the device we keep one more id bound to it, the anchor. `service.lock`
    guards the anchor and the users.
    """

    def __init__(self, raw: RawId, most: Capabilities, iwarp: bool) -> None:
        verbs, pointer = libraries().verbs, raw.pointer.verbs
        attr, port_attr = query(verbs, pointer, raw.pointer.port_num)
        self.name, self.iwarp = raw.device_name, iwarp
        self.capabilities = capabilities_of(most, attr, port_attr)
        self._context = Context(
            self.name, verbs, pointer, attr, self.capabilities, iwarp, self._on_last_handle
        )
        self.provider = self._context.provider
        self.queue_pairs: Mapping[int, KernelQueuePair] = self._context.queue_pairs
        self._events = DeviceEvents(self._context, self.report_event)
        self._users: dict[Callable[[], None], None] = {}
        self._anchor: RawId | None = None
        self._anchor_address = b""
        self._link_rate = 0.0
        self._spacer = ffi.NULL
        self._linger: Timer | None = None

    @property
    def removed(self) -> bool:  # type: ignore[override]
        return self._context.removed

    @property
    def link_rate(self) -> float:
        # A port that is down shows a rate that means nothing. Asking one that is up can be slow.
        if not self._link_rate:
            up = (it for it in sysfs.ports() if it.device == self.name and it.state == "ACTIVE")
            rates = (re.match(r"\d+(\.\d+)?", port.read("rate")) for port in up)
            self._link_rate = max((float(rate[0]) * 1e9 for rate in rates if rate), default=0)
        return self._link_rate

    def alloc_pd(self) -> KernelDomain:
        with self._in_use():
            return KernelDomain(self, self._context)

    def create_cq(self, depth: int = 256) -> KernelCompletionQueue:
        with self._in_use():
            return KernelCompletionQueue(self._context, depth)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Keep the context valid for a call that is too slow to make under the lock."""

        def on_removal() -> None:
            """The new handle finds that out by itself."""

        with service.lock:
            self._hold()
            self._users[on_removal] = None
        try:
            yield
        finally:
            with service.lock:
                self.remove_user(on_removal)

    def active_mtu(self, port: int) -> int:
        attr = ffi.new("struct ibv_port_attr *")
        if code := self._context.verbs.ibv_query_port(self._context.pointer, port, attr):
            raise failure(f"query port {port} of {self.name}", code)
        return int(attr.active_mtu)

    def add_user(self, on_removal: Callable[[], None], anchor_address: Callable[[], bytes]) -> None:
        """Count an id in. `anchor_address` gives its local address, in the IB port space."""
        if self._anchor is None:
            self._anchor_address = anchor_address()
            self._hold()
        self._users[on_removal] = None

    def remove_user(self, on_removal: Callable[[], None]) -> None:
        self._users.pop(on_removal, None)
        self._look_later()

    def _on_last_handle(self) -> None:
        if not self._users:
            service.call_soon(self._look_later)  # Our caller may hold a lock that comes second.

    def remove(self) -> None:
        """The kernel waits for us to close the device, so do not wait for the application."""
        if self.removed:
            return
        handles = self._context.mark_removed()
        _devices.pop((self._context.pointer, self.name), None)
        self._events.stop()
        for on_removal in list(self._users):
            on_removal()
        for handle in handles:
            handle.close()
        self._look_later()

    def _hold(self) -> None:
        if self._context.inherited:
            raise InvalidState(f"device {self.name} was inherited through fork; make a new id")
        if self.removed:
            raise DeviceRemoved(f"device {self.name} was removed")
        if self._anchor is None:
            anchor = RawId.create(PortSpace.IB, self._on_anchor_event)
            try:
                anchor.bind(self._anchor_address)
                if anchor.pointer.verbs != self._context.pointer:
                    raise DeviceRemoved("its address is now another device's")
            except RdmaOSError as error:
                anchor.close()
                raise DeviceRemoved(f"device {self.name} is gone: {error}") from error
            self._anchor = anchor
            if depth := self.provider.spacer_depth:
                verbs, pointer = self._context.verbs, self._context.pointer
                self._spacer = verbs.ibv_create_cq(pointer, depth, ffi.NULL, ffi.NULL, 0)
            self._events.start()
            self._look_later()

    def _on_anchor_event(self, event: CmEvent) -> None:
        if event.type is EventType.DEVICE_REMOVAL:
            self.remove()

    def _look_later(self) -> None:
        if self._anchor and not self._linger and not self._users and not self._context.handles:
            self._linger = service.call_later(LINGER, self._let_go_if_idle)

    def _let_go_if_idle(self) -> None:
        self._linger = None
        if self._anchor is None or self._users or self._context.handles:
            return
        self._events.stop()
        if spacer := self._spacer:
            self._spacer = ffi.NULL
            self._context.verbs.ibv_destroy_cq(spacer)
        if self.removed:
            # librdmacm closes a dead device only when it next lists devices, and never the last
            # one. Replace its descriptors, which it may still close, and the kernel can go on.
            with open(os.devnull, "rb") as nothing:
                for fd in self._context.pointer.cmd_fd, self._context.pointer.async_fd:
                    os.dup2(nothing.fileno(), fd, inheritable=False)
        anchor, self._anchor = self._anchor, None
        anchor.close()
