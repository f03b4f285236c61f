"""The JSON Schema of a config file, with a table for each installed plugin."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from rdmacm_core.config.files import FORMAT_VERSION
from rdmacm_core.config.model import EndpointConfig

# In a file, a URL is no endpoint.
_Table = Annotated[EndpointConfig, Field(json_schema_extra={"type": "object"})]


class _File(BaseModel, extra="forbid", title="rdmacm config file"):
    schema_url: str = Field("", alias="$schema")
    version: int = Field(FORMAT_VERSION, json_schema_extra={"const": FORMAT_VERSION})
    defaults: _Table = Field(default_factory=EndpointConfig)
    endpoints: dict[str, _Table] = Field(min_length=1)


def file_schema() -> dict[str, Any]:
    """It describes the tidy way to write a file. `load_config` forgives more."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | _File.model_json_schema()
