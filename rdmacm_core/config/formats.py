"""Reads a TOML, YAML or JSON file into plain tables, however an editor saved it."""

import io
import json
import logging
import os
import re
from typing import Any

from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.settings import tidy_key, unique

log = logging.getLogger("rdmacm.config")

MAX_FILE_SIZE = 1 << 20
_NEEDS_QUOTES = '; text goes in straight quotes, as in "2s"'


def read_document(path: str) -> Any:
    """Raises a `ValueError` of some kind, which does not name the file: the caller adds that."""
    parse = _PARSERS.get(os.path.splitext(path)[1].lower())
    try:
        with open(path, "rb") as file:
            if parse is None:
                raise ConfigError(f"the name must end in one of {', '.join(_PARSERS)}")
            data = file.read(MAX_FILE_SIZE + 1)
        if len(data) > MAX_FILE_SIZE:
            raise ConfigError("a config file may have at most 1 MiB")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        # No-break spaces come with text that is pasted from a web page.
        return parse(text.replace("\xa0", " "))
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None


def _parse_toml(text: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        is_in_value = str(error).startswith(("Invalid value", "Expected newline", "Unclosed"))
        hint = _NEEDS_QUOTES if is_in_value else ""
        raise ConfigError(f"not valid TOML: {error}{hint}") from None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text if text.strip() else "{}", object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        before, found = text[: error.pos].rstrip(), text[error.pos :][:1]
        hint = _NEEDS_QUOTES if before and found else ""
        if found in ("/", "#"):
            hint = "; JSON has no comments"
        # Python 3.13 points at the comma, and earlier ones at what follows it.
        elif re.match(r",\s*[\]}]", text[len(before) - before.endswith(",") :].lstrip()):
            hint = "; remove the comma after the last item"
        raise ConfigError(f"not valid JSON: {error}{hint}") from None


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Leaves scalars as text for each field to read. YAML takes 010 for 8 and 1:30 for 90."""

        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            unique((key.value, None) for key, _ in node.value if isinstance(key.value, str))
            node.value = [pair for pair in node.value if not _is_blank_allow_list(*pair)]
            for key, value in node.value:
                # A template that left it blank did not mean "no secret".
                if tidy_key(key.value) in ("secret", "secret_file") and value.value == "":
                    value.tag = self.DEFAULT_SCALAR_TAG
            return node

    Loader.yaml_implicit_resolvers = {
        first: [entry for entry in resolvers if entry[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    try:
        # Given a stream, PyYAML names the line in an error and does not quote it.
        return yaml.load(io.StringIO(text), Loader)
    except yaml.YAMLError as error:
        # It quotes an alias or a tag, which is what it takes a secret for that starts with * or !.
        cause = re.sub(r"""(['"])\S{12,}\1""", "...", " ".join(str(error).split()))
        raise ConfigError(f"not valid YAML: {cause}") from None
    except (LookupError, AttributeError):
        raise ConfigError("not valid YAML: a value does not fit its tag, such as !!int") from None


def _is_blank_allow_list(key: Any, value: Any) -> bool:
    """With its items commented out it is null, which would undo a list and let everyone in."""
    if tidy_key(key.value) != "allow" or value.value != "" or not value.tag.endswith(":null"):
        return False
    log.warning(
        "the allow at line %d has no items and is ignored; write [] for nobody, or null for all",
        key.start_mark.line + 1,
    )
    return True


_PARSERS = {".toml": _parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json}
