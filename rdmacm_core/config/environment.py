"""The `RDMACM_*` variables that are settings."""

import difflib
import logging
import os
import re
from collections.abc import Collection

from rdmacm_core.config.layers import Layer
from rdmacm_core.config.secret import secret_variables
from rdmacm_core.transport.registry import registry

log = logging.getLogger("rdmacm.config")

_PREFIX = "RDMACM_"


def read_variables(
    fields: Collection[str], endpoints: Collection[str] = ()
) -> dict[str | None, list[Layer]]:
    """A layer for each, under the endpoint that it is for, or under None if it is for all."""
    found: dict[str | None, list[Layer]] = {endpoint: [] for endpoint in (None, *endpoints)}
    secret_variables()  # Empty or at odds, they are an error.
    for name, value in sorted(os.environ.items()):
        if not name.startswith(_PREFIX) or not value.strip():
            continue
        parts = name.removeprefix(_PREFIX).lower().split("__")
        if parts[0] == "endpoints" and len(parts) > 2:
            named = [each for each in endpoints if _spelling(each) == parts[1]]
            for endpoint in named:
                found[endpoint].append((f"variable {name}", {".".join(parts[2:]): value}))
            if endpoints and not named:
                log.warning("%r is ignored: the file has no such endpoint", name)
        elif len(parts) > 1 or parts[0] in fields:
            found[None].append((f"variable {name}", {".".join(parts): value}))
        # Not an error, since the prefix also serves things that are not settings.
        elif meant := _near_miss(parts[0], fields):
            log.warning("%r is ignored; did you mean %s%s?", name, _PREFIX, meant.upper())
    return found


def _spelling(endpoint: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", endpoint.lower())


def _near_miss(key: str, fields: Collection[str]) -> str | None:
    table, _, rest = key.partition("_")
    if table in registry.names():
        return f"{table}__{rest}" if rest in registry.plugin(table).settings.model_fields else None
    return next(iter(difflib.get_close_matches(key, fields, 1, 0.8)), None)
