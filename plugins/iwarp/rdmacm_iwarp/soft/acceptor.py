"""A listening socket, and the peers that have connected to it but not yet sent their request."""

import errno
import logging
import socket
from collections.abc import Callable
from typing import Any

from rdmacm_core.transport import Address, ThrottledLog, Timer, service
from rdmacm_iwarp.soft import mpa
from rdmacm_iwarp.soft.sockets import FrameReader

log = logging.getLogger("rdmacm.iwarp")

MAX_SILENT_PEERS = 1024
"""Past this the oldest is dropped, so that peers which send nothing cannot shut others out."""
_PAUSE = 0.1
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

OnRequest = Callable[[socket.socket, Address, bytes], None]


class Acceptor:
    def __init__(self, sock: socket.socket, mpa_timeout: float, on_request: OnRequest) -> None:
        self._sock, self._family = sock, sock.family
        self._mpa_timeout = mpa_timeout
        self._on_request = on_request
        self._silent: dict[socket.socket, tuple[FrameReader, Timer]] = {}
        self._pause: Timer | None = None
        self._address = Address.from_sockaddr(sock.getsockname())
        self._log = ThrottledLog(log)
        self._resume()

    def close(self) -> None:
        service.remove_reader(self._sock.fileno())
        if self._pause:
            self._pause.cancel()
        for sock in list(self._silent):
            self._close_silent(sock)

    def _resume(self) -> None:
        service.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            # `accept` is this and a constructor, but spends more on enums than on the call.
            fd, sockaddr = self._sock._accept()  # type: ignore[attr-defined]
        except OSError as error:
            if error.errno in _OUT_OF_RESOURCES:
                remedy = "; raise `ulimit -n`" if error.errno == errno.EMFILE else ""
                message = "the listener at %s keeps its clients waiting: %s%s"
                self._log.warning(message, self._address, error.strerror, remedy)
                # The listener stays readable, so waiting on it would spin.
                service.remove_reader(self._sock.fileno())
                self._pause = service.call_later(_PAUSE, self._resume)
            return
        sock = socket.socket(self._family, socket.SOCK_STREAM, 0, fd)
        sock.setblocking(False)
        self._await_request(sock, sockaddr)

    def _await_request(self, sock: socket.socket, sockaddr: Any) -> None:
        finished = False

        def done(outcome: bytes | Exception) -> None:
            nonlocal finished
            finished = True
            if waiting := self._silent.pop(sock, None):
                waiting[1].cancel()
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                self._on_request(sock, Address.from_sockaddr(sockaddr), outcome)
            except mpa.MpaError as error:
                message = "the listener at %s refused the peer at %s: %s"
                self._log.warning(message, self._address, sockaddr[0], error)
                sock.close()
            except (EOFError, OSError) as error:  # As from a health check, so no warning.
                log.debug("dropping the peer at %s: %r", sockaddr[0], error)
                sock.close()

        reader = FrameReader(sock, False, done)
        reader.read()
        if not finished:
            if len(self._silent) >= MAX_SILENT_PEERS:
                self._drop(next(iter(self._silent)), "too many peers are silent")
            expire = service.call_later(self._mpa_timeout, lambda: self._drop(sock, "timed out"))
            self._silent[sock] = reader, expire

    def _drop(self, sock: socket.socket, why: str) -> None:
        message = "the listener at %s dropped a peer that sent no MPA request: %s"
        self._log.warning(message, self._address, why)
        self._close_silent(sock)

    def _close_silent(self, sock: socket.socket) -> None:
        reader, timer = self._silent.pop(sock)
        reader.cancel()
        timer.cancel()
        sock.close()
