"""The CM of one adapter: it matches each MAD to a connection or a listener, and keeps the timers.

It owns no socket and no clock. Its `Host` carries the MADs and tells the time.
"""

import errno
import heapq
import itertools
import logging
import random
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from rdmacm_core import RdmaOSError
from rdmacm_ib.cm.codes import About, AprStatus, RejectReason, SidrStatus
from rdmacm_ib.cm.connection import Connection, Timing, User
from rdmacm_ib.cm.messages import (
    Apr,
    Drep,
    Dreq,
    Lap,
    MalformedMessage,
    Message,
    Mra,
    Rej,
    Rep,
    Req,
    Rtu,
    SidrRep,
    SidrReq,
    decode,
)
from rdmacm_ib.cm.routes import Hop, Refusal
from rdmacm_ib.cm.states import Input, State

log = logging.getLogger("rdmacm.ib.cm")

MAX_CONNECTIONS = 65536
MAX_REMEMBERED = 4096
"""Requests that have ended, kept so that a repeat is not taken for a new one."""
REMEMBER_FOR = 120.0
REPLY_RATE = 5000
"""Replies a second to messages that belong to no connection, and the size of a burst of them."""

RequestHandler = Callable[[Connection, Req | SidrReq, Hop], bool]
"""Calls `take_request` and sets `user`. Returns False if the backlog is full, or raises `Refusal`.
It must leave the answer until after it has returned."""


class Host(Protocol):
    def now(self) -> float: ...

    def send(self, mad: bytes, hop: Hop) -> None:
        """Send, or lose, a MAD. Never deliver one from inside this call."""

    def wake_at(self, deadline: float) -> None:
        """Call `Manager.expire` no later than this."""


