"""librdmacm's short cuts from a name to an id: `getaddrinfo` and `create_ep`."""

import errno
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from rdmacm_core.address import NAME_TIMEOUT, Address, is_name, look_up
from rdmacm_core.cm.id import CmId
from rdmacm_core.errors import InvalidArgument, Unreachable
from rdmacm_core.events import PortSpace
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.waiting import run_interruptibly
from rdmacm_core.verbs import ProtectionDomain


class AddrInfo(NamedTuple):
    """A passive entry has only a source, and an active one only a destination."""

    source: Address | None
    """The address to bind."""
    destination: Address | None
    """The address to connect to."""
    port_space: PortSpace = PortSpace.TCP
    """The port space of an id that is made from this entry."""


def getaddrinfo(
    host: str | None,
    port: int | str | None = 0,
    *,
    passive: bool = False,
    family: int = socket.AF_UNSPEC,
    port_space: PortSpace = PortSpace.TCP,
    timeout: float | None = NAME_TIMEOUT,
) -> list[AddrInfo]:
    """Look up a host and a port or service. No host means the wildcard, or if active, loopback."""
    if not host:
        ipv6 = family == socket.AF_INET6
        host = ("::" if ipv6 else "0.0.0.0") if passive else ("::1" if ipv6 else "127.0.0.1")
    address = Address.checked(host, _port_number(port))
    if is_name(address):
        found = run_interruptibly(lambda: look_up(address, family), timeout, f"looking up {host!r}")
    elif family in (socket.AF_UNSPEC, address.family):
        found = [address]
    else:
        raise Unreachable(f"{host} is not of the family that was asked for", errno.EAFNOSUPPORT)
    return [
        AddrInfo(a, None, port_space) if passive else AddrInfo(None, a, port_space) for a in found
    ]


def create_ep(
    info: AddrInfo,
    pd: ProtectionDomain | None = None,
    qp: Mapping[str, Any] | None = None,
    **choice: Any,
) -> CmId:
    """An id that waits in each call: bound if `info` is passive, else resolved and routed.

    `qp` holds keywords for `create_qp`, and may be empty; without it there is no QP. A passive id
    applies it to each child of `get_request`. Further keywords go to `CmId`.
    """
    if info.source is None and info.destination is None:
        raise InvalidArgument("the AddrInfo has neither a source nor a destination")
    if info.destination is None and qp is not None:
        cm_id: CmId = _ListenerWithQps(pd, qp, port_space=info.port_space, **choice)
    else:
        cm_id = CmId(port_space=info.port_space, **choice)
    try:
        if info.destination is not None:
            cm_id.resolve_addr(info.destination, source=info.source)
            cm_id.resolve_route()
            if qp is not None:
                cm_id.create_qp(pd, **qp)
        elif info.source is not None:
            cm_id.bind_addr(info.source)
    except BaseException:
        cm_id.close()
        raise
    return cm_id


class _ListenerWithQps(CmId):
    """Gives each child a QP before it hands the child out."""

    def __init__(self, pd: ProtectionDomain | None, qp: Mapping[str, Any], **choice: Any) -> None:
        super().__init__(**choice)
        self._childrens_pd, self._childrens_qp = pd, qp

    @signals.deferring
    def get_request(self, timeout: float | None = None) -> CmId:
        child = super().get_request(timeout)
        try:
            child.create_qp(self._childrens_pd, **self._childrens_qp)
        except BaseException:
            child.close()
            raise
        return child


def _port_number(port: int | str | None) -> int:
    if not isinstance(port, str):
        return port or 0
    try:
        return int(port) if port.isdecimal() else socket.getservbyname(port)
    except OSError:
        raise InvalidArgument(f"{port!r} is neither a port number nor a known service") from None
