"""Stacks settings from several places, and remembers where each was written."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from rdmacm_core.address import Address
from rdmacm_core.config.urls import Query, is_socket_address, parse_target
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.settings import (
    BadSettings,
    Settings,
    as_table,
    from_json,
    quoted,
    split_list,
    tidy_key,
    unique,
)

_Model = TypeVar("_Model", bound=Settings)


class Layers:
    """Unchecked settings under flat keys, such as "linger" and "roce.tos". The last added wins."""

    def __init__(self, origin: str = "") -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {"": origin}

    def add(self, settings: Mapping[Any, Any], origin: str = "") -> None:
        """Add one place's settings. A URL in `address` brings its transport and its query."""
        try:
            layer = _flatten(settings.items())
            if layer.get("address") is not None:
                layer = _expand_address(layer)
        except BadSettings as error:
            raise ConfigError(error.describe({"": origin})) if origin else error from None
        self._stack(layer)
        self.origins |= dict.fromkeys(layer, origin)

    def add_checked(self, settings: Settings) -> None:
        self._stack(_flatten(_given(settings).items()))

    def build(self, model: type[_Model]) -> _Model:
        """Check the stacked settings. An error says where the bad one was written."""
        try:
            return model(**self.values)
        except BadSettings as error:
            raise ConfigError(error.describe(self.origins)) from None

    def _stack(self, layer: dict[str, Any]) -> None:
        if "transports" in layer and "address" not in layer and self.values.get("address"):
            # These transports override the schemes of the addresses below.
            self.values["address"] = tuple(
                each if each.opaque else each.on(None) for each in self.values["address"]
            )
        self.values |= layer


def _given(settings: Settings) -> dict[str, Any]:
    given = settings.model_fields_set.union(settings.model_extra or ())
    return {key: value for key, value in settings if key in given}


def _flatten(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    flat = []
    for written, value in pairs:
        key = ".".join(tidy_key(part) for part in str(written).split(".", 1))
        if key in map(tidy_key, registry.names()):
            table = _given(value) if isinstance(value, Settings) else from_json(value)
            flat += [
                (f"{key}.{tidy_key(name)}", each) for name, each in as_table(table, key).items()
            ]
        else:
            flat.append((key, value))
    return unique(flat)


def _expand_address(layer: dict[str, Any]) -> dict[str, Any]:
    addresses, query = _parse_addresses(layer["address"])
    from_query = _flatten(query)
    if "address" in from_query:
        raise BadSettings({"address": "cannot be set in a URL's query"})
    layer = from_query | layer | {"address": addresses}
    if addresses and all(address.transport for address in addresses):
        schemes = tuple(dict.fromkeys(address.transport for address in addresses))
        if layer.get("transports") is None:
            layer["transports"] = schemes
    return layer


def _parse_addresses(value: Any) -> tuple[tuple[Address, ...], Query]:
    text = value = from_json(value)
    if isinstance(value, str) and "://" not in value and "?" not in value:
        value = split_list(value)
    elif isinstance(value, str):
        value = re.split(r",(?=\s*[\w-]+://)", value)  # A query has commas of its own.
    elif is_socket_address(value) or not isinstance(value, list | tuple):
        value = [value]
    try:
        parsed = [parse_target(each) for each in value]
    except ConfigError as error:
        raise BadSettings({"address": str(error)}) from None
    if isinstance(text, str) and parsed[-1][0].port:
        for written, (address, _) in zip(value, parsed, strict=True):
            if not address.port and not address.opaque and not re.search(r":[0*]\s*$", written):
                problem = f"{address.host} has no port in {quoted(text)}; give each host its own"
                raise BadSettings({"address": problem})
    once = {(address, address.transport): address for address, _ in parsed}
    return tuple(once.values()), list(dict.fromkeys(pair for _, some in parsed for pair in some))