class Manager:
    def __init__(self, host: Host, guid: int, ack_delay: int = 15, seed: int | None = None) -> None:
        self.guid = guid
        self.ack_delay = ack_delay
        """The adapter takes at most 4.096 us x 2**n to acknowledge a packet."""
        self.alternate_paths = True
        """If not, a peer's alternate path is declined, in a REQ or a LAP."""
        self.send = host.send
        self.orphans: set[Connection] = set()
        """Destroyed connections whose DREQ is still unanswered."""
        self._host = host
        self._random = random.SystemRandom() if seed is None else random.Random(seed)
        self._serial = itertools.count(1)
        self._listeners: dict[int, RequestHandler] = {}
        self._by_id: dict[int, Connection] = {}
        self._by_request: dict[Hashable, Connection] = {}
        self._by_qp: dict[tuple[int, int], Connection] = {}
        self._ended: OrderedDict[Hashable, tuple[float, Message | None]] = OrderedDict()
        self._timers: list[tuple[float, int, Connection]] = []
        self._tokens = float(REPLY_RATE)
        self._tokens_at = host.now()
        self._receivers: dict[type, Callable[[Any, Hop], object]] = {
            Req: self._on_request,
            SidrReq: self._on_request,
            Mra: self._on_mra,
            Rej: self._on_rej,
            Rep: self._on_rep,
            Rtu: self._on_rtu,
            Dreq: self._on_dreq,
            Drep: self._on_drep,
            SidrRep: self._on_sidr_rep,
            Lap: self._on_lap,
            Apr: self._on_apr,
        }

    @property
    def connections(self) -> Iterable[Connection]:
        """All that are not IDLE."""
        return list(self._by_id.values())

    @property
    def is_idle(self) -> bool:
        """No connection is left in any table, and no timer runs."""
        tables = self._by_id, self._by_request, self._by_qp, self.orphans
        return not any(tables) and self.next_deadline() is None

    def create(self, user: User, timing: Timing) -> Connection:
        """A connection for the active side. Use it at once."""
        if len(self._by_id) >= MAX_CONNECTIONS:
            raise RdmaOSError(f"the adapter has {MAX_CONNECTIONS} connections", errno.ENOMEM)
        connection = self._new()
        connection.user, connection.timing = user, timing
        return connection

    def listen(self, service_id: int, handler: RequestHandler) -> None:
        if self._listeners.setdefault(service_id, handler) is not handler:
            raise RdmaOSError(f"service id {service_id:#x} has a listener", errno.EADDRINUSE)

    def stop_listening(self, service_id: int) -> None:
        del self._listeners[service_id]

    def receive(self, mad: bytes, sender: Hop) -> None:
        """Take any bytes that reached QP 1."""
        try:
            message = decode(mad)
        except MalformedMessage as error:
            log.debug("dropped a MAD: %s", error)
            return
        self._receivers[type(message)](message, sender)

    def returned(self, mad: bytes) -> None:
        """Take back a MAD of ours that found no adapter at its destination."""
        try:
            message = decode(mad)
        except MalformedMessage:
            return
        if isinstance(message, SidrRep):
            return
        connection = self._by_id.get(message[1])
        if connection is None or connection.last_sent is None:
            return
        if connection.last_sent.to_bytes() != mad:
            return
        if isinstance(message, Req) and not connection.remote_id:
            reason = RejectReason.INVALID_SERVICE_ID
            rej = Rej(message.tid, 0, message.local_id, About.REQ, reason, b"", bytes(148))
            connection.step(Input.RECV_REJ, rej)
        elif isinstance(message, SidrReq):
            status = SidrStatus.UNSUPPORTED_SERVICE
            reply = SidrRep(*message[:2], status, message.service_id, private_data=bytes(136))
            connection.step(Input.RECV_SIDR_REP, reply)
        else:
            connection.step(Input.PEER_GONE)

    def expire(self) -> None:
        """Run the timers that are due."""
        now = self._host.now()
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            connection = heapq.heappop(self._timers)[2]
            connection.deadline = None
            connection.expire()

    def next_deadline(self) -> float | None:
        timers = self._timers
        while timers and timers[0][0] != timers[0][2].deadline:
            heapq.heappop(timers)
        return timers[0][0] if timers else None

    def abandon_orphans(self) -> None:
        """Give up on their DREQs, because the adapter is closing."""
        for connection in list(self.orphans):
            connection.step(Input.TIMEOUT)

    # For connections.

    def new_tid(self, comm_id: int) -> int:
        return (next(self._serial) & 0xFFFFFFFF) << 32 | comm_id

    def schedule(self, connection: Connection, delay: float) -> None:
        if len(self._timers) > 2 * len(self._by_id) + 64:
            self._timers = [entry for entry in self._timers if entry[0] == entry[2].deadline]
            heapq.heapify(self._timers)
        connection.deadline = deadline = self._host.now() + delay
        heapq.heappush(self._timers, (deadline, next(self._serial), connection))
        self._host.wake_at(deadline)

    def moved(self, connection: Connection, before: State, wait: float | None) -> None:
        """Keep the tables and the timer in step with a connection's new state."""
        if before == State.IDLE:
            self._by_id[connection.local_id] = connection
        if wait is None:
            connection.deadline = None
        else:
            self.schedule(connection, wait)
        state = connection.state
        if state == State.IDLE or state == State.TIMEWAIT:
            peer_qp = connection.remote_guid, connection.remote_qpn
            if self._by_qp.get(peer_qp) is connection:
                del self._by_qp[peer_qp]
        if state == State.IDLE:
            del self._by_id[connection.local_id]
            self.orphans.discard(connection)
            if connection.request:
                key = _identity(connection.request, connection.route.hop)
                del self._by_request[key]
                self._remember(key, connection.last_sent)

    # Requests.

    def _on_request(self, request: Req | SidrReq, sender: Hop) -> None:
        key = _identity(request, sender)
        if connection := self._by_request.get(key):
            connection.step(_cause(request), request, sender)
            return
        if key in self._ended and self._ended[key][0] > self._host.now():
            if answer := self._ended[key][1]:
                self._reply(answer, sender)
            return
        try:
            self._admit(request, sender, key)
        except Refusal as refusal:
            log.debug("refused a request for service %#x: %s", request.service_id, refusal)
            answer = _refuse(request, refusal)
            self._remember(key, answer)
            self._reply(answer, sender)

    def _admit(self, request: Req | SidrReq, sender: Hop, key: Hashable) -> None:
        if isinstance(request, Req) and self._end_stale(request.guid, request.qpn):
            raise Refusal(RejectReason.STALE_CONNECTION, "its QP was in an older connection")
        handler = self._listeners.get(request.service_id)
        if handler is None:
            raise Refusal(RejectReason.INVALID_SERVICE_ID, "nobody listens")
        if len(self._by_id) >= MAX_CONNECTIONS:
            raise Refusal(RejectReason.NO_RESOURCES, "there are too many connections")
        connection = self._new()
        if not handler(connection, request, sender):
            if isinstance(request, SidrReq):
                raise Refusal(RejectReason.CONSUMER, "the backlog is full")
            log.debug("dropped a REQ, which its sender will repeat: the backlog is full")
            return
        self._by_request[key] = connection
        if isinstance(request, Req):
            self._by_qp[request.guid, request.qpn] = connection
        connection.step(_cause(request), request)

    def _end_stale(self, guid: int, qpn: int) -> bool:
        old = self._by_qp.pop((guid, qpn), None)
        if old is not None:
            old.step(Input.PEER_GONE)
        return old is not None

    def _remember(self, key: Hashable, last_sent: Message | None) -> None:
        if isinstance(last_sent, Rej):  # One who still repeats a REQ knows of nothing later.
            last_sent = last_sent._replace(about=About.REQ)
        elif not isinstance(last_sent, SidrRep):
            last_sent = None
        ended, now = self._ended, self._host.now()
        ended[key] = now + REMEMBER_FOR, last_sent
        ended.move_to_end(key)
        while len(ended) > MAX_REMEMBERED or next(iter(ended.values()))[0] <= now:
            ended.popitem(last=False)

    # Everything else.

    def _on_rep(self, reply: Rep, sender: Hop) -> None:
        connection = self._by_id.get(reply.remote_id)
        reason = RejectReason.INVALID_COMM_ID
        if connection and connection.state in (State.REQ_SENT, State.MRA_REQ_RCVD):
            connection.take_reply(reply)
            if not self._end_stale(reply.guid, connection.remote_qpn):
                self._by_qp[reply.guid, connection.remote_qpn] = connection
                connection.step(Input.RECV_REP, reply, sender)
                return
            reason = RejectReason.STALE_CONNECTION
            stale = Rej(*reply[:3], About.REQ, reason, b"", bytes(148))
            connection.step(Input.RECV_REJ, stale)
        elif connection and connection.remote_id == reply.local_id:
            if connection.active:
                connection.step(Input.RECV_REP, reply, sender)
            return
        self._reply(Rej(reply.tid, reply.remote_id, reply.local_id, About.REP, reason), sender)

    def _on_rej(self, rej: Rej, sender: Hop) -> None:
        connection = self._by_id.get(rej.remote_id)
        if not rej.remote_id and rej.reason == RejectReason.TIMEOUT and len(rej.info) >= 8:
            # Its sender gave up before it learned our id, and names itself by its GUID.
            connection = self._by_request.get((int.from_bytes(rej.info[:8]), rej.local_id))
        if connection and connection.remote_id in (0, rej.local_id):
            connection.step(Input.RECV_REJ, rej)

    def _on_mra(self, mra: Mra, sender: Hop) -> None:
        connection = self._by_id.get(mra.remote_id)
        if connection and connection.remote_id in (0, mra.local_id):
            connection.receive_mra(mra)

    def _on_rtu(self, rtu: Rtu, sender: Hop) -> None:
        if connection := self._match(rtu):
            connection.step(Input.RECV_RTU, rtu)

    def _on_dreq(self, request: Dreq, sender: Hop) -> None:
        connection = self._match(request)
        if not (connection and connection.receive_dreq(request, sender)):
            self._reply(Drep(request.tid, request.remote_id, request.local_id), sender)

    def _on_drep(self, reply: Drep, sender: Hop) -> None:
        if connection := self._match(reply):
            connection.step(Input.RECV_DREP, reply)

    def _on_sidr_rep(self, reply: SidrRep, sender: Hop) -> None:
        if connection := self._by_id.get(reply.request_id):
            connection.step(Input.RECV_SIDR_REP, reply)

    def _on_lap(self, lap: Lap, sender: Hop) -> None:
        if (connection := self._match(lap)) is None:
            status = AprStatus.INVALID_COMM_ID
            self._reply(Apr(lap.tid, lap.remote_id, lap.local_id, status), sender)
        else:
            connection.receive_lap(lap, sender)

    def _on_apr(self, apr: Apr, sender: Hop) -> None:
        if connection := self._match(apr):
            connection.receive_apr(apr)

    def _match(self, message: Rtu | Dreq | Drep | Lap | Apr) -> Connection | None:
        connection = self._by_id.get(message.remote_id)
        if connection and connection.remote_id == message.local_id:
            return connection
        log.debug("%s for %#x matches no connection", type(message).__name__, message.remote_id)
        return None

    def _new(self) -> Connection:
        # Random ids, so that one who cannot see a connection's packets cannot end it.
        while not (comm_id := self._random.getrandbits(32)) or comm_id in self._by_id:
            pass
        return Connection(self, comm_id, self._random.getrandbits(24))

    def _reply(self, message: Message, sender: Hop) -> None:
        if self._spend_token():
            self.send(message.to_bytes(), sender)
        else:
            log.debug("held back a %s: over %d a second", type(message).__name__, REPLY_RATE)

    def _spend_token(self) -> bool:
        now = self._host.now()
        self._tokens = min(self._tokens + (now - self._tokens_at) * REPLY_RATE, REPLY_RATE)
        self._tokens_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


def _identity(request: Req | SidrReq, sender: Hop) -> Hashable:
    if isinstance(request, Req):
        return request.guid, request.local_id
    return sender.ah_attr.dgid, sender.ah_attr.dlid, request.request_id


def _cause(request: Req | SidrReq) -> Input:
    return Input.RECV_REQ if isinstance(request, Req) else Input.RECV_SIDR_REQ


def _refuse(request: Req | SidrReq, refusal: Refusal) -> Message:
    if isinstance(request, Req):
        return Rej(request.tid, 0, request.local_id, About.REQ, refusal.reason, refusal.info)
    unheard = refusal.reason == RejectReason.INVALID_SERVICE_ID
    status = SidrStatus.UNSUPPORTED_SERVICE if unheard else SidrStatus.REJECTED
    return SidrRep(request.tid, request.request_id, status, request.service_id)
