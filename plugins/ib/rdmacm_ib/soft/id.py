"""An id on the soft subnet: its addresses and partition, and the upkeep of its alternate path."""

import errno
import logging
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rdmacm_core import InvalidArgument, RdmaError, RdmaOSError
from rdmacm_core.transport import Address, EventType, NotMine, Option, Timer, service
from rdmacm_core.verbs import AhAttr
from rdmacm_ib.addresses import gid_address, gid_of
from rdmacm_ib.cm.ip_header import IpHeader
from rdmacm_ib.cm.states import CONNECTED, Input, Notice, State
from rdmacm_ib.cma import Hop, IbCmId, Refusal, RejectReason, Route, mtu_code
from rdmacm_ib.path import ConnectionPaths, PathRecord
from rdmacm_ib.soft import administrator, claims
from rdmacm_ib.soft.directory import Claim
from rdmacm_ib.soft.node import Node, node_for

log = logging.getLogger("rdmacm.ib")

_PORT_ATTEMPTS = 16
_LAP_ATTEMPTS = 6
_FIRST_LAP_PAUSE = 0.05


class SoftIbId(IbCmId):
    _claims: Sequence[Claim] = ()
    _target: claims.Target | None = None
    _managed = False
    """The paths are the administrator's, so it is for us to replace them."""
    _changes_seen = 0
    _migrations = 0
    _failed_laps = 0
    _retry: Timer | None = None

    @cached_property
    def _node(self) -> Node:
        return node_for(self.owner.settings.subnet, self.owner.settings.adapter)

    @cached_property
    def _pkeys(self) -> list[int]:
        return self._node.pkeys_for(self.owner.settings.pkey)

    def bind(self, address: Address) -> None:
        node = self._node
        if gid := gid_of(address):
            ours = not any(gid) or node.member.port_of(gid) is not None
        else:
            ours = address.is_wildcard or address.host in node.addresses
            ours = ours or claims.is_host_address(address)
        if not ours:
            why = f"neither this host nor device {node.adapter.name} has {address.host}"
            raise NotMine(why, errno.EADDRNOTAVAIL)
        hosts = [address.host]
        if address.host == "::" and not self.owner.options.get(Option.AFONLY):
            hosts.append("0.0.0.0")
        wanted = [Claim(node.member.guid, host, self._pkeys) for host in hosts]
        for attempts_left in reversed(range(1 if address.port else _PORT_ATTEMPTS)):
            self.attach(node.agent, address)
            try:
                claims.publish(node, self._own_service(), wanted)
            except RdmaOSError as error:
                self._unbind()
                self.local_address = self.device = None
                if not attempts_left or error.errno == errno.EBUSY:
                    raise
            else:
                self._claims = wanted
                return

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        node, local = self._node, self.local_address
        if local and local.opaque and not destination.opaque:
            raise InvalidArgument(f"source {local.host} is a GID, and {destination.host} is not")
        target = claims.locate(node, destination, self.service_id(destination.port), self._pkeys)
        if local is None:
            self.attach(node.agent, self._source_for(destination))
        self._target, self.peer_address = target, destination
        self.owner.report(EventType.ADDR_RESOLVED)

    def find_paths(self) -> Sequence[PathRecord]:
        """Ask the subnet administrator: the primary path, and an alternate if there is one."""
        with service.lock:
            node, settings = self._node, self.owner.settings
            if self._target is None or self.peer_address is None:
                raise InvalidArgument("only an id that has resolved an address has paths to find")
            source, target = node.member, self._target.member
            target = node.look_up(target.guid) or target  # If it is gone, the REQ will say so.
            self._changes_seen = node.changes
            pkey = administrator.choose_pkey(self._pkeys, self._target.pkeys)
            demanded = self._bound_port(), self._target.port
            pairs = [administrator.choose_primary(source, target, demanded)]
            wants_alternate = settings.failover and not self._is_datagram
            if wants_alternate and (
                other := administrator.choose_alternate(source, target, *pairs)
            ):
                pairs.append(other)
            records = (
                administrator.path_record(node.subnet, source, target, p, pkey) for p in pairs
            )
            return [self._tuned(path, self.peer_address.port) for path in records]

    def resolve_route(self, timeout: float) -> None:
        self._managed = self.owner.settings.failover
        super().resolve_route(timeout)

    def set_option(self, option: Option, value: Any) -> None:
        if option is Option.IB_PATH:
            self._managed = False
        super().set_option(option, value)

    def find_group(self, group: Address) -> AhAttr:
        node, port = self._node, self.home().ah_attr.port_num
        return administrator.multicast_group(
            node.subnet, node.member, port, self._pkeys[0], group, self.owner.port_space
        )

    def home(self) -> Hop:
        member = self._node.member
        port = self._bound_port() or next(iter(member.active_ports), 1)
        return Hop(AhAttr(port_num=port), member.pkeys.index(self._pkeys[0]))

    def accept_path(self, path: PathRecord, sender: Hop | None) -> Route:
        # In a REQ the P_Key is the peer's. A LAP has none, and gets that of the primary path.
        if self._connection:
            return self.agent.route(path, sender, self._pkey_in_use())
        pkey = next((key for key in self._pkeys if administrator.can_talk(key, path.pkey)), None)
        if pkey is None:
            why = f"the listener's P_Key is {administrator.pkeys_text(self._pkeys)}"
            raise Refusal(RejectReason.INVALID_SERVICE_ID, why)
        if path.mtu > (most := self._largest_mtu()):
            raise Refusal(RejectReason.INVALID_MTU, "its MTU is too large", bytes([most << 4]))
        return self.agent.route(path._replace(pkey=pkey), sender, pkey)

    def request_addresses(self, header: IpHeader) -> tuple[Address, Address] | None:
        ours, gid = self.local_address, header.destination
        assert ours is not None
        if len(gid) != 16 or not self._node.member.port_of(gid):
            return None if ours.opaque else super().request_addresses(header)
        if not (ours.is_wildcard or gid_of(ours) in (gid, bytes(16))):
            return None
        return gid_address(gid, ours.port), gid_address(header.source, header.source_port)

    def explain_silence(self) -> str:
        if self.path is None or (self._connection and self._connection.state == State.MRA_REQ_RCVD):
            return ""
        ours = administrator.pkeys_text([self.path.pkey])
        theirs = administrator.pkeys_text(self._target.pkeys if self._target else ())
        return (
            "the peer may be stopped or its backlog full, a port may be down, "
            f"or our P_Key {ours} may not suit its {theirs}"
        )

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        if self._connection:
            self._node.unfollow(self._connection.remote_guid, self)
        if self._claims:
            claims.withdraw(self._node, self._own_service(), list(self._claims))
            self._claims = ()
        super().close()

    # The life of a connection's paths.

    def connection_changed(self, notice: Notice | None) -> None:
        connection = self._connected()
        if notice == Notice.ESTABLISHED or notice == Notice.RESPONSE:
            if connection.state in CONNECTED:
                self._node.follow(connection.remote_guid, self)
                if self._changes_seen != self._node.changes:
                    self.review_paths()
        elif notice is None:
            self._migrations += 1
            log.info("%s migrated to LID %#x", self.peer_address, connection.route.path.dlid)
            self._review_after(0)
        elif notice == Notice.ALTERNATE_LOADED:
            self._failed_laps = 0
            self._review_after(0)  # A port may have changed while the LAP was under way.
        elif notice == Notice.ALTERNATE_FAILED and self._failed_laps < _LAP_ATTEMPTS:
            self._review_after(_FIRST_LAP_PAUSE * 2**self._failed_laps)
            self._failed_laps += 1

    def review_paths(self) -> None:
        """Leave a path that is down, and load the best alternate that there is now."""
        connection, node = self._connection, self._node
        if connection is None or connection.state not in CONNECTED or not self._managed:
            return
        source, target = node.member, node.look_up(connection.remote_guid)
        if target is None:
            return

        def ports(route: Route) -> administrator.Ports:
            return route.hop.ah_attr.port_num, route.path.dgid[15]

        def is_up(route: Route) -> bool:
            ours, theirs = ports(route)
            return ours not in source.down and theirs not in target.down

        if not is_up(connection.route) and connection.alternate and is_up(connection.alternate):
            self._migrate()
        if connection.state != State.ESTABLISHED or not is_up(connection.route):
            return
        loaded = ports(connection.alternate) if connection.alternate else None
        best = administrator.choose_alternate(source, target, ports(connection.route), loaded)
        if best and best != loaded:
            path = connection.route.path._replace(
                sgid=source.gid(best[0]),
                slid=source.lid + best[0] - 1,
                dgid=target.gid(best[1]),
                dlid=target.lid + best[1] - 1,
            )
            self.load_alternate(path)

    def peer_gone(self) -> None:
        """Its process has ended. A kernel would have sent a DREQ for it."""
        if self._connection and self._connection.user is self:
            self._connection.step(Input.PEER_GONE)

    def connection_paths(self) -> ConnectionPaths | None:
        connection, local, peer = self._connection, self.local_address, self.peer_address
        if not (connection and local and peer and connection.state in CONNECTED):
            return None
        with suppress(RdmaError):
            self._follow_qp()
        path, (ah_attr, _) = connection.route
        return ConnectionPaths(
            local, peer, ah_attr.port_num, path, self.alternate_path, self._migrations
        )

    def _review_after(self, delay: float) -> None:
        if self._retry:
            self._retry.cancel()
        if self._managed:
            self._retry = service.call_later(delay, self.review_paths)

    def _own_service(self) -> int:
        assert self.local_address is not None
        return self.service_id(self.local_address.port)

    def _pkey_in_use(self) -> int:
        return self._node.member.pkeys[self._connected().route.hop.pkey_index]

    def _bound_port(self) -> int | None:
        gid = gid_of(self.local_address) if self.local_address else None
        return self._node.member.port_of(gid) if gid else None

    def _largest_mtu(self) -> int:
        return mtu_code(self.owner.settings.mtu or 4096)

    def _source_for(self, destination: Address) -> Address:
        node = self._node
        if destination.opaque:
            return gid_address(node.member.gid(next(iter(node.member.active_ports), 1)))
        for host in node.addresses:
            if Address(host).family == destination.family:
                return Address(host)
        if not destination.is_loopback and claims.is_host_address(destination):
            return Address(destination.host)
        return Address("127.0.0.1" if destination.family == socket.AF_INET else "::1")

    def _tuned(self, path: PathRecord, port: int) -> PathRecord:
        """Apply this id's own settings."""
        timeout, tos = self.ack_timeout, self.tos
        return path._replace(
            mtu=min(path.mtu, self._largest_mtu()),
            packet_life=timeout - 1 if timeout else path.packet_life,
            qos_class=tos,
            traffic_class=tos,
            service_id=self.service_id(port),
        )
