"""The Python side of a connection's Messenger.

All state of the protocol is in `native`, which any thread may call at any time, a signal handler
included. Everything else here needs the service lock.
"""

import errno
from collections.abc import Callable
from typing import NamedTuple

from rdmacm_core.config import EndpointConfig
from rdmacm_core.errors import ConnectionClosed, PeerClosed, RdmaOSError
from rdmacm_core.messaging import _native
from rdmacm_core.messaging.pools import Pools
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.soft import _native as soft
from rdmacm_core.soft.event_relay import events

REST_INTERVAL = 0.5
"""A connection that is idle for this long, or twice that, gives its spare memory back."""

_native.use_progress(int(soft.ffi.cast("uintptr_t", soft.lib.soft_progress_table())))

Cause = tuple[int, int, str]
"""As `struct cause` in messenger.h."""


class Status(NamedTuple):
    """As `struct status` in messenger.h."""

    state: int
    cause: Cause
    in_doubt: bool
    busy: bool
    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    bytes_read: int
    bytes_written: int
    credit_waits: int


def error_for(cause: Cause) -> RdmaOSError | None:
    """The error for a cause that lies with the protocol, and not with a rail."""
    match cause:
        case _native.CAUSE_PEER_CLOSED, _, _:
            return PeerClosed("the peer closed the connection", errno.EPIPE)
        case _native.CAUSE_PEER_ABORTED, _, _:
            return ConnectionClosed("the peer aborted the connection")
        case _native.CAUSE_VIOLATION, _, text:
            return ConnectionClosed(text, errno.EPROTO)
        case _native.CAUSE_NO_MEMORY, _, _:
            return ConnectionClosed("there is no memory for a message", errno.ENOMEM)
    return None


class Messenger:
    """`on_notice` gets the notices that are not about memory."""

    def __init__(self, config: EndpointConfig, on_notice: Callable[[int], object]) -> None:
        self.pools: list[Pools] = []
        """Those of its rails."""
        self._on_notice = on_notice
        self._rest_timer: Timer | None = None
        self.serial = events.subscribe(self)
        try:
            self.native = _native.Messenger(
                serial=self.serial,
                raw=config.framing == "raw",
                max_message_size=config.max_message_size,
            )
        except BaseException:
            events.unsubscribe(self.serial)
            raise

    def status(self) -> Status:
        return Status._make(self.native.status())

    def close(self) -> None:
        """End, and use no queue any more. The rails' queue pairs may then be closed."""
        self.native.end()
        events.unsubscribe(self.serial)
        if self._rest_timer:
            self._rest_timer.cancel()
        del self._on_notice

    def on_event(self, code: int, detail: int) -> None:
        if code == _native.NOTICE_WANTS_REST:
            self._plan_rest()
        else:
            self._on_notice(code)

    def try_rest(self) -> bool:
        """Give back all spare memory, if nothing has happened since the last try."""
        if rested := self.native.rest():
            for pools in self.pools:
                pools.drop()
        return rested

    def _plan_rest(self) -> None:
        if self._rest_timer:
            self._rest_timer.cancel()
        self._rest_timer = service.call_later(REST_INTERVAL, self._rest)

    def _rest(self) -> None:
        if not self.try_rest():
            self._plan_rest()
