"""A listener's ids: one for each address and transport, all on one port.

- It opens those that it can, and keeps trying the others for as long as it is open. It fails only
  if it has none, if its own port is taken, or if a setting cannot be honoured.
- What the user named is never missing in silence. What only the default order asks for may be.
- A shortcut such as shared memory opens last, beside another transport, and is not listed.
- The service lock guards it.
"""

import errno
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rdmacm_core.address import Address, is_name, look_up_listening
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.fabrics import fabrics_for, is_shortcut, named_transports, new_id
from rdmacm_core.endpoint.greeting import room_for_user
from rdmacm_core.errors import ConfigError, RdmaError, RdmaOSError
from rdmacm_core.events import checked_private_data
from rdmacm_core.messaging.layout import layout_for, read_depths
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.transport.contract import NotMine
from rdmacm_core.transport.ports import PORT_ATTEMPTS, PORT_TAKEN
from rdmacm_core.transport.registry import Fabric, note_fallback

log = logging.getLogger("rdmacm.endpoint")

RETRY_INTERVAL = 2.0
"""Seconds between tries at what could not be opened."""


def needs_lookup(config: EndpointConfig) -> bool:
    return any(map(is_name, config.addresses))


def local_addresses(config: EndpointConfig) -> list[Address]:
    """The config's addresses, with each name as its IP addresses. A name makes this block."""
    if not config.addresses:
        raise ConfigError("listen needs an address: give a URL, or set address in the config")
    found = []
    for address in config.addresses:
        entries = look_up_listening(address) if is_name(address) else [address]
        found += [entry.on(address.transport) for entry in entries]
    return found


class _Slot(NamedTuple):
    """An address on one transport, and those of its backends that may take it."""

    address: Address
    transport: str
    fabrics: tuple[Fabric, ...]
    is_shortcut: bool


