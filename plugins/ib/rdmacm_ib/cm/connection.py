"""One end of a connection, or of a service id resolution. It follows the table in `states`."""

import errno
from collections.abc import Callable
from typing import NamedTuple, Protocol

from rdmacm_core import InvalidState
from rdmacm_core.transport import ConnParam
from rdmacm_core.verbs import QpType
from rdmacm_ib.cm.codes import About, AprStatus, RejectReason, SidrStatus, ack_timeout, seconds
from rdmacm_ib.cm.messages import (
    Apr,
    Drep,
    Dreq,
    Lap,
    Message,
    Mra,
    Rej,
    Rep,
    Req,
    Rtu,
    SidrRep,
    SidrReq,
)
from rdmacm_ib.cm.routes import Hop, Refusal, Route, propose_path, reverse_path
from rdmacm_ib.cm.states import (
    CONNECTED,
    EXTENDED,
    HASTENED,
    RESENDING,
    TRANSITIONS,
    Input,
    Notice,
    Send,
    State,
)
from rdmacm_ib.path import PathRecord

SERVICE_TYPES = {QpType.RC: (0, 0), QpType.UC: (1, 0), QpType.XRC_SEND: (3, 1)}
"""A REQ's service type and extended type, by the QP of its sender."""

_OWED = {
    State.REQ_RCVD: About.REQ,
    State.MRA_REQ_SENT: About.REQ,
    State.REP_RCVD: About.REP,
    State.MRA_REP_SENT: About.REP,
}
_AWAITED = {State.REQ_SENT: About.REQ, State.REP_SENT: About.REP, State.LAP_SENT: About.OTHER}
_APR_STATUSES = {
    RejectReason.INVALID_GID: AprStatus.INVALID_GID,
    RejectReason.INVALID_LID: AprStatus.INVALID_LID,
}
_FAILOVER_UNSUPPORTED = 1
_FIRST_EARLY_REPEAT = 0.1  # Seconds. Each further one waits twice as long.
_MRA_STRETCH = 4  # An MRA asks for 2**4 response timeouts: Linux's 24 beside its 20.


class Timing(NamedTuple):
    response_timeout: int = 20
    """Wait 4.096 us x 2**n for an answer."""
    retries: int = 15


class User(Protocol):
    """Whoever a connection works for."""

    def on_notice(self, notice: Notice, message: Message | None) -> None:
        """Hear what happened, and which message caused it. This may call the connection."""

    def accept_path(self, path: PathRecord, sender: Hop | None) -> Route:
        """Check a path that the peer proposes, or raise `Refusal`."""


class Keeper(Protocol):
    """What a connection needs of the `Manager` that keeps it."""

    guid: int
    ack_delay: int
    alternate_paths: bool
    orphans: set["Connection"]

    @property
    def send(self) -> Callable[[bytes, Hop], None]: ...
    def new_tid(self, comm_id: int) -> int: ...
    def schedule(self, connection: "Connection", delay: float) -> None: ...
    def moved(self, connection: "Connection", before: State, wait: float | None) -> None: ...


