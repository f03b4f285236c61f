"""Registered memory as users see it: regions, a peer's regions, and domains that share them."""

import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from rdmacm_core.errors import InvalidArgument, InvalidState, Unsupported
from rdmacm_core.messaging._native import OUTCOME_PENDING, Operation
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import inherited
from rdmacm_core.verbs import Access, BufferLike, Device, MemoryRegion, ProtectionDomain, Sge
from rdmacm_core.verbs.buffers import as_bytes
from rdmacm_core.verbs.device_memory import DeviceMemory, export_from_gpu, is_on_gpu
from rdmacm_core.verbs.interfaces import byte_range

Buffers = BufferLike | Sequence[BufferLike]
"""A buffer or a `Region`, or a list of them."""

_ACCESS = {
    "": Access.NONE,
    "r": Access.REMOTE_READ,
    "w": Access.REMOTE_WRITE,
    "rw": Access.REMOTE_READ | Access.REMOTE_WRITE,
}
_TOKEN = struct.Struct("!3sBIQQ")
_TOKEN_MAGIC = b"RMR"
_TOKEN_VERSION = 1


@dataclass(frozen=True, slots=True)
class RemoteRegion:
    """Memory that a peer has exported: `length` bytes at `address`, under the key `rkey`.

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


@dataclass(slots=True, eq=False)
class Claim:
    """A transfer's use of some registrations, none of which may close until it has stopped."""

    operation: Operation
    registrations: set["Registration"]
    recall: Callable[[], object]
    revoked: bool = False


class Registration:
    """One buffer, registered on each device that needs it. `memory` is None once it is closed."""

    def __init__(self, owner: "Registrar", memory: memoryview | DeviceMemory, access: str) -> None:
        self.owner = owner
        self.access = access
        self.memory: memoryview | DeviceMemory | None = memory
        self.readonly = memory.readonly
        self._regions: dict[tuple[ProtectionDomain, bool], MemoryRegion] = {}

    def on(self, pd: ProtectionDomain, *, sink: bool = False) -> MemoryRegion:
        """With `sink`, fit to be a READ's destination."""
        capabilities = pd.device.capabilities
        # Some iWARP NICs want remote write access there. Until it is needed, no key allows that.
        twin = sink and capabilities.active_sends_first and capabilities.pins_memory
        twin = twin and "w" not in self.access
        with self.owner.lock:
            if self.memory is None:
                raise InvalidState("the region is closed")
            if (region := self._regions.get((pd, twin))) is None:
                access = Access.REMOTE_WRITE if twin else _ACCESS[self.access]
                access |= Access.NONE if self.readonly else Access.LOCAL_WRITE
                access |= Access.RELAXED_ORDERING if capabilities.relaxed_ordering else Access.NONE
                region = pd._register_memory(self.memory, access, sink=False)
                self._regions[pd, twin] = region
            return region

    def close(self) -> None:
        if self.owner.generation == service.generation:
            self.owner.stop_transfers(self)
            with self.owner.lock:
                while self._regions:
                    self._regions.popitem()[1].close()
                memory, self.memory = self.memory, None
                self.owner.registrations.discard(self)
                if isinstance(memory, DeviceMemory):
                    memory.close()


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
        """What a peer may do: "", "r", "w" or "rw". A slice shares its region's key."""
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
        """Revoke the whole region's key. No peer touches the buffer after this returns.

        Our own transfers that use the region are stopped first, and fail with `InvalidState`.
        """
        self._registration.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Region of {self._length} bytes, {'closed' if self.closed else repr(self.access)}>"


class Registrar:
    """The registrations of one connection or one domain."""

    def __init__(self, what: str) -> None:
        self.lock = threading.RLock()
        self.registrations: set[Registration] = set()
        self.generation = service.generation
        self.closed = False
        self.stoppers: set[Callable[[Registration], object]] = set()
        """Each stops what would start further transfers in a registration that is closing."""
        self._what = what
        self._claims: list[Claim] = []
        self._prune_at = 0

    def check_open(self) -> None:
        if self.generation != service.generation:
            raise inherited(self._what)
        if self.closed:
            raise InvalidState(f"the {self._what} is closed")

    def register(
        self,
        buffer: BufferLike,
        access: str,
        pds: list[ProtectionDomain],
        *harmless: type[Exception],
    ) -> Region:
        """`buffer` may be a `DeviceMemory`, which the region then owns.

        A device that fails with a `harmless` error is left out.
        """
        self.check_open()
        if access not in _ACCESS:
            raise InvalidArgument(f"access must be '', 'r', 'w' or 'rw', not {access!r}")
        memory: memoryview | DeviceMemory
        if isinstance(buffer, DeviceMemory):
            memory = buffer
        elif is_on_gpu(buffer) and all(pd._takes_from_gpu(buffer) for pd in pds):
            memory = export_from_gpu(buffer, writable="w" in access)
        else:
            memory = as_bytes(buffer, writable="w" in access)
        registration = Registration(self, memory, access)
        with self.lock:
            self.check_open()
            try:
                for pd in pds:
                    with suppress(*harmless):
                        registration.on(pd)
            except BaseException:
                registration.close()
                raise
            self.registrations.add(registration)
            return Region(registration, 0, len(memory))

    def note(self, claim: Claim) -> None:
        with self.lock:
            if len(self._claims) >= self._prune_at:
                self._prune()
            self._claims.append(claim)

    def stop_transfers(self, registration: Registration) -> None:
        """Call it without the lock, since it may have to end a connection."""
        for stop in list(self.stoppers):
            stop(registration)
        with self.lock:
            self._prune()
            claims = [claim for claim in self._claims if registration in claim.registrations]
        for claim in claims:
            claim.revoked = True
            claim.operation.cancel()
        for claim in claims:
            claim.recall()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            registrations = list(self.registrations)
        for registration in registrations:
            registration.close()
        self._claims = []

    def _prune(self) -> None:
        self._claims = [c for c in self._claims if c.operation.outcome == OUTCOME_PENDING]
        self._prune_at = 2 * len(self._claims) + 16


