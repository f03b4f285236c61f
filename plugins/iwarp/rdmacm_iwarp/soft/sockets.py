"""The TCP side: opening sockets, reading one MPA frame, and closing without losing data."""

import errno
import socket
from collections.abc import Callable

from rdmacm_core import RdmaOSError
from rdmacm_core.transport import Timer, service
from rdmacm_iwarp.soft import mpa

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


class FrameReader:
    """Reads exactly one MPA frame, so that any FPDU behind it stays for the engine.

    `done` gets the frame's bytes, or the exception: EOFError, OSError or MpaError.
    """

    def __init__(
        self, sock: socket.socket, is_reply: bool, done: Callable[[bytes | Exception], None]
    ) -> None:
        self._sock = sock
        self._is_reply = is_reply
        self._done = done
        self._data = b""
        self._wanted = mpa.HEADER_SIZE
        self._watching = False

    def read(self) -> None:
        outcome: bytes | Exception
        try:
            while self._wanted:
                if not (chunk := self._sock.recv(self._wanted)):
                    raise EOFError
                self._data += chunk
                self._wanted -= len(chunk)
                if len(self._data) <= mpa.HEADER_SIZE:
                    self._wanted = mpa.missing(self._data, self._is_reply)
            outcome = self._data
        except BlockingIOError:
            return self.watch()
        except (EOFError, OSError, mpa.MpaError) as error:
            outcome = error.with_traceback(None)
        self.cancel()
        self._done(outcome)

    def watch(self) -> None:
        if not self._watching:
            service.add_reader(self._sock.fileno(), self.read)
            self._watching = True

    def cancel(self) -> None:
        if self._watching:
            self._watching = False
            service.remove_reader(self._sock.fileno())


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
