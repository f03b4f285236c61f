"""What a connection or a domain has registered and exported.

- Our own requests and each export have registrations of their own. So an export's key reaches its
  bytes and no others, and ending it disturbs nothing else.
- Every live export is registered on every device that a peer may ask about, so Messengers answer
  from `Registrar.table` with no Python.
- No registration closes before the transfers that use it have stopped.
- The registrar's lock guards all of it. It is taken after the service lock, and is never held
  while a transfer is waited for.
"""

import errno
import functools
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from rdmacm_core.endpoint.pins import Memory, Pd, Pins, on_each
from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaError, RdmaOSError, Unsupported
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import OUTCOME_PENDING, Operation
from rdmacm_core.messaging.pools import WRITABLE
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.runtime.waiting import inherited
from rdmacm_core.verbs import Access, BufferLike, MemoryRegion
from rdmacm_core.verbs.buffers import as_bytes
from rdmacm_core.verbs.device_memory import DeviceMemory, export_from_gpu, is_on_gpu
from rdmacm_core.verbs.torch_storage import placement_check

log = ThrottledLog(logging.getLogger("rdmacm.endpoint"))

MAX_EXPORTS = 1 << 20
"""That are live at once, in a connection or a domain."""

_ACCESS = {
    "": Access.NONE,
    "r": Access.REMOTE_READ,
    "w": WRITABLE,
    "rw": Access.REMOTE_READ | WRITABLE,
}
_KEY_BITS = 32
_ID_LIMIT = 0xFFFF << _KEY_BITS  # So that no token ends beyond 64 bits.

Name = int | tuple[Pd, int]
"""An export's id; or with raw framing, its PD and its key there."""

_owners: dict[Name, "Registrar"] = {}
"""Of every live export in the process."""
os.register_at_fork(after_in_child=_owners.clear)


def export_id(address: int, rkey: int) -> int:
    """The id in a token."""
    return address >> _native.TOKEN_OFFSET_BITS << _KEY_BITS | rkey


class Recaller(Protocol):
    def recall_since(self, operation: Operation, began: float) -> None:
        """Wait for a cancelled operation until `linger` after `began`, or else make it stop."""


@dataclass(slots=True, eq=False)
class Claim:
    """A transfer's use of some registrations."""

    operation: Operation
    recaller: Recaller
    lost_region: bool = False
    loans: list[Pins] = field(default_factory=list)
    """Registrations that end with it."""

    def end_loans(self) -> None:
        if self.loans:
            with service.lock:
                while self.loans:
                    self.loans.pop().close()


class Registration:
    """One buffer. `memory` is None once it is closed."""

    def __init__(self, owner: "Registrar", buffer: BufferLike, memory: Memory, access: str) -> None:
        self.owner, self.access, self.readonly = owner, access, memory.readonly
        self.memory: Memory | None = memory
        self.check_placement: Callable[[], None] | None = placement_check(buffer)
        self.pins = Pins(memory)
        """For our own requests."""
        self.exports: dict[object, Export] = {}
        self._spares: dict[Pd, MemoryRegion] = {}
        self._claims: list[Claim] = []
        self._prune_at = 0

    def lock_in(self, pd: Pd, framed: bool) -> None:
        """Have the device lock it now, in the way that its first use will most likely need."""
        if self.access:
            flags = _ACCESS[self.access] | (pd.relaxed if framed else Access.NONE)
            self._spares[pd] = pd.verbs.register_memory(self._open_memory(), flags)
            return
        try:
            self.pin(pd, sink=not (self.readonly or pd.exposes_sinks))
        except RdmaOSError as error:
            if error.errno != errno.EFAULT:
                raise
            self.pin(pd, sink=False)  # Linux lets no adapter write to a mapped file.

    def pin(self, pd: Pd, *, sink: bool) -> None:
        """Make it fit for our own requests, and with `sink` to be a READ's destination."""
        flags = Access.NONE
        if "w" in self.access:  # An adapter's peer may then write a message straight into it.
            flags = Access.LOCAL_WRITE if pd.capabilities.movable_regions else WRITABLE
        elif sink and pd.exposes_sinks:
            return  # Its own key must not travel, so it needs none.
        elif sink:
            flags = Access.LOCAL_WRITE
        with self.owner.lock:
            known = self.pins.newest.get(pd)
            if known is None or known.access & flags != flags:
                self.pins.add(pd, self.register(pd, slice(None), flags | pd.relaxed))

    def lend(self, part: slice, pds: list[Pd]) -> Pins:
        """Keys for one READ into part of it, which the caller closes."""
        with self.owner.lock:
            pins = Pins(self._open_memory()[part])
            try:
                on_each(pds, lambda pd: pins.add(pd, self.register(pd, part, WRITABLE)))
            except BaseException:
                pins.close()
                raise
            return pins

    def register(self, pd: Pd, part: slice, flags: Access) -> MemoryRegion:
        """With the lock: a new registration of part of it, for the caller to close."""
        whole = self._open_memory()
        memory = whole[part]
        if (spare := self._spares.pop(pd, None)) is not None:
            if spare.access == flags and len(memory) == len(whole):
                return spare
            spare.close()
        return pd.verbs.register_memory(memory, flags)

    def note(self, claim: Claim) -> None:
        with self.owner.lock:
            if len(self._claims) >= self._prune_at:
                self._claims = self.open_claims()
                self._prune_at = 2 * len(self._claims) + 16
            self._claims.append(claim)

    def open_claims(self) -> list[Claim]:
        return [it for it in self._claims if it.loans or it.operation.outcome == OUTCOME_PENDING]

    def release(self) -> None:
        """With the lock, once its transfers have stopped and its exports have ended."""
        self.pins.close()
        while self._spares:
            self._spares.popitem()[1].close()
        memory, self.memory, self.check_placement, self._claims = self.memory, None, None, []
        if isinstance(memory, DeviceMemory):
            memory.close()

    def _open_memory(self) -> Memory:
        if self.memory is None:
            raise InvalidState("the region is closed")
        return self.memory


