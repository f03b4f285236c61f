"""Reads a value as a variable, a URL or a template spells it, before pydantic checks it.

pydantic turns text into numbers and booleans. This adds only what it lacks: any letter case for a
choice, "none", commas for a list, and 0x10 or 1e+06 for a count. It goes by a field's annotation,
so that a plugin's model needs no types of ours.
"""

import json
import re
from contextlib import suppress
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from rdmacm_core.errors import ConfigError

_NOTHING = ("", "none", "null")


def from_json(value: Any) -> Any:
    """A table or a list that came as JSON, as it may in a variable. `[::1]:7471` is not JSON."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and isinstance(parsed := json.loads(value), list | dict):
            return parsed
    return value


def split_list(value: Any) -> Any:
    """The items of a list that came as JSON or with commas, of which the last may trail."""
    value = from_json(value)
    return value.strip().removesuffix(",").split(",") if isinstance(value, str) else value


def read_as(annotation: Any, value: Any) -> Any:
    """Undo what writing does to a value: spaces, letter case, quotes, commas for a list."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    text = str(value).strip().lower() if isinstance(value, str | bool) else None
    if origin is Annotated:
        return read_as(arguments[0], value)
    if origin in (Union, UnionType):
        if NoneType in arguments and text in _NOTHING:
            return None
        others = [each for each in arguments if each is not NoneType]
        return read_as(others[0], value) if len(others) == 1 else value
    if origin is tuple and arguments[1:] == (...,):
        value = [] if text in _NOTHING else split_list(value)
        if isinstance(value, set | frozenset):
            raise ConfigError("must be a list, since a set has no order")
        if isinstance(value, list | tuple):
            return [read_as(arguments[0], item) for item in value]
    if text is None:
        return value
    if origin is Literal:
        return next((choice for choice in arguments if str(choice).lower() == text), text)
    if isinstance(value, bool) and annotation in (int, float):
        raise ConfigError("must be a number")
    if annotation is int and re.fullmatch(r"0x[0-9a-f]+|0o[0-7]+|0b[01]+", text):
        return int(text, 0)
    if annotation is int and re.fullmatch(r"\d+(\.\d+)?e\+?\d\d?", text):  # As Helm prints 1000000.
        return Decimal(text)
    if annotation is int and re.fullmatch(r"\d+\.000", text):
        raise ConfigError("must be a whole number, with no separators")
    return value.strip() if isinstance(value, str) else value
