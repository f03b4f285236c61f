"""The pings that a listener answers by itself, unseen by the application.

A ping's handshake is like any other, with no private data and no domain. Its connection is then
only kept, since the client's flushes need nothing of us. The service lock guards all this.
"""

from functools import partial

from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.listening.handshake import Handshake, HandshakeState
from rdmacm_core.endpoint.seats import Seat
from rdmacm_core.runtime.service import Timer, service

MAX_PINGS = 16
"""At once. One more takes the place of the oldest."""
PING_LIFETIME = 60.0
KNOCK = b"rdmacm ping?"
"""The private data with which `rdmacm ping` first tries rping's exchange. rping ignores it, and a
listener turns it down with no fuss, which tells the command to send a ping."""


class Pings:
    def __init__(self, config: EndpointConfig) -> None:
        self._seat = Seat(config)
        self._timers: dict[Handshake, Timer] = {}

    def answer(self, ping: Handshake) -> None:
        self._timers[ping] = service.call_later(PING_LIFETIME, partial(self._end, ping))
        service.call_soon(partial(self._accept, ping))

    def on_finish(self, ping: Handshake) -> None:
        if ping.winner and not ping.winner.ended:
            ping.winner.at_end.append(partial(self._forget, ping))
        else:
            self._forget(ping)

    def close(self) -> None:
        for ping in list(self._timers):
            self._end(ping)

    def _accept(self, ping: Handshake) -> None:
        for oldest in list(self._timers)[:-MAX_PINGS]:
            self._end(oldest)
        if ping.state is HandshakeState.PENDING:
            ping.accept(b"", self._seat)

    def _end(self, ping: Handshake) -> None:
        ping.refuse("it has ended the ping")
        if ping.winner:
            ping.winner.abort()

    def _forget(self, ping: Handshake) -> None:
        if timer := self._timers.pop(ping, None):
            timer.cancel()
