"""Whole frames over a stream socket or two pipes, driven by the service so that nothing blocks."""

import os
import socket
import threading
import weakref
from collections.abc import Callable

from rdmacm_core.runtime.service import service

_PREFIX = 4
_CHUNK = 1 << 17


class _Pipes:
    """Two descriptors, with those of a socket's methods that a stream needs."""

    def __init__(self, reader: int, writer: int) -> None:
        self.reader, self.writer = reader, writer
        _open_pipes.add(self)

    def setblocking(self, blocking: bool) -> None:
        os.set_blocking(self.reader, blocking)
        os.set_blocking(self.writer, blocking)

    def recv(self, size: int) -> bytes:
        return os.read(self.reader, size)

    def send(self, data: bytearray, flags: int) -> int:
        return os.write(self.writer, data)

    def close(self) -> None:
        _open_pipes.discard(self)
        for fd in {self.reader, self.writer}:
            os.close(fd)


def _detach_writers() -> None:
    """The service detaches only what it watches, and a child's writer would hide our end."""
    for pipes in _open_pipes:
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), pipes.writer, inheritable=False)


_open_pipes: weakref.WeakSet[_Pipes] = weakref.WeakSet()
os.register_at_fork(after_in_child=_detach_writers)


class FrameStream:
    """Whole frames on a byte stream. Any thread may `send`; the rest needs `service.lock`.

    `sock` is a connected socket, or a descriptor to read and one to write, such as those of two
    pipes. The stream owns them, and a forked child loses its copies. Writing to a broken pipe
    relies on SIGPIPE being ignored, as Python has it. No callback is called after `close`.
    """

    def __init__(
        self,
        sock: socket.socket | tuple[int, int],
        on_frame: Callable[[bytes], object],
        on_end: Callable[[str], object],
        max_frame: int,
    ) -> None:
        self.on_frame = on_frame
        """Gets each frame. It may be replaced."""
        self.on_end = on_end
        """Gets the reason, once the stream is lost. It may be replaced."""
        self.on_drained: Callable[[], object] = lambda: None
        """Is called when `unsent` has fallen to 0, after a `send` left it higher."""
        self.max_frame = max_frame
        """A longer frame from the peer ends the stream, as does four times as much `unsent`."""
        self.closed = False
        """Whether the stream has ended."""
        self._link = _Pipes(*sock) if isinstance(sock, tuple) else sock
        self._reader, self._writer = sock if isinstance(sock, tuple) else (sock.fileno(),) * 2
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._sending = threading.Lock()
        self._link.setblocking(False)
        service.add_reader(self._reader, self._read)

    @property
    def unsent(self) -> int:
        """How many bytes the socket or pipe has yet to take, which `close` would drop."""
        return len(self._outgoing)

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
        """End the stream. What the socket or pipe has taken still reaches the peer."""
        with self._sending:
            if not self.closed:
                self.closed = True
                service.remove_reader(self._reader)
                service.remove_writer(self._writer)
                self._link.close()
                self._incoming.clear()
                self._outgoing.clear()

    def _push(self) -> bool:
        """Give the link what it takes. True if there is no point in trying again."""
        try:
            del self._outgoing[: self._link.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            return True  # Reading finds the end, after what the peer sent before it.
        return not self._outgoing

    def _write(self) -> None:
        with self._sending:
            if self.closed:
                return
            if self._push():
                service.remove_writer(self._writer)
            else:
                service.add_writer(self._writer, self._write)
            is_drained = not self._outgoing
        if is_drained:
            self.on_drained()

    def _read(self) -> None:
        try:
            data = self._link.recv(_CHUNK)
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
