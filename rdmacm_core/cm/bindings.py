"""Where an id is bound: nowhere, on the one transport that claimed its address, or on them all."""

from collections.abc import Callable
from typing import Any

from rdmacm_core.address import Address
from rdmacm_core.cm.choice import Choice
from rdmacm_core.cm.dispatch import Attachment, Binding, Upcalls, claim
from rdmacm_core.cm.wildcard import FanOut
from rdmacm_core.events import Option
from rdmacm_core.transport.contract import IdOwner, TransportId
from rdmacm_core.transport.interfaces import route_source
from rdmacm_core.transport.registry import Fabric


class Bindings:
    """An id's halves in the transports, and the options that they read.

    It has a `claimed` binding, or a fan-out for a wildcard, or neither; never both. Change it only
    with the service lock.
    """

    def __init__(self, choice: Choice, options: dict[Option, Any], upcalls: Upcalls) -> None:
        self.options = options
        """Every binding sees this very dict."""
        self.upcalls = upcalls
        self.claimed: Binding | None = None
        self._fanout: FanOut | None = None
        self._choice = choice

    @property
    def is_bound(self) -> bool:
        return bool(self.claimed or self._fanout)

    @property
    def local_address(self) -> Address | None:
        if self.claimed:
            return self.claimed.transport_id.local_address
        return self._fanout.address if self._fanout else None

    @property
    def attachments(self) -> list[Attachment]:
        if self._fanout:
            return list(dict.fromkeys(each.attachment for each in self._fanout.endpoints.values()))
        return [self.claimed.attachment] if self.claimed else []

    def bind(self, local: Address) -> None:
        if local.is_wildcard:
            self._fanout = FanOut(self._choice, self.options, self.upcalls, local)
        else:
            self._claim(local, lambda new: new.bind(local))

    def resolve(self, peer: Address, source: Address | None, timeout: float) -> None:
        """Have a transport resolve the peer. Of a wildcard that was bound, only the port stays."""
        if self.claimed:
            return self.claimed.transport_id.resolve_addr(peer, timeout)
        if source and source.is_wildcard:
            source = route_source(peer).with_port(source.port)
        self._close_fanout()

        def ask(new: TransportId) -> None:
            if source:
                new.bind(source)
            new.resolve_addr(peer, timeout)

        self._claim(peer, ask)

    def adopt(self, fabric: Fabric, make_child: Callable[[IdOwner], TransportId]) -> Binding:
        """Take the transport's half of a new child. Its reports wait for `go_live`."""
        binding = Binding(fabric, self._choice, self.options, self.upcalls)
        binding.transport_id = make_child(binding.owner)
        self.claimed = binding
        return binding

    def listen(self, backlog: int) -> None:
        """A wildcard that fails is left unbound, since some endpoints may be listening by then."""
        if self.claimed:
            return self.claimed.transport_id.listen(backlog)
        assert self._fanout
        try:
            self._fanout.listen(backlog)
        except BaseException:
            self._close_fanout()
            raise

    def set_option(self, option: Option, value: Any) -> None:
        before = dict(self.options)
        self.options[option] = value
        try:
            self._announce(option, value)
        except BaseException:
            self.options.clear()
            self.options.update(before)
            raise

    def close(self) -> None:
        """Let go of the transports. The addresses stay readable."""
        if bound := self.claimed or self._fanout:
            bound.close()

    def _announce(self, option: Option, value: Any) -> None:
        if self.claimed:
            self.claimed.transport_id.set_option(option, value)
        elif self._fanout and option is Option.AFONLY:
            # It decides which addresses the wildcard stands for, so bind them again.
            self._fanout.close()
            self.bind(self._fanout.address)
        elif self._fanout:
            for endpoint in self._fanout.endpoints.values():
                endpoint.transport_id.set_option(option, value)

    def _claim(self, address: Address, ask: Callable[[TransportId], None]) -> None:
        self.claimed = claim(self._choice, self.options, self.upcalls, address, ask)
        self.claimed.go_live()

    def _close_fanout(self) -> None:
        if self._fanout:
            self._fanout.close()
            self._fanout = None
