"""Making a connection: rounds of a `Race`, with retries.

- With a secret and a Domain, an attempt starts with a knock, so that the listener has proved itself
  before a queue pair of ours can reach that memory.
- A listener drops a client that is slow to commit, and the two may cross. So a connection whose
  handshake was slow is confirmed by a flush before it is returned, and made again if it is dead.
  A quick one is spared that round trip.
- A Connector never waits, so that blocking code, asyncio and the service thread can share it. It
  owns all that it has made until `step` returns a connection, and `close` leaves nothing.
"""

import errno
import logging
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.connecting.attempt import Ask, Attempt, reworded
from rdmacm_core.endpoint.connecting.dialer import start_dialing
from rdmacm_core.endpoint.connecting.paths import why_pinned
from rdmacm_core.endpoint.connecting.race import Plan, Race
from rdmacm_core.endpoint.connection import Connection
from rdmacm_core.endpoint.fabrics import Target, fabrics_for, is_shortcut, named_transports
from rdmacm_core.endpoint.greeting import Kind
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.seats import Seat
from rdmacm_core.errors import (
    ConfigError,
    DeviceRemoved,
    InvalidArgument,
    RdmaOSError,
    Refused,
    Timeout,
    Unreachable,
)
from rdmacm_core.messaging._native import OUTCOME_DONE, OUTCOME_PENDING, Operation
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import Bell, deadline_after
from rdmacm_core.transport.contract import NotMine
from rdmacm_core.transport.registry import Fabric, note_fallback
from rdmacm_core.verbs import BufferLike, as_bytes

log = logging.getLogger("rdmacm.endpoint")

SLOW_HANDSHAKE = 0.25
"""Seconds. No listener drops a client within 1 s, unless its `handshake_timeout` says so."""
MAX_RECONNECTS = 8

_KEPT_TYPES = (Refused, Timeout, DeviceRemoved, InvalidArgument)


