"""A rail: one path to a peer, made of a connected id and the Messenger on its queue pair.

Invariants:
- Its state only moves forward, and only here. `cause` is set when it leaves OPEN, and never again.
- Messages and transfers are the Messenger's business, and need no lock of ours. All else needs the
  service lock, which the methods that a connection calls take for themselves.
- The Messenger may end at any time, on any thread. `refresh` then ends the rail, and is called both
  by the service and by whichever caller sees the end first. No call raises the end before that, so
  a call that has raised touches no memory.
"""

import copy
import errno
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from rdmacm_core.address import Address
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.events import Event
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.greeting import RAILS, SERVES_READS, TAKES_WRITES, Greeting, Kind
from rdmacm_core.endpoint.keepalive import Keepalive
from rdmacm_core.endpoint.memory import Domain, Registrar
from rdmacm_core.endpoint.stats import RailInfo
from rdmacm_core.errors import (
    BufferTooSmall,
    ConnectionClosed,
    DeviceRemoved,
    InvalidArgument,
    InvalidState,
    PeerClosed,
    RdmaOSError,
    Timeout,
)
from rdmacm_core.events import EventType
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import Failure, Operation
from rdmacm_core.messaging.layout import SPARE_SLOTS, read_depths
from rdmacm_core.messaging.messenger import Messenger, Status
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.runtime.waiting import deadline_after, inherited

log = logging.getLogger("rdmacm.endpoint")
_abnormal_ends = ThrottledLog(log)

GRACE = 1.0
"""Seconds that a call which timed out or was interrupted waits for the peer to let go."""

_CLOSED_HERE = ConnectionClosed("it was closed from this side", errno.EPIPE)
_HARMLESS = EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT
_NOWHERE = Address("", opaque=True)
_EMPTY_PROBE = 0, 1, 0  # Some iWARP adapters refuse the key 0, even for a READ of nothing.

live_rails: set["Rail"] = set()
"""Every rail that has not ended. This keeps them alive."""


class RailState(IntEnum):
    CONNECTING = 0
    OPEN = 1
    """The user has it."""
    CLOSING = 2
    ENDED = 3
    """Everything but the messages that are left to read has been let go."""


