"""Finds a dead host with a tiny READ, which the peer's adapter answers without its Python."""

import errno
import math
import time
from collections.abc import Callable

from rdmacm_core.config import EndpointConfig
from rdmacm_core.errors import ConnectionClosed
from rdmacm_core.messaging.queues import Queues
from rdmacm_core.runtime.service import Timer, service

_LOOKS_PER_INTERVAL = 4
_SECOND_LOOK = 0.1
# Linux's siw can overlook a first message until another follows, so send some early on.
_EARLY_PROBES = (0.1, 0.3, 1.0, 3.0)


class Keepalive:
    """Runs on the service. It counts completions, so the data path need not read the clock.

    `held` is for the passive side of iWARP, which cannot send a probe until it has received.
    """

    def __init__(
        self,
        queues: Queues,
        config: EndpointConfig,
        give_up: Callable[[ConnectionClosed], object],
        probe_early: bool,
        held: bool,
    ) -> None:
        self._queues = queues
        self._interval, self._timeout = config.keepalive, config.keepalive_timeout
        self._give_up = give_up
        self._held = held
        self._probing = False
        self._seen = (0, 0)
        self._quiet_since = time.monotonic()
        self._suspected = False
        self._timer: Timer | None = None
        self._early_timer: Timer | None = None
        self._early_probes = 0
        if probe_early:
            self._early_timer = service.call_later(_EARLY_PROBES[0], self._probe_early)
        if self._interval:
            self._schedule()

    def stop(self) -> None:
        for timer in filter(None, (self._timer, self._early_timer)):
            timer.cancel()

    def _probe_early(self) -> None:
        if not self._queues.status().answers:
            self._queues.native.probe()
            self._early_probes += 1
            for delay in _EARLY_PROBES[self._early_probes :][:1]:
                self._early_timer = service.call_later(delay, self._probe_early)

    def _schedule(self) -> None:
        step = min(self._interval, self._timeout if self._probing else math.inf)
        step = max(step / _LOOKS_PER_INTERVAL, 0.001)
        # On a grid, so that many connections share each wake-up.
        delay = _SECOND_LOOK if self._suspected else step - time.monotonic() % step
        self._timer = service.call_later(delay, self._look)

    def _look(self) -> None:
        if self._probing:
            self._queues.catch_up()
        status, now = self._queues.status(), time.monotonic()
        seen = status.answers, status.retired
        # A send may complete with no peer there. But none retires behind a probe, so those that
        # do are ahead of it, and show that a slow link is moving.
        heard = seen != self._seen if self._probing else seen[0] != self._seen[0]
        self._seen = seen
        if self._probing and not status.probing:
            self._probing, heard = False, True
        if heard or (self._held and not status.answers):
            self._quiet_since, self._suspected = now, False
        elif not self._probing and now - self._quiet_since >= self._interval:
            self._queues.native.probe()
            self._probing, self._quiet_since = True, now
        elif self._probing and now - self._quiet_since >= self._timeout:
            # If it is this process that was held up, the answer may be in another thread's hands.
            if self._suspected:
                cause = f"the peer did not answer a keepalive probe within {self._timeout:g} s"
                self._give_up(ConnectionClosed(cause, errno.ETIMEDOUT))
                return
            self._suspected = True
        self._schedule()
