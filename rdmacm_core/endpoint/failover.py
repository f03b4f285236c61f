"""Watches over a connection's rails: those that fall silent, and those that are missing.

No rail is given up on the clock alone. It takes a witness: another rail on which the peer has
answered several probes, one after the other, while a probe on this one went unanswered. A peer that
is paused or starved answers on no rail, and so loses none. Rails are probed like this only while
something depends on them, so an idle connection has no timer here. The service lock guards it all.
"""

import errno
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.errors import ConnectionClosed, RdmaOSError
from rdmacm_core.messaging.messenger import Messenger
from rdmacm_core.messaging.queues import RailStatus
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog

log = ThrottledLog(logging.getLogger("rdmacm.rails"))

LOOK_INTERVAL = 0.1
PATIENCE = 0.35
"""How long after the unanswered probe a witness's last probe must have been sent."""
TESTIMONIES = 3
STALL_TIME = 1.0
"""Seconds for which no rail has answered before spare paths are worth a try."""
MOMENT = 1.0
"""Seconds for which a rail may be missing with no warning."""
MAX_LOSSES_TOLD = 16


class Liveness:
    """The signs of life of one rail, as seen at each look. It has no clock."""

    def __init__(self) -> None:
        self.doubted_since = math.inf
        """Since when a probe has been out, with nothing at all coming."""
        self._seen = 0, 0
        self._probed_at: float | None = None
        self._answered = deque([-math.inf] * TESTIMONIES, TESTIMONIES)
        self._delays = deque([0.0], 8)

    def look(self, status: RailStatus, now: float) -> bool:
        """Returns whether the rail has shown life since the last look."""
        seen = status.answers, status.retired
        # A send may complete with no peer there, but none retires behind a probe.
        heard = seen[0] != self._seen[0] or (self._probed_at is not None and seen != self._seen)
        self._seen = seen
        if self._probed_at is not None and not status.probing:
            self._answered.append(self._probed_at)
            self._delays.append(max(now - self._probed_at - LOOK_INTERVAL, 0))
            self._probed_at = None
        if self._probed_at is None:
            self.doubted_since = math.inf
        elif heard:
            self.doubted_since = now
        return heard

    def may_probe(self, now: float) -> bool:
        """If so, the caller does."""
        if may := self._probed_at is None:
            self._probed_at = self.doubted_since = now
        return may

    def is_silent(self, others: Iterable["Liveness"]) -> bool:
        since = self.doubted_since
        due = since + PATIENCE + 2 * min(max(self._delays), PATIENCE)
        return any(it._answered[0] >= since and it._answered[-1] >= due for it in others)


class SilenceWatch:
    """`rails` is the connection's own list. `on_stall` is called when `stalled` changes."""

    def __init__(
        self, messenger: Messenger, rails: list[Rail], on_stall: Callable[[], object]
    ) -> None:
        self.stalled = False
        self._messenger, self._rails, self._on_stall = messenger, rails, on_stall
        self._signs: dict[Rail, Liveness] = {}
        self._timer: Timer | None = None

    def start(self) -> None:
        if not self._timer:
            self._timer = service.call_later(LOOK_INTERVAL, self._look)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._signs = None, {}

    def _look(self) -> None:
        now, busy = time.monotonic(), self._messenger.status().busy
        statuses = {rail: rail.queues.status() for rail in self._rails if rail.up and rail.reads}
        signs = self._signs = {rail: self._signs.get(rail) or Liveness() for rail in statuses}
        heard = {rail for rail, status in statuses.items() if signs[rail].look(status, now)}
        doubted = any(it.doubted_since < now for it in signs.values())
        self._timer = None
        if doubted or not self._messenger.native.unwatch():
            self.start()
            for rail, status in statuses.items():
                needed = doubted or (rail not in heard and (busy or status.unproven))
                if needed and signs[rail].may_probe(now):
                    rail.queues.native.probe()
        stalled = bool(signs) and all(it.doubted_since < now - STALL_TIME for it in signs.values())
        if stalled != self.stalled:
            self.stalled = stalled
            self._on_stall()
        for rail in [rail for rail, it in signs.items() if it.is_silent(signs.values())]:
            rail.end(ConnectionClosed("it fell silent while another answered", errno.ETIMEDOUT))


class Headcount:
    """Warns once of rails that stay missing, and gives up on a connection that has none."""

    def __init__(
        self,
        config: EndpointConfig,
        messenger: Messenger,
        subject: str,
        give_up: Callable[[RdmaOSError], object],
    ) -> None:
        self._config, self._messenger = config, messenger
        self._subject, self._give_up = subject, give_up
        self._up = self._wanted = 0
        self._expected = config.rails
        self._why: Callable[[], str] = str
        self._losses: deque[str] = deque(maxlen=MAX_LOSSES_TOLD)
        self._warned = False
        self._warning: Timer | None = None
        self._deadline: Timer | None = None

    def want(self, count: int, why: Callable[[], str], up: int) -> None:
        self._wanted = self._expected = count
        self._why = why
        self.note(up)

    def note(self, up: int, lost: Rail | None = None) -> None:
        """That many rails are up now."""
        first, self._up = up and not self._up and not self._deadline, up
        self._wanted = max(self._wanted, min(up, self._expected))
        if lost:
            self._losses.append(f"{lost}: {lost.ended}")
        if up >= self._expected:
            self._deadline = _cancel(self._deadline)
            self._messenger.native.expect_no_rail()
        elif lost or first:
            _cancel(self._deadline)
            self._deadline = service.call_later(self._config.failover_timeout, self._on_deadline)
        if up >= self._wanted:
            self._warning, self._warned = _cancel(self._warning), False
            self._losses.clear()
        elif not self._warning and not self._warned:
            self._warning = service.call_later(MOMENT, self._warn)

    def stop(self) -> None:
        self._warning, self._deadline = _cancel(self._warning), _cancel(self._deadline)

    def _causes(self) -> str:
        return "; ".join(filter(None, [*self._losses, self._why()])) or "no other has joined"

    def _warn(self) -> None:
        self._warning, self._warned = None, True
        details = self._subject, self._up, self._wanted, self._causes()
        log.warning("%s has %d of its %d rails: %s", *details)

    def _on_deadline(self) -> None:
        self._deadline = None
        if self._up:
            return self._messenger.native.expect_no_rail()
        message = f"it has had no rail for {self._config.failover_timeout:g} s: {self._causes()}"
        self._give_up(ConnectionClosed(message, errno.ETIMEDOUT))


def _cancel(timer: Timer | None) -> Timer | None:
    if timer:
        timer.cancel()
    return None
