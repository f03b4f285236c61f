"""The connections that other agents have made to this one. Only its loop's thread runs this."""

import functools
import logging
import time
from contextlib import suppress

from rdmacm_core.agent.loop import Loop
from rdmacm_core.agent.messages import CLOCK, HELLO, HELLO_KIND, NOTICE_KIND
from rdmacm_core.agent.news import News, Notice
from rdmacm_core.agent.peer import drop
from rdmacm_core.endpoint.connection import Connection
from rdmacm_core.endpoint.listening.listener import Listener
from rdmacm_core.errors import ConnectionClosed, InvalidArgument, RdmaOSError, Timeout
from rdmacm_core.runtime.throttle import ThrottledLog

TURN = 64
"""How many connections are accepted, or messages taken from one, before others have a turn."""
FAREWELL = 0.5
"""Seconds to say goodbye to all callers. They are owed no more, so none holds up an exit."""


class Callers:
    def __init__(self, listener: Listener, loop: Loop, news: News) -> None:
        self._listener, self._loop, self._news = listener, loop, news
        self._ids: dict[Connection, str] = {}
        """Each is empty until its HELLO."""
        self._owed: set[Connection] = set()
        """Those that wait for our clock."""
        self._log = ThrottledLog(logging.getLogger("rdmacm.agent"))
        self._fd = listener.fileno()
        loop.watch(self._fd, self._accept)

    def ids(self) -> set[str]:
        """Any thread may ask."""
        return set(self._ids.copy().values()) - {""}

    def close(self) -> None:
        """Call it once the loop has stopped. The notices that have come are kept."""
        self._listener.close()
        deadline = time.monotonic() + FAREWELL
        for connection in list(self._ids):
            if (left := deadline - time.monotonic()) > 0 and any(it.up for it in connection.rails):
                with suppress(RdmaOSError):
                    connection.close(left)
            else:
                connection.abort()
            with suppress(RdmaOSError):
                while True:
                    if (message := connection.recv(0)).startswith(NOTICE_KIND):
                        self._hear(connection, message)
        self._ids.clear()

    def _accept(self) -> None:
        for _ in range(TURN):
            try:
                connection = self._listener.accept(0)
            except RdmaOSError:
                if self._listener.closed:  # Its last device is gone, as it has logged.
                    self._loop.unwatch(self._fd)
                return
            try:
                self._loop.watch(connection.fileno(), functools.partial(self._serve, connection))
            except OSError as error:
                self._drop(connection, error)
            else:
                self._ids[connection] = ""

    def _serve(self, connection: Connection) -> None:
        try:
            for _ in range(TURN):
                if not connection.poll():
                    break
                self._hear(connection, connection.recv(0))
            if connection in self._owed:
                # After `Timeout`, the descriptor turns readable when there is room.
                with suppress(Timeout, ConnectionClosed):
                    connection.send(CLOCK.pack(time.monotonic()), 0)
                    self._owed.remove(connection)
        except RdmaOSError as error:
            self._loop.unwatch(connection.fileno())
            del self._ids[connection]
            self._owed.discard(connection)
            self._drop(connection, error)

    def _hear(self, connection: Connection, message: bytearray) -> None:
        if message.startswith(NOTICE_KIND) and (peer := self._ids[connection]):
            self._news.add_notice(Notice(bytes(message[1:]), peer))
        elif message.startswith(HELLO_KIND) and len(message) == HELLO.size:
            self._ids[connection] = HELLO.unpack(message)[1].hex()
            self._owed.add(connection)
        else:
            raise InvalidArgument("it does not speak as an agent does")

    def _drop(self, connection: Connection, error: OSError) -> None:
        if not isinstance(error, ConnectionClosed):
            self._log.warning("an agent dropped the peer at %s: %s", connection.peer_address, error)
        drop(connection)
