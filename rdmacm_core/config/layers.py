"""Stacks settings from several places, and remembers where each was written.

Until they are checked, settings go by flat keys such as "linger" and "roce.tos", so that a later
place overrides a transport's table key by key.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from rdmacm_core.config.urls import parse_targets
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.settings import (
    Settings,
    as_config_error,
    as_table,
    mistake,
    names_in,
    tidy_key,
    unique,
)
from rdmacm_core.transport.spelling import from_json

Layer = tuple[str, Any]
"""Where some settings were written, and those settings: a mapping, or a checked model."""

_Model = TypeVar("_Model", bound=Settings)
# Two ways to give one thing, so either overrides both.
_SECRET_KEYS = ("secret", "secret_file")


class Table(dict[str, Any]):
    """A transport's unchecked settings."""

    def __init__(self, transport: str) -> None:
        self.transport = transport


def build(model: type[_Model], layers: Iterable[Layer], whole: str = "") -> _Model:
    """The last layer wins. An error says where the bad setting was written, or else `whole`."""
    values: dict[str, Any] = {}
    origins = {"": whole}
    for origin, settings in layers:
        with as_config_error({"": origin}):
            layer = read_layer(model, settings)
        if "transports" in layer and "address" not in layer and values.get("address"):
            # These transports override the schemes of the addresses below.
            values["address"] = [it if it.opaque else it.on(None) for it in values["address"]]
        if any(layer.get(key) is not None for key in _SECRET_KEYS):
            values = {key: value for key, value in values.items() if key not in _SECRET_KEYS}
        values |= layer
        origins |= dict.fromkeys(layer, origin)
    # Not `model(...)`: a subclass's constructor may take other arguments.
    built = model.__new__(model)
    with as_config_error(origins):
        BaseModel.__init__(built, **nest(values))
    return built


def read_layer(model: type[Settings], settings: Any) -> dict[str, Any]:
    """One place's settings by flat key. A URL in `address` brings its transport and its query."""
    layer = flatten(model, settings)
    if layer.get("address") is None:
        return layer
    try:
        addresses, query = parse_targets(layer["address"])
    except ConfigError as error:
        raise mistake("address", layer["address"], str(error)) from None
    from_query = _flatten(query, names_in(model))
    if "address" in from_query:
        raise mistake("address", layer["address"], "cannot be set in a URL's query")
    layer = from_query | layer | {"address": addresses}
    schemes = [address.transport for address in addresses]
    if schemes and all(schemes) and layer.get("transports") is None:
        layer["transports"] = schemes
    return layer


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Put keys such as "roce.tos" back into their tables."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        name, _, rest = key.partition(".")
        if name in registry.names():
            nested.setdefault(name, Table(name))[rest] = value
        else:
            nested[key] = value
    return nested


def flatten(model: type[Settings], settings: Any) -> dict[str, Any]:
    return _flatten(as_table(settings).items(), names_in(model))


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _flatten(pairs: Iterable[tuple[Any, Any]], names: Mapping[str, str]) -> dict[str, Any]:
    flat = []
    for written, value in pairs:
        head, dot, rest = map(tidy_key, str(written).partition("."))
        key = names.get(head, head) + dot + rest
        if key in registry.names():
            table = as_table(None if is_blank(value) else from_json(value), key)
            flat += [(f"{key}.{tidy_key(name)}", each) for name, each in table.items()]
        else:
            flat.append((key, value))
    return unique(flat)
