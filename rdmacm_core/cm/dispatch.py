"""sol_cma's dispatch: ask each transport in order, and keep the first that claims the address."""

import errno
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rdmacm_core.address import Address
from rdmacm_core.cm.choice import Choice
from rdmacm_core.errors import RdmaOSError
from rdmacm_core.events import ConnParam, EventType, Option
from rdmacm_core.transport.contract import IdOwner, NotMine, TransportId
from rdmacm_core.transport.registry import Fabric, note_fallback
from rdmacm_core.verbs import Capabilities, Device

_NO_PARAM = ConnParam()


class Report(NamedTuple):
    """The arguments of `IdOwner.report`."""

    type: EventType
    status: int = 0
    param: ConnParam = _NO_PARAM
    detail: str = ""
    refused: bool = False
    group: Address | None = None


class Upcalls(NamedTuple):
    """Where a binding takes what its transport says. They must not keep the id alive."""

    report: Callable[[Report], object]
    offer: Callable[[Fabric, Callable[[IdOwner], TransportId], ConnParam], bool]


_NOBODY = Upcalls(lambda report: None, lambda fabric, make_child, param: False)


class Attachment(NamedTuple):
    """A fabric that an id is bound on. `str()` gives its name, such as "soft iwarp"."""

    transport: str
    backend: str
    device: Device | None
    """None where the fabric has bound the wildcard itself."""
    capabilities: Capabilities
    """The device's, or with no device the most that the backend can do."""

    def __str__(self) -> str:
        return f"{self.backend} {self.transport}"


class Owner:
    """The `IdOwner` that one transport's half of an id reports to.

    It does not lead back to that half, so a closed id's queues do not wait for the collector.
    """

    def __init__(
        self, fabric: Fabric, choice: Choice, options: Mapping[Option, Any], upcalls: Upcalls
    ) -> None:
        self.port_space = choice.port_space
        self.qp_type = choice.qp_type
        self.device_name = choice.device_name
        self.settings: Any = choice.settings_for(fabric)
        self.options = options
        self.under_wildcard = False
        self._fabric, self._upcalls = fabric, upcalls
        self._held: list[Report] | None = []

    def report(
        self,
        type: EventType,
        status: int = 0,
        param: ConnParam = _NO_PARAM,
        *,
        detail: str = "",
        refused: bool = False,
        group: Address | None = None,
    ) -> None:
        report = Report(type, status, param, detail, refused, group)
        if self._held is None:
            self._upcalls.report(report)
        else:
            self._held.append(report)

    def offer(self, make_child: Callable[[IdOwner], TransportId], param: ConnParam) -> bool:
        return self._upcalls.offer(self._fabric, make_child, param)

    def go_live(self) -> None:
        held, self._held = self._held or (), None
        for report in held:
            self._upcalls.report(report)

    def fall_silent(self) -> None:
        self._upcalls = _NOBODY


class Binding:
    """One transport's half of an id, with its owner."""

    transport_id: TransportId

    def __init__(
        self, fabric: Fabric, choice: Choice, options: Mapping[Option, Any], upcalls: Upcalls
    ) -> None:
        self.fabric, self.owner = fabric, Owner(fabric, choice, options, upcalls)

    @property
    def attachment(self) -> Attachment:
        fabric, device = self.fabric, self.transport_id.device
        capabilities = (device or fabric.transport).capabilities
        return Attachment(fabric.plugin.name, fabric.spec.name, device, capabilities)

    def open(self, address: Address, ask: Callable[[TransportId], None]) -> None:
        """Make an id on the fabric and `ask` it about the address. A failure leaves nothing."""
        fabric, owner, wanted = self.fabric, self.owner, self.owner.device_name
        self.transport_id = fabric.transport.create_id(owner)
        try:
            ask(self.transport_id)
            owner.settings.check_backend(fabric.plugin.name, fabric.spec.name)
            if (
                wanted is not None
                and (device := self.transport_id.device)
                and device.name != wanted
            ):
                raise RdmaOSError(
                    f"{address} is reached through device {device.name}, not {wanted}", errno.ENODEV
                )
            if owner.options and Option.ACK_TIMEOUT in owner.options:
                fabric.transport.capabilities.require("ack_timeout", str(fabric))
        except BaseException:
            self.close()
            raise

    def go_live(self) -> None:
        """Pass on events from now, starting with those from before the claim was settled."""
        _open_bindings.add(self)
        self.owner.go_live()

    def close(self) -> None:
        self.owner.fall_silent()
        _open_bindings.discard(self)
        self.transport_id.close()


_open_bindings: set[Binding] = set()
"""Or the collector would finalize a dropped id's sockets while they are still being watched."""


def claim(
    choice: Choice,
    options: Mapping[Option, Any],
    upcalls: Upcalls,
    address: Address,
    ask: Callable[[TransportId], None],
) -> Binding:
    """The binding on the first fabric for which `ask` does not raise `NotMine`."""
    refusals: list[tuple[Fabric, NotMine]] = []
    for fabric in choice.fabrics:
        try:
            choice.check_fit(fabric, address)
            binding = Binding(fabric, choice, options, upcalls)
            binding.open(address, ask)
        except NotMine as refusal:
            refusals.append((fabric, refusal.with_traceback(None)))
        else:
            if refusals:
                note_fallback(fabric, refusals)
            return binding
    raise unclaimed(address, refusals)


def unclaimed(address: Address, refusals: Sequence[tuple[Fabric, OSError]]) -> NotMine:
    reasons = "; ".join(f"{fabric}: {refusal}" for fabric, refusal in refusals)
    # The last is the most general backend, and knows best whether the address is even local.
    code = refusals[-1][1].errno if refusals else None
    return NotMine(f"no fabric serves {address.on(None)} ({reasons})", code)
