"""A client's try at one address over one transport."""

import errno
import time

from rdmacm_core.address import Address, source_for
from rdmacm_core.cm.channel import DirectChannel
from rdmacm_core.cm.events import Event
from rdmacm_core.cm.id import CmId
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.fabrics import new_id
from rdmacm_core.endpoint.greeting import BadGreeting, Kind, decode_greeting, room_for_user
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.errors import ConnectionClosed, RdmaOSError, Refused, Rejected, Unreachable
from rdmacm_core.events import checked_private_data

_RESOLVE_TIMEOUT = 10.0


class Attempt:
    """Its steps follow its id's events, in the order of the methods here. None of them waits."""

    def __init__(
        self, config: EndpointConfig, address: Address, transport: str, backend: str | None
    ) -> None:
        self.cm_id: CmId | None = None
        self.rail: Rail | None = None
        self._config, self._address = config, address
        self._transport, self._backend = transport, backend
        self._framed = config.framing == "message"
        self._steps: dict[str, float] = {}
        self._step_began = 0.0

    def __str__(self) -> str:
        return f"{self.fabric} to {self._address.on(None)}"

    @property
    def fabric(self) -> str:
        """Such as "soft iwarp", or only the transport until a backend has claimed the address."""
        backend = self.cm_id.backend if self.cm_id else None
        return f"{backend} {self._transport}" if backend else self._transport

    @property
    def claimed(self) -> bool:
        """Whether one of the transport's backends has taken the address as its own."""
        return self.cm_id is not None and self.cm_id.backend is not None

    def resolve_addr(self, channel: DirectChannel, sources: list[Address]) -> None:
        source = source_for([self._address], sources) if sources else None
        self._step_began = time.monotonic()
        self.cm_id = new_id(channel, self._config, self._transport, self._backend)
        self.cm_id.resolve_addr(self._address, source=source, timeout=_RESOLVE_TIMEOUT)

    def resolve_route(self) -> None:
        assert self.cm_id
        self._finish_step("resolve_addr")
        self.cm_id.resolve_route(_RESOLVE_TIMEOUT)

    def request(self, data: bytes, domain: Domain | None, nonce: bytes, features: int) -> None:
        cm_id = self.cm_id
        assert cm_id and cm_id.device
        self._finish_step("resolve_route")
        if data:
            limit = room_for_user("connect", cm_id.device.capabilities, self._framed)
            checked_private_data(data, limit, "connect", self.fabric)
        self.rail = rail = Rail(cm_id, self._config, domain)
        rail.initiator = True
        self._finish_step("create_qp")
        if self._framed:
            offer = rail.greeting(Kind.REQUEST)
            features |= offer.features
            data = offer._replace(private_data=data, nonce=nonce, features=features).encode()
        cm_id.connect(
            data,
            responder_resources=rail.depths[0],
            initiator_depth=rail.depths[1],
        )

    def commit(self, established: Event) -> Rail:
        """Make this attempt the connection."""
        rail, depth = self.rail, established.param.initiator_depth
        assert rail
        self._finish_step("handshake")
        rail.setup = self._steps
        if not self._framed:
            rail.meet(established.private_data, depth)
            return rail
        try:
            greeting = decode_greeting(established.private_data)
        except BadGreeting as error:
            raise Unreachable(str(error), errno.EPROTO) from None
        if greeting.kind != Kind.ACCEPT:
            raise Unreachable("the peer accepted without a greeting of its own", errno.EPROTO)
        rail.meet(greeting, depth)
        rail.commit()
        return rail

    def error_for(self, event: Event) -> RdmaOSError:
        """What an event of failure means. Only `Rejected` is final."""
        error = event.to_error("")
        if not isinstance(error, Rejected):
            return reworded(error, str(error).removeprefix(": "))
        data, status = event.private_data, event.status
        rejected = f"connecting by {self}: the peer rejected the request"
        if not self._framed:
            return Rejected(rejected, status=status, private_data=data)
        try:
            greeting = decode_greeting(data)
        except BadGreeting:
            # Linux answers like this for causes of its own too, so it is not final.
            cause = event.detail or f"status {status}"
            message = f"the request was turned down, but not by an rdmacm listener ({cause})"
            return Refused(message, status=status, private_data=data)
        data = greeting.private_data
        if greeting.kind == Kind.REJECT:
            reason = f" with {data!r}" if data else ""
            return Rejected(rejected + reason, status=status, private_data=data)
        # Quoted, so that a peer's words stay text in a log or a terminal.
        return Refused(f"the listener says {data.decode(errors='replace')!r}", status=status)

    def explain_silence(self) -> str:
        transport_id = self.cm_id.transport_id if self.cm_id else None
        return transport_id.explain_silence() if transport_id else ""

    def close(self) -> None:
        if self.rail:
            self.rail.end(ConnectionClosed("the attempt was given up"))
        elif self.cm_id:
            self.cm_id.close()

    def _finish_step(self, name: str) -> None:
        now = time.monotonic()
        self._steps[name], self._step_began = now - self._step_began, now


def reworded(error: RdmaOSError, message: str) -> RdmaOSError:
    """The same error with another message."""
    other = type(error)(message, error.errno)
    other.__dict__.update(error.__dict__)
    return other
