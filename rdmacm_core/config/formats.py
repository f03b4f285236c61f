"""Reads a TOML, YAML or JSON file into plain tables, however an editor saved it."""

import codecs
import os
from collections.abc import Iterable
from typing import Any

from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.settings import quoted

MAX_FILE_SIZE = 1 << 20


def read_document(path: str) -> Any:
    """Errors do not name the file: the caller adds that."""
    parse = _PARSERS.get(os.path.splitext(path)[1].lower())
    try:
        with open(path, "rb") as file:
            if parse is None:
                raise ConfigError(f"the name must end in one of {', '.join(_PARSERS)}")
            data = file.read(MAX_FILE_SIZE + 1)
        if len(data) > MAX_FILE_SIZE:
            raise ConfigError("a config file may have at most 1 MiB")
        return parse(_decode(data))
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}") from error
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ConfigError("it holds NUL bytes; save the file as UTF-8")
    # No-break spaces come with text that is pasted from a web page.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """JSON and YAML parsers would let the last of two equal keys win in silence."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise ConfigError(f"the key {quoted(key)} is given twice")
        table[key] = value
    return table


def _parse_toml(text: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = '; text goes in straight quotes, as in "2s"' if "value" in str(error) else ""
        raise ConfigError(f"not valid TOML: {error}{hint}") from None


def _parse_json(text: str) -> Any:
    import json

    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        raise ConfigError(f"not valid JSON: {error}") from None


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Leaves scalars as text for each field to read. YAML takes 010 for 8 and 1:30 for 90."""

        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            _unique((key.value, None) for key, _ in node.value if isinstance(key.value, str))
            return node

    Loader.yaml_implicit_resolvers = {
        first: [entry for entry in resolvers if entry[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" (at line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        raise ConfigError(f"not valid YAML: {error.problem}{place}") from None
    except (yaml.YAMLError, KeyError, AttributeError) as error:  # The last two: a misused tag.
        raise ConfigError(f"not valid YAML: {str(error).splitlines()[0]}") from None


_PARSERS = {".toml": _parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json}
