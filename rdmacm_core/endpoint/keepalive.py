"""Finds a dead host with a tiny READ, which the peer's adapter answers without its Python."""

import errno
import math
import time
from typing import TYPE_CHECKING

from rdmacm_core.endpoint.workqueue import Operation
from rdmacm_core.errors import ConnectionClosed
from rdmacm_core.runtime.service import Timer, service

if TYPE_CHECKING:
    from rdmacm_core.endpoint.link import Link

_LOOKS_PER_INTERVAL = 4
_SECOND_LOOK = 0.1
# Linux's siw can overlook a first message until another follows, so send some early on.
_EARLY_PROBES = (0.1, 0.3, 1.0, 3.0)


class Keepalive:
    """Runs on the service. It counts completions, so the data path need not read the clock."""

    def __init__(self, link: "Link", interval: float, timeout: float, probe_early: bool) -> None:
        self._link = link
        self._interval = interval
        self._timeout = timeout
        self._early = list(reversed(_EARLY_PROBES)) if probe_early else []
        self._probe: Operation | None = None
        self._seen = (0, 0)
        self._quiet_since = time.monotonic()
        self._suspected = False
        self._timer: Timer | None = None
        self._schedule()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _schedule(self) -> None:
        if self._early:
            self._timer = service.call_later(self._early.pop(), self._probe_early)
        elif self._interval:
            step = min(self._interval, self._timeout if self._probe else math.inf)
            step = max(step / _LOOKS_PER_INTERVAL, 0.001)
            # On a grid, so that many connections share each wake-up.
            delay = _SECOND_LOOK if self._suspected else step - time.monotonic() % step
            self._timer = service.call_later(delay, self._look)

    def _probe_early(self) -> None:
        protocol = self._link.protocol
        if protocol.receives_seen or (self._probe and self._probe.done):
            self._early.clear()
        else:
            probe = self._link.start_probe()
            self._probe = self._probe or probe
        if not protocol.error:
            self._schedule()

    def _look(self) -> None:
        link, now = self._link, time.monotonic()
        protocol = link.protocol
        if self._probe and not self._probe.done:
            link.pump(pull=False)
        seen = protocol.receives_seen + protocol.work.reads_answered, protocol.work.retired_id
        # A send may complete with no peer there. But none retires behind a probe, so those that
        # do are ahead of it, and show that a slow link is moving.
        heard = seen != self._seen if self._probe else seen[0] != self._seen[0]
        self._seen = seen
        if self._probe and self._probe.done:
            self._probe, heard = None, True
        if heard or not link.may_send:
            self._quiet_since, self._suspected = now, False
        elif not self._probe and now - self._quiet_since >= self._interval:
            self._probe, self._quiet_since = link.start_probe(), now
        elif self._probe and now - self._quiet_since >= self._timeout:
            # If it is this process that was held up, the answer may be in another thread's hands.
            if self._suspected:
                cause = f"the peer did not answer a keepalive probe within {self._timeout:g} s"
                link.end(ConnectionClosed(cause, errno.ETIMEDOUT))
            self._suspected = True
        if not protocol.error:
            self._schedule()
