"""All that RoCE adds to an id of the IB CM: its addresses and paths come from IP."""

import errno
import logging
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress

from rdmacm_core import ConfigError, RdmaOSError, Unsupported
from rdmacm_core.transport import (
    Address,
    EventType,
    IdOwner,
    NotMine,
    ThrottledLog,
    Transport,
    interface_addresses,
)
from rdmacm_core.verbs import AhAttr
from rdmacm_ib import PathRecord
from rdmacm_ib.cma import Hop, IbCmId, IpHeader, Refusal, RejectReason, Route, mtu_code
from rdmacm_roce.soft.adapters import Adapters
from rdmacm_roce.soft.interfaces import device_name, interface_of
from rdmacm_roce.soft.link import PortTaken, UdpLink
from rdmacm_roce.soft.routes import ROCE_PORT, gid_for, ip_of, route_to

_refusals = ThrottledLog(logging.getLogger("rdmacm.roce"))

_LOCALHOST = Address("127.0.0.1")
_HOP_LIMIT = 64
_PACKET_LIFE = 16  # Linux's choice, which makes the ACK timeout half a second.


class RoceId(IbCmId):
    def __init__(self, owner: IdOwner, transport: Transport, adapters: Adapters) -> None:
        super().__init__(owner, transport)
        self._adapters = adapters

    def bind(self, address: Address) -> None:
        settings = self.owner.settings
        agent = self._adapters.agent_at(address)
        if settings.gid_type == "v1":
            raise ConfigError(
                "roce.gid_type is v1, and the soft backend speaks only RoCE v2: "
                "remove the setting, or use a RoCE device"
            )
        if settings.gid_index is not None and self._demanded_gid(address).host != address.host:
            raise NotMine(
                f"roce.gid_index {settings.gid_index} is not {address.host}: {_table(address)}"
            )
        self.attach(agent, address)
        if not settings.gso and isinstance(link := agent.adapter.link, UdpLink):
            link.stop_segmenting()

    def resolve_addr(self, destination: Address, timeout: float) -> None:
        try:
            if self.local_address is None:
                self._bind_any(self._sources_for(destination))
            self._mtu_to(destination)
        except NotMine:
            raise
        except RdmaOSError as error:
            raise NotMine(str(error), error.errno) from error
        self.peer_address = destination
        self.owner.report(EventType.ADDR_RESOLVED)

    def find_paths(self) -> Sequence[PathRecord]:
        local, peer = self.local_address, self.peer_address
        assert local is not None and peer is not None
        path = PathRecord(
            dgid=gid_for(peer),
            sgid=gid_for(local),
            mtu=mtu_code(self._mtu_to(peer)),
            packet_life=self.ack_timeout - 1 if self.ack_timeout else _PACKET_LIFE,
            flow_label=(31 * local.port + peer.port) & 0xFFFFF,
            hop_limit=_HOP_LIMIT,
            traffic_class=self.tos,
        )
        return [path]

    def detour(self) -> PathRecord | None:
        """A wildcard listener cannot take port 4791 on all of 127.0.0.0/8, since its clients need
        addresses there. So it serves them all from the adapter of 127.0.0.1."""
        path, peer, localhost = self.path, self.peer_address, gid_for(_LOCALHOST)
        assert path is not None and peer is not None
        if peer.family == socket.AF_INET and peer.is_loopback and path.dgid != localhost:
            return path._replace(dgid=localhost)
        return None

    def request_addresses(self, header: IpHeader) -> tuple[Address, Address] | None:
        ours, asked = self.local_address, header.destination
        assert ours is not None
        is_alias = len(asked) == 4 and asked[0] == 127 and asked != ours.packed
        if is_alias and ours.host == _LOCALHOST.host and self.owner.under_wildcard:
            local = Address(socket.inet_ntoa(asked), ours.port)
            return local, Address(socket.inet_ntoa(header.source), header.source_port)
        return super().request_addresses(header)

    def accept_path(self, path: PathRecord, sender: Hop | None) -> Route:
        """Linux takes any MTU here, and then loses every large packet."""
        most = mtu_code(self.agent.adapter.ports[0].mtu)
        route = super().accept_path(path._replace(mtu=most) if path.mtu > most else path, sender)
        client = ip_of(path.dgid)
        try:
            mtu = self._mtu_to(client)
        except RdmaOSError as error:
            raise Refusal(RejectReason.INVALID_GID, str(error)) from error
        if path.mtu > mtu_code(mtu):
            _refusals.warning(
                "%s turned away %s, which asked for a RoCE MTU of %d where ours is %d. A soft "
                "client asks again with ours; any other needs the two links' MTUs to match",
                *(self.local_address, client.host, 128 << path.mtu, mtu),
            )
            raise Refusal(
                RejectReason.INVALID_MTU, f"our MTU is {mtu}", bytes([mtu_code(mtu) << 4])
            )
        return route

    def find_group(self, group: Address) -> AhAttr:
        assert self.local_address is not None
        if socket.AF_INET6 in (group.family, self.local_address.family):
            raise Unsupported("as in Linux, RoCE v2 multicast is for IPv4 only")
        return AhAttr(gid_for(group), True, hop_limit=_HOP_LIMIT, traffic_class=self.tos)

    def explain_silence(self) -> str:
        return self._explain_device() + (
            f"we speak RoCE v2, so the peer may have only v1, or UDP port {ROCE_PORT} "
            "may be filtered or pass through NAT"
        )

    def _explain_device(self) -> str:
        """Packets leave by the route, whichever interface has their source address."""
        local, peer, device = self.local_address, self.peer_address, self.device
        if local is None or peer is None or device is None or interface_of(Address(peer.host)):
            return ""
        with suppress(RdmaOSError):
            routed = interface_of(route_to(peer).source)
            if routed and device_name(routed) != device.name:
                return (
                    f"we send from {local.host} on device {device.name}, but the route to "
                    f"{peer.host} leads through {device_name(routed)}, so the peer may have no way "
                    "back; also, "
                )
        return ""

    def _sources_for(self, destination: Address) -> Iterable[Address]:
        wanted = self.owner.device_name
        if self.owner.settings.gid_index is not None:
            return [self._demanded_gid(route_to(destination).source)]
        if wanted is None or wanted == device_name("lo"):
            return self._adapters.sources_for(destination)
        return [
            address
            for interface, addresses in interface_addresses().items()
            for address in addresses
            if device_name(interface) == wanted
            and (address.family, address.is_link_local)
            == (destination.family, destination.is_link_local)
        ]

    def _bind_any(self, sources: Iterable[Address]) -> None:
        failure = RdmaOSError(
            f"device {self.owner.device_name} has no address of that kind", errno.ENODEV
        )
        for source in sources:
            try:
                return self.bind(source)
            except PortTaken as taken:
                failure = taken
        raise failure

    def _demanded_gid(self, neighbour: Address) -> Address:
        """The entry that the settings name, in the table of the interface that has `neighbour`."""
        index = self.owner.settings.gid_index
        for at, address in enumerate(_gid_table(neighbour)):
            if at == index and address.family == neighbour.family:
                return address
        raise NotMine(
            f"roce.gid_index {index} cannot be used with {neighbour.host}: {_table(neighbour)}"
        )

    def _mtu_to(self, peer: Address) -> int:
        """The largest that the settings, the interface and the route all allow."""
        local = self.local_address
        assert local is not None
        mtu = min(self.agent.adapter.ports[0].mtu, self.owner.settings.mtu or 4096)
        if local.is_loopback and peer.is_loopback:
            return mtu
        if peer.is_link_local and "%" not in peer.host:
            peer = Address(peer.host + "".join(local.host.partition("%")[1:]))
        return min(mtu, route_to(peer, local).mtu)


def _gid_table(address: Address) -> list[Address]:
    return interface_addresses().get(interface_of(Address(address.host)) or "", [])


def _table(address: Address) -> str:
    entries = (f"{at} ({entry.host})" for at, entry in enumerate(_gid_table(address)))
    return f"the candidates are {', '.join(entries)}"
