"""The one message that each side sends on the socket. Its sender's ring travels with it."""

import errno
import os
import socket
import struct
from array import array
from enum import IntEnum
from typing import NamedTuple

from rdmacm_core.soft import BadHandshake
from rdmacm_core.transport import Address, ConnParam

MAX_PRIVATE_DATA = 255

_MAGIC = b"rdmashm1"  # Its digit is the version, of this and of the ring's layout.
_LAYOUT = struct.Struct(f"!8sBBBH{MAX_PRIVATE_DATA + 1}p64p64p")
_ROOM_FOR_A_RING = socket.CMSG_LEN(4)


class Kind(IntEnum):
    REQUEST = 1
    ACCEPT = 2
    REJECT = 3


class Greeting(NamedTuple):
    """As its receiver sees it, who has to close `ring`."""

    kind: Kind
    param: ConnParam
    ring: int | None
    source_port: int
    source_host: str
    destination_host: str

    def close(self) -> None:
        if self.ring is not None:
            os.close(self.ring)


def send(
    sock: socket.socket,
    kind: Kind,
    param: ConnParam,
    ring: int | None = None,
    source: Address | None = None,
    destination: Address | None = None,
) -> None:
    """It is the first thing in the socket, and so goes whole or not at all."""
    hosts = (b"" if not end or end.opaque else end.host.encode() for end in (source, destination))
    depths = param.initiator_depth, param.responder_resources
    port = source.port if source else 0
    data = _LAYOUT.pack(_MAGIC, kind, *depths, port, param.private_data, *hosts)
    rights = [] if ring is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [ring]))]
    sock.sendmsg([data], rights, socket.MSG_NOSIGNAL)


def receive(sock: socket.socket, *kinds: Kind) -> Greeting:
    """Raises `BadHandshake`, `EOFError` or an `OSError`, which may be `BlockingIOError`."""
    data, rights, flags, _ = sock.recvmsg(_LAYOUT.size, _ROOM_FOR_A_RING, socket.MSG_CMSG_CLOEXEC)
    ring = array("i", rights[0][2])[0] if rights and rights[0][2] else None
    try:
        if flags & socket.MSG_CTRUNC and ring is None:
            raise OSError(errno.EMFILE, "there is no descriptor for its ring; raise `ulimit -n`")
        return _decode(data, ring, kinds)
    except BaseException:
        if ring is not None:
            os.close(ring)
        raise


def _decode(data: bytes, ring: int | None, kinds: tuple[Kind, ...]) -> Greeting:
    if not data:
        raise EOFError
    if len(data) != _LAYOUT.size or not data.startswith(_MAGIC):
        raise BadHandshake("the peer does not speak this version of the shm transport")
    _, kind, their_depth, their_resources, port, private_data, *hosts = _LAYOUT.unpack(data)
    if kind not in kinds or (ring is None) != (kind == Kind.REJECT):
        raise BadHandshake("the peer's greeting is malformed")
    param = ConnParam(private_data, their_depth, their_resources)
    return Greeting(Kind(kind), param, ring, port, *(h.decode(errors="replace") for h in hosts))
