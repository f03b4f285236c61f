"""Durations and sizes, as numbers or as text with a unit.

pydantic's own types do not serve: its `timedelta` reads no units, and its `ByteSize` makes
"4.1 GB" a byte short, takes "1,024" for 1 byte and guesses at "64k".
"""

import decimal
import re
import string
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, GetJsonSchemaHandler

from rdmacm_core.errors import ConfigError

_EXACT = decimal.Context(prec=80, Emax=200, traps=[decimal.InvalidOperation, decimal.Overflow])
_SECONDS = {
    name: Decimal(seconds)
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


def _quantity(text: str, units: Mapping[str, Decimal | int], kind: str) -> Decimal:
    text = text.strip().casefold()
    number = text.rstrip(string.ascii_lowercase + "μ")
    unit = text.removeprefix(number)
    try:
        return _EXACT.multiply(Decimal(number, _EXACT), units[unit] if unit else 1)
    except (ArithmeticError, KeyError):
        raise ConfigError(f"must be {kind}") from None


def parse_duration(value: Any) -> Any:
    """Turn text or a timedelta into seconds. Anything else is left for pydantic to check."""
    if isinstance(value, str):
        kind = "a duration such as 1.5, '2s' or '250 ms' (us, ms, s, min, h, d)"
        return float(_quantity(value, _SECONDS, kind))
    return value.total_seconds() if isinstance(value, timedelta) else value


def parse_size(value: Any) -> Any:
    """Turn text into bytes. Anything else is left for pydantic to check."""
    if not isinstance(value, str):
        return value
    if bare := re.fullmatch(r"([\d._]+)\s*([KMGT])", value.strip().upper()):
        raise ConfigError(bare.expand(r"is ambiguous: write '\1 \2iB' or '\1 \2B'"))
    size = _quantity(value, _BYTES, "a size such as 4096, '64 KiB' or '1 GB'")
    # In "1.000" the point may be a thousands separator.
    if size != int(size) or value.strip().endswith(".000"):
        raise ConfigError("must be a whole number of bytes, with no separators")
    return int(size)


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
