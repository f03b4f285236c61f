"""The TCP side: opening sockets, and closing without losing data."""

import errno
import socket

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import Timer, service

DRAIN_TIME = 5.0
"""Seconds that a closed connection waits, in the background, for the peer's end of stream."""
_TCP_NOTSENT_LOWAT = 25  # From linux/tcp.h, since conda-forge's Python lacks the name.
_MOST_UNSENT = 1 << 20  # More only goes cold in the cache, and holds up the frames behind it.


def open_socket(family: int) -> socket.socket:
    try:
        sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    except OSError as error:
        remedy = "; raise `ulimit -n`" if error.errno == errno.EMFILE else ""
        raise RdmaOSError(f"cannot open a socket: {error.strerror}{remedy}", error.errno) from error
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MOST_UNSENT)
    return sock


def set_tos(sock: socket.socket, tos: int) -> None:
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos)
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, tos)


def close_gently(sock: socket.socket) -> None:
    """Close a socket whose sending half is shut down.

    Closing while the peer still sends draws a reset, which discards what we sent but it has not
    yet acknowledged. So we first read to the end of its stream.
    """
    if _drain(sock):
        return sock.close()
    timer: Timer | None = None

    def finish() -> None:
        if timer:
            timer.cancel()
        service.remove_reader(sock.fileno())
        sock.close()

    def on_readable() -> None:
        nonlocal timer
        if _drain(sock):
            finish()
        elif timer is None:
            timer = service.call_later(DRAIN_TIME, finish)

    try:
        service.add_reader(sock.fileno(), on_readable, lazy=True)
    except OSError:
        sock.close()


def _drain(sock: socket.socket) -> bool:
    """Discard what has come, within reason. True at the end of the stream."""
    try:
        return not (sock.recv(1 << 16) and sock.recv(1 << 16))
    except OSError as error:
        return not isinstance(error, BlockingIOError)
