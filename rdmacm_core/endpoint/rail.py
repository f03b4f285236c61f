"""A rail: one path of a connection, made of an id and the queues on it.

- It ends once, and `ended` then holds the cause. Its owner decides whether the connection ends too.
- Its queue pair is closed before the Messenger hears that it is shut, so nothing lands after that.
- All of it needs the service lock.
"""

import errno
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Protocol

from rdmacm_core.address import Address
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.id import CmId, Event
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.greeting import RAILS, SERVES_READS, TAKES_WRITES, Greeting, Kind
from rdmacm_core.endpoint.keepalive import Keepalive
from rdmacm_core.endpoint.pins import Pd
from rdmacm_core.errors import ConnectionClosed, DeviceRemoved, RdmaOSError, Unsupported
from rdmacm_core.events import EventType
from rdmacm_core.messaging import _native
from rdmacm_core.messaging.layout import may_rejoin, read_depths
from rdmacm_core.messaging.messenger import Messenger
from rdmacm_core.messaging.queues import Queues
from rdmacm_core.runtime.service import service

_HARMLESS = EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT
_NOWHERE = Address("", opaque=True)
_UNKNOWN_PEER = Greeting(Kind.ACCEPT)
_EMPTY_PROBE = 0, 1, 0  # Some iWARP adapters refuse the key 0, even for a READ of nothing.


class RailOwner(Protocol):
    config: EndpointConfig
    messenger: Messenger

    @property
    def first(self) -> "Rail": ...

    def on_rail_up(self, rail: "Rail") -> None: ...

    def drop_rail(self, rail: "Rail", cause: RdmaOSError | None) -> None:
        """Call the rail's `release`, and end with it unless other rails may follow."""


