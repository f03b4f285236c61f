"""The Python side of a Messenger: its queues, its registered memory, and what it asks of us.

Invariants:
- All state of the protocol is in `native`, which any thread may call at any time, a signal handler
  included. Everything else here needs the service lock.
- The memory that `native` was given stays registered until `close` has ended it.
- All that is registered here is mapped for the purpose, in whole pages, so that a forked child that
  loses those pages loses nothing else. Pinned ones are shared, since no fork moves such a page.
- Only the pools have relaxed ordering. A frame lands in strict order, so it follows all WRITEs.
"""

import errno
import logging
import mmap
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from rdmacm_core.config import EndpointConfig
from rdmacm_core.errors import ConnectionClosed, PeerClosed, RdmaOSError
from rdmacm_core.messaging import _native
from rdmacm_core.messaging.layout import KIB, layout_for
from rdmacm_core.messaging.rings import Rings, needs_rings
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.soft import _native as soft
from rdmacm_core.soft.events import events
from rdmacm_core.verbs import Access, MemoryRegion, ProtectionDomain, QueuePair, WcStatus
from rdmacm_core.verbs.buffers import address_of

log = ThrottledLog(logging.getLogger("rdmacm.endpoint"))

REST_INTERVAL = 0.5
"""A connection that is idle for this long, or twice that, gives its spare memory back."""
_SMALLEST_POOL = 8 * KIB
_POOL_RETRY = 0.1
_NOTHING = 0, 0, 0, 0, 0
_WRITABLE = Access.LOCAL_WRITE | Access.REMOTE_WRITE
_LIMIT_REACHED = errno.ENOMEM, errno.EPERM

_FAILED_REQUESTS = {
    WcStatus.LOC_LEN_ERR: "the peer sent a message larger than recv_size",
    WcStatus.LOC_PROT_ERR: "a local region was closed while in use",
    WcStatus.REM_ACCESS_ERR: "the peer refused a key, range or permission",
    WcStatus.REM_INV_REQ_ERR: "the peer found a request invalid, or a message too large",
    WcStatus.REM_OP_ERR: "the peer could not carry out a request",
    WcStatus.RETRY_EXC_ERR: "the peer stopped answering",
    WcStatus.RNR_RETRY_EXC_ERR: "the peer had no receive posted",
}

_native.use_progress(int(soft.ffi.cast("uintptr_t", soft.lib.soft_progress_table())))
_pool_holders: set["Messenger"] = set()
os.register_at_fork(after_in_child=_pool_holders.clear)


class Status(NamedTuple):
    """As `struct status` in driver.h."""

    state: int
    cause: int
    code: int
    text: str
    opened: bool
    in_doubt: bool
    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    bytes_read: int
    bytes_written: int
    credit_waits: int
    answers: int
    retired: int
    proof: bytes


def _map(pd: ProtectionDomain, size: int, access: Access) -> MemoryRegion:
    pinned = pd.device.capabilities.pins_memory
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_SHARED if pinned else mmap.MAP_PRIVATE)
    except OSError as error:
        raise RdmaOSError(f"cannot map {size} bytes: {error.strerror}", error.errno) from error
    return pd.register_view(memoryview(memory), access)


def _describe(region: MemoryRegion, start: int, length: int) -> tuple[int, int, int, int, int]:
    place = address_of(region.view) + start
    return place, length, region.address + start, region.lkey, region.rkey


def _reclaim_pools() -> bool:
    """Take back the pools that no message is using just now, and say whether there were any."""
    held = len(_pool_holders)
    for holder in list(_pool_holders):
        _ = holder._try_rest() or holder._try_rest()  # The first only takes note of past traffic.
    return len(_pool_holders) < held


