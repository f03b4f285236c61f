"""The JSON Schema of a config file, with a table for each installed plugin."""

from typing import Any

from pydantic.json_schema import models_json_schema

from rdmacm_core.config.files import FORMAT_VERSION
from rdmacm_core.config.model import EndpointConfig

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def file_schema() -> dict[str, Any]:
    """It describes the tidy way to write a file. `load_config` forgives more."""
    references, shared = models_json_schema([(EndpointConfig, "validation")])
    endpoint = references[EndpointConfig, "validation"]
    shared["$defs"]["EndpointConfig"]["type"] = "object"  # In a file, a URL is no endpoint.
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "rdmacm config file",
        "type": "object",
        "properties": {
            "$schema": {"type": "string"},
            "version": {"const": FORMAT_VERSION},
            "defaults": endpoint,
            "endpoints": {"type": "object", "additionalProperties": endpoint, "minProperties": 1},
        },
        "required": ["endpoints"],
        "additionalProperties": False,
        **_name_bounds(shared),
    }


def _name_bounds(node: Any) -> Any:
    """pydantic leaves the bounds of an optional Size or Duration under its own names."""
    if isinstance(node, list):
        return [_name_bounds(item) for item in node]
    if not isinstance(node, dict):
        return node
    names = _BOUNDS if "anyOf" in node else {}
    return {names.get(key, key): _name_bounds(value) for key, value in node.items()}
