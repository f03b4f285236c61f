"""One adapter of this process, and its place on a subnet. Use it with `service.lock` held."""

import errno
import hashlib
import logging
import os
import select
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rdmacm_core import ConfigError, InvalidArgument, RdmaOSError
from rdmacm_core.transport import service
from rdmacm_ib.cma import CmAgent
from rdmacm_ib.engine import CAPABILITIES, Adapter, LocalLink, Port
from rdmacm_ib.path import ConnectionPaths
from rdmacm_ib.soft.administrator import pkeys_text
from rdmacm_ib.soft.directory import (
    Claim,
    Directory,
    Member,
    check_private,
    lid_block,
    root_folder,
)
from rdmacm_ib.subnet import FULL_MEMBER, Subnet

log = logging.getLogger("rdmacm.ib")

SOFT_IB = replace(CAPABILITIES, alternate_paths=True)
_DEFAULT_PKEY = 0xFFFF
_MAX_PKEYS = 128
_LAST_WORDS = 0.05  # Seconds for which a DREQ may still be on its way after its sender has gone.

_nodes: dict[tuple[str, str | Subnet, str | None], "Node"] = {}
os.register_at_fork(after_in_child=_nodes.clear)


def node_for(subnet: str | Subnet, name: str | None) -> "Node":
    """The same node for the same settings. Making one opens nothing."""
    key = root_folder(), subnet, name
    if key not in _nodes:
        model = Subnet(name=subnet) if isinstance(subnet, str) else subnet
        _nodes[key] = _nodes.get((key[0], model, name)) or Node(key[0], model, name)
        _nodes[key[0], model, name] = _nodes[key]
    return _nodes[key]


def all_nodes() -> list["Node"]:
    return list(dict.fromkeys(_nodes.values()))


def set_port_active(subnet: str | Subnet, name: str | None, port: int, active: bool) -> None:
    model = Subnet(name=subnet) if isinstance(subnet, str) else subnet
    directory = Directory(root_folder(), model.name)
    ours = [n for n in all_nodes() if n.directory.folder == directory.folder and n.name == name]
    if name is None:
        ours = ours or [node_for(subnet, None)]
    elif not any(node.adapter.is_open for node in ours):
        with directory.locked():
            if member := directory.member(_named_guid(name)):
                directory.update(_with_port(member, port, active))
                directory.ring_all()
                return
        if not ours:
            why = f"no adapter named {name!r} is running on subnet {model.name!r}"
            raise RdmaOSError(why, errno.ENODEV)
    for node in ours:
        node.set_port_active(port, active)


class Follower(Protocol):
    """An established id, which hears from its node."""

    def review_paths(self) -> None: ...
    def peer_gone(self) -> None: ...
    def connection_paths(self) -> ConnectionPaths | None: ...


