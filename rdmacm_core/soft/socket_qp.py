"""The queue pair of an engine that serves one connection, on a socket that an id lends it."""

import itertools
from collections.abc import Callable
from typing import Any

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.runtime.service import service
from rdmacm_core.soft.device import SoftDomain
from rdmacm_core.soft.queues import SoftQueuePair
from rdmacm_core.verbs import QpInit, QpState, QpType

_qp_numbers = itertools.count()


class SocketQueuePair(SoftQueuePair):
    """An RC QP that starts in INIT, and tells its id when the engine has let go of the socket.

    That is at `set_error`, at `close`, or when the engine raises an event of its own.
    """

    def __init__(
        self, pd: SoftDomain, init: QpInit, engine: Any, on_end: Callable[[], None] | None
    ) -> None:
        if init.qp_type is not QpType.RC:
            raise InvalidArgument(f"device {pd.device.name} has only RC queue pairs")
        self.on_end = on_end
        """It is called once, with the service lock."""
        super().__init__(pd, init, engine, next(_qp_numbers) % 0xFFFFFE + 1)
        self.set_state(QpState.INIT)

    def on_event(self, code: int, detail: int) -> None:
        self._end()

    def set_error(self) -> None:
        super().set_error()
        with service.lock:
            self._end()

    def close(self) -> None:
        super().close()
        if self.on_end and self._generation == service.generation:
            with service.lock:
                self._end()

    def _end(self) -> None:
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end()
