"""An id on the IB CM: the core's calls go to the CM, and the CM's notices become events.

Invariants:
- `service.lock` is held in every call and notice.
- From `attach`, or a child's birth, until `close`, the id counts as one user of its agent.
- It has one `Connection` at a time. A second is made only to ask again by another path.
- A QP that the id made is in RTS before the REP or RTU leaves, so data may follow either at once.
"""

import errno
import socket
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rdmacm_core import InvalidArgument, InvalidState, RdmaError, RdmaOSError
from rdmacm_core.transport import (
    Address,
    ConnParam,
    Ece,
    EventType,
    IdOwner,
    Notification,
    Option,
    PortLease,
    PortSpace,
    Transport,
    TransportId,
    service,
)
from rdmacm_core.verbs import (
    AhAttr,
    ProtectionDomain,
    QpAttr,
    QpAttrMask,
    QpInit,
    QpState,
    QpType,
    QueuePair,
)
from rdmacm_ib.addresses import gid_of
from rdmacm_ib.cm.codes import RejectReason, SidrStatus, describe
from rdmacm_ib.cm.connection import Connection, Timing
from rdmacm_ib.cm.ip_header import IP_HEADER_SIZE, IpHeader
from rdmacm_ib.cm.messages import Message, Rej, Rep, Req, SidrRep, SidrReq
from rdmacm_ib.cm.qp_attr import connected_attr, unconnected_attr
from rdmacm_ib.cm.routes import Hop, Refusal, Route
from rdmacm_ib.cm.states import Notice, State
from rdmacm_ib.cma.agent import NO_LISTENER, CmAgent
from rdmacm_ib.engine import MULTICAST_QPN, AdapterQueuePair, MigrationState
from rdmacm_ib.path import PathRecord

_QKEYS = {PortSpace.IPOIB: 0x0B1B}  # That of the broadcast group, as subnet managers set it.
_LINUX_QKEY = 0x01234567

_DATAGRAM_READY = (
    QpAttr(QpAttrMask.STATE, QpState.RTR),
    QpAttr(QpAttrMask.STATE | QpAttrMask.SQ_PSN, QpState.RTS),
)
_PLACE = QpAttrMask.PKEY_INDEX | QpAttrMask.PORT
_FIRST_PORT = Hop(AhAttr())
_MIGRATE = QpAttr(QpAttrMask.PATH_MIG_STATE, path_mig_state=MigrationState.MIGRATED)
_MOST_RETRIES = 7
_LONGEST_PAUSE = 70.0  # Seconds. The default keepalive gives up a little sooner.
_UNHEARD = (RejectReason.INVALID_SERVICE_ID, RejectReason.NO_RESOURCES)


