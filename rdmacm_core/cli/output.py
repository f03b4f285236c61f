"""Printing. Text from a user, a peer or a plugin is never taken for markup or an escape code."""

import json
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text


def printable(value: object) -> str:
    return "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in str(value)
    )


def say(line: str) -> None:
    """Print at once, since a script may be waiting for this line."""
    print(printable(line), flush=True)


def complain(problem: object) -> None:
    for line in printable(problem).splitlines():
        print(f"rdmacm: {line}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str), flush=True)


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    # In a pipe or a log, long lines serve better than wrapped ones.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 240
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def text(value: object, style: str = "") -> "Text":
    from rich.text import Text

    return Text(printable(value), style)


def format_time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def format_rate(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{bytes_per_second / 1e9:.2f} GB/s"
    return f"{bytes_per_second / 1e6:.2f} MB/s"


def format_size(size: int) -> str:
    for unit, factor in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size and size % factor == 0:
            return f"{size // factor} {unit}"
    return f"{size} B"