class Export:
    """Part of a registration, under keys of its own. One for raw framing is on one device."""

    name: Name

    def __init__(self, registration: Registration, part: slice, framed: bool) -> None:
        assert registration.memory is not None
        self.registration, self.slot = registration, object()
        self.pins = Pins(registration.memory[part])
        self._part, self._framed = part, framed

    @property
    def token(self) -> tuple[int, int]:
        """Its address and rkey."""
        if isinstance(self.name, int):
            high, rkey = divmod(self.name, 1 << _KEY_BITS)
            return high << _native.TOKEN_OFFSET_BITS, rkey
        return self.pins.newest[self.name[0]].address, self.name[1]

    def pin(self, pd: Pd) -> None:
        if pd in self.pins.newest:
            return
        registration, witness = self.registration, None
        memory = registration.memory
        # With raw framing a writer cannot learn of a witness, so the memory keeps its order.
        relaxed = pd.relaxed if self._framed else Access.NONE
        region = registration.register(pd, self._part, _ACCESS[registration.access] | relaxed)
        try:
            if self._framed and "w" in registration.access and isinstance(memory, DeviceMemory):
                witness = region if "r" in registration.access else self._witness(pd, memory)
            elif "w" in registration.access and relaxed:
                witness = pd.host_witness()
        except BaseException:
            region.close()
            raise
        self.pins.add(pd, region, witness)

    def _witness(self, pd: Pd, memory: DeviceMemory) -> MemoryRegion:
        byte = memory[self._part].witness()
        return self.pins.keep(pd.verbs.register_memory(byte, Access.REMOTE_READ))