class Connection:
    """Get one from `Manager.create`, or in a listener's handler. It serves one attempt."""

    route: Route

    def __init__(self, manager: Keeper, local_id: int, psn: int) -> None:
        self.state = State.IDLE
        self.user: User | None = None
        self.timing = Timing()
        self.active = False
        self.local_id = local_id
        self.remote_id = self.remote_guid = self.remote_qpn = 0
        self.request: Req | SidrReq | None = None
        """What the passive side was asked."""
        self.alternate: Route | None = None
        self.reloaded = False
        """A LAP has been exchanged, or a path has migrated."""
        self.qp_type = QpType.RC
        self.local_qpn = 0
        self.rq_psn, self.sq_psn = psn, 0
        self.responder_resources = self.initiator_depth = 0
        self.retry_count = self.rnr_retry_count = 0
        self.path_timeout = self.alternate_timeout = 0
        self.deadline: float | None = None
        self.last_sent: Message | None = None
        """The last message that was not a mere acknowledgement."""
        self._manager = manager
        self._tid = manager.new_tid(local_id)
        self._interval = self._pause = 0.0
        self._early_pause = self._until_first_retry = 0.0
        self._max_retries = self._retries_left = 0
        self._peer_ack_delay = 0
        self._proposed: Route | None = None
        self._last_lap: tuple[Lap, AprStatus] | None = None

    # What the user does.

    def connect(
        self, service_id: int, route: Route, param: ConnParam, alternate: Route | None = None
    ) -> None:
        """Send a REQ, for `qp_type` and with `timing`."""
        self._require(Input.SEND_REQ)
        path, delay = route.path, self._manager.ack_delay
        timeout, retries = self.timing
        if self.qp_type == QpType.XRC_SEND:  # It has no receive side to describe.
            param = param._replace(responder_resources=0, rnr_retry_count=0, srq=False)
        self.active, self.route, self.alternate = True, route, alternate
        self._take_own(param)
        self.retry_count = min(param.retry_count, 7)
        self.path_timeout = min(path.packet_life + 1, 31)
        self._interval = 2 * seconds(path.packet_life) + seconds(timeout)
        self._max_retries = retries
        service_type, extended_type = SERVICE_TYPES[self.qp_type]
        request = Req(
            self._tid, self.local_id, service_id, self._manager.guid, param.qp_num, self.rq_psn,
            propose_path(path, delay), propose_path(alternate.path, delay) if alternate else None,
            path.pkey, path.mtu, param.responder_resources, param.initiator_depth,
            self.retry_count, min(param.rnr_retry_count, 7), param.flow_control, param.srq,
            timeout, timeout, retries, service_type, extended_type, param.private_data,
        )  # fmt: skip
        if ece := param.ece:
            request = request._replace(vendor_id=ece.vendor_id, vendor_options=ece.options)
        self.step(Input.SEND_REQ, request)

    def accept(self, param: ConnParam) -> None:
        """Send a REP."""
        self._require(Input.SEND_REP)
        self._take_own(param)
        reply = Rep(
            self._tid, self.local_id, self.remote_id, self._manager.guid, param.qp_num,
            self.rq_psn, param.responder_resources, param.initiator_depth,
            min(param.rnr_retry_count, 7), param.flow_control, param.srq,
            self._manager.ack_delay, param.private_data,
        )  # fmt: skip
        if ece := param.ece:
            reply = reply._replace(vendor_id=ece.vendor_id, vendor_options=ece.options)
        if self.qp_type == QpType.XRC_RECV:
            reply = reply._replace(
                qpn=0, eecn=param.qp_num, srq=True, initiator_depth=0, flow_control=False
            )
        if isinstance(self.request, Req) and self.request.alternate and not self.alternate:
            reply = reply._replace(failover=_FAILOVER_UNSUPPORTED)
        self.step(Input.SEND_REP, reply)

    def establish(self) -> None:
        """Send the RTU."""
        self._require(Input.SEND_RTU)
        self.step(Input.SEND_RTU)

    def reject(self, private_data: bytes = b"") -> None:
        self._require(Input.SEND_REJ)
        # Until we know the peer's id, only a timeout, which names us by GUID, can reach it.
        reason = RejectReason.CONSUMER if self.remote_id else RejectReason.TIMEOUT
        self.step(Input.SEND_REJ, self._rej(reason, private_data))

    def disconnect(self) -> None:
        """Send a DREQ, or answer one. In any other state, do nothing."""
        self.step(Input.DISCONNECT)

    def destroy(self) -> None:
        """Hear no more. A DREQ that is still unanswered goes on being repeated."""
        self.user = None
        self.step(Input.DESTROY)
        if self.state == State.DREQ_SENT:
            self._manager.orphans.add(self)

    def comm_established(self) -> None:
        """Data has arrived, so there is no need to wait for the RTU."""
        if self.state in CONNECTED:
            raise InvalidState("the connection is already established", errno.EISCONN)
        self._require(Input.COMM_EST)
        self.step(Input.COMM_EST)

    def load_alternate(self, route: Route) -> None:
        """Send a LAP. ALTERNATE_LOADED or ALTERNATE_FAILED follows, unless the connection ends."""
        self._require(Input.SEND_LAP)
        self._proposed = route
        tid = self._manager.new_tid(self.local_id)
        path = propose_path(route.path, self._manager.ack_delay)
        timeout = self.timing.response_timeout
        lap = Lap(tid, self.local_id, self.remote_id, self.remote_qpn, timeout, path)
        self.step(Input.SEND_LAP, lap)

    def path_migrated(self) -> None:
        """The QP has moved to its alternate path, so CM messages follow it there."""
        if self.alternate is None or self.state in (State.IDLE, State.TIMEWAIT):
            raise InvalidState("the connection has no alternate path to migrate to")
        self.route, self.path_timeout = self.alternate, self.alternate_timeout
        self.alternate, self.reloaded, self._last_lap = None, True, None

    def resolve(self, service_id: int, route: Route, private_data: bytes) -> None:
        """Send a SIDR_REQ."""
        self._require(Input.SEND_SIDR_REQ)
        self.active, self.route, self.qp_type = True, route, QpType.UD
        self._interval = seconds(self.timing.response_timeout)
        self._max_retries = self.timing.retries
        request = SidrReq(self._tid, self.local_id, route.path.pkey, service_id, private_data)
        self.step(Input.SEND_SIDR_REQ, request)

    def answer(self, status: int, qpn: int = 0, qkey: int = 0, private_data: bytes = b"") -> None:
        """Send a SIDR_REP."""
        self._require(Input.SEND_SIDR_REP)
        self.step(Input.SEND_SIDR_REP, self._sidr_rep(status, qpn, qkey, private_data))

    # What the manager passes on.

    def take_request(self, request: Req | SidrReq, sender: Hop, user: User) -> None:
        """Adopt a new request, with its paths as `user` accepts them. Raises `Refusal`."""
        self.request, self._tid = request, request.tid
        if isinstance(request, SidrReq):
            self.qp_type, self.remote_id = QpType.UD, request.request_id
            back = sender.ah_attr
            self.route = Route(PathRecord(back.dgid, bytes(16), back.dlid, 0, request.pkey), sender)
            self._interval = seconds(self.timing.response_timeout)
            self._max_retries = self.timing.retries
            return
        self.remote_id, self.remote_guid = request.local_id, request.guid
        self.remote_qpn, self.sq_psn = request.qpn, request.starting_psn
        self.qp_type = _passive_type(request)
        self.responder_resources = request.initiator_depth
        self.initiator_depth = request.responder_resources
        self.retry_count, self.rnr_retry_count = request.retry_count, request.rnr_retry_count
        self._interval = seconds(request.local_response_timeout)
        self._max_retries = request.max_retries
        self.path_timeout = max(request.primary.ack_timeout, 1)
        path = reverse_path(request.primary, request.pkey, request.mtu)
        self.route = user.accept_path(path, sender)
        if request.alternate and self._manager.alternate_paths:
            self.alternate_timeout = max(request.alternate.ack_timeout, 1)
            path = reverse_path(request.alternate, request.pkey, request.mtu)
            try:
                self.alternate = user.accept_path(path, None)
            except Refusal as refusal:
                if refusal.reason in _APR_STATUSES:
                    offset = RejectReason.INVALID_ALTERNATE_GID - RejectReason.INVALID_GID
                    refusal.reason = RejectReason(refusal.reason + offset)
                raise

    def take_reply(self, reply: Rep) -> None:
        """Adopt the first REP."""
        self.remote_id, self.remote_guid = reply.local_id, reply.guid
        self.remote_qpn = reply.eecn if self.qp_type == QpType.XRC_SEND else reply.qpn
        self.sq_psn, self.rnr_retry_count = reply.starting_psn, reply.rnr_retry_count
        self.responder_resources = reply.initiator_depth
        self.initiator_depth = reply.responder_resources
        self._peer_ack_delay = reply.target_ack_delay
        self.path_timeout = self._timeout_on(self.route)
        if reply.failover:
            self.alternate = None
        elif self.alternate:
            self.alternate_timeout = self._timeout_on(self.alternate)

    def receive_mra(self, mra: Mra) -> None:
        if _AWAITED.get(self.state) == mra.about:
            self._pause = seconds(mra.service_timeout) + seconds(self.path_timeout)
            self.step(Input.RECV_MRA, mra)

    def receive_dreq(self, request: Dreq, sender: Hop) -> bool:
        """False if the DREQ is not for this connection as it stands."""
        if request.remote_qpn != self.local_qpn or Input.RECV_DREQ not in TRANSITIONS[self.state]:
            return False
        self._tid = request.tid  # The DREP repeats it, whenever that is sent.
        return self.step(Input.RECV_DREQ, request, sender)

    def receive_lap(self, lap: Lap, sender: Hop) -> None:
        if self.state not in CONNECTED:
            return
        if self._last_lap is None or self._last_lap[0] != lap:
            status = self._consider(lap, sender)
            self._last_lap = lap, status
        self.step(Input.RECV_LAP, lap, sender)

    def receive_apr(self, apr: Apr) -> None:
        awaited = isinstance(self.last_sent, Lap) and self.last_sent.tid == apr.tid
        if not (awaited and self._proposed and self.step(Input.RECV_APR, apr)):
            return
        if apr.status == AprStatus.SUCCESS:
            self._load(self._proposed, self._timeout_on(self._proposed), apr)
        elif self.user:
            self.user.on_notice(Notice.ALTERNATE_FAILED, apr)

    def expire(self) -> None:
        """The deadline has come."""
        if self._until_first_retry and self.state in HASTENED:
            assert self.last_sent is not None
            self._manager.send(self.last_sent.to_bytes(), self.route.hop)
            self._manager.schedule(self, self._next_early_wait())
            return
        if not self._retries_left or not (self.state in RESENDING or self.state in EXTENDED):
            self.step(Input.TIMEOUT)
            return
        self._retries_left -= 1
        assert self.last_sent is not None
        # Silence may mean that the primary path is down while the QP has had no cause to notice.
        odd = (self._max_retries - self._retries_left) % 2
        detour = odd and self.state not in CONNECTED and self.alternate
        self._manager.send(self.last_sent.to_bytes(), (detour or self.route).hop)
        self._manager.schedule(self, self._pause)

    def step(self, cause: Input, message: Message | None = None, sender: Hop | None = None) -> bool:
        """Follow the table. False if it has no such entry."""
        before = self.state
        step = TRANSITIONS[before].get(cause)
        if step is None:
            return False
        after, send, notices = step
        if send:
            outgoing = self._compose(send, message)
            mad = outgoing.to_bytes()
            if send not in (Send.MRA, Send.RTU, Send.DREP, Send.APR):
                self.last_sent = outgoing
            # An answer goes back the way its question came, which is known to work.
            self._manager.send(mad, sender or self.route.hop)
        if after != before:
            self.state = State.IDLE if after == State.TIMEWAIT and not self.user else after
            self._manager.moved(self, before, self._wait_in(self.state))
        for notice in notices:
            if self.user:
                self.user.on_notice(notice, message)
        return True

    def _require(self, cause: Input) -> None:
        spent = self.state == State.IDLE and (self.active or self.request)
        if spent or cause not in TRANSITIONS[self.state]:
            where = "has ended" if spent else f"is in state {self.state.name}"
            raise InvalidState(f"{cause.name} does not fit: the CM connection {where}")

    def _compose(self, send: Send, message: Message | None) -> Message:
        tid, ours, theirs = self._tid, self.local_id, self.remote_id
        match send:
            case Send.GIVEN if message:
                return message
            case Send.AGAIN if self.last_sent:
                return self.last_sent
            case Send.RTU:
                return Rtu(tid, ours, theirs)
            case Send.DREQ:
                return Dreq(self._manager.new_tid(ours), ours, theirs, self.remote_qpn)
            case Send.DREP:
                return Drep(tid, ours, theirs)
            case Send.MRA:
                return Mra(tid, ours, theirs, _OWED[self.state], self._service_timeout())
            case Send.REJ_CONSUMER:
                return self._rej(RejectReason.CONSUMER)
            case Send.REJ_TIMEOUT:
                return self._rej(RejectReason.TIMEOUT)
            case Send.SIDR_REJECT:
                return self._sidr_rep(SidrStatus.REJECTED)
            case Send.APR if self._last_lap:
                lap, status = self._last_lap
                return Apr(lap.tid, ours, theirs, status)
        raise AssertionError(f"nothing to send for {send.name} in {self.state.name}")

    def _wait_in(self, state: State) -> float | None:
        """How long the timer of a state runs."""
        if state == State.IDLE or state == State.ESTABLISHED:
            return None
        if state in RESENDING:
            self._retries_left, self._pause = self._max_retries, self._interval
            if state in HASTENED and self._max_retries:
                self._early_pause, self._until_first_retry = _FIRST_EARLY_REPEAT, self._pause
                return self._next_early_wait()
            return self._pause
        if state in EXTENDED:
            return self._pause
        if state == State.TIMEWAIT:
            return seconds(self.path_timeout)
        if state == State.DREQ_RCVD:
            return self._interval / 2  # Answer for a silent user before the peer asks again.
        # We owe an answer. Wait until the peer must have given up.
        pause = self._interval
        if state != State.SIDR_REQ_RCVD:
            pause = max(pause, seconds(self._service_timeout()) + seconds(self.path_timeout))
        return (self._max_retries + 1) * pause

    def _next_early_wait(self) -> float:
        """The time to the next early repeat or, if that comes sooner, to the first retry."""
        wait = min(self._early_pause, self._until_first_retry)
        self._early_pause *= 2
        self._until_first_retry -= wait
        return wait

    def _service_timeout(self) -> int:
        return min(self.timing.response_timeout + _MRA_STRETCH, 31)

    def _timeout_on(self, route: Route) -> int:
        return ack_timeout(self._peer_ack_delay, route.path.packet_life)

    def _take_own(self, param: ConnParam) -> None:
        self.local_qpn = param.qp_num
        self.responder_resources = param.responder_resources
        self.initiator_depth = param.initiator_depth

    def _rej(self, reason: int, data: bytes = b"") -> Rej:
        info = self._manager.guid.to_bytes(8) if reason == RejectReason.TIMEOUT else b""
        about = _OWED.get(self.state, About.OTHER)
        return Rej(self._tid, self.local_id, self.remote_id, about, reason, info, data)

    def _sidr_rep(self, status: int, qpn: int = 0, qkey: int = 0, data: bytes = b"") -> SidrRep:
        assert self.request is not None
        return SidrRep(self._tid, self.remote_id, status, self.request.service_id, qpn, qkey, data)

    def _consider(self, lap: Lap, sender: Hop) -> AprStatus:
        """Load the peer's alternate path, if it is usable, before the APR says so."""
        if self.user and self.alternate and self.alternate.leads_along(sender.ah_attr):
            self.user.on_notice(Notice.PEER_MIGRATED, lap)
            if self.alternate:
                return AprStatus.REJECTED  # Our QP still needs the path that this would replace.
        current = self.route.path
        path = reverse_path(lap.path, current.pkey, current.mtu)
        if not self._manager.alternate_paths:
            return AprStatus.UNSUPPORTED
        if lap.remote_qpn != self.local_qpn:
            return AprStatus.INVALID_QPN
        if self.user is None or (self.active and self.state != State.ESTABLISHED):
            return AprStatus.REJECTED  # When two proposals cross, the active side's wins.
        if (path.sgid, path.dgid, path.dlid) == (current.sgid, current.dgid, current.dlid):
            return AprStatus.IS_CURRENT_PATH
        try:
            route = self.user.accept_path(path, None)
        except Refusal as refusal:
            return _APR_STATUSES.get(refusal.reason, AprStatus.REJECTED)
        self._load(route, max(lap.path.ack_timeout, 1), lap)
        return AprStatus.SUCCESS

    def _load(self, route: Route, timeout: int, cause: Message) -> None:
        self.alternate, self.alternate_timeout, self.reloaded = route, timeout, True
        if self.user:
            self.user.on_notice(Notice.ALTERNATE_LOADED, cause)


def _passive_type(request: Req) -> QpType:
    if request.service_type == 3 and request.extended_type == 1:
        return QpType.XRC_RECV
    if request.service_type > 1:
        raise Refusal(RejectReason.INVALID_TRANSPORT_TYPE, "the service type is not RC, UC or XRC")
    return QpType.UC if request.service_type else QpType.RC
