"""A connection's resources, and the polling that drives its protocol.

One thread at a time polls the completion queue, and the others wait for it. `lock` guards the
protocol. It is taken after the service lock, so nothing that holds it may call the CM or the
service: a failure only sets `protocol.error`, and `after_turn` then tears the connection down.
"""

import copy
import errno
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol as Interface

from rdmacm_core.address import Address
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.events import Event
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.caretaker import caretaker
from rdmacm_core.endpoint.framed import Framed
from rdmacm_core.endpoint.greeting import RACING, SERVES_READS, TAKES_WRITES, Greeting, Kind
from rdmacm_core.endpoint.keepalive import Keepalive
from rdmacm_core.endpoint.layout import layout_for, read_depths
from rdmacm_core.endpoint.memory import Domain, Registrar
from rdmacm_core.endpoint.protocol import Protocol
from rdmacm_core.endpoint.raw import Raw
from rdmacm_core.endpoint.workqueue import Operation
from rdmacm_core.errors import ConnectionClosed, DeviceRemoved, RdmaError, RdmaOSError
from rdmacm_core.events import EventType
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import LONGEST_SLEEP, inherited
from rdmacm_core.verbs import Access
from rdmacm_core.verbs.interfaces import BRIEFLY, Outcome

log = logging.getLogger("rdmacm.endpoint")

_HARMLESS = (EventType.ESTABLISHED, EventType.ADDR_CHANGE, EventType.TIMEWAIT_EXIT)
CLOSED_HERE = ConnectionClosed("it was closed from this side", errno.EPIPE)
_NOWHERE = Address("", opaque=True)
_get_ident = threading.get_ident


class Awaited(Interface):
    @property
    def done(self) -> object: ...