class Messenger:
    """`create_qp` is an id's. `on_change` is called when the peer has committed, and at the end."""

    native: _native.Messenger
    probe_target: tuple[int, int] | None = None
    """The address and key of a byte for the peer's probes to read, if the device needs one."""
    _rings: Rings | None = None
    _rest_timer: Timer | None = None

    def __init__(
        self,
        create_qp: Callable[..., QueuePair],
        pd: ProtectionDomain,
        config: EndpointConfig,
        on_change: Callable[[], object],
    ) -> None:
        self.layout = layout_for(config, pd.device)
        self._pd = pd
        self._on_change = on_change
        self._pools: dict[int, MemoryRegion] = {}
        while True:
            try:
                return self._open(create_qp, config)
            except RdmaOSError as error:
                if error.errno not in _LIMIT_REACHED or not pd.device.capabilities.pins_memory:
                    raise
                if not _reclaim_pools():
                    raise RdmaOSError(f"{error}. {self._cost()}", error.errno) from error

    def _cost(self) -> str:
        size = self.layout.slots_size + self.layout.ring_size
        return (
            f"Each connection locks {size // KIB} KiB and its queues: lower recv_size or "
            "recv_depth to make that less"
        )

    def _open(self, create_qp: Callable[..., QueuePair], config: EndpointConfig) -> None:
        layout, pd = self.layout, self._pd
        capabilities = pd.device.capabilities
        with ExitStack() as undo:
            size = layout.slots_size + layout.ring_size
            sink = arena = undo.enter_context(_map(pd, size + 1, Access.LOCAL_WRITE))
            # On an iWARP adapter the key of a READ's destination travels, and lets the peer write.
            exposed = capabilities.pins_memory and capabilities.active_sends_first
            if exposed or capabilities.needs_probe_target:
                sink = undo.enter_context(_map(pd, 2, _WRITABLE | Access.REMOTE_READ))
            if capabilities.needs_probe_target:
                self.probe_target = sink.address, sink.rkey
            self.cq = undo.enter_context(pd.device.create_cq(layout.slot_count + layout.send_depth))
            self.qp = qp = create_qp(
                pd,
                send_cq=self.cq,
                recv_cq=self.cq,
                max_send_wr=layout.send_depth,
                max_recv_wr=layout.slot_count,
                max_inline_data=layout.max_inline,
            )
            undo.callback(qp.close)
            serial = events.subscribe(self)
            undo.callback(events.unsubscribe, serial)
            table = None if needs_rings(qp) else qp._give_to_messenger()
            self.movable = table is not None and capabilities.movable_regions
            """Whether a call can take any buffer back from the backend at once."""
            self.native = _native.Messenger(
                handles=table[:4] if table else (0, 0, 0, 0),
                serial=serial,
                raw=config.framing == "raw",
                slots=_describe(arena, 0, layout.slots_size),
                send_ring=_describe(arena, layout.slots_size, layout.ring_size),
                probe_sink=_describe(sink, sink.length - 1, 1),
                slot_size=layout.slot_size,
                slot_count=layout.slot_count,
                send_depth=layout.send_depth,
                max_inline=table[4] if table else layout.max_inline,
                max_frame=layout.max_frame,
                max_request=layout.max_request,
                transfer_budget=layout.transfer_budget,
                max_message_size=config.max_message_size,
            )
            undo.callback(self.native.end)
            if not table:
                self._rings = Rings(self.native, qp, self.cq)
            self._release = undo.pop_all().close

    def status(self) -> Status:
        return Status._make(self.native.status())

    def descriptor_for_loop(self) -> int:
        """What an event loop can watch to drive us itself. With -1 it must leave that to others."""
        try:
            return -1 if self._rings else self.cq.fileno()
        except OSError:  # There is no descriptor left, or we have just been closed.
            return -1

    def catch_up(self) -> None:
        """Send what waits to go, and handle what has arrived."""
        (self._rings.exchange if self._rings else self.native.catch_up)()

    def send_posted(self) -> None:
        """See that what the Messenger has posted has reached the backend."""
        if self._rings:
            self._rings.exchange()

    def lose(self) -> None:
        """The fabric is gone: end, after what came before that."""
        (self._rings or self.native).lose()

    def cause(self, status: Status) -> RdmaOSError | None:
        """Why it has ended, unless all that it knows is that the queue pair stopped working."""
        match status.cause:
            case _native.CAUSE_PEER_CLOSED:
                return PeerClosed("the peer closed the connection", errno.EPIPE)
            case _native.CAUSE_PEER_ABORTED:
                return ConnectionClosed("the peer aborted the connection")
            case _native.CAUSE_VIOLATION:
                return ConnectionClosed(status.text, errno.EPROTO)
            case _native.CAUSE_NO_MEMORY:
                return ConnectionClosed("there is no memory for a message", errno.ENOMEM)
            case _native.CAUSE_COMPLETION if status.code != WcStatus.WR_FLUSH_ERR:
                failure = WcStatus(min(status.code, WcStatus.GENERAL_ERR))
                words = _FAILED_REQUESTS.get(failure, "a request failed")
                code = errno.ETIMEDOUT if failure is WcStatus.RETRY_EXC_ERR else None
                return ConnectionClosed(f"{words} ({failure.name})", code)
        return None

    def refusal(self, status: Status) -> RdmaOSError | None:
        """The error with which the backend turned down a call, if that is what ended it."""
        if status.cause == _native.CAUSE_VERB:
            return ConnectionClosed(f"the device failed: {os.strerror(status.code)}", status.code)
        return self._rings.failure if self._rings else None

    def stop(self) -> None:
        """End, and use the queues no more. The QP may then be closed by its id."""
        self.native.end()
        if self._rings:
            self._rings.close()
        if self._rest_timer:
            self._rest_timer.cancel()

    def close(self) -> None:
        """After `stop`: let go of the queues and all registered memory."""
        self._release()
        self._close_pools()
        del self._on_change, self._release

    def on_event(self, code: int, detail: int) -> None:
        """A notice from the Messenger."""
        if code == _native.NOTICE_POSTED:
            self.catch_up()
        elif code == _native.NOTICE_WANTS_REST:
            self._plan_rest()
        elif code in (_native.NOTICE_WANTS_WINDOWS, _native.NOTICE_WANTS_STAGING):
            self._provide(code, detail)
        else:
            self._on_change()

    def _provide(self, asked: int, least: int) -> None:
        if self.status().state == _native.MESSENGER_ENDED:
            return
        if too_small := self._pools.pop(asked, None):
            too_small.close()
        windows = asked == _native.NOTICE_WANTS_WINDOWS
        if pool := self._map_pool(
            max(least, _SMALLEST_POOL), _WRITABLE if windows else Access.NONE
        ):
            self._pools[asked] = pool
            _pool_holders.add(self)
            self.native.provide(asked, _describe(pool, 0, pool.length))
        elif windows:  # A sender can do without, but a message on offer can only wait.
            service.call_later(_POOL_RETRY, lambda: self._provide(asked, least))
        else:
            self.native.provide(asked, _NOTHING)

    def _map_pool(self, least: int, access: Access) -> MemoryRegion | None:
        size = max(self.layout.pool_size, least)
        if self._pd.device.capabilities.relaxed_ordering:
            access |= Access.RELAXED_ORDERING
        while True:
            try:
                return _map(self._pd, size, access)
            except RdmaOSError as error:
                if _reclaim_pools():
                    continue
                if size == least:
                    log.warning("large messages are held up: %s", error)
                    return None
                size = max(size // 4, least)

    def _plan_rest(self) -> None:
        if self._rest_timer:
            self._rest_timer.cancel()
        self._rest_timer = service.call_later(REST_INTERVAL, self._rest)

    def _rest(self) -> None:
        if not self._try_rest():
            self._plan_rest()

    def _try_rest(self) -> bool:
        if rested := self.native.rest():
            self._close_pools()
        return rested

    def _close_pools(self) -> None:
        _pool_holders.discard(self)
        while self._pools:
            self._pools.popitem()[1].close()
