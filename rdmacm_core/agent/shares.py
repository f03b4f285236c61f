"""What an agent has shared. Each share is an export of its own, so that it ends alone."""

import heapq
import math
import time

from rdmacm_core.agent.contact import Contact
from rdmacm_core.agent.handle import Grant, Handle, grant_of
from rdmacm_core.agent.leases import lease_end
from rdmacm_core.agent.loop import Guard, Loop
from rdmacm_core.endpoint.memory import Domain, Region, RemoteRegion
from rdmacm_core.errors import InvalidArgument, InvalidState

LONGEST_ALARM = 1.0


class Shares:
    def __init__(self, domain: Domain, contact: Contact, loop: Loop) -> None:
        self._domain, self._contact, self._loop = domain, contact, loop
        self._guard = Guard()  # Held through a revoke, so that a second one returns no sooner.
        self._live: dict[int, tuple[Region, RemoteRegion]] = {}
        self._expiries: list[tuple[float, int]] = []
        self._alarm = math.inf
        self._serial = 0
        self._tidy_at = 0

    def add(self, region: Region, ttl: float | None) -> Handle:
        if ttl is not None and not ttl > 0:
            raise InvalidArgument(f"ttl must be None or seconds above 0, not {ttl!r}")
        if not self._contact.addresses:
            raise InvalidState("the agent has no address, so no peer could reach a share")
        expires = lease_end(time.monotonic(), math.inf if ttl is None else ttl)
        with self._guard:
            remote = self._domain.export(region, separate=True)
            self._serial += 1
            self._live[self._serial] = region, remote
            if expires < math.inf:
                heapq.heappush(self._expiries, (expires, self._serial))
                self._set_alarm()
            if self._serial >= self._tidy_at:
                self._tidy()
            return Handle(Grant(self._contact, self._serial, expires, remote))

    def revoke(self, handle: Handle) -> None:
        grant = grant_of(handle)
        if grant.contact.secret != self._contact.secret:
            raise InvalidArgument(
                f"the handle is one of {grant.contact}, which alone can revoke it"
            )
        self._end(grant.serial)

    def count(self) -> int:
        with self._guard:
            self._tidy()
            return len(self._live)

    def close(self) -> None:
        with self._guard:
            self._domain.close()
            self._tidy()

    def _end(self, serial: int) -> None:
        with self._guard:
            if share := self._live.get(serial):
                self._domain.revoke(share[1])
                del self._live[serial]

    def _set_alarm(self) -> None:
        if self._expiries and (due := self._expiries[0][0]) < self._alarm:
            # An alarm cannot be taken back, so those that were overtaken must not pile up.
            self._alarm = min(due, time.monotonic() + LONGEST_ALARM)
            self._loop.call_at(self._alarm, self._expire)

    def _expire(self) -> None:
        while True:
            with self._guard:
                if not self._expiries or self._expiries[0][0] > time.monotonic():
                    if self._alarm <= time.monotonic():
                        self._alarm = math.inf
                    return self._set_alarm()
                self._end(heapq.heappop(self._expiries)[1])

    def _tidy(self) -> None:
        """Forget the shares that ended with their region, and the expiries of all that ended."""
        self._live = {serial: each for serial, each in self._live.items() if not each[0].closed}
        self._expiries = [each for each in self._expiries if each[1] in self._live]
        heapq.heapify(self._expiries)
        self._tidy_at = self._serial + len(self._live) + 64
