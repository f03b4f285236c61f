"""Reads the secrets that both ends must know, from a setting, a file or the environment.

No message here holds any part of a secret. Whatever is doubtful is refused, since the other
outcome would be a listener that is open to all.
"""

import io
import json
import os
from contextlib import suppress

from pydantic import SecretBytes, SecretStr

from rdmacm_core.errors import ConfigError
from rdmacm_core.transport.settings import HIDDEN, quoted
from rdmacm_core.transport.spelling import from_json

SHORTEST = 32
MAX_SECRETS = 8
"""A listener tries each one on what a stranger sends."""
MAX_FILE_SIZE = 64 << 10
VARIABLES = ("RDMACM_SECRET", "RDMACM_SECRET_FILE")

_ADVICE = 'make one with: python3 -c "import secrets; print(secrets.token_hex(32))"'


def parse_secrets(value: object) -> tuple[bytes, ...]:
    """One secret or several, in a list or in one text."""
    value = from_json(_revealed(value))
    items = _split(value) if isinstance(value, str) else value
    secrets = tuple(map(_secret, items if isinstance(items, list | tuple) else [items]))
    if not secrets:
        raise ConfigError("it is empty; give a secret, or leave the setting out")
    if len(secrets) > MAX_SECRETS:
        raise ConfigError(f"it has {len(secrets)} secrets, and may have {MAX_SECRETS}")
    return tuple(dict.fromkeys(secrets))


def read_secret_file(path: str, origin: str = "secret_file") -> tuple[bytes, ...]:
    """Text has a secret on each line. Anything else is one key, as munge's files are."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
        if len(data) > MAX_FILE_SIZE:
            raise ConfigError("it may have at most 64 KiB")
        return parse_secrets(_contents(data))
    except (OSError, ConfigError) as error:
        cause = f"cannot read it: {error.strerror}" if isinstance(error, OSError) else error
        # A secret that was given in place of its file's name.
        may_be_secret = len(path) >= SHORTEST and not os.path.isdir(os.path.dirname(path))
        name = HIDDEN if may_be_secret and not path.startswith(("/", "~", ".")) else quoted(path)
        raise ConfigError(f"{origin}: {name}: {cause}") from None


def secret_variables() -> dict[str, str]:
    """Those that have a value. An empty one alone is what `$(cat missing-file)` leaves."""
    present = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    given = {name: value.strip() for name, value in present.items() if value.strip()}
    if present and not given:
        raise ConfigError(f"variable {next(iter(present))}: it is empty; fill it in, or unset it")
    if len(given) > 1:
        raise ConfigError(f"the variables {' and '.join(given)} are both set; keep one")
    return given


def environment_secrets() -> tuple[bytes, ...]:
    for name, value in secret_variables().items():
        if name.endswith("_FILE"):
            return read_secret_file(value, f"variable {name}")
        try:
            return parse_secrets(value)
        except ConfigError as error:
            raise ConfigError(f"variable {name}: {error}") from None
    return ()


def _contents(data: bytes) -> str | bytes:
    with suppress(UnicodeError):
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if "".join(text.split()).isprintable():
            return text
    return data.removesuffix(b"\n") if len(data) > SHORTEST else data


def _split(text: str) -> list[str]:
    secrets = []
    for line in filter(str.strip, text.splitlines()):
        parts = line.strip().removesuffix(",").split(",")
        # A password may have commas of its own. A short part has never been anyone's secret.
        is_list = len(parts) > 1 and all(len(part.strip()) >= SHORTEST for part in parts)
        secrets += parts if is_list else [line]
    return secrets


def _secret(item: object) -> bytes:
    item = _revealed(item)
    if isinstance(item, str):
        if item.strip().startswith(("${", "$(", "{{")):
            raise ConfigError("it holds a variable that nothing has expanded")
        try:
            item = item.strip().encode(errors="surrogateescape")
        except UnicodeError:
            raise ConfigError("it is not valid Unicode") from None
    if not isinstance(item, bytes | bytearray):
        raise ConfigError(f"a secret is text or bytes, not {type(item).__name__}")
    if item == HIDDEN.encode():
        raise ConfigError("it was hidden when these settings were printed; put it back")
    if len(item) < SHORTEST:
        raise ConfigError(f"a secret needs at least {SHORTEST} bytes to be safe; {_ADVICE}")
    return bytes(item)


def _revealed(value: object) -> object:
    return value.get_secret_value() if isinstance(value, SecretStr | SecretBytes) else value
