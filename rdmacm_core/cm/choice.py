"""What a user says about where an id may live: transports, backend, device and settings."""

import errno
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from rdmacm_core.address import Address, AddressLike, is_name
from rdmacm_core.events import PortSpace
from rdmacm_core.transport.contract import NotMine
from rdmacm_core.transport.registry import Fabric, registry
from rdmacm_core.transport.settings import TransportSettings, as_config_error
from rdmacm_core.verbs import QpType

SettingsByName = Mapping[str, TransportSettings | Mapping[str, Any]]

_DATAGRAM_SPACES = (PortSpace.UDP, PortSpace.IPOIB)


class Choice:
    """It never changes, so children share their listener's."""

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
