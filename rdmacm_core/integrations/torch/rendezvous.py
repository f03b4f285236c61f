"""Connects every rank of a group to every other, through torch's store.

Each rank listens on a free port, and publishes a card that says how to reach it. It takes the
lower ranks' calls, and then calls the higher ranks.

A store outlives a job that torchrun restarts, so a card may be a dead process's. A caller that gets
nowhere blanks the card, and a rank that is alive writes its own again.
"""

import json
import os
import secrets
import socket
import struct
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import ifaddr
import torch.distributed as dist

import rdmacm_core as rdma
from rdmacm_core.integrations.torch.peers import SEGMENT, GroupError

_GREETING = struct.Struct("<QIB")
"""Which listener is meant, since ports are used again; the caller's rank; and which mesh."""
_LOOK_INTERVAL = 0.2
"""The longest time between two looks at a card."""
_PROBES_PER_SECOND = 16
"""How many of a group's ranks one of them probes in a second, when all is quiet."""

Mesh = dict[int, rdma.Connection]


def group_config(size: int) -> rdma.EndpointConfig:
    """The settings from the variables, as a group of `size` ranks needs them."""
    config = rdma.EndpointConfig.from_env()
    if "keepalive" not in config.model_fields_set:
        # Soft RoCE finds a dead process only by sending to it. A paused one gets as long as ever.
        keepalive = min(max(size / _PROBES_PER_SECOND, 1), config.keepalive)
        patience = config.keepalive + config.keepalive_timeout - keepalive
        config = config.replace(keepalive=keepalive, keepalive_timeout=patience)
    return config.replace(framing="message", max_message_size=SEGMENT)


def connect_ranks(
    config: rdma.EndpointConfig, store: Any, rank: int, names: list[str], timeout: float, count: int
) -> list[Mesh]:
    """Return `count` connections to each other rank, as that many tables by rank."""
    meeting = _Meeting(config, store, rank, names, timeout, count)
    if len(names) == 1:
        return meeting.meshes
    with ExitStack() as on_failure:
        on_failure.callback(_abort_all, meeting.meshes)
        meeting.take_lower_ranks()
        for peer in range(rank + 1, len(names)):
            meeting.call(peer)
        on_failure.pop_all()
    with suppress(RuntimeError):  # The store may have died with its rank.
        store.delete_key(_key(rank))
    return meeting.meshes


