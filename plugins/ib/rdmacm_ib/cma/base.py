"""The part of an id that comes before any handshake: its address, paths, QP and groups."""

import errno
import socket
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from rdmacm_core import InvalidArgument, RdmaOSError
from rdmacm_core.transport import (
    Address,
    ConnParam,
    EventType,
    IdOwner,
    Option,
    PortLease,
    PortSpace,
    Transport,
    TransportId,
)
from rdmacm_core.verbs import AhAttr, QpAttr, QpAttrMask, QpState, QpType
from rdmacm_ib.addresses import gid_of
from rdmacm_ib.cm.connection import Timing
from rdmacm_ib.cm.ip_header import IpHeader
from rdmacm_ib.cm.routes import Hop, Refusal, Route
from rdmacm_ib.cma.agent import CmAgent
from rdmacm_ib.engine import MULTICAST_QPN, AdapterQueuePair
from rdmacm_ib.path import PathRecord

_QKEYS = {PortSpace.IPOIB: 0x0B1B}  # That of the broadcast group, as subnet managers set it.
_LINUX_QKEY = 0x01234567

DATAGRAM_READY = (
    QpAttr(QpAttrMask.STATE, QpState.RTR),
    QpAttr(QpAttrMask.STATE | QpAttrMask.SQ_PSN, QpState.RTS),
)
_PLACE = QpAttrMask.PKEY_INDEX | QpAttrMask.PORT
_FIRST_PORT = Hop(AhAttr())


class AddressedId(TransportId):
    """The settings must have `ack_timeout`, `min_rnr_timer`, `tos` and those of `CmSettings`."""

    agent: CmAgent
    """Set by `attach`."""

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
        return int(self.owner.options.get(Option.TOS, self.owner.settings.tos or 0))

    @property
    def ack_timeout(self) -> int | None:
        """The user's choice of exponent, if any."""
        timeout: int | None = self.owner.settings.ack_timeout
        return self.owner.options.get(Option.ACK_TIMEOUT, timeout)  # type: ignore[no-any-return]

    @property
    def qkey(self) -> int:
        return _QKEYS.get(self.owner.port_space, _LINUX_QKEY)

    def service_id(self, port: int) -> int:
        return self.owner.port_space << 16 | port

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
