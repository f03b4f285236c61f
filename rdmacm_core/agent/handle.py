"""Handles, and their bytes."""

import functools
import math
import struct
import zlib
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter

from rdmacm_core.address import Address
from rdmacm_core.agent.contact import MAX_ADDRESSES, SECRET_SIZE, Contact
from rdmacm_core.endpoint.memory import RemoteRegion
from rdmacm_core.errors import InvalidArgument
from rdmacm_core.verbs import BufferLike, as_bytes

_MAGIC = b"RMH"
_VERSION = 1
_HEAD = struct.Struct(f"!3sB{SECRET_SIZE}sQdB")
"""Magic, version, secret, serial, expiry and the token's length. The token and addresses follow."""
_CHECKSUM_SIZE = 4
_MAX_SIZE = 1 << 16

# Fields and not URLs, whose query would let a handle change the settings of whoever uses it.
_Address = tuple[
    Annotated[str, Field(pattern=r"^\PC+$")],
    Annotated[int, Field(ge=0, le=65535)],
    Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None,
    bool,
]
_ADDRESSES: TypeAdapter[list[_Address]] = TypeAdapter(
    Annotated[list[_Address], Field(min_length=1, max_length=MAX_ADDRESSES)]
)


class Grant(NamedTuple):
    """What a handle says."""

    contact: Contact
    serial: int
    """Which of the owner's shares it is."""
    expires: float
    """On the owner's monotonic clock, or infinity."""
    remote: RemoteRegion


class Handle:
    """Names memory that an `Agent` has shared, and is all that another needs to reach it.

    Whoever has it has the access. It can be pickled and compared, and is sliced by bytes.
    """

    __slots__ = ("_grant",)

    def __init__(self, grant: Grant) -> None:
        self._grant = grant

    @property
    def owner(self) -> str:
        """The `id` of the agent that made it."""
        return self._grant.contact.id

    def __len__(self) -> int:
        return len(self._grant.remote)

    def __getitem__(self, index: slice) -> "Handle":
        contact, serial, expires, remote = self._grant
        return Handle(Grant(contact, serial, expires, remote[index]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._grant == other._grant

    def __hash__(self) -> int:
        return hash(self._grant)

    def __repr__(self) -> str:
        return f"<Handle to {len(self)} bytes of {self._grant.contact}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle.from_bytes, (self.to_bytes(),)

    def to_bytes(self) -> bytes:
        """Return it as bytes, a hundred or a few, to be sent by any means that keeps a secret."""
        contact, serial, expires, remote = self._grant
        token = remote.to_bytes()
        head = _HEAD.pack(_MAGIC, _VERSION, contact.secret, serial, expires, len(token))
        addresses = [(at.host, at.port, at.transport, at.opaque) for at in contact.addresses]
        body = head + token + _ADDRESSES.dump_json(addresses)
        return body + _checksum(body)

    @classmethod
    def from_bytes(cls, data: BufferLike) -> "Handle":
        """Return the handle that `to_bytes` described, or raise `InvalidArgument`."""
        whole = bytes(as_bytes(data)[:_MAX_SIZE])
        if not whole.startswith(_MAGIC):
            raise InvalidArgument("these bytes are not a handle from Handle.to_bytes")
        if len(whole) > 3 and whole[3] != _VERSION:
            raise InvalidArgument(f"the handle has version {whole[3]}; upgrade rdmacm")
        body, checksum = whole[:-_CHECKSUM_SIZE], whole[-_CHECKSUM_SIZE:]
        if len(body) < _HEAD.size or checksum != _checksum(body):
            raise InvalidArgument("the handle was cut short, added to or altered on its way")
        _, _, secret, serial, expires, size = _HEAD.unpack_from(body)
        token, addresses = body[_HEAD.size :][:size], body[_HEAD.size + size :]
        try:
            grant = Grant(
                _contact(secret, addresses), serial, expires, RemoteRegion.from_bytes(token)
            )
        except ValueError:
            grant = None
        if grant is None or math.isnan(expires):
            raise InvalidArgument("the handle is malformed")
        return cls(grant)


def grant_of(handle: Handle) -> Grant:
    if not isinstance(handle, Handle):
        advice = "; see Handle.from_bytes" * isinstance(handle, bytes | bytearray)
        raise TypeError(f"expected a Handle from share, not {type(handle).__name__}{advice}")
    return handle._grant


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_SIZE)


@functools.lru_cache(maxsize=1024)
def _contact(secret: bytes, addresses: bytes) -> Contact:
    """One object serves all the handles of an owner."""
    return Contact(secret, tuple(Address(*each) for each in _ADDRESSES.validate_json(addresses)))
