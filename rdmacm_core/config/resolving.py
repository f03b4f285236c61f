"""Turns the arguments of `listen` and `connect` into one EndpointConfig."""

import marshal
from collections.abc import Mapping
from typing import Any

from rdmacm_core.address import Address
from rdmacm_core.config.layers import build
from rdmacm_core.config.model import EndpointConfig
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.settings import quoted

Target = str | Address | tuple[Any, ...] | EndpointConfig | None

_CACHE_SIZE = 512
# An entry also keeps alive the arguments whose ids are in its key.
_cache: dict[object, tuple[EndpointConfig, object]] = {}


def resolve(
    target: Target, config: EndpointConfig | None, overrides: Mapping[str, Any]
) -> EndpointConfig:
    """Keywords override the target, which overrides the config. A repeat costs a look-up."""
    if config is None and not overrides and isinstance(target, EndpointConfig):
        return target
    # Values may be equal and not mean the same, as 1 and True. Their marshalled forms differ.
    try:
        where = id(target) if isinstance(target, EndpointConfig) else repr(target)
        key = where, id(config), marshal.dumps(dict(overrides)), registry.removals
    except ValueError:  # It is not plain data.
        return _resolve(target, config, overrides)
    if not (known := _cache.get(key)):
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        known = _cache[key] = _resolve(target, config, overrides), (target, config)
    return known[0]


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
