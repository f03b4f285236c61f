"""Turns the arguments of `listen` and `connect` into one EndpointConfig."""

from collections.abc import Mapping
from typing import Any

from rdmacm_core.address import Address
from rdmacm_core.config.layers import build
from rdmacm_core.config.model import EndpointConfig
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.settings import Settings, as_table, quoted

Target = str | Address | tuple[Any, ...] | EndpointConfig | None

_CACHE_SIZE = 512
_cache: dict[object, EndpointConfig] = {}


def resolve(
    target: Target, config: EndpointConfig | None, overrides: Mapping[str, Any]
) -> EndpointConfig:
    """Keywords override the target, which overrides the config. A repeat is not checked again."""
    if config is None and not overrides and isinstance(target, EndpointConfig):
        return target
    rest = (_key(config), _key(dict(overrides))) if overrides or config is not None else None
    key = target if type(target) is str else _key(target), rest, registry.removals
    try:
        known = _cache.get(key)
    except TypeError:  # A value cannot be hashed.
        return _resolve(target, config, overrides)
    if known is None:
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        known = _cache[key] = _resolve(target, config, overrides)
    return known


def _key(value: object) -> object:
    """Equal only for values that mean the same, which 1 and True do not."""
    kind = type(value)
    match value:
        case str() | int() | float() | None:
            return kind, value
        case dict():
            return tuple((name, _key(each)) for name, each in value.items())
        case list() | tuple():
            return kind, *map(_key, value)
        case Address():
            return kind, value, value.transport
        case Settings():
            return kind, _key(as_table(value))
    return kind, value


def _resolve(
    target: Target, config: EndpointConfig | None, overrides: Mapping[str, Any]
) -> EndpointConfig:
    if not isinstance(config, EndpointConfig | None):
        raise ConfigError(
            "config must be an EndpointConfig, such as load_config(path)[name], "
            f"not {type(config).__name__}"
        )
    # A subclass has fields and defaults of its own.
    model = type(config) if config else EndpointConfig
    if isinstance(target, model):
        model = type(target)
    place = target if isinstance(target, EndpointConfig | None) else {"address": target}
    origin = quoted(target) if isinstance(target, str) else ""
    return build(model, [("", config), (origin, place), ("", overrides)])
