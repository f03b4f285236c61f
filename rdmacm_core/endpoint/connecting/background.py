"""Connecting on the service thread, for callers that never wait."""

import math
import time
from collections.abc import Callable

from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.connecting.connector import Connector
from rdmacm_core.endpoint.connection import Connection
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.errors import RdmaError, RdmaOSError
from rdmacm_core.runtime.service import Timer, service


class BackgroundConnect:
    """Calls `done` once, with the service lock, and never from the constructor or after `close`.

    The constructor raises `ConfigError` for settings that no connection could be made with.
    """

    def __init__(
        self,
        config: EndpointConfig,
        domain: Domain | None,
        done: Callable[[Connection | RdmaError], object],
    ) -> None:
        self._done = done
        self._is_closed = False
        self._timer: Timer | None = None
        self._connector = Connector(config, None, b"", domain, on_news=self._step_soon)
        self._step_soon()

    def close(self) -> None:
        with service.lock:
            self._is_closed = True
            if self._timer:
                self._timer.cancel()
            self._connector.close()

    def _step_soon(self) -> None:
        service.call_soon(self._step)

    def _step(self) -> None:
        if self._is_closed:
            return
        if self._timer:
            self._timer.cancel()
        connector = self._connector
        try:
            association = connector.step()
        except RdmaError as error:
            return self._finish(error)
        except OSError as error:
            return self._finish(RdmaOSError(str(error), error.errno))
        if association:
            self._finish(Connection(association))
        elif connector.wake_at < math.inf:
            self._timer = service.call_later(connector.wake_at - time.monotonic(), self._step)

    def _finish(self, outcome: Connection | RdmaError) -> None:
        self.close()
        self._done(outcome)