class IbCmId(TransportId):
    """A `TransportId` on the IB CM. A child is made by the transport's `create_id`.

    The settings must have `ack_timeout`, `min_rnr_timer`, `tos` and those of `CmSettings`.
    """

    agent: CmAgent
    """Set by `attach`."""
    on_alternate_loaded: Callable[[], object] | None = None
    """For a QP of your own: told, with `service.lock` held, when to apply RTS again to re-arm."""

    _connection: Connection | None = None
    _listening = False
    _asked = ConnParam()
    _disconnect_early = False

    def __init__(self, owner: IdOwner, transport: Transport) -> None:
        super().__init__(owner)
        self._transport = transport
        self._attached = False
        self._lease: PortLease | None = None
        self._routes: list[Route] = []
        self._qp: AdapterQueuePair | None = None
        self._groups: list[tuple[Address, bytes | None]] = []
        """Each join, with the GID that the QP listens to unless the join is send-only."""

    # What a transport supplies, beside `bind` and `resolve_addr`, which call `attach`.

    @abstractmethod
    def find_paths(self) -> Sequence[PathRecord]:
        """The path to `peer_address`, and perhaps an alternate. `RdmaOSError` is ROUTE_ERROR."""

    @abstractmethod
    def find_group(self, group: Address) -> AhAttr:
        """The way to a multicast group. Its `dgid` is the group's GID."""

    def accept_path(self, path: PathRecord, sender: Hop | None) -> Route:
        """Check a path that a peer proposes to this listener or connection, or raise `Refusal`."""
        return self.agent.route(path, sender)

    def detour(self) -> PathRecord | None:
        """Another path to `peer_address`, to try now that nobody listens at the end of `path`."""
        return None

    def home(self) -> Hop:
        """The port and P_Key index of a QP that is made before there is a path."""
        return _FIRST_PORT

    def request_addresses(self, header: IpHeader) -> tuple[Address, Address] | None:
        """A request's local and peer address, or None if it is not for this listener."""
        ours = self.local_address
        assert ours is not None
        if ours.packed == header.destination:
            local = ours
        elif ours.is_wildcard and self._takes_family(len(header.destination)):
            local = Address(_ip_text(header.destination), ours.port)
        else:
            return None
        peer = Address(_ip_text(header.source), header.source_port)
        if peer.is_link_local and "%" in local.host:
            peer = Address(f"{peer.host}%{local.host.partition('%')[2]}", peer.port)
        return local, peer

    def connection_changed(self, notice: Notice | None) -> None:
        """For a transport that manages paths: hear of each notice, and of a migration as None."""

    # What it may use.

    def attach(self, agent: CmAgent, address: Address) -> None:
        """Open the agent's adapter, and take the address there, with a free port in place of 0."""
        self._hold(agent)
        try:
            self._lease = agent.ports.reserve(self.owner, address)
        except BaseException:
            self._unbind()
            raise
        self.local_address = self._lease.address

    @property
    def tos(self) -> int:
        """The type of service: the id's option, else the settings', else 0."""
        return int(self.owner.options.get(Option.TOS, self.owner.settings.tos or 0))

    @property
    def ack_timeout(self) -> int | None:
        """The user's choice of exponent, if any."""
        timeout: int | None = self.owner.settings.ack_timeout
        return self.owner.options.get(Option.ACK_TIMEOUT, timeout)  # type: ignore[no-any-return]

    @property
    def qkey(self) -> int:
        """The Q_Key of the id's port space."""
        return _QKEYS.get(self.owner.port_space, _LINUX_QKEY)

    def service_id(self, port: int) -> int:
        """Return the IB service id that stands for a port in the id's port space."""
        return self.owner.port_space << 16 | port

    @property
    def path(self) -> PathRecord | None:
        """The path in use."""
        if self._connection:
            return self._connection.route.path
        return self._routes[0].path if self._routes else None

    @property
    def alternate_path(self) -> PathRecord | None:
        """The path that would take over."""
        if self._connection:
            return self._connection.alternate.path if self._connection.alternate else None
        return self._routes[1].path if len(self._routes) > 1 else None

    def load_alternate(self, path: PathRecord) -> None:
        """Propose an alternate path by LAP. It is `alternate_path` once the peer has agreed."""
        with service.lock:
            self.agent.adapter.capabilities.require("alternate_paths", self.agent.adapter.name)
            connection = self._connected()
            self._check_pair(connection.route.path, path)
            connection.load_alternate(self._own_route(path))

    # The contract.

    def resolve_route(self, timeout: float) -> None:
        try:
            self._use_paths(self.find_paths())
        except RdmaOSError as error:
            status = -(error.errno or errno.ENETUNREACH)
            self.owner.report(EventType.ROUTE_ERROR, status, detail=str(error))
        else:
            self.owner.report(EventType.ROUTE_RESOLVED)

    def set_option(self, option: Option, value: Any) -> None:
        if option is not Option.IB_PATH:
            return
        paths = [value] if isinstance(value, PathRecord) else value
        is_list = isinstance(paths, list | tuple) and 1 <= len(paths) <= 2
        if not (is_list and all(isinstance(path, PathRecord) for path in paths)):
            raise InvalidArgument("IB_PATH takes a PathRecord, or a primary and an alternate one")
        paths[0].check()
        if len(paths) == 2:
            self.agent.adapter.capabilities.require("alternate_paths", self.agent.adapter.name)
            self._check_pair(*paths)
        self._use_paths(paths)
        self.owner.report(EventType.ROUTE_RESOLVED)

    def join_multicast(self, group: Address, send_only: bool) -> None:
        packed = gid_of(group) or group.packed
        if not any(packed):
            raise InvalidArgument(f"{group.host} is not the address of a multicast group")
        if packed[0] != 0xFF if len(packed) == 16 else packed[0] >> 4 != 0xE:
            detail = f"{group.host} is not a multicast address"
            self.owner.report(EventType.MULTICAST_ERROR, -errno.EINVAL, detail=detail, group=group)
            return
        ah_attr = self.find_group(group)
        gid = None if send_only else ah_attr.dgid
        if gid and self._qp:
            self._qp.attach_multicast(gid)
        self._groups.append((group, gid))
        param = ConnParam(qp_num=MULTICAST_QPN, qkey=self.qkey, ah_attr=ah_attr)
        self.owner.report(EventType.MULTICAST_JOIN, 0, param, group=group)

    def leave_multicast(self, group: Address) -> None:
        joined = next((entry for entry in self._groups if entry[0] == group), None)
        if joined is None:
            raise RdmaOSError(f"the id has not joined {group.host}", errno.EADDRNOTAVAIL)
        self._groups.remove(joined)
        gid = joined[1]
        if gid and self._qp and all(other != gid for _, other in self._groups):
            self._qp.detach_multicast(gid)

    def listen(self, backlog: int) -> None:
        assert self._lease is not None
        self._lease.make_exclusive()
        self.agent.add_listener(self.service_id(self._lease.address.port), self)
        self._listening = True

    def take(
        self, connection: Connection, request: Req | SidrReq, header: IpHeader, sender: Hop
    ) -> bool | None:
        """A listener's half of `CmAgent`'s dispatch."""
        addresses = self.request_addresses(header)
        if addresses is None or isinstance(request, SidrReq) != self._is_datagram:
            return None
        connection.timing = self._timing
        connection.take_request(request, sender, self)
        data = request.private_data[IP_HEADER_SIZE:]
        if isinstance(request, SidrReq):
            param = ConnParam(data)
        elif connection.qp_type != self.owner.qp_type:
            raise Refusal(RejectReason.CONSUMER, "it is for another type of QP", NO_LISTENER)
        else:
            param = _param_of(request, data, request.retry_count)

        def make_child(owner: IdOwner) -> IbCmId:
            child = self._transport.create_id(owner)
            assert isinstance(child, IbCmId)
            child._hold(self.agent)
            child.local_address, child.peer_address = addresses
            child._connection, connection.user = connection, child
            return child

        return self.owner.offer(make_child, param)

    def create_qp(self, pd: ProtectionDomain, init: QpInit) -> QueuePair:
        qp = pd.create_qp(init)
        assert isinstance(qp, AdapterQueuePair)
        try:
            qp.modify(self.init_qp_attr(QpState.INIT))
            if self._is_datagram:
                for attr in _DATAGRAM_READY:
                    qp.modify(attr)
                for gid in {gid for _, gid in self._groups if gid}:
                    qp.attach_multicast(gid)
        except BaseException:
            qp.close()
            raise
        qp.on_notification = self._on_qp_event
        self._qp = qp
        return qp

    def init_qp_attr(self, state: QpState) -> QpAttr:
        connection = self._connection
        if connection and not self._is_datagram:
            rnr_timer = self.owner.settings.min_rnr_timer
            return connected_attr(connection, state, rnr_timer, self.ack_timeout)
        route = connection.route if connection else self._routes[0] if self._routes else None
        hop = route.hop if route else self.home()
        return unconnected_attr(state, hop, self.qkey if self._is_datagram else None)

    def connect(self, param: ConnParam) -> None:
        local, peer = self.local_address, self.peer_address
        assert local is not None and peer is not None
        route, *others = self._routes
        # GIDs take the place of IPv6 addresses, so AF_IB has the same room for private data.
        source = route.path.sgid if peer.opaque else local.packed
        header = IpHeader(source, local.port, gid_of(peer) or peer.packed)
        data = header.to_bytes() + param.private_data
        connection = self.agent.manager.create(self, self._timing)
        service_id = self.service_id(peer.port)
        if self._is_datagram:
            connection.resolve(service_id, route, data)
        else:
            connection.connect(service_id, route, ConnParam(data, *param[1:]), *others)
        self._connection, self._asked = connection, param

    def accept(self, param: ConnParam) -> None:
        connection = self._connected()
        if self._is_datagram:
            connection.answer(SidrStatus.SUCCESS, param.qp_num, self.qkey, param.private_data)
            return
        if self._qp:
            connection.responder_resources = param.responder_resources
            connection.initiator_depth = param.initiator_depth
            self._make_ready(self._qp)
        connection.accept(param)

    def reject(self, private_data: bytes) -> None:
        connection = self._connected()
        if not self._is_datagram:
            connection.reject(private_data)
        elif connection.active:
            connection.destroy()
        else:
            connection.answer(SidrStatus.REJECTED, private_data=private_data)

    def establish(self) -> None:
        if self._qp:
            raise InvalidState("establish is for an id with no QP of its own")
        self._connected().establish()
        self.connection_changed(Notice.ESTABLISHED)

    def notify(self, what: Notification) -> None:
        if what == Notification.COMM_EST:
            self._connected().comm_established()
        elif self._qp:
            self._follow_qp()
        else:
            self._connected().path_migrated()
            self.connection_changed(None)

    def disconnect(self) -> None:
        self._flush()
        if connection := self._connection:
            # The peer may be established already, so it must hear of this once its RTU is here.
            self._disconnect_early = connection.state in (State.REP_SENT, State.MRA_REP_RCVD)
            connection.disconnect()

    def close(self) -> None:
        if self._listening and self.local_address:
            self._listening = False
            self.agent.remove_listener(self.service_id(self.local_address.port), self)
        if self._connection:
            self._connection.destroy()
        self._qp = None
        self._unbind()

    # What the CM says.

    def on_notice(self, notice: Notice, message: Message | None) -> None:
        """Turn what the CM's state machine announces into QP changes and the user's events."""
        report = self.owner.report
        match notice:
            case Notice.RESPONSE if isinstance(message, Rep):
                self._on_response(message)
            case Notice.ESTABLISHED:
                report(EventType.ESTABLISHED)
                if self._disconnect_early:
                    self.disconnect()
            case Notice.DISCONNECTED:
                report(EventType.DISCONNECTED, detail="" if message else "the peer is gone")
            case Notice.TIMEWAIT_EXIT:
                report(EventType.TIMEWAIT_EXIT)
            case Notice.REJECTED if isinstance(message, Rej):
                self._on_reject(message)
            case Notice.RESOLVED if isinstance(message, SidrRep):
                self._on_resolved(message)
            case Notice.UNREACHABLE:
                report(EventType.UNREACHABLE, -errno.ETIMEDOUT, detail=self._silence())
            case Notice.PEER_GONE:
                report(EventType.UNREACHABLE, -errno.ECONNRESET, detail="the peer is gone")
            case Notice.DISCONNECT_UNANSWERED:
                detail = "the peer did not answer the disconnect"
                report(EventType.DISCONNECTED, -errno.ETIMEDOUT, detail=detail)
            case Notice.PEER_MIGRATED if self._qp:
                self._migrate()
            case Notice.ALTERNATE_LOADED if self._qp:
                with suppress(RdmaError):  # A QP that has failed or is closed needs no arming.
                    self._qp.modify(self.init_qp_attr(QpState.RTS))
            case Notice.ALTERNATE_LOADED if self.on_alternate_loaded:
                self.on_alternate_loaded()
        self.connection_changed(notice)

    def _on_response(self, reply: Rep) -> None:
        param = _param_of(reply, reply.private_data, 0)
        if self._qp is None:
            self.owner.report(EventType.CONNECT_RESPONSE, 0, param)
            return
        connection = self._connected()
        try:
            self._make_ready(self._qp)
        except RdmaError as error:
            self._flush()
            connection.reject()
            detail = f"the QP cannot be connected: {error}"
            self.owner.report(EventType.CONNECT_ERROR, -errno.EINVAL, param, detail=detail)
        else:
            connection.establish()
            self.owner.report(EventType.ESTABLISHED, 0, param)

    def _on_reject(self, rej: Rej) -> None:
        if rej.reason == RejectReason.INVALID_MTU and self._retry_smaller(rej):
            return
        refused = rej.reason in _UNHEARD or rej.info == NO_LISTENER
        unheard = refused and rej.reason != RejectReason.NO_RESOURCES
        if unheard and self._take_detour():
            return
        self._flush()
        if unheard:
            cause = "nobody listens there"
        elif rej.reason == RejectReason.CONSUMER:
            cause = "the peer rejected it"
        else:
            cause = f"the peer's CM rejected it: {describe(RejectReason, rej.reason)}"
        self.owner.report(
            EventType.REJECTED,
            rej.reason,
            ConnParam(rej.private_data),
            detail=f"{cause} (REJ {rej.reason})",
            refused=refused,
        )

    def _retry_smaller(self, rej: Rej) -> bool:
        """Ask again with the MTU that the peer names, or else the next smaller one."""
        connection = self._connected()
        ours = connection.route.path.mtu
        if not connection.active or connection.remote_id or ours == 1:
            return False
        theirs = rej.info[0] >> 4 if rej.info else 0
        mtu = theirs if 0 < theirs < ours else ours - 1
        self._routes = [Route(path._replace(mtu=mtu), hop) for path, hop in self._routes]
        self.connect(self._asked)
        return True

    def _take_detour(self) -> bool:
        connection = self._connected()
        if not connection.active or connection.remote_id or (path := self.detour()) is None:
            return False
        self._use_paths([path])
        self.connect(self._asked)
        return True

    def _on_resolved(self, reply: SidrRep) -> None:
        if reply.status:
            unheard = reply.status == SidrStatus.UNSUPPORTED_SERVICE
            if unheard and self._take_detour():
                return
            cause = "nobody listens there" if unheard else describe(SidrStatus, reply.status)
            self.owner.report(
                EventType.UNREACHABLE,
                reply.status,
                ConnParam(reply.private_data),
                detail=f"{cause} (SIDR status {reply.status})",
                refused=unheard,
            )
        elif reply.qkey != self.qkey:
            detail = f"the peer uses Q_Key {reply.qkey:#x}, not {self.qkey:#x}"
            self.owner.report(EventType.ADDR_ERROR, -errno.EINVAL, detail=detail)
        else:
            ah_attr = self._connected().route.hop.ah_attr
            param = ConnParam(reply.private_data, qp_num=reply.qpn, qkey=self.qkey, ah_attr=ah_attr)
            self.owner.report(EventType.ESTABLISHED, 0, param)

    def _silence(self) -> str:
        connection = self._connected()
        sent = connection.last_sent
        if isinstance(sent, Rej) and connection.active and connection.remote_id:
            return "the response was neither established nor rejected in time"
        if not connection.active:
            return "the peer stopped answering in the middle of the handshake"
        causes = f" ({text})" if (text := self.explain_silence()) else ""
        return f"the peer did not answer {self._timing.retries + 1} requests{causes}"

    # The QP.

    def _make_ready(self, qp: AdapterQueuePair) -> None:
        for state in (QpState.INIT, QpState.RTR, QpState.RTS):
            qp.modify(self.init_qp_attr(state))
        if self.ack_timeout is None and self._connected().retry_count == _MOST_RETRIES:
            qp.tolerate_pauses(_LONGEST_PAUSE)  # Nobody has asked to fail sooner.

    def _flush(self) -> None:
        if self._qp:
            with suppress(InvalidState):  # The user may have closed it.
                self._qp.set_error()

    def _on_qp_event(self, what: Notification) -> None:
        with suppress(InvalidState):  # The connection may have moved on meanwhile.
            if self._qp:
                self.notify(what)

    def _migrate(self) -> None:
        """Move the id's QP to its alternate path, unless it has already gone there."""
        with suppress(InvalidState, InvalidArgument):
            if self._qp and not self._follow_qp():
                self._qp.modify(_MIGRATE)
                self._follow_qp()

    def _follow_qp(self) -> bool:
        """Bring the CM up to date. The QP's event may come late, so go by its path instead."""
        connection = self._connected()
        if not (self._qp and connection.alternate):
            return False
        if not connection.alternate.leads_along(self._qp.path):
            return False
        connection.path_migrated()
        self.connection_changed(None)
        return True

    def _connected(self) -> Connection:
        if self._connection is None:
            raise InvalidState("the id has neither sent nor received a request")
        return self._connection

    # Addresses and paths.

    @property
    def _is_datagram(self) -> bool:
        return self.owner.qp_type == QpType.UD

    @property
    def _timing(self) -> Timing:
        settings = self.owner.settings
        return Timing(settings.cm_response_timeout, settings.cm_retries)

    @staticmethod
    def _check_pair(primary: PathRecord, alternate: PathRecord) -> None:
        alternate.check()
        if (primary.pkey ^ alternate.pkey) & 0x7FFF or primary.mtu != alternate.mtu:
            raise InvalidArgument("an alternate path must have its primary's P_Key and MTU")

    def _own_route(self, path: PathRecord) -> Route:
        try:
            return self.agent.route(path, pkey=path.pkey)
        except Refusal as refusal:
            raise InvalidArgument(f"the path cannot be used: {refusal}") from None

    def _use_paths(self, paths: Sequence[PathRecord]) -> None:
        self._routes = [self._own_route(path) for path in paths]
        if self._qp and self._is_datagram:  # It was made before its port and P_Key were known.
            ah_attr, pkey_index = self._routes[0].hop
            self._qp.modify(QpAttr(_PLACE, pkey_index=pkey_index, port_num=ah_attr.port_num))

    def _takes_family(self, address_size: int) -> bool:
        assert self.local_address is not None
        if self.local_address.family == socket.AF_INET:
            return address_size == 4
        return address_size == 16 or not self.owner.options.get(Option.AFONLY)

    def _hold(self, agent: CmAgent) -> None:
        agent.hold()
        self.agent, self.device, self._attached = agent, agent.adapter, True

    def _unbind(self) -> None:
        if self._lease:
            self._lease.release()
            self._lease = None
        if self._attached:
            self._attached = False
            self.agent.release()


def _ip_text(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)


def _param_of(message: Req | Rep, private_data: bytes, retry_count: int) -> ConnParam:
    """With the depths turned to the receiver's viewpoint."""
    return ConnParam(
        private_data,
        message.initiator_depth,
        message.responder_resources,
        retry_count,
        message.rnr_retry_count,
        message.flow_control,
        message.srq,
        message.qpn,
        ece=Ece(message.vendor_id, message.vendor_options) if message.vendor_id else None,
    )
