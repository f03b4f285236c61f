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
# What Kubernetes sets in every pod for a Service whose name starts with "rdmacm".
_KUBERNETES = re.compile(
    r"\w*[^_]_(SERVICE_(HOST|PORT\w*)=.*|PORT_\d+_(TCP|UDP|SCTP)\w*=.*|PORT=(tcp|udp|sctp)://.*)"
)


def read_variables(
    fields: Collection[str], endpoints: Collection[str] = ()
) -> dict[str | None, list[Layer]]:
    """A layer for each, under the endpoint that it is for, or under None if it is for all."""
    found: dict[str | None, list[Layer]] = {endpoint: [] for endpoint in (None, *endpoints)}
    secret_variables()  # Empty or at odds, they are an error.
    for name, value in sorted(os.environ.items()):
        if not name.upper().startswith(_PREFIX) or not value.strip():
            continue
        if _KUBERNETES.fullmatch(f"{name}={value}"):
            continue
        parts = name[len(_PREFIX) :].lower().split("__")
        if not name.startswith(_PREFIX):
            _warn_of_near_miss(name, fields, endpoints)
        elif parts[0] == "endpoints" and len(parts) > 2:
            named = [each for each in endpoints if _spelling(each) == parts[1]]
            for endpoint in named:
                found[endpoint].append((f"variable {name}", {".".join(parts[2:]): value}))
            if endpoints and not named:
                log.warning("%r is ignored: the file has no such endpoint", name)
        elif len(parts) > 1 or parts[0] in fields:
            found[None].append((f"variable {name}", {".".join(parts): value}))
        else:
            _warn_of_near_miss(name, fields, endpoints)
    return found


def _spelling(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower())


def _warn_of_near_miss(name: str, fields: Collection[str], endpoints: Collection[str]) -> None:
    """Not an error, since the prefix also serves things that are not settings."""
    key = name[len(_PREFIX) :].lower().removeprefix("defaults_")
    meanings = _meanings(fields)
    scopes = {"": ""}
    if key.startswith("endpoint") and not endpoints:  # There is no file, so any name will do.
        endpoints = key.split("_")[1:2]
    for endpoint in map(_spelling, endpoints):
        heads = (f"{head}{endpoint}_" for head in ("endpoints_", "endpoint_", ""))
        scopes |= dict.fromkeys(heads, f"endpoints__{endpoint}__")
    for head in sorted(filter(key.startswith, scopes), key=len, reverse=True):
        if nearest := difflib.get_close_matches(key.removeprefix(head), meanings, 1, 0.8):
            meant = (f"{_PREFIX}{scopes[head]}{each}".upper() for each in meanings[nearest[0]])
            log.warning("%r is ignored; did you mean %s?", name, " or ".join(meant))
            return
    if key.startswith("endpoint"):
        log.warning("%r is ignored; the form is %sENDPOINTS__NAME__KEY", name, _PREFIX)


def _meanings(fields: Collection[str]) -> dict[str, list[str]]:
    """The keys that each loose spelling may stand for, such as roce__tos for tos and roce_tos."""
    meanings = {field: [field] for field in fields}
    for plugin in registry.plugins():
        table = _spelling(plugin.name)
        for field in plugin.settings.model_fields:
            for loose in {field, f"{table}_{field}"} - {*fields}:
                meanings.setdefault(loose, []).append(f"{table}__{field}")
    return meanings
