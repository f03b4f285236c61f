"""Moves bytes between one rank and the others, and finds out when they disagree.

Every piece of a collective is announced by a header, which says what its sender thinks that the
group is doing. A small piece travels with its header. A large one follows it in segments.

A rank that fails sends its cause to all the others and closes, so those who wait for it raise the
first cause too. That notice can arrive in place of any message. It is never taken for data, since
it is shorter than any segment and begins with a number that no header has.
"""

import struct
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest

from rdmacm_core import Connection, PeerClosed, RdmaError, Timeout

SMALL = 64 << 10
"""The largest piece that travels with its header."""
SEGMENT = 1 << 20
"""The largest message. Two ranks both send one before either receives."""

_LONGEST_CALL = 96
_HEADER = struct.Struct(f"<QQ{_LONGEST_CALL}s")
"""The collective's number, the piece's size, and the collective in words."""
_NOTICE = bytes(8)
_LONGEST_NOTICE = 1024

Combine = Callable[[int, memoryview], None]
"""Takes each part of an incoming piece, after the offset that it has in the piece."""


class GroupError(RuntimeError):
    """A rank has died, left, stalled or called something else. The message names it."""


def segments(data: memoryview) -> Iterator[memoryview]:
    """Cut more than `SMALL` bytes between elements, into parts that are all longer than that."""
    while len(data) > SEGMENT:
        size = SEGMENT if len(data) > SEGMENT + SMALL else SEGMENT // 2
        yield data[:size]
        data = data[size:]
    yield data


def explain(error: RdmaError, name: str, timeout: float) -> GroupError:
    """The error to raise for one from the connection to the rank called `name`."""
    if isinstance(error, Timeout):
        return GroupError(f"timed out after {timeout:g} s waiting for {name}")
    if isinstance(error, PeerClosed):
        return GroupError(f"{name} has left the group")
    return GroupError(f"lost {name}: {error}")


class Peers:
    """One rank's connections for collectives, used by one thread at a time."""

    def __init__(self, connections: Mapping[int, Connection], names: list[str], rank: int) -> None:
        self.rank = rank
        self.size = len(names)
        self._connections = connections
        self._names = names
        self._number = 0
        self._call = b""
        self._timeout = 0.0
        self._scratch = memoryview(bytearray(SEGMENT))

    def begin(self, call: str, timeout: float) -> None:
        """Start the next collective. All ranks must give the same `call`."""
        self._number += 1
        self._call = call.encode()
        if len(self._call) > _LONGEST_CALL:
            ending = b"... (%08x)" % zlib.crc32(self._call)
            self._call = self._call[: _LONGEST_CALL - len(ending)] + ending
        self._timeout = timeout

    def exchange(
        self,
        peer: int,
        outgoing: memoryview | None,
        incoming: memoryview | None,
        combine: Combine | None = None,
    ) -> None:
        """Send `outgoing`, and fill `incoming` or `combine` as much. They may be one buffer."""
        try:
            to_send = () if outgoing is None else self._announce(peer, outgoing)
            to_fill = () if incoming is None else self._expect(peer, incoming, combine)
            if to_send or to_fill:
                offset = 0
                for ours, theirs in zip_longest(to_send, to_fill):
                    if ours is not None:
                        self._connections[peer].send(ours, self._timeout)
                    if theirs is not None:
                        self._receive_segment(peer, theirs, offset, combine)
                        offset += len(theirs)
        except RdmaError as error:
            cause = self._last_words(peer) or explain(error, self._names[peer], self._timeout)
            raise cause from error

    def await_all(self, name_all: bool) -> None:
        """Give the others one timeout between them to send something, and name who has not."""
        deadline = time.monotonic() + self._timeout
        absent = [
            self._names[peer]
            for peer, connection in sorted(self._connections.items())
            if not connection.poll(max(deadline - time.monotonic(), 0))
        ]
        if absent:
            names = ", ".join(absent if name_all else absent[:1])
            raise GroupError(f"{names} did not reach {self._call.decode()} in {self._timeout:g} s")

    def fail(self, cause: str) -> None:
        """Tell the other ranks why this one stops, and close without waiting."""
        notice = (_NOTICE + cause.encode())[:_LONGEST_NOTICE]
        for connection in self._connections.values():
            with suppress(RdmaError):
                connection.send(notice, timeout=0)
            with suppress(RdmaError):
                connection.close(timeout=0)

    def _announce(self, peer: int, data: memoryview) -> list[memoryview]:
        """Send the header, and return the segments that must follow it."""
        header = _HEADER.pack(self._number, len(data), self._call)
        small = len(data) <= SMALL
        self._connections[peer].send(header + data if small else header, self._timeout)
        return [] if small else list(segments(data))

    def _expect(self, peer: int, data: memoryview, combine: Combine | None) -> list[memoryview]:
        """Receive and check the header, and return the segments that have yet to come."""
        message = self._connections[peer].recv(self._timeout)
        if not message.startswith(_HEADER.pack(self._number, len(data), self._call)):
            raise self._disagreement(peer, message, len(data))
        if len(data) > SMALL:
            return list(segments(data))
        if combine is None:
            data[:] = memoryview(message)[_HEADER.size :]
        elif data:
            combine(0, memoryview(message)[_HEADER.size :])
        return []

    def _receive_segment(
        self, peer: int, segment: memoryview, offset: int, combine: Combine | None
    ) -> None:
        landing = self._scratch[: len(segment)] if combine else segment
        size = self._connections[peer].recv_into(landing, self._timeout)
        if size != len(segment):
            raise self._disagreement(peer, bytearray(landing[:size]), len(segment))
        if combine:
            combine(offset, landing)

    def _disagreement(self, peer: int, message: bytearray, expected: int) -> GroupError:
        if notice := _as_notice(message):
            return notice
        us, them = self._names[self.rank], self._names[peer]
        number, size, padded = _HEADER.unpack_from(message.ljust(_HEADER.size, b"\0"))
        ours, theirs = self._call.decode(), as_text(padded.rstrip(b"\0"))
        if number != self._number:
            return GroupError(
                f"{them} is at collective {number} ({theirs}), and {us} at {self._number} ({ours})"
            )
        if ours != theirs:
            return GroupError(f"{them} called {theirs}, but {us} called {ours}")
        return GroupError(f"in {ours}, {them} sent {size} bytes, but {us} expected {expected}")

    def _last_words(self, peer: int) -> GroupError | None:
        """The notice that a peer left behind when it closed, if it did."""
        connection = self._connections[peer]
        with suppress(RdmaError):
            while connection.closed:
                if notice := _as_notice(connection.recv(timeout=0)):
                    return notice
        return None


def _as_notice(message: bytearray) -> GroupError | None:
    if len(message) <= _LONGEST_NOTICE and message.startswith(_NOTICE):
        return GroupError(as_text(message[len(_NOTICE) :]))
    return None


def as_text(data: bytes | bytearray) -> str:
    text = data.decode(errors="replace")
    return text if text.isprintable() else repr(text)