class Rail:
    """Made from an id that is routed or has a request. The first of a connection has number 0."""

    def __init__(
        self, owner: RailOwner, cm_id: CmId, pd: Pd, initiator: bool, number: int, rank: int
    ) -> None:
        self.config, self.pd, self.device = owner.config, pd, pd.device
        self.initiator, self.number, self.rank = initiator, number, rank
        self.depths = read_depths(self.config, self.device)
        self.setup: dict[str, float] = {}
        self.up = False
        self.ended: RdmaOSError | None = None
        self.peer = _UNKNOWN_PEER
        """What the peer said. With raw framing it is what we have to assume."""
        self.rejoins = False
        """Both ends allow further rails."""
        self.reads = self.writes = False
        """What the Messenger itself may post."""
        self.transport = self.backend = ""
        """These and `ends` are known once it has met the peer."""
        self.ends = _NOWHERE, _NOWHERE
        """Our address and the peer's, as the transport has them."""
        self.path: Hashable = None
        """Rails that follow each other on one path share a row of `Connection.rails`."""
        self._owner, self._cm_id = owner, cm_id
        self._framed = self.config.framing == "message"
        self._lost: Event | None = None
        self._retransmits: int | None = None
        self._keepalive: Keepalive | None = None
        self._observer: Callable[[Rail], None] | None = None
        self.queues = Queues(
            owner.messenger, cm_id.create_qp, pd.verbs, pd.number, self.config, self._on_change
        )

    def __str__(self) -> str:
        return self.name_as("rail")

    def name_as(self, noun: str) -> str:
        local, peer = self.ends
        return (
            f"the {self.backend} {self.transport} {noun} of {local.on(None)} with {peer.on(None)}"
        )

    @property
    def local_address(self) -> Address:
        return self.ends[0].on(self.transport or None)

    @property
    def peer_address(self) -> Address:
        return self.ends[1].on(self.transport or None)

    def retransmits(self) -> int | None:
        if not self.ended:
            with suppress(OSError):
                self._retransmits = self.queues.qp.retransmits
        return self._retransmits

    # The handshake

    def greeting(self, kind: Kind) -> Greeting:
        """What this side offers."""
        capabilities, layout = self.device.capabilities, self.queues.layout
        reads = capabilities.read and self.config.responder_resources != 0
        features = TAKES_WRITES * capabilities.write | SERVES_READS * reads
        features |= RAILS * (may_rejoin(self.config) if self.initiator else self.rejoins)
        return Greeting(
            kind,
            features=features,
            credits=layout.credits,
            slot_size=layout.slot_size,
            max_message_size=self.config.max_message_size,
            probe_target=self.queues.probe_target,
        )

    def meet(self, peer: Greeting | bytes, depth: int) -> None:
        """Learn what the peer said, and how many READs it allows at once."""
        cm_id, capabilities = self._cm_id, self.device.capabilities
        if isinstance(peer, bytes):
            largest, serves_reads = capabilities.max_transfer_size, SERVES_READS * (depth > 0)
            peer = Greeting(0, peer, serves_reads, 0, self.queues.layout.max_frame, largest)
        self.peer, self.rejoins = peer, may_rejoin(self.config) and bool(peer.features & RAILS)
        self.reads = self.depths[1] > 0 and (self._framed or depth > 0)
        self.writes = capabilities.write and bool(peer.features & TAKES_WRITES)
        first = self._owner.first
        if first.reads > self.reads or first.writes > self.writes:
            raise Unsupported(f"{self.device.name} or its peer lacks a verb that other rails use")
        self.queues.native.meet(
            number=self.number,
            rank=self.rank,
            credits=peer.credits,
            slot_size=peer.slot_size,
            writes=self.writes,
            reads=self.reads,
            probe=(*peer.probe_target, 1) if peer.probe_target else _EMPTY_PROBE,
            max_message_size=peer.max_message_size,
            rejoins=self.rejoins,
        )
        self.transport, self.backend = cm_id.transport or "", cm_id.backend or ""
        self.ends = cm_id.local_address or _NOWHERE, cm_id.peer_address or _NOWHERE
        cm_id.migrate(DirectChannel(self.on_cm_event))

    @property
    def ready(self) -> bool:
        """Whether the client has committed, by all that has arrived so far."""
        if self.queues.status().committed:
            return True
        if not self.ended:
            self.queues.catch_up()
        return self.queues.status().committed

    @property
    def proof(self) -> bytes:
        """The 16 bytes that came with the client's commit."""
        return self.queues.status().proof

    @property
    def heard(self) -> bool:
        """Whether anything has come from the peer."""
        return self.queues.status().answers > 0

    def observe(self, callback: Callable[["Rail"], None]) -> None:
        """Have this called in place of an earlier one, when the rail is ready, is up and ends."""
        self._observer = callback

    def keep_alive(self) -> None:
        if self.reads and not self.ended:
            iwarp = self.device.capabilities.active_sends_first
            early = iwarp and self.initiator and self._framed and not self.ends[1].is_loopback
            held = iwarp and not self.initiator
            self._keepalive = Keepalive(self.queues, self.config, self.end, early, held)

    # Changes

    def on_cm_event(self, event: Event) -> None:
        if event.type is EventType.ESTABLISHED:
            if not self._framed:
                self.queues.native.admit()
                service.call_soon(self._on_change)
        elif event.type not in _HARMLESS and not self._lost and not self.ended:
            self._lost = event
            service.call_soon(self._on_lost)

    def refresh(self) -> None:
        """Take note of the state that the Messenger has the rail in."""
        if self.ended or not self.transport:  # Until it has met, the id's events say more.
            return
        state = self.queues.status().state
        if state >= _native.RAIL_LOST:
            self.end(None)
        elif state == _native.RAIL_UP and not self.up:
            self.up = True
            self._owner.on_rail_up(self)

    def _on_change(self) -> None:
        self.refresh()
        if self._observer:
            self._observer(self)

    def _on_lost(self) -> None:
        if not self.ended:
            with suppress(OSError):
                self._cm_id.disconnect()
            self.queues.lose()
            self.end(None)

    # The end

    def end(self, cause: RdmaOSError | None) -> None:
        """Give the rail up. Where others may follow it, that loses nothing."""
        with service.lock:
            if not self.ended:
                self._owner.drop_rail(self, cause)

    def explain(self) -> RdmaOSError:
        """A failed request says little and a flushed one nothing, so ask the layers below too."""
        lost, detail, cause = self._lost, "", self.queues.status().cause
        failure, refusal = self.queues.failure(cause), self.queues.refusal(cause)
        with suppress(OSError):
            detail = self.queues.qp.failure
        if failure and detail and failure.errno == errno.ETIMEDOUT:
            return ConnectionClosed(f"{failure}: {detail}", failure.errno)
        if failure:
            return failure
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

    def release(self, cause: RdmaOSError) -> None:
        """For the owner, once the Messenger uses the rail no more: let go of everything."""
        self.retransmits()
        was_up, capabilities = self.up, self.device.capabilities
        self.ended, self.up, self._lost = cause, False, None
        if self._keepalive:
            self._keepalive.stop()
            self._keepalive = None
        self.queues.stop()
        if was_up and capabilities.pins_memory and not capabilities.acknowledged:
            # On iWARP our CLOSE completes before it has left, and closing the id resets TCP.
            with suppress(OSError):
                self._cm_id.disconnect()
        self._cm_id.close()
        self.queues.close()
        del self._owner, self._cm_id

    def announce_end(self) -> None:
        """For the owner, once it has taken note of the release."""
        observer, self._observer = self._observer, None
        if observer:
            observer(self)
