"""The active side's TCP: finding the peer's listener, sending it a request and reading the reply.

The RDMA port is tried as a TCP port first, which is right for siw and for us and costs them
nothing. The peer's port mapper is asked only if that fails or is slow, and never on loopback.
"""

import errno
import os
import socket
from collections.abc import Callable

from rdmacm_core.transport import Address, Timer, service
from rdmacm_iwarp.soft.mpa import MpaError
from rdmacm_iwarp.soft.port_mapper import Query
from rdmacm_iwarp.soft.reader import FrameReader

ASK_MAPPER_AFTER = 0.25


class Connector:
    """It owns its socket until `done` is called with the reply's bytes. That is called once.

    On a failure `done` gets the exception: EOFError, OSError or MpaError. `new_socket` makes the
    socket for a second try, and `on_sent` is told the local address once the request has left.
    """

    def __init__(
        self,
        sock: socket.socket,
        local: Address,
        peer: Address,
        request: bytes,
        new_socket: Callable[[], socket.socket] | None,
        on_sent: Callable[[Address], None],
        done: Callable[[bytes | Exception], None],
    ) -> None:
        self.sock: socket.socket | None = sock
        self._local, self._peer, self._request = local, peer, request
        self._new_socket = new_socket
        """None if the mapper is not to be asked, or has been."""
        self._on_sent, self._done = on_sent, done
        self._timer: Timer | None = None
        self._query: Query | None = None
        self._failure: Exception | None = None

    def start(self) -> Address:
        """Returns the local address, which has a port from now on."""
        if self._new_socket:
            self._timer = service.call_later(ASK_MAPPER_AFTER, self._ask_mapper)
        self._connect(self._peer)
        return self._local

    def close(self) -> None:
        self._stop_asking()
        self._close_socket()

    def _connect(self, target: Address) -> None:
        assert self.sock
        code = self.sock.connect_ex(target.sockaddr)
        if code not in (0, errno.EINPROGRESS):
            return self._on_outcome(OSError(code, os.strerror(code)))
        self._local = Address.from_sockaddr(self.sock.getsockname())
        self._send_request(target)

    def _send_request(self, target: Address) -> None:
        assert self.sock
        try:
            self.sock.send(self._request, socket.MSG_NOSIGNAL)
        except BlockingIOError:  # TCP is still connecting.
            return service.add_writer(self.sock.fileno(), lambda: self._on_writable(target))
        except OSError as error:
            return self._on_outcome(error)
        # With no listener, TCP can connect to itself.
        if self._local.port == target.port and self._local == target:
            return self._on_outcome(ConnectionRefusedError(errno.ECONNREFUSED, ""))
        self._on_sent(self._local)
        reader = FrameReader(self.sock, True)
        service.add_reader(self.sock.fileno(), lambda: self._on_readable(reader))

    def _on_readable(self, reader: FrameReader) -> None:
        assert self.sock
        outcome: bytes | Exception
        try:
            outcome = reader.read()
        except BlockingIOError:
            return
        except (EOFError, OSError, MpaError) as error:
            outcome = error.with_traceback(None)
        service.remove_reader(self.sock.fileno())
        self._on_outcome(outcome)

    def _on_writable(self, target: Address) -> None:
        assert self.sock
        service.remove_writer(self.sock.fileno())
        self._send_request(target)

    def _on_outcome(self, outcome: bytes | Exception) -> None:
        if isinstance(outcome, Exception):
            self._close_socket()
            self._failure = outcome
            self._ask_mapper()
            if self._query:
                return
        self._stop_asking()
        self._done(outcome)

    def _ask_mapper(self) -> None:
        if self._new_socket and not self._query:
            try:
                self._query = Query(self._local, self._peer, self._on_mapped)
            except OSError:
                self._new_socket = None

    def _on_mapped(self, port: int | None) -> None:
        new_socket = self._new_socket
        self._stop_asking()
        if new_socket and port and port != self._peer.port:
            self._close_socket()
            try:
                self.sock = new_socket()
            except OSError as error:
                return self._done(error)
            self._connect(self._peer.with_port(port))
        elif self._failure:
            self._done(self._failure)

    def _stop_asking(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._query:
            self._query.close()
        self._timer = self._query = self._new_socket = None

    def _close_socket(self) -> None:
        sock, self.sock = self.sock, None
        if sock:
            service.remove_reader(sock.fileno())
            service.remove_writer(sock.fileno())
            sock.close()
