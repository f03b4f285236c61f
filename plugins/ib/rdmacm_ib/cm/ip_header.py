"""The IP addressing header that starts the private data of a REQ or SIDR_REQ (IBTA annex 11)."""

from struct import Struct
from typing import NamedTuple

from rdmacm_ib.cm.messages import MalformedMessage

_WIRE = Struct("!BBH16s16s")
IP_HEADER_SIZE = _WIRE.size


class IpHeader(NamedTuple):
    """What a request says of its IP addresses: `source`, `source_port` and `destination`.

    Both addresses have 4 bytes, or both 16. The destination port is in the service id.
    """

    source: bytes
    source_port: int
    destination: bytes

    def to_bytes(self) -> bytes:
        """Return the header as it opens a request's private data."""
        source, port, destination = self
        version = 4 if len(source) == 4 else 6
        # IPv4 follows twelve zero bytes. It is not the ::ffff: form that GIDs use.
        return _WIRE.pack(
            0, version << 4, port, source.rjust(16, b"\0"), destination.rjust(16, b"\0")
        )

    @classmethod
    def from_bytes(cls, private_data: bytes) -> "IpHeader":
        """Read the start of a request's private data. Raises `MalformedMessage`."""
        if len(private_data) < IP_HEADER_SIZE:
            raise MalformedMessage(f"{len(private_data)} bytes are too few for an IP header")
        header_version, version, port, source, destination = _WIRE.unpack_from(private_data)
        if header_version or version >> 4 not in (4, 6):
            raise MalformedMessage(f"an IP header cannot start with {private_data[:2].hex()}")
        start = 12 if version >> 4 == 4 else 0
        return cls(source[start:], port, destination[start:])
