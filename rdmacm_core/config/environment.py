"""The `RDMACM_*` variables that are settings."""

import difflib
import logging
import os
import re
from collections.abc import Collection
from typing import NamedTuple

from rdmacm_core.transport.registry import registry

log = logging.getLogger("rdmacm.config")

_PREFIX = "RDMACM_"


class Variable(NamedTuple):
    name: str
    key: str
    value: str
    endpoint: str | None = None
    """The one endpoint that it is confined to, as a variable spells that."""

    def applies_to(self, endpoint: str) -> bool:
        return self.endpoint in (None, _spelling(endpoint))


def read_variables(fields: Collection[str], endpoints: Collection[str] = ()) -> list[Variable]:
    """The variables for any endpoint, and then those for one of `endpoints`, which thus win."""
    general, confined = [], []
    for name, value in sorted(os.environ.items()):
        if not name.startswith(_PREFIX) or not value.strip():
            continue
        parts = name.removeprefix(_PREFIX).lower().split("__")
        if parts[0] == "endpoints" and len(parts) > 2:
            if parts[1] in map(_spelling, endpoints):
                confined.append(Variable(name, ".".join(parts[2:]), value, parts[1]))
            elif endpoints:
                log.warning("%r is ignored: the file has no such endpoint", name)
        elif len(parts) > 1 or parts[0] in fields:
            general.append(Variable(name, ".".join(parts), value))
        # Not an error, since the prefix also serves things that are not settings.
        elif meant := _near_miss(parts[0], fields):
            log.warning("%r is ignored; did you mean %s%s?", name, _PREFIX, meant.upper())
    return general + confined


def _spelling(endpoint: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", endpoint.lower())


def _near_miss(key: str, fields: Collection[str]) -> str | None:
    table, _, rest = key.partition("_")
    if table in registry.names():
        return f"{table}__{rest}" if rest in registry.plugin(table).settings.model_fields else None
    return next(iter(difflib.get_close_matches(key, fields, 1, 0.8)), None)
