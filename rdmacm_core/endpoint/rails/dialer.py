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
from rdmacm_core.endpoint.rails.machine import Machine
from rdmacm_core.endpoint.rails.paths import Path, Paths
from rdmacm_core.errors import ConnectionClosed, RdmaError
from rdmacm_core.runtime.service import service

log = logging.getLogger("rdmacm.rails")

STALL_TIME = 1.0
"""Seconds for which no rail has answered before the spare paths are dialled."""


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
    """Only turns use it. `command` has a turn make a call."""

    def __init__(
        self,
        first: Rail,
        start: StartDial,
        machine: Machine,
        command: Callable[..., None],
        adopt: Callable[[Rail, int], None],
    ) -> None:
        config = first.config
        self._paths = Paths[Address](config.retry_backoff, config.retry_backoff_max)
        self._paths.add(first.peer_address.on(None), first.transport).rail = 0
        self._first, self._start, self._machine = first, start, machine
        self._command, self._adopt = command, adopt
        self._secret = b""
        self._dials: dict[int, tuple[Path[Address], Dial]] = {}
        self._due = math.inf

    def up(self, number: int, hello: Hello, now: float) -> None:
        self._paths.up(number, now)
        self._due = 0
        if not self._secret:
            self._secret = hello.secret
            self._paths.limit = min(hello.rails, self._first.config.rails)
            for address in self._first.config.addresses:
                if is_name(address):
                    service.run_blocking(partial(look_up, address), partial(self._found, address))
                else:
                    self._add([address])

    def lost(self, number: int, now: float) -> None:
        self._paths.lost(number, now)
        self._due = 0

    def advance(self, now: float) -> float:
        """Returns when to call again."""
        due = math.inf
        for number, (path, dial) in list(self._dials.items()):
            if dial.has_news() or now >= dial.wake_at:
                self._step(number, path, dial, now)
        if now >= self._due:
            self._due = self._plan(now)
        for _, dial in self._dials.values():
            due = min(due, dial.wake_at)
        return min(due, self._due)

    def close(self) -> None:
        while self._dials:
            self._dials.popitem()[1][1].close()

    def _plan(self, now: float) -> float:
        if not self._secret:
            return math.inf
        doubts = self._machine.doubts()
        if surplus := self._paths.surplus():
            number = min(surplus, key=doubts.__getitem__)
            self._machine.lose_rail(number, ConnectionClosed("a better path is back"), now)
            return now
        stalled_at = max(doubts.values(), default=math.inf) + STALL_TIME
        stalled = now >= stalled_at
        while free := self._paths.to_dial(now, stalled=stalled):
            self._dial(free, now)
        due = min(self._paths.next_due(stalled=stalled), now + STALL_TIME)
        return due if stalled else min(due, stalled_at)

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
                    self._paths.add(address.on(None), transport)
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

    def _step(self, number: int, path: Path[Address], dial: Dial, now: float) -> None:
        try:
            if not (rail := dial.step()):
                return
            dial.release()
            self._adopt(rail, number)
        except (RdmaError, OSError) as error:
            self._failed(number, path, error, now)
        dial.close()
        del self._dials[number]

    def _failed(self, number: int, path: Path[Address], error: Exception, now: float) -> None:
        level = logging.DEBUG if path.failures else logging.INFO
        log.log(level, "no rail over %s to %s: %s", path.transport, path.address, error)
        self.lost(number, now)
