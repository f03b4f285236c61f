"""Drives one adapter's CM: MADs to and from QP 1, the clock, and the listeners."""

import math
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from rdmacm_core.transport import PortTable, service
from rdmacm_ib.cm.codes import RejectReason
from rdmacm_ib.cm.connection import Connection
from rdmacm_ib.cm.ip_header import IpHeader
from rdmacm_ib.cm.manager import Manager
from rdmacm_ib.cm.messages import MalformedMessage, Req, SidrReq
from rdmacm_ib.cm.routes import PERMISSIVE_LID, Hop, Refusal, Route
from rdmacm_ib.engine import Adapter, Mad
from rdmacm_ib.path import PathRecord

NO_LISTENER = b"no listener"
"""The reject information that tells our own reason 28 from an application's."""
_GOODBYE = 1.0  # Seconds for which the DREQ of a closed id may keep the adapter open.


class Listener(Protocol):
    def take(
        self, connection: Connection, request: Req | SidrReq, header: IpHeader, sender: Hop
    ) -> bool | None:
        """None if the request is for another address, False if the backlog is full."""


class Cancellable(Protocol):
    def cancel(self) -> None: ...


def mtu_code(size: int) -> int:
    """The code, 1 to 5, of the largest MTU that is at most `size` bytes. 0 if there is none."""
    return min(max(size.bit_length() - 8, 0), 5)


