"""Logging of what a peer can cause as often as it likes."""

import logging
import time
from collections.abc import Callable

BURST = 5
PERIOD = 10.0


class ThrottledLog:
    """Logs at most BURST warnings of each kind in PERIOD seconds, and the others at DEBUG.

    A warning's kind is its format string, so a peer's words belong in the arguments. The first
    warning after a gap says how many were left out. Threads that race may miscount by one.
    """

    def __init__(self, logger: logging.Logger, clock: Callable[[], float] = time.monotonic) -> None:
        self._logger = logger
        self._clock = clock
        self._periods: dict[str, tuple[float, int]] = {}
        """For each kind, when its period ends and how many have come in it."""

    def warning(self, message: str, *arguments: object) -> None:
        """Log as `logging.Logger.warning` does, unless this kind has had its share."""
        now, left_out = self._clock(), 0
        ends, count = self._periods.get(message, (now, 0))
        if now >= ends:
            ends, count, left_out = now + PERIOD, 0, count - BURST
        self._periods[message] = ends, count + 1
        if left_out > 0:
            message, arguments = f"{message} (after %d more like it)", (*arguments, left_out)
        level = logging.WARNING if count < BURST else logging.DEBUG
        self._logger.log(level, message, *arguments, stacklevel=2)
