"""sol_cma's dispatch: ask each transport in order, and keep the first that claims the address."""

import errno
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import TypeAdapter

from rdmacm_core.address import Address, AddressLike, is_name
from rdmacm_core.errors import RdmaOSError
from rdmacm_core.events import ConnParam, EventType, Option, PortSpace
from rdmacm_core.transport.contract import IdOwner, NotMine, TransportId
from rdmacm_core.transport.registry import Fabric, note_fallback, registry
from rdmacm_core.transport.settings import TransportSettings, as_config_error
from rdmacm_core.verbs import Capabilities, Device, QpType

if TYPE_CHECKING:
    from rdmacm_core.cm.id import CmId

SettingsByName = Mapping[str, TransportSettings | Mapping[str, Any]]

_NO_PARAM = ConnParam()
_DATAGRAM_SPACES = (PortSpace.UDP, PortSpace.IPOIB)


class Choice:
    """What the user said about where an id may live. Children share their listener's."""

    def __init__(
        self,
        fabrics: Sequence[Fabric],
        named: bool,
        port_space: PortSpace,
        device_name: str | None,
        settings: SettingsByName | None,
    ) -> None:
        self.fabrics = fabrics
        self.named = named
        """The user named the transports, so none may be passed over in silence."""
        self.port_space = port_space
        self.datagrams = port_space in _DATAGRAM_SPACES
        self.qp_type = QpType.UD if self.datagrams else QpType.RC
        self.device_name = device_name
        self._settings = _all_validated(settings) if settings else {}

    def settings_for(self, fabric: Fabric) -> TransportSettings:
        return self._settings.get(fabric.plugin.name) or _defaults(fabric.plugin.settings)

    def parse(self, address: AddressLike) -> Address:
        if isinstance(address, Address):
            in_doubt = is_name(address) or (":" in address.host and address.is_link_local)
            return _rechecked(address) if in_doubt else address
        if isinstance(address, tuple) and len(address) == 2:
            return Address.checked(*address)
        if not isinstance(address, str):
            raise TypeError(f"an address is 'host:port' or (host, port), not {address!r}")
        scheme, _, rest = address.strip().rpartition("://")
        for fabric in self.fabrics:
            parse = fabric.plugin.parse_address
            if parse and scheme in ("", fabric.plugin.name) and (parsed := parse(rest)):
                return parsed.on(fabric.plugin.name)
        return Address.parse(rest).on(scheme if scheme not in ("", "rdma") else None)

    def check_fit(self, fabric: Fabric, address: Address) -> None:
        """Raise `NotMine` for a fabric that there is no point in asking."""
        if address.opaque:
            if address.transport not in (None, fabric.plugin.name):
                raise NotMine(f"the address belongs to {address.transport}")
            if not fabric.plugin.parse_address:
                raise NotMine("it takes only IP addresses")
        if self.datagrams and not fabric.transport.capabilities.datagrams:
            raise NotMine("it lacks the capability 'datagrams'", errno.EOPNOTSUPP)
        if self.device_name is not None:
            names = [device.name for device in fabric.transport.devices(self.settings_for(fabric))]
            if self.device_name not in names:
                others = f" (it has {', '.join(names)})" if names else ""
                raise NotMine(f"it has no device {self.device_name!r}{others}")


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


class Binding:
    """One transport's half of an id, and the `IdOwner` that it reports to.

    It holds its CmId weakly, so that the collector can close an id that the user has dropped.
    """

    transport_id: TransportId
    under_wildcard = False

    def __init__(self, cm_id: "CmId", fabric: Fabric) -> None:
        choice = cm_id._choice
        self.fabric = fabric
        self.port_space = choice.port_space
        self.qp_type = choice.qp_type
        self.device_name = choice.device_name
        self.settings: Any = choice.settings_for(fabric)
        self.options: Mapping[Option, Any] = cm_id._options
        self._cm_id: Callable[[], CmId | None] = weakref.ref(cm_id)
        self._held: list[tuple[Any, ...]] | None = []

    @property
    def attachment(self) -> Attachment:
        fabric, device = self.fabric, self.transport_id.device
        capabilities = (device or fabric.transport).capabilities
        return Attachment(fabric.plugin.name, fabric.spec.name, device, capabilities)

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
        if self._held is not None:
            self._held.append((type, status, param, detail, refused, group))
        elif cm_id := self._cm_id():
            cm_id._on_report(self, type, status, param, detail, refused, group)

    def offer(self, make_child: Callable[[IdOwner], TransportId], param: ConnParam) -> bool:
        listener = self._cm_id()
        return listener is not None and listener._on_offer(self.fabric, make_child, param)

    def go_live(self) -> None:
        """Pass on events from now, starting with those from before the claim was settled."""
        _open_bindings.add(self)
        held, self._held = self._held or (), None
        for report in held:
            if cm_id := self._cm_id():
                cm_id._on_report(self, *report)

    def close(self) -> None:
        self._cm_id = _nobody
        _open_bindings.discard(self)
        self.transport_id.close()


_open_bindings: set[Binding] = set()
"""Or the collector would finalize a dropped id's sockets while they are still being watched."""


def try_fabric(
    cm_id: "CmId", fabric: Fabric, address: Address, ask: Callable[[TransportId], None]
) -> Binding:
    """Make an id on the fabric and `ask` it about the address, leaving nothing if that fails."""
    cm_id._choice.check_fit(fabric, address)
    binding = Binding(cm_id, fabric)
    transport_id = binding.transport_id = fabric.transport.create_id(binding)
    try:
        ask(transport_id)
        binding.settings.check_backend(fabric.plugin.name, fabric.spec.name)
        wanted = binding.device_name
        if wanted is not None and (device := transport_id.device) and device.name != wanted:
            raise RdmaOSError(
                f"{address} is reached through device {device.name}, not {wanted}", errno.ENODEV
            )
        if binding.options and Option.ACK_TIMEOUT in binding.options:
            fabric.transport.capabilities.require("ack_timeout", str(fabric))
    except BaseException:
        binding.close()
        raise
    return binding


def claim(cm_id: "CmId", address: Address, ask: Callable[[TransportId], None]) -> Binding:
    refusals: list[tuple[Fabric, NotMine]] = []
    for fabric in cm_id._choice.fabrics:
        try:
            binding = try_fabric(cm_id, fabric, address, ask)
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


def _nobody() -> None:
    return None


def _rechecked(address: Address) -> Address:
    return Address.checked(address.host, address.port).on(address.transport)


@functools.cache
def _defaults(model: type[TransportSettings]) -> TransportSettings:
    return _construct(model, {}, model.__name__)


def _all_validated(settings: SettingsByName) -> dict[str, TransportSettings]:
    validated = {}
    for name, given in settings.items():
        model = registry.plugin(name).settings
        validated[name] = given if isinstance(given, model) else _construct(model, given, name)
    return validated


def _construct(model: type[TransportSettings], given: object, name: str) -> TransportSettings:
    with as_config_error({}):
        return _by_name(model).validate_python({name: given})[name]


@functools.cache
def _by_name(model: type[TransportSettings]) -> TypeAdapter[dict[str, TransportSettings]]:
    """Checks a table under its name, so that a mistake is called "roce.tos"."""
    return TypeAdapter(dict[str, model])  # type: ignore[valid-type]
