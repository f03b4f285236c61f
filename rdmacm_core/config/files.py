"""Config files: `[defaults]`, then `[endpoints.NAME]`, then the environment."""

import os
from collections.abc import Mapping
from types import MappingProxyType

from rdmacm_core.config.environment import read_variables
from rdmacm_core.config.formats import read_document
from rdmacm_core.config.layers import Layer, build, flatten, is_blank
from rdmacm_core.config.model import EndpointConfig
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.registry import registry
from rdmacm_core.transport.settings import (
    as_config_error,
    as_table,
    did_you_mean,
    quoted,
    tidy_key,
    unique,
    unknown_key,
)

FORMAT_VERSION = 1
_SECTIONS = ("$schema", "version", "defaults", "endpoints")


class UnknownEndpoint(ConfigError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class _Endpoints(dict[str, EndpointConfig]):
    path: str

    def __missing__(self, name: object) -> EndpointConfig:
        hint, names = did_you_mean(str(name), self), ", ".join(map(repr, self))
        raise UnknownEndpoint(f"{self.path} has no endpoint {name!r}{hint}; it has {names}")


def load_config(path: str | os.PathLike[str]) -> Mapping[str, EndpointConfig]:
    """Read a TOML, YAML or JSON file's endpoints by name, with `RDMACM_*` variables on top."""
    path = os.fspath(path)
    try:
        with as_config_error({}):
            defaults, tables = _sections(read_document(path))
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from error.__cause__
    variables = read_variables(EndpointConfig.model_fields, tables)
    endpoints = _Endpoints()
    endpoints.path = path
    problems: list[str] = []
    for name, table in tables.items():
        origin = f"endpoints.{name}"
        try:
            layers = [_filled_in("defaults", defaults), _filled_in(origin, table)]
            layers += [*variables[None], *variables[name]]
            endpoints[name] = build(EndpointConfig, layers, origin)
        except ConfigError as error:
            problems += [f"{path}: {line}" for line in str(error).splitlines()]
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(problems)))
    return MappingProxyType(endpoints)


def _filled_in(origin: str, table: object) -> Layer:
    """Without what a template left empty, unless that means something or might let everyone in."""
    with as_config_error({"": origin}):
        settings = flatten(EndpointConfig, table)
    return origin, {key: value for key, value in settings.items() if not _is_unset(key, value)}


def _is_unset(key: str, value: object) -> bool:
    if not is_blank(value) or key in ("allow", "secret", "secret_file"):
        return False
    table, _, name = key.rpartition(".")
    model = registry.plugin(table).settings if table in registry.names() else EndpointConfig
    try:
        EndpointConfig(**{key: value})
    except ConfigError:
        return name in model.model_fields and (not table or model is not EndpointConfig)
    return False


def _sections(document: object) -> tuple[object, dict[str, object]]:
    sections = unique((tidy_key(key), each) for key, each in as_table(document, "the file").items())
    # First, since a later format may have keys that this one lacks.
    version = sections.get("version", FORMAT_VERSION)
    if quoted(version).strip("' ") not in ("1", "1.0"):
        raise ConfigError(f"version: this rdmacm reads version 1, not {quoted(version)}")
    for key in sections:
        if key in EndpointConfig.model_fields or key in registry.names():
            raise ConfigError(f"{key}: a setting belongs under [defaults] or [endpoints.NAME]")
        if key not in _SECTIONS:
            raise ConfigError(f"{quoted(key)}: {unknown_key(key, _SECTIONS[1:])}")
    endpoints = as_table(sections.get("endpoints"), "endpoints")
    tables = unique((str(name).strip(), table) for name, table in endpoints.items())
    if not tables:
        raise ConfigError("it has no endpoint; add a table such as [endpoints.storage]")
    if not "".join(tables).isprintable():
        raise ConfigError(f"endpoints: a name cannot be printed, among {quoted(list(tables))}")
    return sections.get("defaults"), tables
