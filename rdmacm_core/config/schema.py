"""The outline of a config file: one model checks it and gives its JSON Schema."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, SkipValidation

from rdmacm_core.config.model import EndpointConfig
from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.settings import Settings, as_table, quoted, unique

FORMAT_VERSION = 1


def _readable(version: int) -> int:
    if version != FORMAT_VERSION:
        raise ConfigError(f"this rdmacm reads version {FORMAT_VERSION}, not {version}")
    return version


def _by_name(endpoints: object) -> dict[str, Any]:
    tables = unique((str(name).strip(), table) for name, table in as_table(endpoints).items())
    if not "".join(tables).isprintable():
        raise ConfigError(f"a name cannot be printed, among {quoted(list(tables))}")
    return tables


_Version = Annotated[int, AfterValidator(_readable)]
# A table is checked once it is stacked with the others. In a file, a URL is no endpoint.
_Table = Annotated[EndpointConfig, SkipValidation, Field(json_schema_extra={"type": "object"})]


class ConfigFile(Settings, title="rdmacm config file"):
    schema_url: SkipValidation[str] = Field("", alias="$schema")
    version: _Version = Field(FORMAT_VERSION, json_schema_extra={"const": FORMAT_VERSION})
    defaults: _Table = Field(default_factory=EndpointConfig)
    endpoints: Annotated[dict[str, _Table], Field(min_length=1), BeforeValidator(_by_name)]


def file_schema() -> dict[str, Any]:
    """It describes the tidy way to write a file. `load_config` forgives more."""
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect} | ConfigFile.model_json_schema()
