"""What a request to join says, and how long it may take."""

import struct
from typing import NamedTuple, Self

JOIN_TIMEOUT = 3.0
"""Seconds. A rail is dialled afresh after this long, before its transport backs off by itself."""

_JOIN = struct.Struct("!8sI")


class Join(NamedTuple):
    connection: bytes
    """The id of its session."""
    number: int
    """The rail's. The client counts from 1, and uses none twice."""

    def encode(self) -> bytes:
        return _JOIN.pack(*self)

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        return cls(*_JOIN.unpack(data)) if len(data) == _JOIN.size else None
