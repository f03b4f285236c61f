"""The base of every settings model.

Settings arrive as text from URLs and the environment, so every field also reads its own text form.
Inside another model, pydantic reports a mistake with its location. Only the constructor and
`model_validate` turn that into `ConfigError`.
"""

import difflib
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from rdmacm_core.errors import ConfigError

_NOTHING = ("", "none", "null")

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 120
_repr.maxlevel = 2
quoted = _repr.repr
"""A value for a message: escaped, and of bounded length."""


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

    def located(self, given: object) -> ValidationError:
        """The same problems as pydantic reports them, each at its key."""
        errors: list[Any] = [
            {"type": "value_error", "loc": (key,), "input": given, "ctx": {"error": BadKey(text)}}
            for key, text in self.problems.items()
        ]
        return ValidationError.from_exception_data("settings", errors)


class BadKey(ConfigError):
    """A problem that is complete as it stands, with no value to put before it."""


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As `dict`, which would let the last of two equal keys win in silence."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise BadSettings({key: "is given twice"})
        table[key] = value
    return table


def as_table(value: object, key: str) -> Mapping[Any, Any]:
    """A table with nothing under it is None in YAML."""
    if value is not None and not isinstance(value, Mapping):
        raise BadSettings({key: f"must be a table of settings, not {quoted(value)}"})
    return value or {}


def from_json(value: Any) -> Any:
    """A table or a list that came as JSON, as it may in a variable. `[::1]:7471` is not JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("{", '["', "[ ", "[]", "[{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def split_list(value: Any) -> Any:
    """The items of a list that came as JSON or with commas, of which the last may trail."""
    value = from_json(value)
    return value.strip().removesuffix(",").split(",") if isinstance(value, str) else value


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
            value = [] if value.strip().lower() in _NOTHING else split_list(value)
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
        with _as_config_error():
            super().__init__(**values)

    # Or pydantic would call it for a nested value, and the error's location would be lost.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        """Return the settings that a mapping gives, or raise `ConfigError`."""
        with _as_config_error():
            return super().model_validate(obj, **options)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier version lacks the fields that were added since."""
        stored = vars(self.model_construct()) | state["__dict__"]
        super().__setstate__(state | {"__dict__": stored})

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, given: Any, handler: Any) -> Any:
        if isinstance(given, cls):
            return handler(given)
        try:
            settings = handler(cls._arrange(from_json(given)))
            settings._check_together()
        except BadSettings as error:
            raise error.located(given) from None
        except ValidationError as error:
            raise cls._with_known_keys(error) from None
        return settings

    @classmethod
    def _arrange(cls, given: Any) -> dict[str, Any]:
        """What was given, under the fields' own names."""
        if not isinstance(given, Mapping):
            raise BadKey(f"must be a table of settings, not {quoted(given)}")
        names = {name.lower(): name for name in cls.model_fields}
        return unique((names.get(tidy_key(key), str(key)), value) for key, value in given.items())

    @classmethod
    def _with_known_keys(cls, error: ValidationError) -> ValidationError:
        """Add to pydantic's "extra inputs are not permitted" which keys would be."""
        errors: list[Any] = error.errors()
        if not any(each["type"] == "extra_forbidden" for each in errors):
            return error
        for each in errors:
            if each["type"] == "extra_forbidden":
                advice = BadKey(unknown_key(each["loc"][-1], cls.model_fields))
                each |= {"type": "value_error", "ctx": {"error": advice}}
            else:
                each["type"] = PydanticCustomError(each["type"], each["msg"], each.get("ctx"))
        return ValidationError.from_exception_data(error.title, errors)

    def _check_together(self) -> None:
        """Raise `BadSettings` for fields that are each right and do not fit each other."""

    @field_validator("*", mode="before")
    @classmethod
    def _read_text(cls, value: Any, info: ValidationInfo) -> Any:
        return _read_as(cls.model_fields[str(info.field_name)].annotation, value)


@contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise BadSettings(dict(map(_explain, error.errors()))) from None


def _explain(error: Any) -> tuple[str, str]:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    value, cause = quoted(error["input"]), error.get("ctx", {}).get("error")
    if error["type"] == "missing":
        return key, "is required"
    if not isinstance(cause, Exception):
        return key, f"{value} is not valid. {error['msg']}"
    is_predicate = not isinstance(cause, BadKey) and str(cause).startswith(("must ", "is "))
    return key, f"{value} {cause}" if key and is_predicate else str(cause)


class TransportSettings(Settings):
    """The settings of one transport: a frozen pydantic model, with a default for every field.

    Its fields also read their text forms. Bad input and unknown keys raise `ConfigError`.
    """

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