class Node(LocalLink):
    """It is on the subnet for as long as its adapter's link is open."""

    def __init__(self, root: str, subnet: Subnet, name: str | None) -> None:
        self.directory = Directory(root, subnet.name)
        super().__init__(Path(self.directory.folder))
        self.subnet, self.name = subnet, name
        spec = subnet.adapter(name)
        self.addresses = spec.addresses
        guid = _named_guid(name) if name else _guid(os.urandom(6))
        prefix = int.from_bytes(socket.inet_pton(socket.AF_INET6, subnet.prefix)[:8])
        keys = [key for each in subnet.partitions if (key := each.key_of(name))]
        if subnet.partitions and not keys:
            who = f"adapter {name!r}" if name else "an adapter with no name (see ib.adapter)"
            raise ConfigError(f"{who} is in no partition of subnet {subnet.name!r}")
        lid, pkeys = lid_block(guid >> 8), keys or [_DEFAULT_PKEY]
        self.member = Member(
            guid, name, os.getpid(), prefix, lid, spec.ports, spec.mtu, spec.rate, pkeys, []
        )
        self.adapter = Adapter(
            f"softib-{name}" if name else "softib0", self, self._ports(), SOFT_IB
        )
        self.agent = CmAgent(self.adapter, guid)
        self.changes = 0
        """How often the subnet's ports have changed."""
        self._is_joined = False
        self._bell: int | None = None
        self._peers: dict[int, tuple[int | None, set[Follower]]] = {}

    def open(self, ports: Sequence[Port]) -> Any:
        with self.directory.locked():
            self.member, self._bell = self.directory.join(self.member)
            try:
                service.add_reader(self._bell, self._on_bell)
                self._set_ports()
                for address in self.addresses:
                    self._own(address)
                link = super().open(self.adapter.ports)
            except BaseException:
                self._drop_bell()
                self.directory.tidy()
                raise
        self._is_joined = True
        return link

    def closed(self) -> None:
        super().closed()
        # After a failure inside `open`, that still holds the lock, and tidies up itself.
        if self._is_joined:
            self._is_joined = False
            self._drop_bell()
            self.directory.when_free(self.directory.tidy)

    def check_readable(self) -> None:
        """Call before trusting the directory without having joined."""
        if not self.adapter.is_open:
            check_private(self.directory.root)

    def look_up(self, guid: int) -> Member | None:
        return self.member if guid == self.member.guid else self.directory.member(guid)

    def pkeys_for(self, wanted: int | None) -> list[int]:
        """The P_Keys that an endpoint with this `ib.pkey` may use."""
        held = self.member.pkeys
        if self.subnet.partitions:
            usable = [key for key in held if not wanted or not (key ^ wanted) & ~FULL_MEMBER]
            if not usable:
                raise ConfigError(
                    f"ib.pkey is {wanted:#06x}, and {self.member.title} is not in that partition; "
                    f"its P_Keys are {pkeys_text(held)}"
                )
            return usable
        wanted = wanted or _DEFAULT_PKEY
        if wanted not in held:
            if len(held) == _MAX_PKEYS:
                raise ConfigError(f"ib.pkey: a port holds at most {_MAX_PKEYS} P_Keys")
            self._change(pkeys=[*held, wanted])
            self._set_ports()
        return [wanted]

    def set_port_active(self, port: int, active: bool) -> None:
        self._on_bell()  # Another process may have changed one just now.
        self._change(down=_with_port(self.member, port, active).down)
        self._apply_port_states()

    def follow(self, guid: int, cm_id: Follower) -> None:
        """Tell an established id when ports change, and when its peer's process ends."""
        if guid not in self._peers:
            bell = None
            if guid != self.member.guid:
                with suppress(RdmaOSError):  # With no descriptor to spare, do without.
                    if (bell := self.directory.open_bell(guid)) is None:
                        service.call_later(_LAST_WORDS, cm_id.peer_gone)
                        return
                    service.add_reader(bell, partial(self._check_peer, guid))
            self._peers[guid] = bell, set()
        self._peers[guid][1].add(cm_id)

    def unfollow(self, guid: int, cm_id: Follower) -> None:
        if guid in self._peers:
            self._peers[guid][1].discard(cm_id)
            if not self._peers[guid][1]:
                self._forget(guid)

    def connection_paths(self) -> Iterator[ConnectionPaths]:
        return (paths for cm_id in self._followers() if (paths := cm_id.connection_paths()))

    def _followers(self) -> list[Follower]:
        return [cm_id for _, ids in self._peers.values() for cm_id in ids]

    def _check_peer(self, guid: int) -> None:
        bell, ids = self._peers[guid]
        if bell is not None and _has_no_reader(bell):
            self._forget(guid)
            for cm_id in ids:
                service.call_later(_LAST_WORDS, cm_id.peer_gone)

    def _forget(self, guid: int) -> None:
        bell, _ = self._peers.pop(guid)
        if bell is not None:
            service.remove_reader(bell)
            os.close(bell)

    def _on_bell(self) -> None:
        if self._bell is None:
            return
        with suppress(BlockingIOError):
            os.read(self._bell, 4096)
            if listed := self.directory.member(self.member.guid):
                self.member = self.member._replace(down=listed.down)
            self._apply_port_states()

    def _apply_port_states(self) -> None:
        self.changes += 1
        for port in range(1, self.member.ports + 1):
            if self.adapter.port_active(port) != (active := port not in self.member.down):
                log.info("port %d of %s is %s", port, self.member.title, "up" if active else "down")
                self.adapter.set_port_active(port, active)
        for cm_id in self._followers():
            cm_id.review_paths()

    def _change(self, **fields: Any) -> None:
        if self._bell is None:
            self.member = self.member._replace(**fields)
            return
        with self.directory.locked():
            listed = self.directory.member(self.member.guid) or self.member
            self.member = listed._replace(**fields)
            self.directory.update(self.member)
            if "down" in fields:
                self.directory.ring_all()

    def _own(self, address: str) -> None:
        if self.directory.claims(key := address_key(address)):
            raise RdmaOSError(f"another adapter on the subnet has {address}", errno.EADDRINUSE)
        self.directory.set_claims(key, [Claim(self.member.guid, address, [])])

    def _ports(self) -> list[Port]:
        member = self.member
        return [
            Port(gid=member.gid(n + 1), lid=member.lid + n, pkeys=member.pkeys, mtu=member.mtu)
            for n in range(member.ports)
        ]

    def _set_ports(self) -> None:
        for number, port in enumerate(self._ports(), 1):
            self.adapter.set_port(number, port)

    def _drop_bell(self) -> None:
        if self._bell is not None:
            service.remove_reader(self._bell)
            os.close(self._bell)
            self._bell = None


def address_key(host: str) -> str:
    return f"ip-{host}"


def _guid(six_bytes: bytes) -> int:
    """Locally administered, with the last byte left for the number of a port."""
    return int.from_bytes(b"\x02" + six_bytes + b"\0")


def _named_guid(name: str) -> int:
    return _guid(hashlib.blake2b(name.encode(), digest_size=6).digest())


def _with_port(member: Member, port: int, active: bool) -> Member:
    if not isinstance(port, int) or not 1 <= port <= member.ports:
        raise InvalidArgument(f"{member.title} has ports 1 to {member.ports}, and no port {port!r}")
    return member._replace(down=sorted({*member.down, port} - ({port} if active else set())))


def _has_no_reader(bell: int) -> bool:
    poller = select.poll()
    poller.register(bell, 0)
    return bool(poller.poll(0))
