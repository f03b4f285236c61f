"""The checks, a topic to a module. `TransportSuite` inherits them all."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


def needs(*flags: str) -> Callable[[F], F]:
    """Run a check only where the device has these capabilities, and lacks those after "not "."""

    def mark(check: F) -> F:
        check.__dict__["needs"] = flags
        return check

    return mark
