"""One rail's queue pair, completion queue and receive slots, as part of a Messenger.

The memory that `native` was given stays registered until `close`, which comes after the queue
pair's own. The service lock guards all but `native`.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from rdmacm_core.config import EndpointConfig
from rdmacm_core.errors import ConnectionClosed, RdmaOSError
from rdmacm_core.messaging import _native
from rdmacm_core.messaging.layout import KIB, layout_for
from rdmacm_core.messaging.messenger import Cause, Messenger, error_for
from rdmacm_core.messaging.pools import (
    WRITABLE,
    Memory,
    Pools,
    describe,
    exposes_sinks,
    map_region,
    part_of,
    reclaim_pools,
)
from rdmacm_core.messaging.rings import Rings, needs_rings
from rdmacm_core.soft.event_relay import events
from rdmacm_core.verbs import Access, ProtectionDomain, QueuePair, WcStatus
from rdmacm_core.verbs.queues import Closeable, close_newest_first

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


class RailStatus(NamedTuple):
    """As `struct rail_status` in messenger.h."""

    state: int
    cause: Cause
    committed: bool
    was_up: bool
    proof: bytes
    probing: bool
    unproven: bool
    answers: int
    retired: int
    bytes_sent: int
    bytes_received: int


class Queues:
    """`create_qp` is an id's. `device` is the number by which regions know the PD's keys."""

    native: _native.Rail

    def __init__(
        self,
        messenger: Messenger,
        create_qp: Callable[..., QueuePair],
        pd: ProtectionDomain,
        device: int,
        config: EndpointConfig,
        on_change: Callable[[], object],
    ) -> None:
        self.layout = layout_for(config, pd.device)
        self.probe_target: tuple[int, int] | None = None
        """The address and key of a byte for the peer's probes to read, if the device needs one."""
        self._messenger, self._on_change = messenger, on_change
        self._rings: Rings | None = None
        self._stopped = False
        self._serial = 0
        self._made: list[Closeable] = []
        while True:
            try:
                return self._open(create_qp, pd, device)
            except BaseException as error:
                self._release()
                if not isinstance(error, RdmaOSError) or error.errno not in _LIMIT_REACHED:
                    raise
                if not pd.device.capabilities.pins_memory:
                    raise
                if not reclaim_pools():
                    raise RdmaOSError(f"{error}. {self._cost()}", error.errno) from error

    def _cost(self) -> str:
        size = self.layout.slots_size + self.layout.ring_size
        return (
            f"Each connection locks {size // KIB} KiB and its queues: lower recv_size or "
            "recv_depth to make that less"
        )

    def _open(self, create_qp: Callable[..., QueuePair], pd: ProtectionDomain, device: int) -> None:
        layout, messenger, capabilities = self.layout, self._messenger, pd.device.capabilities
        memory = self._map(pd)
        self._made.append(cq := pd.device.create_cq(layout.slot_count + layout.send_depth))
        self.qp = qp = create_qp(
            pd,
            send_cq=cq,
            recv_cq=cq,
            max_send_wr=layout.send_depth,
            max_recv_wr=layout.slot_count,
            max_inline_data=layout.max_inline,
        )
        self._made.append(qp)
        self._serial = events.subscribe(self)
        handles = None if needs_rings(qp) else qp.give_to_messenger()
        self.movable = handles is not None and capabilities.movable_regions
        """Whether a call can take any buffer back from the backend at once."""
        self.native = _native.Rail(
            messenger.native,
            self._serial,
            handles or (0, 0, 0, 0, layout.max_inline),
            layout.for_messenger,
            memory,
            device,
            capabilities.relaxed_ordering,
            exposes_sinks(capabilities),
        )
        if not handles:
            try:
                self._rings = Rings(self.native, qp, cq)
            except BaseException:
                self.native.lose()
                self.native.shut()
                raise
        self.pools = Pools(self.native, pd, layout.pool_size, messenger.try_rest)
        messenger.pools.append(self.pools)

    def _map(self, pd: ProtectionDomain) -> tuple[Memory, Memory, Memory]:
        """The receive slots, the send ring, and the byte in which a probe lands."""
        slots, ring = self.layout.slots_size, self.layout.ring_size
        capabilities = pd.device.capabilities
        self._made.append(region := map_region(pd, slots + ring + 1, Access.LOCAL_WRITE))
        arena = describe(region)
        sink = part_of(arena, slots + ring, 1)
        if exposes_sinks(capabilities) or capabilities.needs_probe_target:
            self._made.append(region := map_region(pd, 2, WRITABLE | Access.REMOTE_READ))
            sink = part_of(describe(region), 1, 1)
        if capabilities.needs_probe_target:
            self.probe_target = region.address, region.rkey
        return part_of(arena, 0, slots), part_of(arena, slots, ring), sink

    def _release(self) -> None:
        events.unsubscribe(self._serial)
        close_newest_first(self._made)

    def status(self) -> RailStatus:
        return RailStatus._make(self.native.status())

    def catch_up(self) -> None:
        """Send what waits to go, and handle what has arrived."""
        (self._rings.exchange if self._rings else self._messenger.native.catch_up)()

    def send_posted(self) -> None:
        """See that what the Messenger has posted has reached the backend."""
        if self._rings:
            self._rings.exchange()

    def lose(self) -> None:
        """Have the Messenger use them no more, after what has completed so far."""
        with suppress(OSError):  # Or it could answer a flush of frames that nobody will read.
            self.qp.set_error()
        (self._rings or self.native).lose()

    def failure(self, cause: Cause) -> RdmaOSError | None:
        """Why the rail was lost, unless all that is known is that its QP stopped working."""
        kind, status, _ = cause
        if kind == _native.CAUSE_FENCED:
            return ConnectionClosed("the peer has given the rail up")
        if kind != _native.CAUSE_COMPLETION or status == WcStatus.WR_FLUSH_ERR:
            return error_for(cause)
        failure = WcStatus(min(status, WcStatus.GENERAL_ERR))
        words = _FAILED_REQUESTS.get(failure, "a request failed")
        code = errno.ETIMEDOUT if failure is WcStatus.RETRY_EXC_ERR else None
        return ConnectionClosed(f"{words} ({failure.name})", code)

    def refusal(self, cause: Cause) -> RdmaOSError | None:
        """The error with which the backend turned down a call, if that is what lost it."""
        kind, code, _ = cause
        if kind == _native.CAUSE_VERB:
            return ConnectionClosed(f"the device failed: {os.strerror(code)}", code)
        return self._rings.failure if self._rings else None

    def stop(self) -> None:
        """After `lose`, or the Messenger's end. The QP may then be closed by its id."""
        self._stopped = True
        if self._rings:
            self._rings.close()

    def close(self) -> None:
        """After the QP's close: let go of the queues and all registered memory."""
        self.native.shut()
        self._release()
        self.pools.drop()
        self._messenger.pools.remove(self.pools)
        del self._on_change

    def on_event(self, code: int, detail: int) -> None:
        """A notice from the Messenger."""
        if self._stopped:
            return
        if code == _native.NOTICE_POSTED:
            self.catch_up()
        elif code == _native.NOTICE_RAIL_CHANGED:
            self._on_change()
        else:
            self.pools.on_notice(code, detail)
