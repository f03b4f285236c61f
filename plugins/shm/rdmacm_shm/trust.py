"""Whose listener a client will speak to.

Any user can take an abstract name, or a name in a shared folder. So before it sends a byte, a
client asks the kernel who is listening. It accepts only those who could have had its data anyway:
itself, root, and the user that a TCP connection to the same address would reach. Others have to be
named in `trusted_users`.
"""

import errno
import os
import socket
import struct
from collections.abc import Collection
from pathlib import Path

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import Address
from rdmacm_shm import netlink

_CREDENTIALS = struct.Struct("=iII")
_EVERY_USER = ["0", "0", "4294967295"]


def check_listener(sock: socket.socket, address: Address, trusted_users: Collection[int]) -> None:
    """Raise unless the listener that `sock` has reached may stand for `address`."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user = _CREDENTIALS.unpack(credentials)[1]
    if user == 0 or user in trusted_users:
        return
    known = user == os.geteuid() or (
        not address.opaque and user == netlink.tcp_listeners_user(address)
    )
    if not known or _may_be_anybody(user):
        raise RdmaOSError(
            f"the listener belongs to user {user}; if that is right, add it to shm.trusted_users",
            errno.EACCES,
        )


def _may_be_anybody(user: int) -> bool:
    """A user namespace shows all the users that it lacks under one id."""
    if user != int(Path("/proc/sys/kernel/overflowuid").read_text()):
        return False
    users = Path("/proc/self/uid_map")
    return users.exists() and users.read_text().split() != _EVERY_USER
