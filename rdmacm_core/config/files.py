"""Config files: `[defaults]`, then `[endpoints.NAME]`, then the environment."""

import os
import textwrap
from collections.abc import Mapping
from types import MappingProxyType

from rdmacm_core.config.environment import read_variables
from rdmacm_core.config.formats import read_document
from rdmacm_core.config.layers import build
from rdmacm_core.config.model import EndpointConfig
from rdmacm_core.config.schema import ConfigFile
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.settings import as_config_error, as_table, did_you_mean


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
            file = ConfigFile.model_validate(as_table(read_document(path), "the file"))
    except ValueError as error:
        raise ConfigError(textwrap.indent(str(error), f"{path}: ")) from error.__cause__
    variables = read_variables(EndpointConfig.model_fields, file.endpoints)
    endpoints = _Endpoints()
    endpoints.path = path
    problems: list[str] = []
    for name, table in file.endpoints.items():
        origin = f"endpoints.{name}"
        layers = [("defaults", file.defaults), (origin, table), *variables[None], *variables[name]]
        try:
            endpoints[name] = build(EndpointConfig, layers, origin)
        except ConfigError as error:
            problems += str(error).splitlines()
    if problems:
        raise ConfigError(textwrap.indent("\n".join(dict.fromkeys(problems)), f"{path}: "))
    return MappingProxyType(endpoints)
