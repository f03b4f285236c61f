"""Reads exactly one MPA frame, so that any FPDU behind it stays for the engine."""

import socket

from rdmacm_iwarp.soft import mpa


class FrameReader:
    def __init__(self, sock: socket.socket, is_reply: bool) -> None:
        self._sock = sock
        self._is_reply = is_reply
        self._data = b""
        self._wanted = mpa.HEADER_SIZE

    def read(self) -> bytes:
        """Raises `BlockingIOError` until the frame is whole, or EOFError, OSError or MpaError."""
        while self._wanted:
            if not (chunk := self._sock.recv(self._wanted)):
                raise EOFError
            self._data += chunk
            self._wanted -= len(chunk)
            if len(self._data) <= mpa.HEADER_SIZE:
                self._wanted = mpa.missing(self._data, self._is_reply)
        return self._data
