"""The base of every settings model, and the field types that people write by hand.

Settings arrive as text from URLs and the environment, so every field also reads its own text form.
"""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from rdmacm_core.errors import ConfigError

_QUANTITY = re.compile(r"([+-]?(?:\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d\d?)?)\s*(\D*)")
_SECONDS = {
    name: Fraction(seconds)
    for names, seconds in (
        ("us μs usec microsecond microseconds", "1e-6"),
        ("ms msec millisecond milliseconds", "1e-3"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hour hours", "3600"),
        ("d day days", "86400"),
    )
    for name in names.split()
}
_BYTES = dict.fromkeys(("b", "byte", "bytes"), 1) | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("i", 1024), ("ib", 1024))
}
# poll() counts milliseconds in 31 bits, which is a little under 25 days.
_LONGEST_DURATION = 24 * 86400
_NOTHING = ("", "none", "null")

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 120
_repr.maxlevel = 2
quoted = _repr.repr
"""A value for a message: escaped, and of bounded length."""


def _quantity(text: str, units: Mapping[str, Fraction | int]) -> Fraction | None:
    match = _QUANTITY.fullmatch(text.strip().casefold())
    if not match or (match[2] and match[2] not in units):
        return None
    return Fraction(match[1].replace("_", "")) * units.get(match[2], 1)


def parse_duration(value: Any) -> Any:
    """Turn text or a timedelta into seconds. Anything else is left for pydantic to check."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    if (seconds := _quantity(value, _SECONDS)) is None:
        raise ConfigError("must be a duration such as 1.5, '2s' or '250 ms' (us, ms, s, min, h, d)")
    return float(seconds)


def parse_size(value: Any) -> Any:
    """Turn text into bytes. Anything else is left for pydantic to check."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if (size := _quantity(text, _BYTES)) is None:
        if _quantity(text + "b", _BYTES) is not None:
            number, prefix = text[:-1].strip(), text[-1].upper()
            raise ConfigError(f"is ambiguous: write '{number} {prefix}iB' or '{number} {prefix}B'")
        raise ConfigError("must be a size such as 4096, '64 KiB' or '1 GB'")
    # In "1.000" the point may be a thousands separator.
    if size.denominator != 1 or re.fullmatch(r"\d+\.000", text):
        raise ConfigError("must be a whole number of bytes, with no separators")
    return int(size)


@dataclass(frozen=True)
class _OrText:
    """Tells the JSON Schema that a number may be written with a unit."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [handler(schema), {"type": "string", "pattern": r"^\s*[0-9.]"}]}


Duration = Annotated[
    float,
    Field(ge=0, le=_LONGEST_DURATION, allow_inf_nan=False),
    BeforeValidator(parse_duration),
    _OrText(),
]
"""Seconds, or text such as "2s" or "250 ms"."""
Size = Annotated[int, Field(ge=0), BeforeValidator(parse_size), _OrText()]
"""Bytes, or text such as "64 KiB"."""


def tidy_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def unknown_key(key: str, known: Iterable[str]) -> str:
    """What to say of a key that does not exist."""
    names = sorted(known)
    nearest = difflib.get_close_matches(key[:100], names, 1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return f"unknown key{hint}; allowed: {', '.join(names) or 'none'}"


class BadSettings(ConfigError):
    """Holds what is wrong by key, so that a caller can add where each key was written."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return self.describe({})

    def describe(self, origins: Mapping[str, str]) -> str:
        lines = []
        for key, text in self.problems.items():
            origin = origins.get(key) or origins.get(key.partition(".")[0]) or origins.get("")
            name = key if key.isprintable() and len(key) < 120 else quoted(key)
            lines.append(": ".join(part for part in (origin, name, text) if part))
        return "\n".join(lines)


def _read_as(annotation: Any, value: Any) -> Any:
    """Undo what writing does to a value: spaces, letter case, quotes, commas for a list."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _read_as(arguments[0], value)
    if origin in (Union, UnionType):
        if NoneType in arguments and isinstance(value, str) and value.strip().lower() in _NOTHING:
            return None
        others = [each for each in arguments if each is not NoneType]
        return _read_as(others[0], value) if len(others) == 1 else value
    if origin is tuple and arguments[1:] == (...,):
        if isinstance(value, str):
            value = [] if value.strip().lower() in _NOTHING else value.split(",")
        if isinstance(value, set | frozenset):
            raise ConfigError("must be a list, since a set has no order")
        if isinstance(value, list | tuple):
            return [_read_as(arguments[0], item) for item in value]
    if isinstance(value, bool) and annotation in (int, float):
        raise ConfigError("must be a number")
    if origin is Literal and isinstance(value, str | bool):
        text = str(value).strip().lower()
        return next((choice for choice in arguments if str(choice).lower() == text), text)
    if not isinstance(value, str):
        return value
    if annotation is int and re.fullmatch(r"0x[0-9a-f]+|0o[0-7]+|0b[01]+", value.strip().lower()):
        return int(value, 0)
    if annotation is int and re.fullmatch(r"\d+\.000", value.strip()):
        raise ConfigError("must be a whole number, with no separators")
    return value.strip()


class Settings(BaseModel):
    """Frozen and strict about unknown keys. Bad input raises `ConfigError`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        names = {name.lower(): name for name in type(self).model_fields}
        tidied: dict[str, Any] = {}
        for key, value in values.items():
            name = names.get(tidy_key(key), key)
            if name in tidied:
                raise BadSettings({name: "is given twice"})
            tidied[name] = value
        try:
            super().__init__(**tidied)
        except ValidationError as error:
            raise BadSettings(dict(map(self._explain, error.errors()))) from None

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        if isinstance(obj, cls):
            return obj
        if not isinstance(obj, Mapping):
            raise BadSettings({"": f"must be a table of settings, not {quoted(obj)}"})
        return cls(**{str(key): value for key, value in obj.items()})

    @field_validator("*", mode="before")
    @classmethod
    def _read_text(cls, value: Any, info: ValidationInfo) -> Any:
        return _read_as(cls.model_fields[str(info.field_name)].annotation, value)

    @classmethod
    def _explain(cls, error: Any) -> tuple[str, str]:
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        if error["type"] == "extra_forbidden":
            return key, unknown_key(key, cls.model_fields)
        if error["type"] == "missing":
            return key, "is required"
        text = re.sub(r"^Value error, |, unable to .*", "", error["msg"])
        if text.startswith("Input should "):
            text = "must " + text.removeprefix("Input should ").replace("tuple", "list")
        is_predicate = key and text.startswith(("must ", "is "))
        return key, f"{quoted(error['input'])} {text}" if is_predicate else text


class TransportSettings(Settings):
    """The settings of one transport."""

    # A field's docstring becomes its description in the schema.

    backend_only: ClassVar[Mapping[str, str]] = {}
    """Fields that just one backend can honour, each with that backend's name."""

    def check_backend(self, transport: str, backend: str) -> None:
        """Raise `ConfigError` if a field is changed that this backend would ignore."""
        for name in self.model_fields_set:
            only = self.backend_only.get(name, backend)
            if only != backend and getattr(self, name) != type(self).model_fields[name].default:
                raise ConfigError(
                    f"{transport}.{name} works only on the {only} backend, and the {backend} "
                    f"backend was chosen; remove it, or set backend={only}"
                )
