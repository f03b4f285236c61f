"""`rdmacm config check` and `rdmacm config schema`."""

from typing import Any

from rdmacm_core.cli.output import print_json
from rdmacm_core.config import EndpointConfig, load_config
from rdmacm_core.config.files import FORMAT_VERSION
from rdmacm_core.config.schema import file_schema
from rdmacm_core.endpoint.fabrics import named_transports
from rdmacm_core.transport.registry import registry


def check(path: str) -> None:
    """What it prints is itself a config file, with the same meaning but for a hidden secret."""
    endpoints = {name: _effective(config) for name, config in load_config(path).items()}
    print_json({"version": FORMAT_VERSION, "endpoints": endpoints})


def schema() -> None:
    print_json(file_schema())


def _effective(config: EndpointConfig) -> dict[str, Any]:
    config.load_secrets()  # A file that cannot be read is a mistake too.
    settings = config.model_dump(mode="json", exclude=set(config.settings))
    for name in sorted({*named_transports(config), *config.settings}):
        table = config.settings.get(name) or registry.plugin(name).settings()
        settings[name] = table.model_dump(mode="json")
    return settings
