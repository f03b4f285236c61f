"""Stacks settings from several places, and remembers where each was written.

Until they are checked, settings go by flat keys such as "linger" and "roce.tos", so that a later
place overrides a transport's table key by key.
"""

from collections.abc import Iterable
from typing import Any, TypeVar

from rdmacm_core.config.urls import parse_targets
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.settings import (
    BadSettings,
    Settings,
    as_table,
    from_json,
    tidy_key,
    unique,
)

Layer = tuple[str, Any]
"""Where some settings were written, and those settings: a mapping, or a checked model."""

_Model = TypeVar("_Model", bound=Settings)


def build(model: type[_Model], layers: Iterable[Layer], whole: str = "") -> _Model:
    """The last layer wins. An error says where the bad setting was written, or else `whole`."""
    values: dict[str, Any] = {}
    origins = {"": whole}
    for origin, settings in layers:
        try:
            layer = read_layer(settings)
        except BadSettings as error:
            raise ConfigError(error.describe({"": origin})) from None
        if "transports" in layer and "address" not in layer and values.get("address"):
            # These transports override the schemes of the addresses below.
            values["address"] = [it if it.opaque else it.on(None) for it in values["address"]]
        values |= layer
        origins |= dict.fromkeys(layer, origin)
    try:
        return model(**values)
    except BadSettings as error:
        raise ConfigError(error.describe(origins)) from None


def read_layer(settings: Any) -> dict[str, Any]:
    """One place's settings by flat key. A URL in `address` brings its transport and its query."""
    layer = _flatten(as_table(settings).items())
    if layer.get("address") is None:
        return layer
    try:
        addresses, query = parse_targets(layer["address"])
    except ConfigError as error:
        raise BadSettings({"address": str(error)}) from None
    from_query = _flatten(query)
    if "address" in from_query:
        raise BadSettings({"address": "cannot be set in a URL's query"})
    layer = from_query | layer | {"address": addresses}
    schemes = [address.transport for address in addresses]
    if schemes and all(schemes) and layer.get("transports") is None:
        layer["transports"] = schemes
    return layer


def _flatten(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    flat = []
    for written, value in pairs:
        key = ".".join(map(tidy_key, str(written).split(".", 1)))
        if key in map(tidy_key, registry.names()):
            table = as_table(from_json(value), key)
            flat += [(f"{key}.{tidy_key(name)}", each) for name, each in table.items()]
        else:
            flat.append((key, value))
    return unique(flat)