class Link:
    """Made with the service lock, from an id that is routed or has a request."""

    # With more than 30 attributes and no slots, CPython looks each up in a dict.
    __slots__ = (
        "_addresses", "_followers", "_keepalive", "_left_by_caretaker", "_lost", "_polled",
        "_poller", "_releases", "async_waiters", "backend", "closing", "cm_id", "config", "cq",
        "depths", "device", "ended", "initiator", "listeners", "lock", "observer", "owners", "pd",
        "peer_data", "peer_serves_reads", "protocol", "registrar", "reported", "retransmits",
        "setup", "transport", "used", "watched",
    )  # fmt: skip

    def __init__(self, cm_id: CmId, config: EndpointConfig, domain: Domain | None) -> None:
        self.used = False
        """A caller has been here since the caretaker last looked."""
        self.watched = False
        """The caretaker wakes for what arrives, and would take the GIL from a caller that waits."""
        self.async_waiters = 0
        self.ended: RdmaOSError | None = None
        """The first cause of the end, once everything is let go."""
        self.closing: RdmaOSError | None = None
        """Set when this side begins to close."""
        self.reported = False
        """A call has raised the end."""
        self.peer_data = b""
        self.peer_serves_reads = True
        self.initiator = False
        self.retransmits: int | None = None
        self.observer: Callable[[Link], None] | None = None
        """Called with the service lock after the caretaker has polled, and at the end."""
        device = cm_id.device
        assert device is not None
        self.cm_id, self.config, self.device = cm_id, config, device
        self.depths = read_depths(config, device)
        layout = layout_for(config, device)
        self.lock = threading.RLock()
        self.registrar = Registrar("connection")
        self.owners = (self.registrar, domain._registrar) if domain else (self.registrar,)
        self.setup: dict[str, float] = {}
        self.listeners: list[Callable[[], object]] = []
        """Called with `lock` after every change."""
        self._poller: int | None = None
        self._polled: Sequence[Outcome] = ()
        """Kept here until it is handled, so that Ctrl-C between the two loses nothing."""
        self._followers: threading.Condition | None = None
        self._left_by_caretaker = False
        self._lost: RdmaOSError | None = None
        self._keepalive: Keepalive | None = None
        self.pd = domain._acquire(device) if domain else device.alloc_pd()
        self._releases: list[Callable[[], None]] = [domain._release if domain else self.pd.close]
        try:
            self.cq = device.create_cq(layout.slots + layout.send_depth)
            self._releases.append(self.cq.close)
            qp = cm_id.create_qp(
                self.pd,
                send_cq=self.cq,
                recv_cq=self.cq,
                max_send_wr=layout.send_depth,
                max_recv_wr=layout.slots,
                max_inline_data=layout.inline_size,
            )
            framing = Framed if config.framing == "message" else Raw
            self.protocol: Protocol = framing(qp, layout, self.depths[1] > 0)
        except BaseException:
            if cm_id.qp:
                cm_id.qp.close()
            self._release()
            raise
        caretaker.links.add(self)

    # Set-up, with the service lock

    def greeting(self, kind: Kind, data: bytes, nonce: bytes = b"", racing: bool = False) -> bytes:
        """The private data that carries the user's."""
        if not isinstance(self.protocol, Framed):
            return data
        capabilities, layout = self.device.capabilities, self.protocol.layout
        reads = capabilities.read and self.config.responder_resources != 0
        features = TAKES_WRITES * capabilities.write | SERVES_READS * reads
        features |= RACING * racing
        sizes = self.protocol.credits_offered, layout.slot_size, layout.max_message_size
        target = self._register_probe_target() if capabilities.needs_probe_target else None
        return Greeting(kind, data, features, *sizes, nonce, target).encode()

    def _register_probe_target(self) -> tuple[int, int]:
        region = self.pd.register_view(memoryview(bytearray(1)), Access.REMOTE_READ)
        self._releases.append(region.close)
        return region.address, region.rkey

    def meet(self, peer: Greeting | bytes, depth: int) -> None:
        """Learn what the peer said, and how many READs it allows at once."""
        if isinstance(peer, bytes):
            self.peer_data = peer
            self.peer_serves_reads = depth > 0
            if not depth:
                self.protocol.give_up_reads()
        elif isinstance(self.protocol, Framed):
            self.peer_data = peer.private_data
            self.peer_serves_reads = bool(peer.features & SERVES_READS)
            self.protocol.meet(peer)
        self.transport, self.backend = self.cm_id.transport or "", self.cm_id.backend or ""
        self._addresses = self.cm_id.local_address, self.cm_id.peer_address
        self.cm_id.migrate(DirectChannel(self.on_cm_event))

    def commit(self) -> None:
        """Tell the listener that this attempt is the one."""
        assert isinstance(self.protocol, Framed)
        with self.lock:
            self.guarded(self.protocol.commit)

    @property
    def ready(self) -> bool:
        """Whether the client has committed, by all that has arrived so far."""
        if not self.protocol.ready:
            self.pump(pull=False)
        return self.protocol.ready

    @property
    def heard(self) -> bool:
        """Whether any frame has come from the peer."""
        return self.protocol.receives_seen > 0

    def observe(self, callback: Callable[["Link"], None]) -> None:
        """Have this called in place of an earlier one, when the link is ready and when it ends."""
        self.observer = callback
        if not self.protocol.ready:
            caretaker.watch(self)

    def abort(self) -> None:
        with self.lock:
            if not self.protocol.error and not self.closing:
                self.closing = CLOSED_HERE
                self.guarded(self.protocol.announce_abort)
            self.reported = True
        self.end(CLOSED_HERE)

    @property
    def local_address(self) -> Address:
        return (self._addresses[0] or _NOWHERE).on(self.transport)

    @property
    def peer_address(self) -> Address:
        return (self._addresses[1] or _NOWHERE).on(self.transport)

    def hand_over(self) -> None:
        """The user has the connection from now on."""
        with self.lock:
            self.protocol.receive_limit = max(self.config.receive_limit, 1)
            if self.protocol.held_back and not self.protocol.error:
                self.guarded(self.protocol.on_inbox_room)
        self.used = True
        caretaker.revisit(self)
        log.debug("%s is open", self)

    def start_keepalive(self) -> None:
        """Left to the caretaker's first sweep, which a brief connection does not live to see."""
        protocol, config = self.protocol, self.config
        if self.handed_over and protocol.confirms_by_read and not self._keepalive:
            early = self.initiator and isinstance(protocol, Framed)
            early &= (
                self.device.capabilities.active_sends_first and not self.peer_address.is_loopback
            )
            self._keepalive = Keepalive(self, config.keepalive, config.keepalive_timeout, early)

    def __str__(self) -> str:
        if not hasattr(self, "_addresses"):
            return "the connection attempt"
        local, peer = self.local_address.on(None), self.peer_address.on(None)
        return f"the {self.backend} {self.transport} connection of {local} with {peer}"

    @property
    def handed_over(self) -> bool:
        return self.protocol.receive_limit > 0

    @property
    def may_send(self) -> bool:
        """False while iWARP holds back a passive side that has not yet received."""
        held = self.device.capabilities.active_sends_first and not self.initiator
        return not held or self.protocol.receives_seen > 0

    # Driving

    def guarded(self, step: Callable[..., object], *arguments: object) -> None:
        """Take a step of the protocol, with `lock`. One that fails ends the connection."""
        try:
            step(*arguments)
        except BaseException as error:
            self.broke(error)

    def broke(self, error: BaseException) -> None:
        code = getattr(error, "errno", None) or errno.ECONNABORTED
        if isinstance(error, MemoryError):
            failure = ConnectionClosed("there is no memory for a message", errno.ENOMEM)
        elif isinstance(error, DeviceRemoved):
            failure = DeviceRemoved("the device was removed")
        elif isinstance(error, RdmaOSError | wire.Violation):
            failure = ConnectionClosed(str(error), code)
        else:
            self.protocol.fail(
                ConnectionClosed(f"it was interrupted by {type(error).__name__}", code)
            )
            service.call_soon(self.after_turn)
            raise error
        self.protocol.fail(self._lost or failure)

    def turn(self, awaited: Awaited | None, timeout: float | None) -> bytearray | None:
        """Wait once for the connection to move, unless `awaited` is done. Call it with no lock.

        With None it waits for a message, and may return one, to spare its caller the lock.
        """
        protocol, leads = self.protocol, False
        if self.watched:
            self.recall_caretaker()
        try:
            with self.lock:
                self.used = True
                if protocol.has_offer:
                    self.guarded(protocol.pull)
                done = (protocol.inbox or self.closing) if awaited is None else awaited.done
                if done or protocol.error:
                    pass
                elif self._poller is None:
                    leads = True
                    self._poller = _get_ident()
                elif timeout != 0:
                    self._followers = self._followers or threading.Condition(self.lock)
                    self._followers.wait(min(timeout or LONGEST_SLEEP, LONGEST_SLEEP))
            if leads:
                if not self._polled:
                    self._polled = self.cq._poll_outcomes(0 if self._lost else timeout)
                with self.lock:
                    self._poller, leads = None, False
                    self._absorb()
                    more_to_do = protocol.error or self._left_by_caretaker
                    if awaited is None and protocol.inbox and not more_to_do:
                        return self.take()
        except BaseException as error:
            with self.lock:
                self._poller = None if leads else self._poller
                self.changed()
                if isinstance(error, RdmaOSError):
                    self.broke(error)
                else:
                    service.call_soon(self.recall_caretaker)
                    raise
        if protocol.error or self._left_by_caretaker:
            self.after_turn()
        return None

    def take(self) -> bytearray:
        """The oldest message. Call it with `lock`."""
        protocol = self.protocol
        message = protocol.inbox.popleft()
        protocol.bytes_taken += len(message)
        if protocol.held_back and not protocol.error:
            self.guarded(protocol.on_inbox_room)
        if protocol.offer_declined:  # Nothing else would make anyone look at it again.
            protocol.offer_declined = False
            service.call_soon(self.recall_caretaker)
        return message

    def pump(self, *, spin: bool = False, pull: bool = True) -> bool:
        """Poll without sleeping, and say whether there was anything. Call it without `lock`."""
        protocol, worked = self.protocol, False
        with self.lock:
            if self._poller is None and not protocol.error:
                if pull and protocol.has_offer:
                    self.guarded(protocol.pull)
                try:
                    if not self._polled:
                        self._polled = self.cq._poll_outcomes(BRIEFLY if spin else 0)
                except RdmaOSError as error:
                    self.broke(error)
                if (worked := bool(self._polled)) or self._lost:
                    self._absorb()
        if protocol.error:
            self.after_turn()
        return worked

    def _absorb(self) -> None:
        try:
            completions, self._polled = self._polled, ()
            if completions:
                self.protocol.handle(completions)
            elif self._lost and not self.protocol.error:
                # Only now, since what came before the end must still be delivered.
                while not self.protocol.error and (completions := self.cq.poll()):
                    self.protocol.handle(completions)
                self.protocol.fail(self._lost)
        except BaseException as error:
            self.broke(error)
        finally:
            if self._followers or self.listeners:
                self.changed()

    def changed(self) -> None:
        """Have every waiter look again. Call it with `lock`."""
        if self._poller is not None and not self.ended:
            with suppress(OSError):
                self.cq.wake()
        if self._followers:
            self._followers.notify_all()
        for listener in self.listeners:
            listener()

    def tend(self) -> bool | None:
        """The caretaker's turn: whether there was work, or None if a caller is waiting anyway."""
        with self.lock:
            if self._poller is not None or self.async_waiters:
                self._left_by_caretaker = True
                return None
        worked = self.pump()
        with self.lock:
            if self.protocol.has_offer:
                self.guarded(self.protocol.pull)
        if self.protocol.error:
            self.after_turn()
        elif self.observer:
            self.observer(self)
        return worked

    def rest(self) -> None:
        with self.lock, suppress(OSError, MemoryError):  # Then things stay as they are.
            self.protocol.rest()

    def after_turn(self) -> None:
        """What a turn could not do under `lock`."""
        if self.protocol.error:
            self.end(self.protocol.error)
        elif self._left_by_caretaker:
            self.recall_caretaker()

    def recall_caretaker(self) -> None:
        with service.lock:
            self._left_by_caretaker = False
            caretaker.revisit(self)

    def start_probe(self) -> Operation:
        with self.lock:
            probe = self.protocol.new_flush()
            if not self.protocol.error:
                self.protocol.unwaited.append(probe)
                self.guarded(self.protocol.start_transfer, probe)
        return probe

    @property
    def interrupted_this_thread(self) -> bool:
        """True in a signal handler that broke into one of this connection's calls."""
        return self._poller == _get_ident() or self.lock._is_owned()  # type: ignore[attr-defined]

    # The end

    def on_cm_event(self, event: Event) -> None:
        if event.type is EventType.ESTABLISHED and isinstance(self.protocol, Raw):
            self.protocol.ready = True
            if self.observer:
                service.call_soon(self.tend)
        elif event.type not in _HARMLESS and not self._lost:
            removed = event.type is EventType.DEVICE_REMOVAL
            self._lost = (DeviceRemoved if removed else ConnectionClosed)(event.cause)
            self.protocol.disconnected |= event.type is EventType.DISCONNECTED and not event.status
            service.call_soon(self._on_lost)

    def _on_lost(self) -> None:
        if self.ended:
            return
        with suppress(OSError):
            self.cm_id.disconnect()
        with self.lock:
            if self._poller is not None:
                return self.changed()
        while not self.ended and self._poller is None:
            self.pump(pull=False)

    def end(self, cause: RdmaOSError) -> None:
        """Let go of everything, and wake every waiter. The first cause stands."""
        if self.ended:
            return
        with service.lock, self.lock:
            if self.ended:
                return
            protocol = self.protocol
            protocol.fail(cause)
            cause = self._explain(protocol.error or cause)
            caretaker.forget(self)
            if self._keepalive:
                self._keepalive.stop()
            with suppress(OSError):
                self.retransmits = protocol.work.qp.retransmits
            try:
                self.cm_id.close()
                protocol.release(self.closing or cause)
                self.registrar.close()
                self._release()
            finally:
                self.ended = cause
                self.changed()
            log.debug("%s has ended: %s", self, cause)
            observer, self.observer = self.observer, None
            if observer:
                observer(self)

    def _release(self) -> None:
        while self._releases:
            self._releases.pop()()

    def _explain(self, cause: RdmaOSError) -> RdmaOSError:
        """A flush has no cause of its own, so ask the layers below."""
        if not self.protocol.flushed:
            return cause
        detail = ""
        with suppress(OSError):
            detail = self.protocol.work.qp.failure
        if detail and not isinstance(self._lost, DeviceRemoved):
            return ConnectionClosed(detail)
        return self._lost or ConnectionClosed("the peer disconnected, or the fabric failed")

    def failure(self) -> RdmaError:
        """The error for a call when the connection is closing or has ended. Hold no lock."""
        if self.protocol.error:
            self.end(self.protocol.error)
        error = self.closing or self.ended
        assert error is not None
        return self.worded(error)

    def worded(self, error: RdmaError) -> RdmaError:
        """An error to raise. If it is the end of the connection, that now counts as reported."""
        if not isinstance(error, ConnectionClosed) or error not in (self.closing, self.ended):
            return copy.copy(error)
        self.reported = True
        return type(error)(f"{self} has ended: {error}", error.errno)

    def disown(self) -> None:
        """In a forked child: refuse every call, and touch nothing of the parent's."""
        self.lock = threading.RLock()
        self._poller = self._followers = None
        self.listeners, self.watched = [], False
        self.protocol.inbox.clear()
        self.protocol.error = self.closing = self.ended = inherited("connection")
