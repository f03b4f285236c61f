"""Connecting on the service thread, for callers that never wait."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint.connecting import Connector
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
        self._is_closed = self._is_confirming = False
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
        if self._is_closed or self._is_confirming:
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
        if association is None:
            if connector.wake_at < math.inf:
                self._timer = service.call_later(connector.wake_at - time.monotonic(), self._step)
        elif connector.in_doubt:
            self._is_confirming, connection = True, Connection(association)
            flush = partial(connection.flush, connector.time_left)
            service.run_blocking(flush, partial(self._on_flushed, connection))
        else:
            self._succeed(Connection(association))

    def _on_flushed(self, connection: Connection, flushed: Future[None]) -> None:
        self._is_confirming = False
        if self._is_closed:
            return
        error = flushed.exception()
        if isinstance(error, RdmaOSError) and self._connector.recover(error):
            return self._step()
        self._succeed(connection)

    def _succeed(self, connection: Connection) -> None:
        self._connector.release()
        self._finish(connection)

    def _finish(self, outcome: Connection | RdmaError) -> None:
        self.close()
        self._done(outcome)