class CmAgent:
    """Takes over the adapter's `on_mad` and `on_returned`. Use it with `service.lock` held."""

    def __init__(self, adapter: Adapter, guid: int | None = None, ack_delay: int = 15) -> None:
        """A random GUID keeps a peer from taking a new process for a stale old one."""
        self.adapter = adapter
        """The adapter whose QP 1 it serves."""
        self.ports = PortTable()
        """The ports that the adapter's ids hold."""
        self.manager = Manager(self, guid or random.SystemRandom().getrandbits(64), ack_delay)
        """The CM's state machines, which have no I/O and no clock of their own."""
        self.manager.alternate_paths = adapter.capabilities.alternate_paths
        self._listeners: dict[int, list[Listener]] = {}
        self._timer: Cancellable | None = None
        self._wakes_at = math.inf
        self._goodbye: Cancellable | None = None
        self._goodbye_until = 0.0
        self._users = 0
        adapter.on_mad = self._on_mad
        adapter.on_returned = self._on_returned

    # All of its contact with the world, which a simulation replaces.

    def now(self) -> float:
        """Return the time in seconds, on a clock that never goes back."""
        return time.monotonic()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Cancellable:
        """Run a callback after `delay` seconds, and return a handle that cancels it."""
        return service.call_later(delay, callback)

    def send(self, mad: bytes, hop: Hop) -> None:
        """Send a management datagram. A loss is not reported."""
        self.adapter.send_mad(mad, *hop)

    def route(self, path: PathRecord, sender: Hop | None = None, pkey: int | None = None) -> Route:
        """Find the port and P_Key that a path needs, or raise `Refusal`.

        `sender` is where a peer's proposal came from, and `pkey` the very table entry to use.
        """
        for number, port in enumerate(self.adapter.ports, 1):  # noqa: B007
            if port.gid == path.sgid:
                break
        else:
            first = self.adapter.ports[0].gid
            raise Refusal(RejectReason.INVALID_GID, "its GID is on no port of the adapter", first)
        back = sender.ah_attr if sender else None
        if back and back.is_global and not port.lid and back.dgid != path.dgid:
            # Or else anyone could aim our packets at a third party.
            raise Refusal(RejectReason.INVALID_GID, "it leads elsewhere than to its sender")
        if port.lid:
            if back and path.dlid == PERMISSIVE_LID:
                path = path._replace(dlid=back.dlid, slid=port.lid, sl=back.sl)
            if path.slid != port.lid or not 0 < path.dlid < 0xC000:
                raise Refusal(RejectReason.INVALID_LID, f"port {number} has LID {port.lid}")
        elif path.dlid or path.slid:
            path = path._replace(dlid=0, slid=0)
        if not 1 <= path.mtu <= (most := mtu_code(port.mtu)):
            why = f"port {number} has an MTU of {port.mtu}"
            raise Refusal(RejectReason.INVALID_MTU, why, bytes([most << 4]))
        for wanted in (path.pkey | 0x8000, path.pkey & 0x7FFF) if pkey is None else (pkey,):
            if wanted in port.pkeys:
                ah_attr = path.ah_attr(number, is_global=not port.lid)
                return Route(path, Hop(ah_attr, port.pkeys.index(wanted)))
        raise Refusal(RejectReason.INVALID_GID, f"port {number} lacks P_Key {path.pkey:#06x}")

    def hold(self) -> None:
        """Count an id as a user of the adapter."""
        self.adapter.hold()
        self._users += 1

    def release(self) -> None:
        """Undo `hold`. The adapter stays open for a moment if a goodbye is unanswered."""
        if self.manager.orphans:
            self._goodbye_until = self.now() + _GOODBYE
            if self._goodbye is None:
                self.hold()
                self._goodbye = self.call_later(_GOODBYE, self._end_goodbye)
        self._let_go()

    def add_listener(self, service_id: int, listener: Listener) -> None:
        """Offer `listener` the requests for a service id, after those added before it."""
        if service_id not in self._listeners:
            listeners = self._listeners[service_id] = []
            self.manager.listen(service_id, partial(_dispatch, listeners))
        self._listeners[service_id].append(listener)

    def remove_listener(self, service_id: int, listener: Listener) -> None:
        """Undo `add_listener`."""
        self._listeners[service_id].remove(listener)
        if not self._listeners[service_id]:
            del self._listeners[service_id]
            self.manager.stop_listening(service_id)

    def wake_at(self, deadline: float) -> None:
        """Have the manager's timers looked at by `deadline`, on the clock of `now`."""
        if deadline < self._wakes_at:
            self._stop_timer()
            self._wakes_at = deadline
            self._timer = self.call_later(deadline - self.now(), self._on_timer)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._wakes_at = None, math.inf

    def _on_timer(self) -> None:
        self._timer, self._wakes_at = None, -math.inf  # Set it once, when all that is due has run.
        try:
            self.manager.expire()
        finally:
            self._wakes_at = math.inf
            if (deadline := self.manager.next_deadline()) is not None:
                self.wake_at(deadline)
        self._check_goodbye()

    def _on_mad(self, mad: Mad) -> None:
        self.manager.receive(mad.data, Hop(mad.sender, mad.pkey_index))
        self._check_goodbye()

    def _on_returned(self, mad: Mad) -> None:
        self.manager.returned(mad.data)
        self._check_goodbye()

    def _check_goodbye(self) -> None:
        if self._goodbye and not self.manager.orphans:
            self._end_goodbye()

    def _end_goodbye(self) -> None:
        assert self._goodbye is not None
        self._goodbye.cancel()
        if self.manager.orphans and (left := self._goodbye_until - self.now()) > 0:
            self._goodbye = self.call_later(left, self._end_goodbye)
        else:
            self._goodbye = None
            self._let_go()

    def _let_go(self) -> None:
        self._users -= 1
        if not self._users:
            self.manager.abandon_orphans()
            self._stop_timer()
        self.adapter.release()


def _dispatch(
    listeners: list[Listener], connection: Connection, request: Req | SidrReq, sender: Hop
) -> bool:
    try:
        header = IpHeader.from_bytes(request.private_data)
    except MalformedMessage as error:
        raise Refusal(RejectReason.CONSUMER, str(error), NO_LISTENER) from None
    for listener in listeners:
        if (taken := listener.take(connection, request, header, sender)) is not None:
            return taken
    raise Refusal(RejectReason.CONSUMER, "the port's listener has another address", NO_LISTENER)
