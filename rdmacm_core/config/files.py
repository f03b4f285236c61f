"""Config files: `[defaults]`, then `[endpoints.NAME]`, then the environment."""

import difflib
import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from rdmacm_core.config.environment import read_variables
from rdmacm_core.config.formats import read_document
from rdmacm_core.config.layers import Layers
from rdmacm_core.config.model import EndpointConfig
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.settings import quoted, tidy_key, unknown_key

FORMAT_VERSION = 1
_SECTIONS = ("$schema", "version", "defaults", "endpoints")


class UnknownEndpoint(ConfigError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class _Endpoints(dict[str, EndpointConfig]):
    path: str

    def __missing__(self, name: object) -> EndpointConfig:
        nearest = difflib.get_close_matches(str(name), self, 1)
        hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
        names = ", ".join(map(repr, self))
        raise UnknownEndpoint(f"{self.path} has no endpoint {name!r}{hint}; it has {names}")


def load_config(path: str | os.PathLike[str]) -> Mapping[str, EndpointConfig]:
    """Read a TOML, YAML or JSON file's endpoints by name, with `RDMACM_*` variables on top."""
    path = os.fspath(path)
    try:
        defaults, tables = _sections(read_document(path))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error.__cause__
    variables = read_variables(EndpointConfig.model_fields, tables)
    endpoints = _Endpoints()
    endpoints.path = path
    problems: list[str] = []
    for name, table in tables.items():
        origin = f"{path}: endpoints.{name}"
        layers = Layers(origin)
        try:
            layers.add(defaults, f"{path}: defaults")
            layers.add(table, origin)
            for variable in variables:
                if variable.applies_to(name):
                    layers.add({variable.key: variable.value}, f"{path}: variable {variable.name}")
            endpoints[name] = layers.build(EndpointConfig)
        except ConfigError as error:
            problems += str(error).splitlines()
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(problems)))
    return MappingProxyType(endpoints)


def _sections(document: object) -> tuple[Mapping[str, Any], dict[str, Mapping[str, Any]]]:
    sections: dict[str, Any] = {}
    for key, value in _table(document, "the file").items():
        if tidy_key(key) in sections:
            raise ConfigError(f"{quoted(key)} is given twice")
        sections[tidy_key(key)] = value
    # First, since a later format may have keys that this one lacks.
    version = sections.get("version", FORMAT_VERSION)
    if quoted(version).strip("' ") not in ("1", "1.0"):
        raise ConfigError(f"version: this rdmacm reads version 1, not {quoted(version)}")
    for key in sections:
        if key in EndpointConfig.model_fields or key in registry.names():
            raise ConfigError(f"{key}: a setting belongs under [defaults] or [endpoints.NAME]")
        if key not in _SECTIONS:
            raise ConfigError(f"{quoted(key)}: {unknown_key(key, _SECTIONS[1:])}")
    tables: dict[str, Mapping[str, Any]] = {}
    for key, value in _table(sections.get("endpoints"), "endpoints").items():
        name = str(key).strip()
        if name in tables or not name.isprintable():
            raise ConfigError(f"endpoints: the name {quoted(name)} is given twice or unprintable")
        tables[name] = _table(value, f"endpoints.{name}")
    if not tables:
        raise ConfigError("it has no endpoint; add a table such as [endpoints.storage]")
    return _table(sections.get("defaults"), "defaults"), tables


def _table(value: object, what: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"{what} must be a table, not {quoted(value)}")
    return value or {}
