"""A listening socket, and the peers that have connected to it but not yet sent their request."""

import errno
import logging
import socket
from collections.abc import Callable
from typing import Generic, TypeVar

from rdmacm_core.address import Address
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog

MAX_SILENT_PEERS = 1024
"""Past this the oldest is dropped, so that peers which send nothing cannot shut others out."""
_PAUSE = 0.1
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

Request = TypeVar("Request")


class BadHandshake(Exception):
    """What a peer sent cannot be served. An `Acceptor` logs the message, and hangs up."""


class Acceptor(Generic[Request]):
    """Takes the peers of a listening stream socket as far as their requests, under `service.lock`.

    `reader_for(sock)` gives a function that returns the peer's request, and raises
    `BlockingIOError` until that is whole. `on_request(sock, request)` then takes the socket over.
    Either may raise `BadHandshake`, `EOFError` or `OSError` to have it closed. A peer is dropped
    if it has sent no request within `timeout` seconds. `address` is for the warnings in `log`.
    """

    def __init__(
        self,
        sock: socket.socket,
        address: Address,
        reader_for: Callable[[socket.socket], Callable[[], Request]],
        on_request: Callable[[socket.socket, Request], None],
        timeout: float,
        log: logging.Logger,
    ) -> None:
        self._sock, self._family, self._address = sock, sock.family, address
        self._reader_for, self._on_request = reader_for, on_request
        self._timeout = timeout
        self._silent: dict[socket.socket, Timer] = {}
        self._pause: Timer | None = None
        self._log, self._warn = log, ThrottledLog(log).warning
        self._resume()

    def close(self) -> None:
        """Drop the peers that are silent. The listening socket stays the caller's to close."""
        service.remove_reader(self._sock.fileno())
        if self._pause:
            self._pause.cancel()
        for sock in list(self._silent):
            self._stop_waiting(sock)
            sock.close()

    def _resume(self) -> None:
        service.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            # `accept` is this and a constructor, but spends more on enums than on the call.
            fd, name = self._sock._accept()  # type: ignore[attr-defined]
        except OSError as error:
            if error.errno in _OUT_OF_RESOURCES:
                remedy = "; raise `ulimit -n`" if error.errno == errno.EMFILE else ""
                message = "the listener at %s keeps its clients waiting: %s%s"
                self._warn(message, self._address, error.strerror, remedy)
                # The listener stays readable, so waiting on it would spin.
                service.remove_reader(self._sock.fileno())
                self._pause = service.call_later(_PAUSE, self._resume)
            return
        sock = socket.socket(self._family, socket.SOCK_STREAM, 0, fd)
        sock.setblocking(False)
        peer = f"the peer at {name[0]}" if isinstance(name, tuple) else "a peer on this host"
        self._read(sock, peer, self._reader_for(sock))

    def _read(self, sock: socket.socket, peer: str, read: Callable[[], Request]) -> None:
        try:
            try:
                request = read()
            except BlockingIOError:
                return self._wait_for(sock, lambda: self._read(sock, peer, read))
            self._stop_waiting(sock)
            return self._on_request(sock, request)
        except (BadHandshake, EOFError, OSError) as error:
            if isinstance(error, BadHandshake) or getattr(error, "errno", 0) in _OUT_OF_RESOURCES:
                self._warn("the listener at %s refused %s: %s", self._address, peer, error)
            else:  # As from a health check, so no warning.
                self._log.debug("dropping %s: %r", peer, error)
        self._stop_waiting(sock)
        sock.close()

    def _wait_for(self, sock: socket.socket, on_readable: Callable[[], None]) -> None:
        if sock not in self._silent:
            if len(self._silent) >= MAX_SILENT_PEERS:
                self._drop(next(iter(self._silent)), "too many peers are silent")
            service.add_reader(sock.fileno(), on_readable)
            expire = service.call_later(self._timeout, lambda: self._drop(sock, "timed out"))
            self._silent[sock] = expire

    def _stop_waiting(self, sock: socket.socket) -> None:
        if timer := self._silent.pop(sock, None):
            timer.cancel()
            service.remove_reader(sock.fileno())

    def _drop(self, sock: socket.socket, why: str) -> None:
        self._warn("the listener at %s dropped a peer that sent no request: %s", self._address, why)
        self._stop_waiting(sock)
        sock.close()
