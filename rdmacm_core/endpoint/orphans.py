"""Transfers that the program has dropped, kept until they end so that no refusal passes unseen.

Finalizers hand them over, on any thread and under any lock. All else needs the service lock.
"""

import logging
from collections import deque

from rdmacm_core.endpoint.failures import call_error
from rdmacm_core.errors import RdmaOSError
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import OUTCOME_PENDING, Failure, Operation
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.throttle import ThrottledLog

log = ThrottledLog(logging.getLogger("rdmacm.endpoint"))

LOOK_INTERVAL = 0.1
_REFUSALS = (
    _native.OUTCOME_STALE,
    _native.OUTCOME_FORBIDDEN,
    _native.OUTCOME_OUTSIDE,
    _native.OUTCOME_UNREACHABLE,
)
"""The failures that leave the connection open, so that no other call would tell of them."""


class Orphans:
    def __init__(self) -> None:
        self._kept: deque[tuple[Operation, str, object]] = deque()
        self._watching = False
        self.first_error: RdmaOSError | None = None

    def adopt(self, operation: Operation, call: str, connection: object) -> None:
        """Unless it is known not to have been refused."""
        if operation.outcome in (OUTCOME_PENDING, *_REFUSALS):
            self._kept.append((operation, call, connection))
            if not self._watching:
                self._watching = True
                service.call_soon(self._plan_look)

    def look(self) -> None:
        """Transfers end nearly in order, so this stops at the first that has not."""
        while self._kept and self._kept[0][0].outcome != OUTCOME_PENDING:
            operation, call, connection = self._kept.popleft()
            try:
                if operation.outcome in _REFUSALS:
                    operation.result()
            except Failure as failure:
                cause = call_error(failure, connection, call, None, framed=True)
                message = f"a {call} on {connection}, for which nobody waited, failed: {cause}"
                log.warning("%s", message)
                self.first_error = self.first_error or type(cause)(message, cause.errno)

    def _plan_look(self) -> None:
        service.call_later(LOOK_INTERVAL, self._watch)

    def _watch(self) -> None:
        self.look()
        self._watching = False  # First, or one that came just now would be left unwatched.
        if self._kept:
            self._watching = True
            self._plan_look()
