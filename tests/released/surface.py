"""Prints, as JSON, each public name of the packages with the parameters of what can be called."""

import importlib
import inspect
import json
import pkgutil
import sys

ROOTS = ["rdmacm_core", "rdmacm_ib", "rdmacm_iwarp", "rdmacm_roce"]


def parameters(value):
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [(p.name, p.kind.name, p.default is not p.empty) for p in found]


def packages():
    for root in map(importlib.import_module, ROOTS):
        yield root
        for found in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            if found.ispkg:
                yield importlib.import_module(found.name)


def surface():
    for package in packages():
        for name in getattr(package, "__all__", ()):
            value = getattr(package, name)
            yield f"{package.__name__}.{name}", parameters(value)
            for member in dir(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    attribute = inspect.getattr_static(value, member, None)
                    yield f"{package.__name__}.{name}.{member}", parameters(attribute)


json.dump(dict(surface()), sys.stdout)