class Roots:
    """Iterating gives the ids that listen now, best transport first for each address."""

    def __init__(
        self,
        config: EndpointConfig,
        addresses: Sequence[Address],
        private_data: bytes,
        channel: DirectChannel,
    ) -> None:
        self.addresses: tuple[Address, ...] = ()
        """Where it listens, or did when it was closed."""
        self._config, self._private_data, self._channel = config, private_data, channel
        self._is_proven = bool(config.load_secrets())
        self._slots = _slots(config, addresses)
        self._ids: dict[_Slot, CmId] = {}
        self._timer: Timer | None = None
        ephemeral = any(not address.port and not address.opaque for address in addresses)
        for attempts_left in reversed(range(PORT_ATTEMPTS if ephemeral else 1)):
            self._port = 0
            try:
                self._open_all()
                return
            except BaseException as error:
                # The port that the first transport chose may be taken on another.
                again = self._port and attempts_left and getattr(error, "errno", 0) in PORT_TAKEN
                self.close()
                if not again:
                    raise

    def __iter__(self) -> Iterator[CmId]:
        return (self._ids[it] for it in self._slots if it in self._ids and not it.is_shortcut)

    def __bool__(self) -> bool:
        return any(self)

    def drop(self, root: CmId) -> None:
        """Close an id whose device is gone. It is opened again if the device returns."""
        self._ids = {slot: kept for slot, kept in self._ids.items() if kept is not root}
        root.close()
        self._changed()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._ids:
            self._ids.popitem()[1].close()

    def _open_all(self) -> None:
        missing: dict[_Slot, RdmaOSError] = {}
        for slot in self._slots:
            if slot.is_shortcut:
                self._try_quietly(slot)
                continue
            try:
                self._open(slot)
            except RdmaOSError as error:
                if self._is_fatal(slot, error):
                    raise
                missing[slot] = error
        self._judge(missing)
        for root in self:
            note_fallback(root.attachments[-1], [(it.transport, missing[it]) for it in missing])
        self._changed()

    def _open(self, slot: _Slot) -> None:
        address = self._with_port(slot.address)
        root = self._new_id(slot)
        try:
            root.bind_addr(address)
            root.listen()
            self._check_devices(root)
        except BaseException:
            root.close()
            raise
        self._ids[slot] = root
        if not address.port and not address.opaque and root.local_address:
            self._port = root.local_address.port

    def _check_devices(self, root: CmId) -> None:
        """Raise now what the first client would meet."""
        framed = self._config.framing == "message"
        for attachment in root.attachments:
            if attachment.device:
                layout_for(self._config, attachment.device)
                read_depths(self._config, attachment.device)
            limit = room_for_user("accept", attachment.capabilities, framed, self._is_proven)
            checked_private_data(self._private_data, limit, "accept", attachment)

    def _new_id(self, slot: _Slot) -> CmId:
        backend = slot.fabrics[0].spec.name if len(slot.fabrics) == 1 else None
        return new_id(self._channel, self._config, slot.transport, backend)

    def _with_port(self, address: Address) -> Address:
        return address if address.port or address.opaque else address.with_port(self._port)

    def _is_fatal(self, slot: _Slot, error: RdmaOSError) -> bool:
        """Whether the fault lies with the caller or the port, and not with the fabric."""
        if isinstance(error, NotMine):
            return False
        if isinstance(error, ValueError) or error.errno == errno.EBUSY:  # EBUSY is tried again.
            return True
        if not self._with_port(slot.address).port:
            return slot.address.opaque and error.errno in PORT_TAKEN
        with self._new_id(slot) as other:
            try:
                other.bind_addr(slot.address.with_port(0))
            except RdmaOSError:
                return False
        return True

    def _judge(self, missing: dict[_Slot, RdmaOSError]) -> None:
        """Raise if too much is missing, and else warn of what the user would miss."""
        config, named = self._config, named_transports(self._config)
        opened = [slot for slot in self._ids if not slot.is_shortcut]
        # A name may well stand for addresses that this host lacks, such as ::1 without IPv6.
        unserved = set(config.addresses) - {slot.address for slot in opened}
        absent = named - {slot.transport for slot in opened}
        has_spares = config.rails > 1 or config.reconnect or len(config.transports or ()) > 1
        fatal = [
            error
            for slot, error in missing.items()
            if not opened or (slot.address in unserved and not has_spares)
        ]
        if fatal or not opened:
            # A fabric that claimed the address knows best.
            errors = sorted(fatal, key=lambda error: not isinstance(error, NotMine))
            causes = "; ".join(map(str, fatal)) or "no transport takes its addresses"
            raise RdmaOSError(f"cannot listen: {causes}", errors[-1].errno if errors else None)
        gaps: dict[str, list[str]] = {}
        for slot, error in missing.items():
            if slot.address in unserved:
                gaps.setdefault(slot.address.host, []).append(str(error))
            elif slot.transport in absent or not isinstance(error, NotMine):
                gaps.setdefault(slot.transport, []).append(str(error))
        for gap, reasons in gaps.items():
            log.warning("listening without %s, until it can be had: %s", gap, "; ".join(reasons))

    def _changed(self) -> None:
        listed = [(slot, self._ids.get(slot)) for slot in self._slots if not slot.is_shortcut]
        bound = [
            it.local_address.on(slot.transport) for slot, it in listed if it and it.local_address
        ]
        self.addresses = tuple(bound) or self.addresses
        if not self._timer and len(self._ids) < len(self._slots):
            self._timer = service.call_later(RETRY_INTERVAL, self._retry)

    def _retry(self) -> None:
        self._timer = None
        for slot in self._slots:
            if slot not in self._ids and self._try_quietly(slot):
                log.info("now listening on %s over %s too", slot.address.host, slot.transport)
        self._changed()

    def _try_quietly(self, slot: _Slot) -> bool:
        beside = [root for other, root in self._ids.items() if other.address == slot.address]
        # An address is on one adapter at most.
        has_adapter = any(root.backend == "kernel" for root in beside)
        if (slot.is_shortcut and not beside) or all(
            (has_adapter and fabric.spec.name == "kernel") or fabric.transport.why_absent()
            for fabric in slot.fabrics
        ):
            return False
        try:
            self._open(slot)
        except RdmaError as error:
            log.debug("not listening on %s over %s: %s", slot.address.host, slot.transport, error)
            return False
        return True


def _slots(config: EndpointConfig, addresses: Sequence[Address]) -> list[_Slot]:
    backends: dict[str, list[Fabric]] = {}
    for fabric in fabrics_for(config):
        backends.setdefault(fabric.plugin.name, []).append(fabric)
    slots = [
        _Slot(address, name, tuple(some), all(is_shortcut(config, it) for it in some))
        for address in addresses
        for name, some in backends.items()
        if address.transport in (None, name)
    ]
    return sorted(dict.fromkeys(slots), key=lambda slot: slot.is_shortcut)
