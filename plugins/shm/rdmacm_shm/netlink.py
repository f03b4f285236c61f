"""Two questions about this network namespace that only netlink answers. Neither waits."""

import socket
import struct

from rdmacm_core.transport import Address

_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_NLM_F_REQUEST = 1

_RTM_NEWROUTE, _RTM_GETROUTE = 24, 26
_ROUTE = struct.Struct("=BB5xB4x")  # rtmsg: family, length of the destination, type
_RTA_DST, _RTA_OIF = 1, 4
_RTN_LOCAL = 2

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_SOCKET_QUERY = struct.Struct("=BB6x2s2x16s16xIq")  # inet_diag_req_v2
_SOCKET = struct.Struct("=xB62xI")  # inet_diag_msg: state, user
_ANY_COOKIE = -1
_TCP_LISTEN = 10


def is_local(address: Address) -> bool:
    """Whether a packet to it would stay here. That it can be bound does not show this."""
    if address.is_loopback:
        return True
    if not address.packed or address.is_wildcard:
        return False
    query = _ROUTE.pack(address.family, 8 * len(address.packed), 0)
    query += _attribute(_RTA_DST, address.packed)
    if zone := _zone(address):
        query += _attribute(_RTA_OIF, struct.pack("=I", zone))
    route = _ask(socket.NETLINK_ROUTE, _RTM_GETROUTE, query, _RTM_NEWROUTE)
    return route is not None and _ROUTE.unpack_from(route)[2] == _RTN_LOCAL


def tcp_listeners_user(address: Address) -> int | None:
    """Whose listener a TCP connection to this local address would reach, if anybody's."""
    port = address.port.to_bytes(2)
    fields = address.family, socket.IPPROTO_TCP, port, address.packed, _zone(address), _ANY_COOKIE
    query = _SOCKET_QUERY.pack(*fields)
    if not (found := _ask(_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, query, _SOCK_DIAG_BY_FAMILY)):
        return None
    state, user = _SOCKET.unpack_from(found)
    return user if state == _TCP_LISTEN else None


def _zone(address: Address) -> int:
    return address.sockaddr[3] if address.family == socket.AF_INET6 else 0


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value


def _ask(protocol: int, kind: int, query: bytes, answer_kind: int) -> bytes | None:
    """The kernel's answer, or None for its error and in a sandbox that has no netlink."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, protocol) as sock:
            sock.send(_HEADER.pack(_HEADER.size + len(query), kind, _NLM_F_REQUEST, 0, 0) + query)
            answer = sock.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    return answer[_HEADER.size :] if _HEADER.unpack_from(answer)[1] == answer_kind else None
