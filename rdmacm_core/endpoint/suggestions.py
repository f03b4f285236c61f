"""The paths that a listener suggests in its answer: which they are, and their format.

A list is a peer's word, so nothing in it raises, and no name in it is ever looked up.
"""

import functools
import socket
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from rdmacm_core.address import Address, is_name
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.config.urls import parse_target
from rdmacm_core.endpoint.fabrics import fabrics_for, local_nics
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.nics import Nic

MAX_SUGGESTIONS = 64
_LONGEST_TEXT = 4096
_DICTIONARY = b"\nsoft iwarp://\nkernel iwarp://\nkernel roce://\nkernel ib://gid:[fe80::"
_FAMILIES = socket.AF_INET, socket.AF_UNSPEC, socket.AF_INET6


class Suggestion(NamedTuple):
    backend: str
    address: Address
    """Its `transport` is set."""


def encode_suggestions(suggestions: Sequence[Suggestion], room: int) -> bytes:
    """As many as fit, from the first on."""
    lines = [f"{backend} {address}" for backend, address in suggestions[:MAX_SUGGESTIONS]]
    return _deflated(tuple(lines), room)


@functools.lru_cache(maxsize=64)
def _deflated(lines: tuple[str, ...], room: int) -> bytes:
    for count in range(len(lines), 0, -1):
        deflater = zlib.compressobj(9, wbits=-zlib.MAX_WBITS, zdict=_DICTIONARY)
        data = deflater.compress("\n".join(lines[:count]).encode()) + deflater.flush()
        if len(data) <= room:
            return data
    return b""


def decode_suggestions(data: bytes, transports: Collection[str]) -> list[Suggestion]:
    """Those that are well formed, and on one of these transports."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS, zdict=_DICTIONARY)
    try:
        text = inflater.decompress(data, _LONGEST_TEXT).decode()
    except (zlib.error, UnicodeError):
        return []
    found = []
    for line in text.split("\n")[:MAX_SUGGESTIONS] if inflater.eof else ():
        backend, _, url = line.partition(" ")
        if backend in ("kernel", "soft") and url.partition("://")[0] in transports:
            with suppress(ConfigError):
                address, query = parse_target(url)
                if address.transport and not query and _is_one_host(address):
                    found.append(Suggestion(backend, address))
    return found


def _is_one_host(address: Address) -> bool:
    if address.opaque:
        return True
    if is_name(address) or address.is_wildcard or address.is_link_local or not address.port:
        return False
    return address.packed[0] < (224 if address.family == socket.AF_INET else 0xFF)  # Multicast.


def suggest(
    config: EndpointConfig, roots: Iterable[CmId], request: CmId, for_rails: bool
) -> list[Suggestion]:
    """Where else a client may come: anywhere for rails, and else only by a better adapter."""
    roots = list(roots)
    if for_rails:
        nics = local_nics(config)
    elif _has_other_adapter(roots, request):
        nics = _better_than(config, request, local_nics(config, "kernel"))
    else:
        return []
    found = [Suggestion(nic.backend, at) for nic in nics for at in listening_on(nic, roots)]
    if for_rails:  # An address on loopback, or on a soft subnet, is no NIC's.
        found += [
            Suggestion("soft", root.local_address.on(root.transport))
            for root in roots
            if root.backend == "soft" and root.local_address
        ]
    # `allow` has only IP networks, so it lets nobody in by a GID.
    usable = {
        (each, each.address.transport): each
        for each in found
        if config.allow is None or not each.address.opaque
    }
    # The last are left out where room is short. Each family keeps the order of its ranks.
    return sorted(
        usable.values(), key=lambda it: (it.backend != "kernel", _FAMILIES.index(it.address.family))
    )


def listening_on(nic: Nic, roots: Iterable[CmId]) -> Iterator[Address]:
    """The NIC's address, with each port on which it is served."""
    for root in roots:
        bound = root.local_address
        if not bound or not any(
            (it.transport, it.backend) == (nic.address.transport, nic.backend)
            for it in root.attachments
        ):
            continue
        too_wide = bound.family == socket.AF_INET and nic.address.family == socket.AF_INET6
        if bound.host == nic.address.host or (bound.is_wildcard and not too_wide):
            yield nic.address.with_port(bound.port)


def _has_other_adapter(roots: Sequence[CmId], request: CmId) -> bool:
    return any(
        attachment.backend == "kernel" and attachment.device is not request.device
        for root in roots
        for attachment in root.attachments
    )


def _better_than(config: EndpointConfig, request: CmId, adapters: list[Nic]) -> list[Nic]:
    if request.backend != "kernel":
        return adapters
    return [nic for nic in adapters if outranks(config, nic, request, adapters)]


def outranks(config: EndpointConfig, nic: Nic, used: CmId, adapters: Sequence[Nic]) -> bool:
    """Whether an adapter is better than the path in use. Against another, it has to be faster."""
    order = [(fabric.plugin.name, fabric.spec.name) for fabric in fabrics_for(config)]
    ours, theirs = (nic.address.transport, nic.backend), (used.transport, used.backend)
    if next(fabric for fabric in order if fabric in (ours, theirs)) != ours:
        return False
    rates = [it.rate or 0 for it in adapters if used.device and it.device == used.device.name]
    return used.backend != "kernel" or 0 < max(rates, default=0) < (nic.rate or 0)
