"""The listener's side of joining: it knows its bundles by their secrets, and accepts their rails.

The service lock guards it, and nothing here waits. The application sees none of these requests.
"""

import logging
from collections import Counter
from contextlib import suppress
from functools import partial

from rdmacm_core.cm.events import Event
from rdmacm_core.endpoint.greeting import Greeting, refusal
from rdmacm_core.endpoint.handshake import Handshake, HandshakeState
from rdmacm_core.endpoint.rails.bundle import Bundle
from rdmacm_core.endpoint.rails.frames import decode_join
from rdmacm_core.errors import RdmaOSError, Timeout
from rdmacm_core.runtime.service import Timer, service

log = logging.getLogger("rdmacm.rails")


class Admission:
    def __init__(self) -> None:
        self._bundles: dict[bytes, Bundle] = {}
        self._handshakes: dict[Handshake, Timer] = {}
        self._joining = Counter[Bundle]()

    def add(self, bundle: Bundle) -> None:
        self._bundles[bundle.secret] = bundle
        bundle.at_end.append(partial(self._bundles.pop, bundle.secret))

    def admit(self, request: Event, greeting: Greeting) -> bytes | None:
        """None if the request is taken in, else the private data to turn it down with."""
        join = decode_join(greeting.private_data)
        if not join or not (bundle := self._bundles.get(join.secret)):
            return _refuse(request, "it has no such connection to join")
        # A client replaces rails before we have heard that they are lost, so allow for both.
        if len(bundle.rails) + self._joining[bundle] >= 2 * bundle.config.rails + 2:
            return _refuse(request, "that connection has too many rails")
        on_finish = partial(self._on_finish, bundle, join.rail)
        handshake = Handshake(bundle.config, request, greeting, on_finish)
        late = partial(handshake.time_out, Timeout("the rail did not finish joining in time"))
        self._handshakes[handshake] = service.call_later(bundle.config.handshake_timeout, late)
        self._joining[bundle] += 1
        service.call_soon(partial(self._accept, handshake, bundle))
        return None

    def close(self) -> None:
        for handshake in list(self._handshakes):
            handshake.refuse("it has closed")

    def _accept(self, handshake: Handshake, bundle: Bundle) -> None:
        if handshake.state is HandshakeState.PENDING:
            handshake.accept(b"", bundle.first.domain)

    def _on_finish(self, bundle: Bundle, number: int, handshake: Handshake) -> None:
        self._handshakes.pop(handshake).cancel()
        self._joining -= Counter([bundle])
        if handshake.winner:
            handshake.winner.observe(_ignore)
            with suppress(RdmaOSError):  # The client sees the rail end.
                bundle.adopt(handshake.winner, number)


def _refuse(request: Event, reason: str) -> bytes:
    """It is no cause for a warning: a brief connection often ends while its rails are joining."""
    ends = request.id.local_address, request.id.peer_address
    log.info("the listener at %s refused a rail from %s: %s", *ends, reason)
    return refusal(reason, True)


def _ignore(rail: object) -> None:
    pass
