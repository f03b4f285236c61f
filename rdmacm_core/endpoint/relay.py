"""Lets the endpoint layer hear of CM events as they are reported."""

from collections.abc import Callable

from rdmacm_core.cm.channel import Sink
from rdmacm_core.cm.events import Event


class Relay(Sink):
    """The callback runs inside the transport's own call, so it must not call back into the id."""

    hears_lapsed_requests = True

    def __init__(self, callback: Callable[[Event], None]) -> None:
        super().__init__()
        self.callback = callback

    def _put(self, event: Event) -> None:
        if event.listen_id is not None:
            event.listen_id._children.delivered(event.id)
        self.callback(event)
