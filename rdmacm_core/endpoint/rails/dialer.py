"""The client's side of joining: it dials the paths that `Paths` picks, and never waits."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Protocol

from rdmacm_core.address import Address, is_name, look_up
from rdmacm_core.endpoint.fabrics import fabrics_for
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.rails.frames import Hello, Join
from rdmacm_core.endpoint.rails.paths import Path, Paths
from rdmacm_core.errors import RdmaError
from rdmacm_core.runtime.service import service

log = logging.getLogger("rdmacm.rails")


class Dial(Protocol):
    """A `Connector`."""

    @property
    def wake_at(self) -> float: ...

    def has_news(self) -> bool: ...

    def step(self) -> Rail | None: ...

    def release(self) -> None: ...

    def close(self) -> None: ...


StartDial = Callable[[Address, bytes, Callable[[], object]], Dial]
"""From the path, the request's data, and what to call when there is news."""


class Dialer:
    """Only the bundle's thread uses it. `command` has that thread make a call."""

    def __init__(self, first: Rail, start: StartDial, command: Callable[..., None]) -> None:
        config = first.config
        self.paths = Paths[Address](config.retry_backoff, config.retry_backoff_max)
        self.paths.add(first.peer_address.on(None), first.transport).rail = 0
        self._first, self._start, self._command = first, start, command
        self._secret = b""
        self._dials: dict[int, tuple[Path[Address], Dial]] = {}
        self._due = math.inf
        self._stalled = False

    def up(self, number: int, hello: Hello, now: float) -> None:
        self.paths.up(number, now)
        self._due = 0
        if not self._secret:
            self._secret = hello.secret
            self.paths.limit = min(hello.rails, self._first.config.rails)
            for address in self._first.config.addresses:
                if is_name(address):
                    service.run_blocking(partial(look_up, address), partial(self._found, address))
                else:
                    self._add([address])

    def lost(self, number: int, now: float) -> None:
        self.paths.lost(number, now)
        self._due = 0

    def advance(self, now: float, stalled: bool, adopt: Callable[[Rail, int], None]) -> float:
        """Returns when to call again."""
        for number, (path, dial) in list(self._dials.items()):
            if dial.has_news() or now >= dial.wake_at:
                self._step(number, path, dial, now, adopt)
        if self._secret and (now >= self._due or stalled != self._stalled):
            while free := self.paths.to_dial(now, stalled=stalled):
                self._dial(free, now)
            self._due, self._stalled = self.paths.next_due(stalled=stalled), stalled
        return min([self._due, *(dial.wake_at for _, dial in self._dials.values())])

    def close(self) -> None:
        while self._dials:
            self._dials.popitem()[1][1].close()

    def _found(self, name: Address, found: Future[list[Address]]) -> None:
        with suppress(RdmaError):  # Then it gives no path.
            addresses = [address.on(name.transport) for address in found.result()]
            self._command(partial(self._add, addresses))

    def _add(self, addresses: list[Address]) -> None:
        fabrics = fabrics_for(self._first.config)
        transports = [fabric.plugin.name for fabric in fabrics if not fabric.transport.why_absent()]
        for address in addresses:
            for transport in transports:
                if address.transport in (None, transport):
                    self.paths.add(address.on(None), transport)
        self._due = 0

    def _dial(self, path: Path[Address], now: float) -> None:
        number = path.rail
        assert number
        request = Join(self._secret, number).encode()
        try:
            dial = self._start(path.address.on(path.transport), request, self._command)
        except RdmaError as error:
            return self._failed(number, path, error, now)
        self._dials[number] = path, dial

    def _step(
        self,
        number: int,
        path: Path[Address],
        dial: Dial,
        now: float,
        adopt: Callable[[Rail, int], None],
    ) -> None:
        try:
            if not (rail := dial.step()):
                return
            dial.release()
            adopt(rail, number)
        except (RdmaError, OSError) as error:
            self._failed(number, path, error, now)
        dial.close()
        del self._dials[number]

    def _failed(self, number: int, path: Path[Address], error: Exception, now: float) -> None:
        level = logging.DEBUG if path.failures else logging.INFO
        log.log(level, "no rail over %s to %s: %s", path.transport, path.address, error)
        self.lost(number, now)
