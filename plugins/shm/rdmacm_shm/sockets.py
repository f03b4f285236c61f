"""The Unix sockets on which two ends meet.

An IP address and a port stand for an abstract name, which like a TCP port belongs to the network
namespace and goes with its socket. A path is a socket file, which other namespaces can reach.
"""

import errno
import fcntl
import os
import secrets
import socket
import stat
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import Address
from rdmacm_shm.trust import check_listener

_CLIENT_PORTS = range(1024, 32768)  # Below TCP's, so that no two peers of a listener look alike.
_PORT_ATTEMPTS = 64
_WILDCARDS = {socket.AF_INET: ("0.0.0.0", "::"), socket.AF_INET6: ("::",)}


def bind(address: Address, mode: int, undo: ExitStack) -> tuple[socket.socket, Address]:
    """A socket that holds the address, and that address with its port. `undo` gives it up."""
    sock = undo.enter_context(_open())
    if address.opaque:
        _bind_path(sock, address.host, mode, undo)
        return sock, address
    if not address.port:
        # Holding TCP's port keeps another listener, of soft iWARP, from being given this address.
        tcp = undo.enter_context(socket.socket(address.family))
        tcp.bind(address.sockaddr)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        address = address.with_port(tcp.getsockname()[1])
    sock.bind(_name("listener", address.host, address.port))
    return sock, address


def dial(address: Address, trusted_users: Collection[int]) -> socket.socket:
    """Connect to the listener at the address, or to one on a wildcard that covers it."""
    if address.opaque:
        with _entry(address.host) as (_, path):
            return _connect(path, address, trusted_users)
    errors = []
    for host in address.host, *_WILDCARDS[address.family]:
        try:
            return _connect(_name("listener", host, address.port), address, trusted_users)
        except OSError as error:
            errors.append(error.with_traceback(None))
    raise max(errors, key=lambda error: error.errno != errno.ECONNREFUSED)


def take_client_port(sock: socket.socket, host: str) -> int:
    """A port that no other client on that host has for as long as `sock` is open."""
    for _ in range(_PORT_ATTEMPTS):
        with suppress(OSError):
            sock.bind(_name("client", host, port := secrets.choice(_CLIENT_PORTS)))
            return port
    raise RdmaOSError("every port for clients is in use", errno.EADDRNOTAVAIL)


def _open(kind: int = socket.SOCK_STREAM) -> socket.socket:
    try:
        return socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    except OSError as error:
        remedy = "; raise `ulimit -n`" if error.errno == errno.EMFILE else ""
        raise RdmaOSError(f"cannot open a socket: {error.strerror}{remedy}", error.errno) from error


def _name(role: str, host: str, port: int) -> str:
    return f"\0rdmacm/{role}/{host}/{port}"


def _connect(name: str, address: Address, trusted_users: Collection[int]) -> socket.socket:
    sock = _open()
    try:
        sock.connect(name)
        check_listener(sock, address, trusted_users)
    except BaseException:
        sock.close()
        raise
    return sock


@contextmanager
def _entry(path: str) -> Iterator[tuple[str, str]]:
    """Short paths to a file's folder and to itself, since a socket's may have only 107 bytes."""
    folder, name = os.path.split(path)
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}", f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)


def _bind_path(sock: socket.socket, path: str, mode: int, undo: ExitStack) -> None:
    with _entry(path) as (folder, short):
        if os.path.lexists(short):
            _remove_if_stale(folder, short)
        sock.bind(short)
        file = os.open(short, os.O_PATH | os.O_NOFOLLOW)
        try:
            undo.callback(_remove_if_same, path, os.fstat(file))
            os.chmod(f"/proc/self/fd/{file}", mode)
        finally:
            os.close(file)


def _remove_if_stale(folder: str, path: str) -> None:
    """A listener that was killed leaves its file. Of two that find it, only one may remove it."""
    with ExitStack() as stack, suppress(FileNotFoundError):
        stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RdmaOSError("another process has locked its folder", errno.EBUSY) from None
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child may share it.
        # A socket that is still open refuses a datagram socket for its type, and hears nothing.
        probe = stack.enter_context(_open(socket.SOCK_DGRAM))
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _remove_if_same(path: str, ours: os.stat_result) -> None:
    with suppress(OSError):
        if os.path.samestat(os.lstat(path), ours):
            os.unlink(path)
