"""The base of every settings model.

Settings arrive as text from URLs and the environment, so every field also reads its own text form.
A mistake travels as pydantic's `ValidationError`, which gathers its location, also inside another
model. `as_config_error` turns it into `ConfigError` on the way out to the caller.
"""

import ast
import difflib
import functools
import inspect
import itertools
import re
import reprlib
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, ClassVar, Self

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
from rdmacm_core.transport.spelling import from_json, read_as

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}

HIDDEN = "**********"
# A secret in a URL or in JSON, also under a name that is nearly right, or before a URL's host.
_SECRET_IN_TEXT = re.compile(
    r"""(?<![a-z])(secre?ts?|password|token)(["']?\s*[=:](?!\d{1,5}\b)).*|(?<=://)[^/?@]+(?=@)""",
    re.IGNORECASE | re.DOTALL,
)

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 120
_repr.maxlevel = 2


def quoted(value: object) -> str:
    """A value for a message: escaped, of bounded length, and with no secret in it."""
    return _repr.repr(_without_secrets(value))


def _without_secrets(value: object, depth: int = 4) -> object:
    if isinstance(value, str):
        return _SECRET_IN_TEXT.sub(rf"\1\2{HIDDEN}", value)
    if not depth:
        return ...
    if isinstance(value, Mapping):
        return {
            key: HIDDEN if "secret" in tidy_key(key) else _without_secrets(each, depth - 1)
            for key, each in itertools.islice(value.items(), 20)
        }
    if isinstance(value, list | tuple):
        items = [_without_secrets(each, depth - 1) for each in value[:20]]
        return items if isinstance(value, list) else tuple(items)
    return value


def tidy_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word[:100], known, 1)
    return f" (did you mean {nearest[0]!r}?)" if nearest else ""


def unknown_key(key: str, known: Collection[str]) -> str:
    """What to say of a key that does not exist."""
    return f"unknown key{did_you_mean(key, known)}; allowed: {', '.join(sorted(known)) or 'none'}"


def mistake(key: str, value: object, text: str) -> ValidationError:
    """What a validator raises about one key of its table. pydantic adds where the table is."""
    error: Any = {"type": PydanticCustomError("bad_setting", text), "loc": (key,), "input": value}
    return ValidationError.from_exception_data("settings", [error])


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As `dict`, which would let the last of two equal keys win in silence."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise mistake(key, value, "is given twice")
        table[key] = value
    return table


def as_table(value: object, key: str = "") -> Mapping[Any, Any]:
    """A model counts as the settings that it was given. An empty table is None in YAML."""
    if isinstance(value, Settings):
        given = {name: getattr(value, name) for name in sorted(value.model_fields_set)}
        return given | (value.model_extra or {})
    if value is not None and not isinstance(value, Mapping):
        raise mistake(key, value, f"must be a table of settings, not {quoted(value)}")
    return value or {}


def _finish_schema(schema: dict[str, Any], model: type[BaseModel]) -> None:
    docstrings = _field_docstrings(model)
    for name, field in model.model_fields.items():
        described = schema["properties"].get(field.alias or name, {})
        if name in docstrings:
            described.setdefault("description", docstrings[name])
        # pydantic leaves the bounds of a Size or a Duration under its own names.
        for part in (described, *described.get("anyOf", ())):
            part |= {_BOUNDS[bound]: part.pop(bound) for bound in _BOUNDS if bound in part}


def _field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """pydantic's `use_attribute_docstrings` would parse the source at every start, and not now."""
    found = {}
    for base in reversed(model.__mro__[: model.__mro__.index(Settings)]):
        with suppress(OSError, TypeError, SyntaxError):  # Its source cannot be had.
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
            for pair in itertools.pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = inspect.cleandoc(text)
    return found


class _RaisesConfigError(type(BaseModel)):  # type: ignore[misc]
    """In place of an `__init__`, which pydantic would also call for a nested value."""

    def __call__(cls, /, *arguments: Any, **values: Any) -> Any:
        with as_config_error({}):
            return super().__call__(*arguments, **values)


if TYPE_CHECKING:  # A type checker cannot see that the two metaclasses fit.
    _Model = BaseModel
else:

    class _Model(BaseModel, metaclass=_RaisesConfigError, defer_build=True):
        pass


class Settings(_Model):
    """Frozen and strict about unknown keys. Bad input raises `ConfigError`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        populate_by_name=True,
        defer_build=True,
        json_schema_extra=_finish_schema,
    )

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        """Return the settings that a mapping gives, or raise `ConfigError`."""
        with as_config_error({}):
            return super().model_validate(obj, **options)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier version lacks the fields that were added since."""
        self.model_rebuild()  # An older pydantic cannot dump a table that it has not built.
        stored = vars(self.model_construct()) | state["__dict__"]
        super().__setstate__(state | {"__dict__": stored})

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, given: Any, handler: Any) -> Any:
        given = from_json(given)
        if isinstance(given, Mapping):
            names = cls._names()
            given = unique((names.get(tidy_key(key), str(key)), it) for key, it in given.items())
        try:
            return handler(given)
        except ValidationError as error:
            errors: Any = error.errors()
        for each in errors:
            # An application's own model prints the input. An unknown key may be a misspelt secret.
            is_private = each["type"] == "extra_forbidden" or each["loc"][:1] == ("secret",)
            each["input"] = HIDDEN if is_private else _without_secrets(each["input"])
            if each["type"] == "extra_forbidden" and len(each["loc"]) == 1:
                advice = unknown_key(each["loc"][0].partition(".")[0], cls._names())
                each["type"] = PydanticCustomError("unknown_key", advice)
            elif "url" not in each:  # pydantic knows only its own kinds of error by name.
                each["type"] = PydanticCustomError(each["type"], each["msg"], each.get("ctx"))
        raise ValidationError.from_exception_data(cls.__name__, errors)

    @classmethod
    @functools.cache
    def _names(cls) -> dict[str, str]:
        """Each field's name, by the tidy form of its name and of its alias."""
        fields = cls.model_fields.items()
        return {tidy_key(key): name for name, it in fields for key in (it.alias or name, name)}

    @field_validator("*", mode="before")
    @classmethod
    def _read_text(cls, value: Any, info: ValidationInfo) -> Any:
        return read_as(cls.model_fields[str(info.field_name)].annotation, value)


@contextmanager
def as_config_error(origins: Mapping[str, str]) -> Iterator[None]:
    """A line for each mistake, led by where its key was written, or else by `origins[""]`."""
    try:
        yield
    except ValidationError as error:
        lines = []
        for key, text in dict(map(_explain, error.errors())).items():
            within = (it for head, it in origins.items() if f"{key}.".startswith(f"{head}."))
            name = key if key.isprintable() and len(key) < 120 else quoted(key)
            lines.append(": ".join(filter(None, (next(within, "") or origins.get(""), name, text))))
        raise ConfigError("\n".join(lines)) from None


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


def names_in(model: type[Settings]) -> dict[str, str]:
    """The keys that a model takes, by their tidy forms."""
    return model._names()