class _Meeting:
    def __init__(
        self,
        config: rdma.EndpointConfig,
        store: Any,
        rank: int,
        names: list[str],
        timeout: float,
        count: int,
    ) -> None:
        self.meshes: list[Mesh] = [{} for _ in range(count)]
        self._config = config
        self._has_secret = bool(config.load_secrets())
        """The user's secret comes first, since whoever reaches the store can read that."""
        self._store = store
        self._rank = rank
        self._names = names
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def take_lower_ranks(self) -> None:
        number, secret = secrets.randbits(64), None if self._has_secret else secrets.token_hex(32)
        config = self._with(secret, _where(self._config, self._store))
        awaited = {
            _GREETING.pack(number, peer, index): (mesh, peer)
            for peer in range(self._rank)
            for index, mesh in enumerate(self.meshes)
        }
        with rdma.listen(config) as listener:
            # A URL that names its transport keeps the caller from finding a better one.
            named = any(address.transport for address in config.addresses)
            addresses = (each if named else each.on(None) for each in listener.addresses)
            urls = list(dict.fromkeys(map(str, addresses)))
            card = json.dumps({"urls": urls, "number": number, "secret": secret}).encode()
            self._store.set(_key(self._rank), card)
            while awaited:
                if not self._left():
                    raise self._absent(sorted({peer for _, peer in awaited.values()}))
                if self._card_of(self._rank) != card:
                    self._store.set(_key(self._rank), card)
                with suppress(rdma.Timeout, ConnectionError):  # Its caller will try again, or tell.
                    request = listener.get_request(min(self._left(), _LOOK_INTERVAL))
                    if request.private_data in awaited:
                        mesh, peer = awaited[request.private_data]
                        mesh[peer] = request.accept()
                        del awaited[request.private_data]
                    else:
                        request.reject(b"not a rank of this group")

    def call(self, peer: int) -> None:
        failed_card = None
        while True:
            card = self._await_card(peer)
            try:
                return self._connect(peer, json.loads(card))
            except rdma.RdmaOSError as error:
                # A rank that has written the same card again is alive, and at most slow.
                slow = isinstance(error, rdma.Timeout)
                if (card == failed_card and not slow) or not self._left():
                    raise GroupError(f"cannot connect to {self._names[peer]}: {error}") from error
            failed_card = card
            self._store.set(_key(peer), b"")

    def _connect(self, peer: int, card: dict[str, Any]) -> None:
        config = self._with(None if self._has_secret else card["secret"], card["urls"])
        for index, mesh in enumerate(self.meshes):
            if peer not in mesh:
                greeting = _GREETING.pack(card["number"], self._rank, index)
                timeout = min(max(self._left(), _LOOK_INTERVAL), config.connect_timeout)
                mesh[peer] = rdma.connect(config, private_data=greeting, timeout=timeout)

    def _with(self, secret: str | None, addresses: list[Any]) -> rdma.EndpointConfig:
        config = self._config.replace(address=addresses)
        return config.replace(secret=secret) if secret else config

    def _await_card(self, peer: int) -> bytes:
        pause = 0.001
        while not (card := self._card_of(peer)):
            if not self._left():
                raise self._absent([peer])
            time.sleep(pause)
            pause = min(2 * pause, _LOOK_INTERVAL)
        return card

    def _card_of(self, rank: int) -> bytes:
        return bytes(self._store.get(_key(rank))) if self._store.check([_key(rank)]) else b""

    def _absent(self, awaited: list[int]) -> GroupError:
        """Those that are awaited may themselves be waiting for one that never came."""
        unseen = [peer for peer in range(len(self._names)) if not self._card_of(peer)]
        names = ", ".join(self._names[peer] for peer in unseen or awaited)
        return GroupError(f"{names} did not join in {self._timeout:g} s")

    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


def _key(rank: int) -> str:
    return f"rdmacm/{rank}"


def _where(config: rdma.EndpointConfig, store: Any) -> list[rdma.Address]:
    """The addresses to listen on. Ranks share their variables, so a port in them is ignored."""
    return [
        replace(address, port=0, host=_own_host(store) if address.is_wildcard else address.host)
        for address in config.addresses or [rdma.Address("0.0.0.0")]
    ]


def _own_host(store: Any) -> str:
    """The address of `RDMACM_INTERFACE`, or the one that leads to the store, or the host name's."""
    if interface := os.environ.get("RDMACM_INTERFACE", "").strip():
        return _address_of(interface)
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = store.host if isinstance(store, dist.TCPStore) else socket.gethostname()
    try:
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, destination = min(found, key=lambda entry: entry[0])  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(destination)  # This only looks up the route.
            return rdma.Address.from_sockaddr(probe.getsockname()).host
    except OSError as error:
        raise rdma.ConfigError(
            f"found no route to {host!r} ({error}); set RDMACM_INTERFACE or RDMACM_ADDRESS"
        ) from error


def _address_of(interface: str) -> str:
    usable = {
        adapter.name: hosts
        for adapter in ifaddr.get_adapters()
        if (hosts := [ip.ip if isinstance(ip.ip, str) else ip.ip[0] for ip in adapter.ips])
    }
    hosts = [host for host in usable.get(interface, ()) if not rdma.Address(host).is_link_local]
    if not hosts:
        raise rdma.ConfigError(
            f"RDMACM_INTERFACE: {interface!r} is not an interface with a routable address; "
            f"this host has {', '.join(usable)}"
        )
    return min(hosts, key=lambda host: rdma.Address(host).family)


def _abort_all(meshes: list[Mesh]) -> None:
    for mesh in meshes:
        for connection in mesh.values():
            connection.abort()
