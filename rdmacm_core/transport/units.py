"""Durations and sizes, as numbers or as text with a unit.

pydantic's own types do not serve: its `timedelta` reads no units, and its `ByteSize` makes
"4.1 GB" a byte short, takes "1,024" for 1 byte and guesses at "64k". Libraries for Go's
durations read "1m30s", and not "2 min".
"""

import decimal
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AllowInfNan, GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import PydanticKnownError, core_schema

from rdmacm_core.errors import ConfigError

_EXACT = decimal.Context(prec=80, Emax=200, traps=[decimal.InvalidOperation, decimal.Overflow])
_SECONDS = {
    name: Decimal(seconds)
    for names, seconds in (
        ("ns", "1e-9"),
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
LONGEST_DURATION = 24 * 86400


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
        kind = "a duration such as 1.5, '250 ms' or '1m30s' (us, ms, s, min, h, d)"
        # Go writes 90 s as 1m30s. Each part needs its unit, so that 1m30 and 1e3 are left whole.
        is_sum = re.fullmatch(r"(\s*[\d.]+\s*(?!e)[^\W\d_]+)+\s*", value)
        parts = re.findall(r"[\d.]+\D+", value) if is_sum else [value]
        return float(sum(_quantity(part, _SECONDS, kind) for part in parts))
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


@dataclass(frozen=True)
class _Quantity:
    """A number from 0 to `most` that may be written with a unit.

    Its bounds are its own check, since pydantic would let them displace a field's narrower ones.
    """

    parse: Callable[[Any], Any]
    most: float | None = None

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        number = core_schema.no_info_after_validator_function(self._check, handler(source))
        return core_schema.no_info_before_validator_function(self.parse, number)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        bounds = {"minimum": 0} | ({"maximum": self.most} if self.most else {})
        return {"anyOf": [bounds | handler(schema), {"type": "string", "pattern": r"^\s*[0-9.]"}]}

    def _check(self, number: float) -> float:
        if number < 0:
            raise PydanticKnownError("greater_than_equal", {"ge": 0})
        if self.most and number > self.most:
            raise PydanticKnownError("less_than_equal", {"le": self.most})
        return number


Duration = Annotated[float, AllowInfNan(False), _Quantity(parse_duration, LONGEST_DURATION)]
"""Seconds, or text such as "250 ms" or "1m30s"."""
Size = Annotated[int, _Quantity(parse_size)]
"""Bytes, or text such as "64 KiB"."""
