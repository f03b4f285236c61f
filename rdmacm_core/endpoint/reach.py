"""The memory that one connection can use: its own and its domain's, on the devices of its rails."""

import weakref
from functools import partial
from typing import Any

from rdmacm_core.endpoint.memory import Buffers, Domain, Region, locate, parts_of_domain
from rdmacm_core.endpoint.pins import Pd, Pds, on_each
from rdmacm_core.endpoint.registrations import Registrar, Registration, try_pin
from rdmacm_core.errors import InvalidArgument, InvalidState, Unsupported
from rdmacm_core.messaging._native import Keys
from rdmacm_core.messaging.messenger import Messenger
from rdmacm_core.verbs import BufferLike, Device, as_bytes


class Reach:
    """Any thread may call `pin` and `parts`. The rest needs the service lock."""

    def __init__(self, domain: Domain | None) -> None:
        self.registrar = Registrar("connection")
        self.owners: tuple[Registrar, ...] = (self.registrar,)
        self._all_pds = Pds()
        if domain:
            shared, self._all_pds = parts_of_domain(domain)
            shared.check_open()
            self.owners += (shared,)
        self.pds: list[Pd] = []
        """Those of the rails that it has had. The list is replaced, and never changed."""
        self._all_pds.join()
        self._pinned: dict[bool, weakref.WeakSet[Registration]] = {}
        """What our own requests have used, by whether as a sink."""

    def pd_on(self, device: Device) -> Pd:
        return self._all_pds.on(device)

    def extend(self, pd: Pd) -> None:
        """A rail is about to come up there. Transfers that are open may go on by it."""
        if pd in self.pds:
            return
        self.pds = [*self.pds, pd]
        with self.registrar.lock:
            pinned = [(each, sink) for sink, some in self._pinned.items() for each in some]
        for registration, sink in pinned:
            try_pin(partial(registration.pin, sink=sink), pd)

    def serve(self, messenger: Messenger, pd: Pd) -> None:
        """The peer may ask for keys there from now on."""
        for owner in self.owners:
            owner.serve_on(pd)
            owner.serve(messenger.native, messenger.serial)

    def pin(self, registration: Registration, *, sink: bool) -> None:
        """Make it fit for our own requests, on every rail that there is or will be."""
        if registration in self._pinned.get(sink, ()):
            return
        pds = None
        while pds is not self.pds:  # A rail may join meanwhile.
            on_each(pds := self.pds, partial(registration.pin, sink=sink))
            with self.registrar.lock:
                self._pinned.setdefault(sink, weakref.WeakSet()).add(registration)

    def parts(self, buffers: Buffers, *, writable: bool, lend: bool) -> tuple[Any, bool]:
        """A message's buffers as a Messenger takes them, and whether any comes with its keys."""
        if not isinstance(buffers, list | tuple):
            part = self._part(buffers, writable, lend)
            return part, type(part) is tuple
        parts: list[Any] = []
        try:
            for buffer in buffers:
                parts.append(self._part(buffer, writable, lend))
        except (TypeError, InvalidArgument, InvalidState, Unsupported) as error:
            raise type(error)(f"buffer {len(parts)} of the list: {error}") from None
        return parts, lend and tuple in map(type, parts)

    def _part(
        self, buffer: BufferLike, writable: bool, lend: bool
    ) -> memoryview | tuple[memoryview, Keys]:
        if type(buffer) is not Region:
            return as_bytes(buffer, writable=writable)
        registration, part = locate(buffer, self.owners)
        if not isinstance(memory := registration.memory, memoryview):
            raise Unsupported("a message cannot lie in device memory; move that with read or write")
        view = as_bytes(memory[part], writable=writable)
        # A message lands straight in a region by the region's key, so the peer must be let write.
        if not lend or (writable and "w" not in registration.access):
            return view
        self.pin(registration, sink=False)
        return view, registration.pins.keys

    def close(self, messenger: Messenger) -> None:
        for owner in self.owners:
            owner.dismiss(messenger.serial)
        self.registrar.close()
        self._all_pds.leave()
