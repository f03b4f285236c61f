"""Registered memory as users see it: regions, a peer's regions, and domains that share them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rdmacm_core.endpoint.pins import Pd, Pds
from rdmacm_core.endpoint.registrations import Registrar, Registration, export_id
from rdmacm_core.errors import InvalidArgument, InvalidState
from rdmacm_core.runtime.service import service
from rdmacm_core.verbs import BufferLike
from rdmacm_core.verbs.buffers import as_bytes, byte_range
from rdmacm_core.verbs.device_memory import DeviceMemory

Buffers = BufferLike | Sequence[BufferLike]
"""A buffer or a `Region`, or a list of them."""

_TOKEN = struct.Struct("!3sBIQQ")
_TOKEN_MAGIC = b"RMR"
_TOKEN_VERSION = 1


@dataclass(frozen=True, slots=True)
class RemoteRegion:
    """Memory that a peer has exported: `length` bytes at `address`, under the key `rkey`.

    With raw framing those are an adapter's own. Otherwise they name the export, on any rail.
    Slice it by bytes. Raises `InvalidArgument` for numbers that no region can have.
    """

    address: int
    rkey: int
    length: int

    def __post_init__(self) -> None:
        fields = self.address, self.rkey, self.length
        if not all(isinstance(field, int) and field >= 0 for field in fields):
            raise InvalidArgument("a remote region's address, rkey and length are integers from 0")
        if self.rkey >> 32 or (self.address + self.length) >> 64:
            raise InvalidArgument("a remote region has a 32-bit rkey and ends within 64 bits")

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: slice) -> "RemoteRegion":
        start, length = byte_range(index, self.length)
        return RemoteRegion(self.address + start, self.rkey, length)

    def __repr__(self) -> str:
        return (
            f"<RemoteRegion of {self.length} bytes>"  # The key is a secret, so keep it from logs.
        )

    def to_bytes(self) -> bytes:
        """Return 24 bytes to send to the peer. Whoever has them has the access."""
        return _TOKEN.pack(_TOKEN_MAGIC, _TOKEN_VERSION, self.rkey, self.address, self.length)

    @classmethod
    def from_bytes(cls, token: BufferLike) -> "RemoteRegion":
        """Return the region that `to_bytes` described, or raise `InvalidArgument`."""
        view = as_bytes(token)
        if view[:3] != _TOKEN_MAGIC:
            raise InvalidArgument("these bytes are not a region token from RemoteRegion.to_bytes")
        if len(view) > 3 and view[3] != _TOKEN_VERSION:
            raise InvalidArgument(f"the region token has version {view[3]}; upgrade rdmacm")
        if len(view) != _TOKEN.size:
            raise InvalidArgument(f"a region token has {_TOKEN.size} bytes, not {len(view)}")
        _, _, rkey, address, length = _TOKEN.unpack(view)
        return cls(address, rkey, length)


class Region:
    """Registered memory, or a slice of it by bytes. It keeps its buffer alive and unresizable.

    It stays registered until it, or the connection or domain that it came from, is closed.
    """

    __slots__ = ("_length", "_offset", "_registration")

    def __init__(self, registration: Registration, offset: int, length: int) -> None:
        self._registration = registration
        self._offset = offset
        self._length = length

    @property
    def access(self) -> str:
        """What a peer may do: "", "r", "w" or "rw"."""
        return self._registration.access

    @property
    def closed(self) -> bool:
        """True once the region, or the connection or domain that it came from, is closed."""
        return self._registration.memory is None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: slice) -> "Region":
        start, length = byte_range(index, self._length)
        return Region(self._registration, self._offset + start, length)

    def close(self) -> None:
        """End the whole region and its exports. No peer touches the buffer after this returns.

        Our own transfers that use the region are stopped first, and fail with `InvalidState`.
        """
        self._registration.owner.close_some([self._registration])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Region of {self._length} bytes, {'closed' if self.closed else repr(self.access)}>"


class Domain:
    """Registers a buffer once for many connections: pass it to each as `domain=`.

    The peer of any of those connections can reach all that the domain exports.
    """

    def __init__(self) -> None:
        self._registrar = Registrar("domain")
        self._pds = Pds()
        self._pds.join()

    def register(self, buffer: BufferLike, access: str = "") -> Region:
        """Return a region for all of the domain's connections. A device pins it on first use.

        `access` is what a peer may do: "", "r", "w" or "rw". Raises `InvalidArgument` for a buffer
        that is unfit, and `InvalidState` once the domain is closed.
        """
        return whole(self._registrar.register(buffer, access, []))

    def register_dmabuf(
        self,
        fd: int,
        length: int,
        *,
        offset: int = 0,
        address: int | None = None,
        access: str = "",
    ) -> Region:
        """As `Connection.register_dmabuf`, for all of the domain's connections.

        One whose device cannot reach such memory raises `Unsupported` when it uses the region.
        """
        return self.register(DeviceMemory(fd, length, offset, address), access)

    def export(self, region: Region, *, separate: bool = False) -> RemoteRegion:
        """As `Connection.export`, for all of the domain's connections that have message framing.

        With `separate` it is a new export even if those bytes have one, and so ends separately.
        """
        self._registrar.check_open()
        registration, part = locate(region, (self._registrar,))
        address, rkey = self._registrar.export(registration, part, [], separate=separate)
        return RemoteRegion(address, rkey, len(region))

    def revoke(self, token: RemoteRegion) -> None:
        """As `Connection.revoke`."""
        revoke((self._registrar,), token)

    def close(self) -> None:
        """Close its regions. Connections that use the domain carry on without them."""
        registrar = self._registrar
        if registrar.generation != service.generation:
            return
        with registrar.lock:
            was_open, registrar.closed = not registrar.closed, True
        try:
            registrar.close()
        finally:
            if was_open:
                self._pds.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def parts_of_domain(domain: Domain) -> tuple[Registrar, Pds]:
    return domain._registrar, domain._pds


def whole(registration: Registration) -> Region:
    assert registration.memory is not None
    return Region(registration, 0, len(registration.memory))


def locate(
    region: Region, owners: tuple[Registrar, ...], *, sink: bool = False
) -> tuple[Registration, slice]:
    """Raises unless the region is open and one of these owners', and with `sink` is writable."""
    if not isinstance(region, Region):
        raise TypeError(f"expected a Region from register, not {type(region).__name__}")
    registration = region._registration
    if registration.owner not in owners:
        raise InvalidArgument(
            "the region belongs to another connection or domain; to share one, register it on a "
            "Domain and pass that to each connection"
        )
    if registration.memory is None:
        raise InvalidState("the region is closed")
    if sink and registration.readonly:
        raise InvalidArgument("the region's buffer is read-only, so nothing can be read into it")
    if check := registration.check_placement:
        check()
    return registration, slice(region._offset, region._offset + region._length)


def revoke(owners: tuple[Registrar, ...], token: RemoteRegion, raw_pd: Pd | None = None) -> None:
    if not isinstance(token, RemoteRegion):
        raise TypeError(f"expected a RemoteRegion from export, not {type(token).__name__}")
    name = (raw_pd, token.rkey) if raw_pd else export_id(token.address, token.rkey)
    if not any(owner.revoke(name) for owner in owners):
        raise InvalidArgument("the token is of another connection or domain: revoke it there")