class Registrar:
    """The registrations and exports of one connection or one domain."""

    def __init__(self, what: str) -> None:
        self.lock = threading.RLock()
        self.generation = service.generation
        self.closed = False
        self.table = _native.Exports()
        self._what = what
        self._registrations: set[Registration] = set()
        self._exports: dict[Name, Export] = {}
        self._served: set[Pd] = set()
        self._messengers: dict[int, _native.Messenger] = {}

    def check_open(self) -> None:
        if self.generation != service.generation:
            raise inherited(self._what)
        if self.closed:
            raise InvalidState(f"the {self._what} is closed")

    def register(
        self, buffer: BufferLike, access: str, pds: list[Pd], framed: bool = True
    ) -> Registration:
        """`buffer` may be a `DeviceMemory`, which the registration then owns."""
        self.check_open()
        if access not in _ACCESS:
            raise InvalidArgument(f"access must be '', 'r', 'w' or 'rw', not {access!r}")
        registration = Registration(self, buffer, _memory_of(buffer, "w" in access, pds), access)
        with self.lock:
            try:
                self.check_open()
                on_each(pds, lambda pd: registration.lock_in(pd, framed))
            except BaseException:
                registration.release()
                raise
            self._registrations.add(registration)
            return registration

    def export(
        self,
        registration: Registration,
        part: slice,
        pds: list[Pd],
        *,
        framed: bool = True,
        separate: bool = False,
    ) -> tuple[int, int]:
        """Returns the token's address and rkey. One of `pds` must be able to reach the memory."""
        if not registration.access:
            raise InvalidArgument("the region allows a peer nothing: register it with an access")
        slot = part.start, part.stop, None if framed else pds[0]
        with self.lock:
            if registration.memory is None:
                raise InvalidState("the region is closed")
            if not separate and (export := registration.exports.get(slot)):
                on_each(pds, export.pin)
                return export.token
            if len(self._exports) >= MAX_EXPORTS:
                message = f"the {self._what} has {MAX_EXPORTS} live exports, which is the limit"
                raise RdmaOSError(f"{message}: revoke some", errno.ENOBUFS)
            export = Export(registration, part, framed)
            try:
                on_each(pds, export.pin)
                self._publish(export, pds[0] if not framed else None)
            except BaseException:
                export.pins.close()
                raise
            export.slot = export.slot if separate else slot
            registration.exports[export.slot] = self._exports[export.name] = export
            _owners[export.name] = self
            return export.token

    def revoke(self, name: Name) -> bool:
        """False if the export is live, and another's."""
        if self.generation != service.generation:
            raise inherited(self._what)
        with self.lock:
            if export := self._exports.get(name):
                self._end(export)
            return name not in _owners

    def serve(self, messenger: _native.Messenger, name: int) -> None:
        """Let the Messenger answer its peer from our exports, until it is dismissed."""
        with self.lock:
            self._messengers[name] = messenger
            messenger.serve(self.table, name)

    def dismiss(self, name: int) -> None:
        with self.lock:
            self._messengers.pop(name, None)

    def serve_on(self, pd: Pd) -> None:
        """A peer may ask for keys on this device from now on."""
        with self.lock:
            if pd not in self._served and not self.closed:
                self._served.add(pd)
                for name, export in self._exports.items():
                    if isinstance(name, int):
                        try_pin(export.pin, pd)

    def close_some(self, registrations: Iterable[Registration]) -> None:
        """Stop their transfers, all within one `linger`, and close them."""
        if self.generation != service.generation:
            return
        with self.lock:
            claims = {claim for each in registrations for claim in each.open_claims()}
        began = time.monotonic()
        for claim in claims:
            claim.lost_region = claim.operation.outcome == OUTCOME_PENDING
            claim.operation.cancel()
        for claim in claims:
            claim.recaller.recall_since(claim.operation, began)
            claim.end_loans()
        with self.lock:
            for registration in registrations:
                for export in list(registration.exports.values()):
                    self._end(export)
                registration.release()
                self._registrations.discard(registration)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            registrations = list(self._registrations)
        if registrations:
            self.close_some(registrations)

    def _publish(self, export: Export, raw_pd: Pd | None) -> None:
        if raw_pd:
            export.name = raw_pd, export.pins.newest[raw_pd].rkey
            return
        for pd in self._served:
            if not pd.device.removed:
                with suppress(Unsupported):
                    export.pin(pd)
        while (name := secrets.randbelow(_ID_LIMIT)) in _owners:
            pass
        export.name = name
        self.table.add(name, export.pins.keys, _ACCESS[export.registration.access])

    def _end(self, export: Export) -> None:
        """Those who have its key are told first, so that they mostly know before they use it."""
        name = export.name
        try:
            if isinstance(name, int):
                for asker in iter(functools.partial(self.table.withdraw, name), 0):
                    if messenger := self._messengers.get(asker):
                        messenger.revoke(name)
        finally:
            export.pins.close()
            del export.registration.exports[export.slot], self._exports[name], _owners[name]


def try_pin(pin: Callable[[Pd], object], pd: Pd) -> None:
    """For a device that comes later. What it cannot take goes by the other rails."""
    try:
        pin(pd)
    except (Unsupported, InvalidState):
        pass
    except RdmaError as error:
        log.warning("a region cannot be used on %s: %s", pd.device.name, error)


def _memory_of(buffer: BufferLike, writable: bool, pds: list[Pd]) -> Memory:
    if isinstance(buffer, DeviceMemory):
        return buffer
    reachable = not pds or any(pd.capabilities.device_memory for pd in pds)
    if is_on_gpu(buffer) and (reachable or pds[0].verbs.takes_from_gpu(buffer)):
        return export_from_gpu(buffer, writable=writable)
    return as_bytes(buffer, writable=writable)
