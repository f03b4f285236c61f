"""One rail's queue pair, completion queue and receive slots, as part of a Messenger.

The memory that `native` was given stays registered until `close`, which comes after the queue
pair's own. The service lock guards all but `native`.
"""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from rdmacm_core.config import EndpointConfig
from rdmacm_core.errors import ConnectionClosed, RdmaOSError
from rdmacm_core.messaging import _native
from rdmacm_core.messaging.layout import KIB, layout_for
from rdmacm_core.messaging.messenger import Cause, Messenger, error_for
from rdmacm_core.messaging.pools import (
    WRITABLE,
    Pools,
    describe,
    exposes_sinks,
    map_region,
    reclaim_pools,
)
from rdmacm_core.messaging.rings import Rings, needs_rings
from rdmacm_core.soft.event_relay import events
from rdmacm_core.verbs import Access, ProtectionDomain, QueuePair, WcStatus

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
    probe_target: tuple[int, int] | None = None
    """The address and key of a byte for the peer's probes to read, if the device needs one."""
    _rings: Rings | None = None
    _stopped = False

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
        self._messenger, self._on_change = messenger, on_change
        while True:
            try:
                return self._open(create_qp, pd, device)
            except RdmaOSError as error:
                if error.errno not in _LIMIT_REACHED or not pd.device.capabilities.pins_memory:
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
        with ExitStack() as undo:
            size = layout.slots_size + layout.ring_size
            sink = arena = undo.enter_context(map_region(pd, size + 1, Access.LOCAL_WRITE))
            if exposes_sinks(capabilities) or capabilities.needs_probe_target:
                sink = undo.enter_context(map_region(pd, 2, WRITABLE | Access.REMOTE_READ))
            if capabilities.needs_probe_target:
                self.probe_target = sink.address, sink.rkey
            cq = undo.enter_context(pd.device.create_cq(layout.slot_count + layout.send_depth))
            self.qp = qp = create_qp(
                pd,
                send_cq=cq,
                recv_cq=cq,
                max_send_wr=layout.send_depth,
                max_recv_wr=layout.slot_count,
                max_inline_data=layout.max_inline,
            )
            undo.callback(qp.close)
            serial = events.subscribe(self)
            undo.callback(events.unsubscribe, serial)
            table = None if needs_rings(qp) else qp.give_to_messenger()
            self.movable = table is not None and capabilities.movable_regions
            """Whether a call can take any buffer back from the backend at once."""
            self.native = _native.Rail(
                messenger=messenger.native,
                handles=table[:4] if table else (0, 0, 0, 0),
                serial=serial,
                slots=describe(arena, 0, layout.slots_size),
                send_ring=describe(arena, layout.slots_size, layout.ring_size),
                probe_sink=describe(sink, sink.length - 1, 1),
                slot_size=layout.slot_size,
                slot_count=layout.slot_count,
                credits=layout.credits,
                send_depth=layout.send_depth,
                max_inline=table[4] if table else layout.max_inline,
                max_frame=layout.max_frame,
                max_request=layout.max_request,
                transfer_budget=layout.transfer_budget,
                device=device,
                relaxed=capabilities.relaxed_ordering,
                exposes_sinks=exposes_sinks(capabilities),
            )
            if not table:
                try:
                    self._rings = Rings(self.native, qp, cq)
                except BaseException:
                    self.native.lose()
                    self.native.shut()
                    raise
            self.pools = Pools(self.native, pd, layout.pool_size, messenger.try_rest)
            messenger.pools.append(self.pools)
            self._release = undo.pop_all().close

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
        del self._on_change, self._release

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
