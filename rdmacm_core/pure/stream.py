"""Whole frames over a stream socket, driven by the service so that nothing ever blocks."""

import socket
import threading
from collections.abc import Callable

from rdmacm_core.runtime.service import service

_PREFIX = 4
_CHUNK = 1 << 17


class FrameStream:
    """Owns a connected socket. Any thread may `send`; the rest needs `service.lock`.

    `on_frame` gets each frame, and `on_end` the reason once the stream is lost. Both may be
    replaced, and neither is called after `close`. A frame from the peer longer than `max_frame`
    ends the stream, and so does a peer that leaves four times as much of ours unread.
    """

    def __init__(
        self,
        sock: socket.socket,
        on_frame: Callable[[bytes], object],
        on_end: Callable[[str], object],
        max_frame: int,
    ) -> None:
        self.on_frame = on_frame
        self.on_end = on_end
        self.max_frame = max_frame
        self.closed = False
        self._socket = sock
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._sending = threading.Lock()
        sock.setblocking(False)
        service.add_reader(sock.fileno(), self._read)

    def send(self, *parts: bytes | memoryview) -> None:
        """Queue a copy of the parts as one frame. It never fails, and never calls back."""
        with self._sending:
            if self.closed:
                return
            was_idle = not self._outgoing
            self._outgoing += b"".join((sum(map(len, parts)).to_bytes(_PREFIX, "big"), *parts))
            if was_idle and not self._push():
                service.call_soon(self._write)

    def close(self) -> None:
        """What the socket has taken still reaches the peer. The rest is dropped."""
        with self._sending:
            if not self.closed:
                self.closed = True
                service.remove_reader(self._socket.fileno())
                service.remove_writer(self._socket.fileno())
                self._socket.close()
                self._incoming.clear()
                self._outgoing.clear()

    def _push(self) -> bool:
        """Give the socket what it takes. True if nothing is left."""
        try:
            del self._outgoing[: self._socket.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # Reading finds the end, after what the peer sent before it.
        return not self._outgoing

    def _write(self) -> None:
        with self._sending:
            if self.closed:
                return
            if self._push():
                service.remove_writer(self._socket.fileno())
            else:
                service.add_writer(self._socket.fileno(), self._write)

    def _read(self) -> None:
        try:
            data = self._socket.recv(_CHUNK)
        except BlockingIOError:
            return
        except OSError as error:
            return self._end(error.strerror or str(error))
        if not data:
            return self._end("the peer closed the connection")
        self._incoming += data
        while len(self._incoming) >= _PREFIX:
            size = int.from_bytes(self._incoming[:_PREFIX], "big")
            if size > self.max_frame:
                return self._end(f"the peer's frame of {size} bytes is over {self.max_frame}")
            if len(self._outgoing) > 4 * self.max_frame:
                return self._end("the peer does not read")
            if len(self._incoming) < _PREFIX + size:
                return
            frame = bytes(self._incoming[_PREFIX : _PREFIX + size])
            del self._incoming[: _PREFIX + size]
            self.on_frame(frame)

    def _end(self, reason: str) -> None:
        self.close()
        self.on_end(reason)
