"""The listener's side of joining. The application sees none of these requests.

- A connection is known to the whole process, so its rails may come through any listener.
- A listener that is closed keeps its ids until the last of its connections that rails may join has
  ended, or until a new listener of this process wants its port and takes those connections on.
- A rail's number is admitted once, so a request that is played again gets no queue pair.
- The service lock guards it all, and nothing here waits.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial

from rdmacm_core.address import Address
from rdmacm_core.cm.id import CmId, Event
from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.greeting import Greeting, Kind, refusal
from rdmacm_core.endpoint.join_request import Join
from rdmacm_core.endpoint.listening.binding import Roots
from rdmacm_core.endpoint.listening.handshake import Handshake, HandshakeState
from rdmacm_core.endpoint.listening.screening import check_address
from rdmacm_core.endpoint.proofs import Exchange, Session
from rdmacm_core.endpoint.seats import Seat
from rdmacm_core.errors import Timeout
from rdmacm_core.runtime.service import Timer, service

log = logging.getLogger("rdmacm.rails")

SPARE_RAILS = 8
"""Beyond twice its setting. A client replaces rails before we have heard that they are lost."""
NUMBERS_REMEMBERED = 64
"""A number that is further behind the highest is taken for one that has been used."""


class _Joinable:
    """A connection, and the rails that are joining it."""

    def __init__(self, association: Association, session: Session) -> None:
        self.association, self.session = association, session
        self._numbers = {0}
        self._joining: dict[Handshake, Timer] = {}

    def admit(self, request: Event, exchange: Exchange, number: int, roots: Iterable[CmId]) -> str:
        """Returns why not, if it does not."""
        config, floor = self.association.config, max(self._numbers) - NUMBERS_REMEMBERED
        check_address(config, request.id.peer_address)
        if number in self._numbers or number <= floor:
            return "that rail's number has been used"
        self._numbers = {used for used in self._numbers if used > floor} | {number}
        if len(self.association.rails) + len(self._joining) >= 2 * config.rails + SPARE_RAILS:
            return "that connection has too many rails"
        handshake = Handshake(config, request, exchange, self._on_finish, roots)
        late = partial(handshake.time_out, Timeout("the rail did not finish joining in time"))
        self._joining[handshake] = service.call_later(config.handshake_timeout, late)
        service.call_soon(partial(self._accept, handshake, number))
        return ""

    def close(self) -> None:
        for handshake in list(self._joining):
            handshake.refuse("that connection has ended")

    def _accept(self, handshake: Handshake, number: int) -> None:
        if handshake.state is HandshakeState.PENDING:
            handshake.accept(b"", Seat(self.association.config, None, self.association, number))

    def _on_finish(self, handshake: Handshake) -> None:
        self._joining.pop(handshake).cancel()
        if handshake.error:
            log.info("a rail did not join %s: %s", self.association, handshake.error)


_joinable: dict[bytes, _Joinable] = {}
_lingering: dict["Admission", Roots] = {}
os.register_at_fork(after_in_child=_joinable.clear)
os.register_at_fork(after_in_child=_lingering.clear)


def admit_rail(request: Event, greeting: Greeting, roots: Iterable[CmId]) -> bytes | None:
    """None if the request is taken in, else the private data to turn it down with."""
    join = Join.decode(greeting.private_data)
    joinable = join and _joinable.get(join.connection)
    exchange = joinable and Exchange.verify(greeting, [joinable.session.key])
    if not join or not joinable or not exchange:
        kind, reason = Kind.UNKNOWN, "it has no such connection to join"
    elif reason := joinable.admit(request, exchange, join.number, roots):
        kind = Kind.UNAVAILABLE
    else:
        return None
    # No cause for a warning: a brief connection often ends while its rails are joining.
    ends = request.id.local_address, request.id.peer_address
    log.info("the listener at %s refused a rail from %s: %s", *ends, reason)
    return refusal(reason, True, kind)


class Admission:
    """The connections whose rails count on one listener's ids."""

    def __init__(self) -> None:
        self._connections: set[Association] = set()

    def add(self, association: Association, session: Session) -> None:
        if session.id in _joinable:  # Only a client that has made up its random bytes gets here.
            return
        joinable = _joinable[session.id] = _Joinable(association, session)
        association.at_end += joinable.close, partial(_joinable.pop, session.id)
        self._keep(association)

    def close(self, roots: Roots) -> None:
        """Close the listener's ids, now or when no connection needs them."""
        if self._connections:
            _lingering[self] = roots
        else:
            roots.close()

    def take_over(self, addresses: Sequence[Address]) -> bool:
        """Take the place of the closed listeners that may be in the way. False if there is none."""
        wanted = {address.port or address for address in addresses}
        in_the_way = [
            other
            for other, roots in _lingering.items()
            if any((address.port or address) in wanted for address in roots.addresses)
        ]
        for other in in_the_way:
            _lingering.pop(other).close()
            while other._connections:
                self._keep(other._connections.pop())
        return bool(in_the_way)

    def _keep(self, association: Association) -> None:
        self._connections.add(association)
        association.at_end.append(partial(self._forget, association))

    def _forget(self, association: Association) -> None:
        self._connections.discard(association)
        if not self._connections and self in _lingering:
            _lingering.pop(self).close()
