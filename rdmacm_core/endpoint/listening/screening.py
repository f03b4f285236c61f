"""Which requests a listener looks at: those from an allowed address that know its secret.

A request that is screened out costs a few HMACs, and leaves no state.
"""

import ipaddress
from collections import OrderedDict
from collections.abc import Sequence

from rdmacm_core.address import Address
from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.greeting import (
    PROVEN,
    VERSION,
    BadGreeting,
    Greeting,
    Kind,
    OtherVersion,
    decode_greeting,
)
from rdmacm_core.endpoint.proofs import Exchange

MAX_REMEMBERED_PROOFS = 4096


class TurnedAway(Exception):
    """`reason` is told to the client, and is one of a few fixed texts. `detail` is for the log."""

    def __init__(self, reason: str, kind: Kind = Kind.UNAVAILABLE, detail: str = "") -> None:
        super().__init__(reason)
        self.reason, self.kind, self.detail = reason, kind, detail


class Screen:
    """Its methods raise `TurnedAway`."""

    def __init__(self, config: EndpointConfig) -> None:
        self.secrets = config.load_secrets()
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def check_secret(self, request: Greeting) -> Exchange:
        proven = request.features & PROVEN
        if proven and not self.secrets:
            raise TurnedAway("the client has a secret, and the listener none", Kind.UNAUTHORIZED)
        if not proven and self.secrets:
            raise TurnedAway("the listener has a secret, and the client none", Kind.UNAUTHORIZED)
        return self.check_proof(request, self.secrets) if proven else Exchange(request)

    def check_proof(self, request: Greeting, keys: Sequence[bytes]) -> Exchange:
        if not (exchange := Exchange.verify(request, keys)):
            raise TurnedAway("the two ends have different secrets", Kind.UNAUTHORIZED)
        if request.proof in self._seen:
            raise TurnedAway("the request repeats an earlier one", Kind.UNAUTHORIZED)
        self._seen[request.proof] = None
        if len(self._seen) > MAX_REMEMBERED_PROOFS:
            self._seen.popitem(last=False)
        return exchange


def check_address(config: EndpointConfig, peer: Address | None) -> None:
    if config.allow is None:
        return
    address = ipaddress.ip_address(peer.packed) if peer and peer.packed else None
    if address is None or not any(address in network for network in config.allow):
        raise TurnedAway("this address is not allowed")


def read_request(private_data: bytes) -> Greeting:
    try:
        greeting = decode_greeting(private_data)
        if not greeting.is_request or (greeting.kind == Kind.KNOCK and not greeting.proof):
            raise BadGreeting("its greeting is not a request")
    except OtherVersion as error:
        reason = f"it has version {VERSION} of the protocol, not version {error.version}"
        raise TurnedAway(f"{reason}; upgrade the client's rdmacm") from None
    except BadGreeting as error:
        raise TurnedAway(
            f"it needs message framing, version {VERSION}", detail=str(error)
        ) from None
    return greeting
