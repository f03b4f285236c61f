"""Connects every rank of a group to every other, through torch's store.

Each rank listens on a free port until the group is whole, and publishes its addresses with a
secret. It takes only clients that know the secret, and so can read the store.
"""

import json
import os
import secrets
import socket
import struct
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import ifaddr
import torch.distributed as dist

import rdmacm_core as rdma
from rdmacm_core.integrations.torch.peers import SEGMENT, GroupError

_GREETING = struct.Struct("<16sIB")
"""The listener's secret, the client's rank, and which of the meshes this connection is for."""

Mesh = dict[int, rdma.Connection]


def connect_ranks(
    store: Any, rank: int, names: list[str], timeout: float, count: int
) -> list[Mesh]:
    """Return `count` connections to each other rank, as that many tables by rank."""
    meshes: list[Mesh] = [{} for _ in range(count)]
    config = rdma.EndpointConfig.from_env().replace(framing="message", max_message_size=SEGMENT)
    deadline = time.monotonic() + timeout
    secret = secrets.token_bytes(16)
    keys = [f"rdmacm/{each}" for each in range(len(names))]
    with ExitStack() as on_failure, ExitStack() as stack:
        on_failure.callback(_abort_all, meshes)
        listener = stack.enter_context(rdma.listen(config.replace(address=_where(config, store))))
        urls = [str(address) for address in listener.addresses]
        store.set(keys[rank], json.dumps({"urls": urls, "secret": secret.hex()}))
        # A group that is made later under the same name must not find it.
        stack.callback(_unpublish, store, keys[rank])
        cards = _read_cards(store, keys, names, timeout)
        _accept_lower_ranks(listener, secret, meshes, names[:rank], deadline)
        for peer in range(rank + 1, len(names)):
            target = config.replace(address=cards[peer]["urls"])
            for index, mesh in enumerate(meshes):
                greeting = _GREETING.pack(bytes.fromhex(cards[peer]["secret"]), rank, index)
                try:
                    mesh[peer] = rdma.connect(
                        target, private_data=greeting, timeout=_left(deadline)
                    )
                except rdma.RdmaOSError as error:
                    raise GroupError(f"cannot connect to {names[peer]}: {error}") from error
        on_failure.pop_all()
    return meshes


def _read_cards(store: Any, keys: list[str], names: list[str], timeout: float) -> list[Any]:
    try:
        store.wait(keys, timedelta(seconds=timeout))
    except RuntimeError as error:
        absent = [name for name, key in zip(names, keys, strict=True) if not store.check([key])]
        raise GroupError(f"{', '.join(absent)} did not join in {timeout:g} s") from error
    return [json.loads(store.get(key)) for key in keys]


def _accept_lower_ranks(
    listener: rdma.Listener, secret: bytes, meshes: list[Mesh], names: list[str], deadline: float
) -> None:
    awaited = {
        _GREETING.pack(secret, peer, index): (mesh, peer)
        for peer in range(len(names))
        for index, mesh in enumerate(meshes)
    }
    while awaited:
        try:
            request = listener.get_request(_left(deadline))
            if request.private_data in awaited:
                mesh, peer = awaited[request.private_data]
                mesh[peer] = request.accept(timeout=_left(deadline))
                del awaited[request.private_data]
            else:
                request.reject(b"not a rank of this group")
        except rdma.RdmaOSError as error:
            absent = dict.fromkeys(names[peer] for _, peer in awaited.values())
            raise GroupError(f"{', '.join(absent)} did not connect: {error}") from error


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


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)


def _unpublish(store: Any, key: str) -> None:
    with suppress(RuntimeError):  # The store may have died with its rank.
        store.delete_key(key)


def _abort_all(meshes: list[Mesh]) -> None:
    for mesh in meshes:
        for connection in mesh.values():
            connection.abort()
