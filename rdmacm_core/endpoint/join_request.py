"""What a request to join says."""

import struct
from typing import NamedTuple, Self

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
