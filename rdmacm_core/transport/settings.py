"""The base of every settings model.

Settings arrive as text from URLs and the environment, so every field also reads its own text form.
Inside another model, pydantic reports a mistake with its location. Only the constructor and
`model_validate` turn that into `ConfigError`.
"""

import difflib
import json
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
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
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 120
_repr.maxlevel = 2
quoted = _repr.repr
"""A value for a message: escaped, and of bounded length."""


def tidy_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:100], known, 1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def unknown_key(key: str, known: Collection[str]) -> str:
    """What to say of a key that does not exist."""
    return f"unknown key{did_you_mean(key, known)}; allowed: {', '.join(sorted(known)) or 'none'}"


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
            within = (it for head, it in origins.items() if f"{key}.".startswith(f"{head}."))
            origin = next(within, "") or origins.get("")
            name = key if key.isprintable() and len(key) < 120 else quoted(key)
            lines.append(": ".join(part for part in (origin, name, text) if part))
        return "\n".join(lines)


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As `dict`, which would let the last of two equal keys win in silence."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise BadSettings({key: "is given twice"})
        table[key] = value
    return table


def as_table(value: object, key: str = "") -> Mapping[Any, Any]:
    """A model counts as the settings that it was given. An empty table is None in YAML."""
    if isinstance(value, Settings):
        given = {name: each for name, each in value if name in value.model_fields_set}
        return given | (value.model_extra or {})
    if value is not None and not isinstance(value, Mapping):
        raise BadSettings({key: f"must be a table of settings, not {quoted(value)}"})
    return value or {}


def from_json(value: Any) -> Any:
    """A table or a list that came as JSON, as it may in a variable. `[::1]:7471` is not JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(parsed := json.loads(value), list | dict):
            return parsed
    return value


def split_list(value: Any) -> Any:
    """The items of a list that came as JSON or with commas, of which the last may trail."""
    value = from_json(value)
    return value.strip().removesuffix(",").split(",") if isinstance(value, str) else value


def _read_as(annotation: Any, value: Any) -> Any:
    """Undo what writing does to a value: spaces, letter case, quotes, commas for a list."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    text = str(value).strip().lower() if isinstance(value, str | bool) else None
    if origin is Annotated:
        return _read_as(arguments[0], value)
    if origin in (Union, UnionType):
        if NoneType in arguments and text in _NOTHING:
            return None
        others = [each for each in arguments if each is not NoneType]
        return _read_as(others[0], value) if len(others) == 1 else value
    if origin is tuple and arguments[1:] == (...,):
        value = [] if text in _NOTHING else split_list(value)
        if isinstance(value, set | frozenset):
            raise ConfigError("must be a list, since a set has no order")
        if isinstance(value, list | tuple):
            return [_read_as(arguments[0], item) for item in value]
    if text is None:
        return value
    if origin is Literal:
        return next((choice for choice in arguments if str(choice).lower() == text), text)
    if isinstance(value, bool) and annotation in (int, float):
        raise ConfigError("must be a number")
    if annotation is int and re.fullmatch(r"0x[0-9a-f]+|0o[0-7]+|0b[01]+", text):
        return int(text, 0)
    if annotation is int and re.fullmatch(r"\d+\.000", text):
        raise ConfigError("must be a whole number, with no separators")
    return value.strip() if isinstance(value, str) else value


def _name_bounds(schema: dict[str, Any]) -> None:
    """pydantic leaves the bounds of an optional Size or Duration under its own names."""
    for field in schema["properties"].values():
        for choice in field.get("anyOf", ()):
            choice |= {_BOUNDS[name]: choice.pop(name) for name in _BOUNDS if name in choice}


class Settings(BaseModel):
    """Frozen and strict about unknown keys. Bad input raises `ConfigError`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        defer_build=True,
        json_schema_extra=_name_bounds,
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
        self.model_rebuild()  # An older pydantic cannot dump a table that it has not built.
        stored = vars(self.model_construct()) | state["__dict__"]
        super().__setstate__(state | {"__dict__": stored})

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, given: Any, handler: Any) -> Any:
        try:
            settings = handler(given if isinstance(given, cls) else cls._arrange(from_json(given)))
            settings._check_together()
            return settings
        except BadSettings as error:
            errors: Any = [
                {"type": "bad_setting", "loc": (key,), "msg": text, "input": given}
                for key, text in error.problems.items()
            ]
        except ValidationError as error:
            errors = error.errors()
        for each in errors:
            if each["type"] == "extra_forbidden" and len(each["loc"]) == 1:
                advice = unknown_key(each["loc"][0].partition(".")[0], cls._known_keys())
                each["type"] = PydanticCustomError("unknown_key", advice)
            elif "url" not in each:  # pydantic knows only its own kinds of error by name.
                each["type"] = PydanticCustomError(each["type"], each["msg"], each.get("ctx"))
        raise ValidationError.from_exception_data(cls.__name__, errors)

    @classmethod
    def _known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def _arrange(cls, given: Any) -> Any:
        """What was given, under the fields' own names."""
        if not isinstance(given, Mapping):
            return given
        names = {name.lower(): name for name in cls.model_fields}
        return unique((names.get(tidy_key(key), str(key)), value) for key, value in given.items())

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
    if error["type"] in ("missing", "unknown_key", "bad_setting"):
        return key, error["msg"]
    if not isinstance(cause, Exception):
        return key, f"{value} is not valid. {error['msg']}"
    is_predicate = key and str(cause).startswith(("must ", "is "))
    return key, f"{value} {cause}" if is_predicate else str(cause)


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