class Domain:
    """Registers a buffer once for many connections: pass it to each as `domain=`.

    The peer of any of those connections can reach all that the domain exports.
    """

    def __init__(self) -> None:
        self._registrar = Registrar("domain")
        self._pds: dict[Device, ProtectionDomain] = {}
        self._users = 0

    def register(self, buffer: BufferLike, access: str = "") -> Region:
        """Return a region for all of the domain's connections. A device pins it on first use.

        `access` is what a peer may do: "", "r", "w" or "rw". Raises `InvalidArgument` for a buffer
        that is unfit, and `InvalidState` once the domain is closed.
        """
        return self._registrar.register(buffer, access, [])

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

    def close(self) -> None:
        """Close its regions. Connections that use the domain carry on without them."""
        if self._registrar.generation == service.generation:
            self._registrar.close()
            self._release(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _acquire(self, device: Device) -> ProtectionDomain:
        self._registrar.check_open()
        with self._registrar.lock:
            if device not in self._pds:
                self._pds[device] = device.alloc_pd()
            self._users += 1
            return self._pds[device]

    def _adopt(self, pd: ProtectionDomain) -> None:
        """As `_acquire`, for a new domain and a user that has its PD already."""
        self._pds[pd.device], self._users = pd, 1

    def _release(self, users: int = 1) -> None:
        with self._registrar.lock:
            self._users -= users
            while self._registrar.closed and not self._users and self._pds:
                self._pds.popitem()[1].close()


def usable(region: Region, owners: tuple[Registrar, ...], *, sink: bool = False) -> Registration:
    """Raises unless the region is open and one of these owners', and with `sink` is writable."""
    if not isinstance(region, Region):
        raise TypeError(f"expected a Region from register, not {type(region).__name__}")
    if region._registration.owner not in owners:
        raise InvalidArgument(
            "the region belongs to another connection or domain; to share one, register it on a "
            "Domain and pass that to each connection"
        )
    if region.closed:
        raise InvalidState("the region is closed")
    if sink and region._registration.readonly:
        raise InvalidArgument("the region's buffer is read-only, so nothing can be read into it")
    return region._registration


def locate(
    region: Region, owners: tuple[Registrar, ...], pd: ProtectionDomain, *, sink: bool = False
) -> tuple[Sge, int]:
    """A region's bytes and rkey on one connection's device."""
    memory = usable(region, owners, sink=sink).on(pd, sink=sink)
    return Sge(memory.address + region._offset, region._length, memory.lkey), memory.rkey


def parts_of(
    buffers: Buffers, owners: tuple[Registrar, ...], pd: ProtectionDomain | None, writable: bool
) -> tuple[Any, bool]:
    """Buffers as a Messenger takes them, and whether any comes with its keys on `pd`."""
    if not isinstance(buffers, list | tuple):
        part = _part(buffers, owners, pd, writable)
        return part, type(part) is tuple
    parts: list[Any] = []
    try:
        for buffer in buffers:
            parts.append(_part(buffer, owners, pd, writable))
    except (TypeError, InvalidArgument, InvalidState, Unsupported) as error:
        raise type(error)(f"buffer {len(parts)} of the list: {error}") from None
    return parts, pd is not None and tuple in map(type, parts)


def _part(
    buffer: BufferLike, owners: tuple[Registrar, ...], pd: ProtectionDomain | None, writable: bool
) -> memoryview | tuple[memoryview, int, int, int]:
    if type(buffer) is not Region:
        return as_bytes(buffer, writable=writable)
    if (whole := usable(buffer, owners).memory) is None:
        raise InvalidState("the region is closed")
    if isinstance(whole, DeviceMemory):
        raise Unsupported("a message cannot lie in device memory; move that with read or write")
    view = as_bytes(whole[buffer._offset : buffer._offset + buffer._length], writable=writable)
    # A message lands straight in a region by the region's own key, so the peer must be let write.
    if pd is None or (writable and "w" not in buffer.access):
        return view
    local, rkey = locate(buffer, owners, pd)
    return view, local.address, local.lkey, rkey