class Connector:
    """Call `step` until it succeeds, and wait between on `bell` for `has_news` or `wake_at`."""

    def __init__(
        self,
        config: EndpointConfig,
        timeout: float | None,
        data: BufferLike,
        domain: Domain | None,
        *,
        ping: bool = False,
        on_news: Callable[[], object] | None = None,
    ) -> None:
        if not config.addresses:
            raise ConfigError("connect needs an address: give a URL, or set address in the config")
        for address in config.addresses:
            if not address.port and not address.opaque:
                raise ConfigError(f"{address.host} has no port: write it as host:port")
        self.bell = Bell()
        self._config, self._ring = config, on_news or self.bell.ring
        data = data if type(data) is bytes else bytes(as_bytes(data))
        self._timeout = config.connect_timeout if timeout is None else timeout
        self._deadline = deadline_after(self._timeout)
        fabrics, has_adapter = [], False
        self._absent: dict[Fabric, str] = {}
        for fabric in fabrics_for(config):
            if why := fabric.transport.why_absent():
                self._absent[fabric] = why
            else:
                fabrics.append(fabric)
                has_adapter |= fabric.spec.name == "kernel"
        if not fabrics:  # Then they are asked anyway, since their refusals say more.
            fabrics, self._absent = list(self._absent), {}
        secret = next(iter(config.load_secrets()), b"")
        kind = Kind.PING if ping else Kind.KNOCK if secret and domain else Kind.REQUEST
        asks = config.rails > 1 or config.reconnect or (has_adapter and not why_pinned(config))
        seat, ask = Seat(config, domain), Ask(kind, data, secret)
        self._plan = Plan(seat, ask, config.addresses, fabrics, has_adapter, asks, self._deadline)
        self._winner: Attempt | None = None
        self._confirmation: Operation | None = None
        """A flush of the winner, which the listener may have dropped."""
        self._retries_left = config.connect_retries
        self._backoff = config.retry_backoff
        self._reconnects_left = MAX_RECONNECTS
        self._patient = True
        self._race = Race(self._plan, 0, self._patient, self._ring)

    def has_news(self) -> bool:
        if flush := self._confirmation:
            return flush.outcome != OUTCOME_PENDING
        return bool(self._race.news)

    @property
    def wake_at(self) -> float:
        return self._deadline if self._confirmation else min(self._deadline, self._race.wake_at)

    def step(self) -> Association | None:
        """Do all that can be done now. Returns the connection, or raises why there is none."""
        with service.lock:
            while winner := self._winner or self._run_race():
                is_over = self.has_news() or time.monotonic() >= self._deadline
                if self._is_confirmed(winner):
                    self._winner = self._confirmation = None
                    return winner.association
                if not is_over:
                    break
                self._drop(winner)
            return None

    def close(self) -> None:
        with service.lock:
            self._race.close()
            if self._winner and self._winner.association:
                self._winner.association.abort()
            self._winner = self._confirmation = None

    def _run_race(self) -> Attempt | None:
        while not (winner := self._race.step()):
            if (now := time.monotonic()) >= self._deadline:
                raise self._timed_out()
            if not self._race.is_over:
                return None
            if not (self._race.was_held_up and self._reconnect()) and not self._retry(now):
                raise self._failure()
        self._on_win(winner)
        return winner

    def _on_win(self, attempt: Attempt) -> None:
        association = attempt.association
        assert association
        self._winner = attempt
        slow = time.monotonic() - self._race.began > SLOW_HANDSHAKE
        ending = bool(association.refresh() or attempt.is_ending)
        if not is_shortcut(self._config, fabric := attempt.path.fabric):
            note_fallback(
                fabric, [*self._race.causes, *self._race.passed_over, *self._absent.items()]
            )
        association.hand_over()
        if attempt.session:
            start_dialing(association, attempt.session, attempt.path)
        # Rails can join only once the listener knows the connection.
        if association.framed and (slow or ending or association.rejoins):
            self._confirmation = association.start_flush(self._ring)

    def _is_confirmed(self, winner: Attempt) -> bool:
        """Whatever else has come from the peer does too: its application may be quick to close."""
        assert winner.rail
        flush = self._confirmation
        return not flush or flush.outcome == OUTCOME_DONE or winner.rail.heard

    def _drop(self, winner: Attempt) -> None:
        assert winner.association
        error = winner.association.refresh() or Timeout(f"no answer within {self._timeout:g} s")
        self.close()
        if not isinstance(error, Timeout | DeviceRemoved):
            error = Unreachable("the listener dropped the handshake", errno.ECONNRESET)
        log.info("%s failed: %s", winner, error)
        if not self._reconnect():
            self._race.causes.append((str(winner), error))

    def _reconnect(self) -> bool:
        """Start again after the listener has dropped us, and not wait for what made it do so."""
        if not self._reconnects_left or time.monotonic() >= self._deadline:
            return False
        self._reconnects_left -= 1
        self._race.close()
        self._patient = self._patient and not self._race.was_held_up
        self._race = Race(self._plan, 0, self._patient, self._ring)
        return True

    def _retry(self, now: float) -> bool:
        # With no cause, no fabric took the address, and a route or a link may yet come up.
        causes = self._race.causes
        hopeless = causes and all(isinstance(error, ValueError) for _, error in causes)
        if not self._retries_left or hopeless or now + self._backoff >= self._deadline:
            return False
        log.info("%s; trying again in %g s", self._failure(), self._backoff)
        self._retries_left -= 1
        self._race.close()
        self._race = Race(self._plan, now + self._backoff, self._patient, self._ring)
        self._backoff = min(2 * self._backoff, self._config.retry_backoff_max)
        return True

    def _timed_out(self) -> RdmaOSError:
        silent = Timeout(f"no answer within {self._timeout:g} s")
        self._race.note_silence(silent)
        return Timeout(str(self._failure()) if self._race.causes else f"cannot connect: {silent}")

    def _failure(self) -> RdmaOSError:
        failed, passed_over = self._race.causes, self._race.passed_over
        tried = {fabric.plugin.name for fabric in self._plan.fabrics}
        absent = [
            (str(it), NotMine(why))
            for it, why in self._absent.items()
            if it.plugin.name not in tried
        ]
        causes = failed or passed_over or absent
        # A transport that the user named is never passed over in silence.
        in_full = named_transports(self._config) or not failed
        shown = [*failed, *passed_over, *absent] if in_full else failed
        details = "; ".join(f"{attempt}: {error}" for attempt, error in shown)
        targets = ", ".join(str(address.on(None)) for address in self._config.addresses)
        message = f"cannot connect to {targets}: {details}"
        errors = [error for _, error in causes]
        if len({type(error) for error in errors}) == 1 and type(errors[0]) in _KEPT_TYPES:
            return reworded(errors[0], message)
        return Unreachable(message, errors[0].errno if len(errors) == 1 else None)


@signals.deferring
def connect(
    target: Target = None,
    *,
    config: EndpointConfig | None = None,
    timeout: float | None = None,
    private_data: BufferLike = b"",
    domain: Domain | None = None,
    **overrides: Any,
) -> Connection:
    """Connect to a URL or as a config says. Further keywords override settings.

    `timeout` bounds the whole call, retries included, and defaults to `connect_timeout`. Raises
    `Rejected` if the peer's application says no, `Refused` if nobody listens or the listener is
    full, `Unauthorized` if the secrets differ, `Timeout`, or `Unreachable` with the cause for each
    fabric.
    """
    return _drive(Connector(resolve(target, config, overrides), timeout, private_data, domain))


@signals.deferring
def ping(config: EndpointConfig, timeout: float | None = None) -> Connection:
    """Connect to a listener, which answers by itself. The connection is good only for `flush`."""
    return _drive(
        Connector(config.replace(rails=1, reconnect=False), timeout, b"", None, ping=True)
    )


def _drive(connector: Connector) -> Connection:
    with closing(connector):
        while (association := connector.step()) is None:
            connector.bell.wait(connector.has_news, connector.wake_at)
        return Connection(association)