class Rail:
    """Made with the service lock, from an id that is routed or has a request."""

    state = RailState.CONNECTING
    cause: RdmaOSError | None = None
    """Why calls fail: the first of our own close and whatever ended the rail."""
    ended: RdmaOSError | None = None
    """What ended it, which may have come after our close began."""
    initiator = False
    peer_data = b""
    peer_serves_reads = True
    peer_max_message_size = 0
    rails_agreed = False
    bundled = False
    """It is one of a connection's several rails, whose bundle closes it and reports its end."""
    confirms_by_read = False
    transport = backend = ""
    _addresses: tuple[Address | None, Address | None] | None = None
    _lost: Event | None = None
    _reported = False
    _retransmits: int | None = None
    _keepalive: Keepalive | None = None
    _observer: Callable[["Rail"], None] | None = None

    def __init__(self, cm_id: CmId, config: EndpointConfig, domain: Domain | None) -> None:
        device = cm_id.device
        assert device is not None
        self.config, self.device, self.domain = config, device, domain
        self.depths = read_depths(config, device)
        self.setup: dict[str, float] = {}
        self.registrar = Registrar("connection")
        self.owners = (self.registrar, domain._registrar) if domain else (self.registrar,)
        self._cm_id: CmId | None = cm_id
        self._framed = config.framing == "message"
        self.pd = domain._acquire(device) if domain else device.alloc_pd()
        self.at_end: list[Callable[[], object]] = [domain._release if domain else self.pd.close]
        """Called with the service lock, last first."""
        try:
            self.messenger = Messenger(cm_id.create_qp, self.pd, config, self._on_change)
        except BaseException:
            self.at_end.pop()()
            raise
        self.native = self.messenger.native
        live_rails.add(self)

    def __str__(self) -> str:
        if not self._addresses:
            return "the connection attempt"
        local, peer = self.local_address.on(None), self.peer_address.on(None)
        return f"the {self.backend} {self.transport} connection of {local} with {peer}"

    @property
    def local_address(self) -> Address:
        return ((self._addresses and self._addresses[0]) or _NOWHERE).on(self.transport)

    @property
    def peer_address(self) -> Address:
        return ((self._addresses and self._addresses[1]) or _NOWHERE).on(self.transport)

    @property
    def inherited(self) -> bool:
        return self.registrar.generation != service.generation

    def retransmits(self) -> int | None:
        with service.lock, suppress(OSError):
            if not self.ended:
                self._retransmits = self.messenger.qp.retransmits
        return self._retransmits

    def info(self) -> RailInfo:
        status = self.messenger.status()
        return RailInfo(
            transport=self.transport,
            backend=self.backend,
            device=self.device.name,
            local_address=self.local_address,
            peer_address=self.peer_address,
            up=not self.refresh(),
            bytes_sent=status.bytes_sent + status.bytes_written,
            bytes_received=status.bytes_received + status.bytes_read,
        )

    def make_domain(self) -> Domain:
        """With the service lock: give our own PD to a new Domain, for other rails to share."""
        self.domain = domain = Domain()
        if not self.ended:
            domain._adopt(self.pd)
            self.at_end[0] = domain._release
        return domain

    # The handshake, with the service lock

    def greeting(self, kind: Kind) -> Greeting:
        """What this side offers."""
        capabilities, layout = self.device.capabilities, self.messenger.layout
        reads = capabilities.read and self.config.responder_resources != 0
        features = TAKES_WRITES * capabilities.write | SERVES_READS * reads
        features |= RAILS * (self.config.rails > 1 if self.initiator else self.rails_agreed)
        return Greeting(
            kind,
            features=features,
            credits=layout.slot_count - SPARE_SLOTS,
            slot_size=layout.slot_size,
            max_message_size=self.config.max_message_size,
            probe_target=self.messenger.probe_target,
        )

    def meet(self, peer: Greeting | bytes, depth: int) -> None:
        """Learn what the peer said, and how many READs it allows at once."""
        cm_id, capabilities = self._cm_id, self.device.capabilities
        assert cm_id
        if isinstance(peer, bytes):
            largest, serves_reads = capabilities.max_transfer_size, SERVES_READS * (depth > 0)
            peer = Greeting(0, peer, serves_reads, 0, self.messenger.layout.max_frame, largest)
        self.peer_data, self.peer_max_message_size = peer.private_data, peer.max_message_size
        self.rails_agreed = self.config.rails > 1 and bool(peer.features & RAILS)
        self.peer_serves_reads = bool(peer.features & SERVES_READS)
        self.confirms_by_read = self.depths[1] > 0 and (self._framed or depth > 0)
        self.native.meet(
            credits=peer.credits,
            slot_size=peer.slot_size,
            max_message_size=peer.max_message_size,
            writes=capabilities.write and bool(peer.features & TAKES_WRITES),
            reads=self.confirms_by_read,
            probe=(*peer.probe_target, 1) if peer.probe_target else _EMPTY_PROBE,
        )
        if self.initiator and not self._framed:
            self.native.open(None)
        self.transport, self.backend = cm_id.transport or "", cm_id.backend or ""
        self._addresses = cm_id.local_address, cm_id.peer_address
        cm_id.migrate(DirectChannel(self.on_cm_event))

    def commit(self, proof: bytes = b"") -> None:
        """Tell the listener that this attempt is the one. The proof is padded to 16 bytes."""
        self.native.open(proof)

    @property
    def proof(self) -> bytes:
        """The 16 bytes that came with the client's commit."""
        return self.messenger.status().proof

    @property
    def ready(self) -> bool:
        """Whether the client has committed, by all that has arrived so far."""
        if not self.messenger.status().opened and not self.ended:
            self.messenger.catch_up()
        return self.messenger.status().opened

    @property
    def heard(self) -> bool:
        """Whether anything has come from the peer."""
        return self.messenger.status().answers > 0

    def observe(self, callback: Callable[["Rail"], None]) -> None:
        """Have this called in place of an earlier one, when the rail is ready and when it ends."""
        self._observer = callback

    def hand_over(self) -> None:
        """The user has the connection from now on."""
        if self.state is not RailState.CONNECTING:
            return
        self.state = RailState.OPEN
        self.native.set_receive_limit(self.config.receive_limit)
        if self.confirms_by_read:
            iwarp = self.device.capabilities.active_sends_first
            early = iwarp and self.initiator and self._framed and not self.peer_address.is_loopback
            held = iwarp and not self.initiator
            self._keepalive = Keepalive(self.messenger, self.config, self.end, early, held)
        log.debug("%s is open", self)

    def on_cm_event(self, event: Event) -> None:
        if event.type is EventType.ESTABLISHED:
            if not self._framed:
                self.native.open(None)
                service.call_soon(self._on_change)
        elif event.type not in _HARMLESS and not self._lost and not self.ended:
            self._lost = event
            service.call_soon(self._on_lost)

    def _on_change(self) -> None:
        if self._addresses:  # Until `meet`, the id is the Connector's, and its events say more.
            self.refresh()
        if self._observer:
            self._observer(self)

    # Calls

    def check_open(self) -> None:
        if self.refresh():
            raise self.ending()

    def error(self, failure: Failure, call: str, timeout: float | None) -> RdmaOSError:
        """The error to raise for what the Messenger made of a call."""
        outcome, size = failure.args
        match outcome:
            case _native.OUTCOME_ENDED | _native.FAILURE_INHERITED:
                return self.ending()
            case _native.OUTCOME_TOO_LARGE:
                whose = "the peer's max_message_size" if self._framed else "the device's"
                return InvalidArgument(
                    f"the message is above {whose} limit of {size}", errno.EMSGSIZE
                )
            case _native.OUTCOME_BUFFER_TOO_SMALL:
                return BufferTooSmall(
                    f"the next message has {size} bytes, and does not fit", size=size
                )
            case _native.OUTCOME_WOULD_BLOCK:
                return Timeout(f"{call} on {self} would have to wait for the peer", errno.EAGAIN)
            case _native.OUTCOME_NO_MEMORY:
                return RdmaOSError(f"there is no memory, or none to lock, for {call}", errno.ENOMEM)
            case _native.OUTCOME_TOO_MANY:
                message = (
                    f"{self} has {_native.MOST_OPEN_TRANSFERS} open transfers, which is the limit"
                )
                return RdmaOSError(message, errno.ENOBUFS)
            case _native.FAILURE_OTHER_LOOP:
                return InvalidState("the connection is in use on another event loop")
        deadline_after(timeout)  # This raises if it was the timeout that was at fault.
        return self.timed_out(call, timeout)

    def timed_out(self, call: str, timeout: float | None) -> Timeout:
        return Timeout(f"{call} on {self} timed out after {timeout or 0:g} s")

    def ending(self) -> RdmaOSError:
        """The error for a call on a rail that is closing or has ended. That is now reported."""
        reason = self.refresh()
        assert reason
        self._reported = True
        return self.worded(reason)

    def worded(self, cause: RdmaOSError) -> RdmaOSError:
        if not isinstance(cause, ConnectionClosed):
            return copy.copy(cause)
        return type(cause)(f"{self} has ended: {cause}", cause.errno)

    def recall(self, operation: Operation, patience: float | None = GRACE) -> bool:
        """Cancel, and wait until no memory is in use. False if it took the end of the rail."""
        try:
            return operation.cancel() or operation.wait(patience)
        finally:
            self.abandon(operation)

    def abandon(self, operation: Operation) -> None:
        """Only the end of the connection takes a posted request back from an adapter."""
        if operation.outcome == _native.OUTCOME_PENDING:
            cause = "a call was given up, and the peer did not let go of its memory in time"
            self.end(ConnectionClosed(cause, errno.ECONNABORTED))

    # The end

    def begin_close(self, *, abruptly: bool = False) -> Operation | None:
        """None if there is nothing left to do or say, or another caller is closing it."""
        with service.lock:
            self.refresh()
            if self.state is RailState.CLOSING or (self.ended and self._reported):
                return None
            if not self.ended:
                self.state, self.cause = RailState.CLOSING, _CLOSED_HERE
            kind = _native.OPERATION_CLOSE_ABRUPTLY if abruptly else _native.OPERATION_CLOSE
            return self.native.start(kind, None, _native.PATIENCE_NONE)

    def finish_close(self, linger: float) -> RdmaOSError | None:
        """End the rail, and return an error if a live peer may lack what was sent."""
        with service.lock:
            timed_out = self.messenger.status().state != _native.MESSENGER_ENDED
            self.end(_CLOSED_HERE)
            self._reported = True
        status = self.messenger.status()
        # A foreign peer has no other goodbye than to disconnect.
        if not status.in_doubt or not (self._framed or timed_out or self.messenger.cause(status)):
            return None
        if timed_out:
            return Timeout(
                f"closing {self}: the peer had not confirmed what was sent after {linger:g} s"
            )
        return ConnectionClosed(f"what was sent may not have arrived on {self}: {self.ended}")

    def linger_in_background(self, linger: float) -> None:
        """Finish a close that has begun, and log what `finish_close` would have raised."""

        def finish() -> None:
            timer.cancel()
            if finish in self.at_end:
                self.at_end.remove(finish)
            if error := self.finish_close(linger):
                _abnormal_ends.warning("%s", error)

        with service.lock:
            timer = service.call_later(linger, finish)
            if self.refresh() and self.ended:
                return finish()
            self.at_end.append(finish)
            self.messenger.catch_up()

    def close_in_background(self, *, abruptly: bool = False) -> None:
        if self.begin_close(abruptly=abruptly):
            self.linger_in_background(self.config.linger)

    def abort(self) -> None:
        with service.lock:
            if not self.refresh():
                self.cause = _CLOSED_HERE
                self.native.announce_abort()
                self.messenger.send_posted()
            self._reported = True
            self.end(_CLOSED_HERE)

    def refresh(self) -> RdmaOSError | None:
        """End the rail if its Messenger has ended. Returns `cause`."""
        if not self.ended and self.messenger.status().state == _native.MESSENGER_ENDED:
            self.end(None)
        return self.cause

    def _on_lost(self) -> None:
        if self._cm_id:
            with suppress(OSError):
                self._cm_id.disconnect()
            self.messenger.lose()
            self.refresh()

    def end(self, cause: RdmaOSError | None) -> None:
        """Let go of everything, and wake every waiter. An earlier cause than this one stands."""
        with service.lock:
            if self.ended or not (cm_id := self._cm_id):
                return
            self._cm_id, was_open = None, self.state is RailState.OPEN
            status = self.messenger.status()
            if not cause or status.state == _native.MESSENGER_ENDED:
                cause = self._explain(status)
            self.retransmits()
            self.cause = self.cause or cause  # Before the waiters wake.
            try:
                self.messenger.stop()
                if self._keepalive:
                    self._keepalive.stop()
                cm_id.close()
                self.messenger.close()
                self.registrar.close()
            finally:
                self.state, self.ended = RailState.ENDED, cause
                live_rails.discard(self)
            self._log_end(cause, status, was_open)
            observer, self._observer, self._keepalive, self._lost = self._observer, None, None, None
            while self.at_end:
                self.at_end.pop()()
            if observer:
                observer(self)

    def _explain(self, status: Status) -> RdmaOSError:
        """A failed request says little and a flushed one nothing, so ask the layers below too."""
        lost, detail = self._lost, ""
        cause, refusal = self.messenger.cause(status), self.messenger.refusal(status)
        with suppress(OSError):
            detail = self.messenger.qp.failure
        if cause and detail and cause.errno == errno.ETIMEDOUT:
            return ConnectionClosed(f"{cause}: {detail}", cause.errno)
        if cause:
            return cause
        if lost and lost.type is EventType.DEVICE_REMOVAL:
            return DeviceRemoved(lost.cause)
        gone = isinstance(refusal, DeviceRemoved) or (refusal and refusal.errno == errno.ENODEV)
        if gone or self.device.removed:  # The flush can come before the id's own event.
            return DeviceRemoved(f"device {self.device.name} was removed")
        if words := detail or (lost and lost.cause):
            return ConnectionClosed(words)
        if refusal:
            return ConnectionClosed(str(refusal), refusal.errno)
        return ConnectionClosed("the peer disconnected, or the fabric failed")

    def _log_end(self, cause: RdmaOSError, status: Status, was_open: bool) -> None:
        foreign_goodbye = not self._framed and not self.messenger.cause(status)
        expected = self.cause is _CLOSED_HERE or isinstance(cause, PeerClosed) or foreign_goodbye
        (_abnormal_ends.warning if was_open and not (expected or self.rails_agreed) else log.debug)(
            "%s has ended: %s", self, cause
        )


def _disown_all() -> None:
    """In a forked child: refuse every call, and touch nothing of the parent's."""
    for rail in live_rails:
        rail.state = RailState.ENDED
        rail.cause = rail.ended = inherited("connection")
        rail._reported = True
    live_rails.clear()


os.register_at_fork(after_in_child=_disown_all)
