"""Lets an event loop drive its connections through one descriptor, and wake only who has news."""

import asyncio
import time
from contextlib import suppress
from typing import ClassVar

from rdmacm_core.endpoint.association import Association
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import OUTCOME_PENDING, Operation
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import resolve, until

FAIR_SHARE = 0.001
"""Seconds that a connection may go on finding work without letting other tasks run."""
_STARVED_POLL = 0.005


class _LoopPoller:
    """A loop's poller, for as long as any connection that has waited on that loop lives."""

    _of_loop: ClassVar[dict[asyncio.AbstractEventLoop, "_LoopPoller"]] = {}

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.native = _native.Poller()
        self.futures: dict[int, list[asyncio.Future[None]]] = {}
        self._users = 0
        loop.add_reader(self.native.fileno(), self._run)

    @classmethod
    def join(cls, loop: asyncio.AbstractEventLoop) -> "_LoopPoller":
        """This and `leave` need the service lock."""
        poller = cls._of_loop[loop] = cls._of_loop.get(loop) or cls(loop)
        poller._users += 1
        return poller

    def leave(self) -> None:
        self._users -= 1
        if not self._users:
            del self._of_loop[self.loop]
            with suppress(RuntimeError):  # The loop is closed, and has let go of us.
                self.loop.call_soon_threadsafe(self._stop)

    def _run(self) -> None:
        for token in self.native.run():
            for future in self.futures.pop(token, ()):
                resolve(future)

    def _stop(self) -> None:
        self._run()
        self.loop.remove_reader(self.native.fileno())


class Waiter:
    """Awaits the operations of one connection."""

    _last_to_wait = 0
    """Spinning holds up the loop, so it is only for a connection that has it to itself."""

    def __init__(self, association: Association) -> None:
        self._association = association
        self._poller: _LoopPoller | None = None
        self._sleepers = 0
        self.yield_at = 0.0

    def check_loop(self) -> None:
        """Raise if the tasks that wait are another loop's."""
        if self._sleepers and self._poller and self._poller.loop is not asyncio.get_running_loop():
            raise _native.Failure(_native.FAILURE_OTHER_LOOP, 0)

    async def take_turns(self) -> None:
        await asyncio.sleep(0)
        self.yield_at = time.monotonic() + FAIR_SHARE

    def try_briefly(self, operation: Operation, may_spin: bool) -> bool:
        """Work on the operation without sleeping, and say whether it is done."""
        alone, Waiter._last_to_wait = Waiter._last_to_wait == id(self), id(self)
        if self._sleepers and may_spin:
            return operation.outcome != OUTCOME_PENDING
        return operation.advance(
            _native.PATIENCE_SPIN if alone and may_spin else _native.PATIENCE_POLL
        )

    async def wait(self, operation: Operation, deadline: float) -> bool:
        """Return whether the operation is done by the deadline."""
        while time.monotonic() < deadline:
            self._sleepers += 1
            try:
                await self._sleep(operation, deadline)
            finally:
                self._sleepers -= 1
            self.yield_at = time.monotonic() + FAIR_SHARE
            if operation.outcome != OUTCOME_PENDING or operation.advance(_native.PATIENCE_NONE):
                return True
        return operation.advance(_native.PATIENCE_POLL)

    async def _sleep(self, operation: Operation, deadline: float) -> None:
        loop, poller, token = asyncio.get_running_loop(), self._poller, id(operation)
        if not poller or poller.loop is not loop:
            poller = self._join(loop)
        if not poller:
            return await asyncio.sleep(0 if self._association.ended else _STARVED_POLL)
        if not operation.watch(poller.native, token):
            return
        futures = poller.futures.setdefault(token, [])
        futures.append(future := loop.create_future())
        try:
            await until(future, deadline)
        finally:
            futures.remove(future)
            if not futures and poller.futures.get(token) is futures:
                del poller.futures[token]

    def _join(self, loop: asyncio.AbstractEventLoop) -> _LoopPoller | None:
        """None if the connection has ended, or there is no descriptor left for a poller."""
        if self._poller and self._sleepers > 1:
            raise _native.Failure(_native.FAILURE_OTHER_LOOP, 0)
        with service.lock, suppress(OSError):
            if not self._association.ended:
                poller = _LoopPoller.join(loop)
                if self._poller:
                    self._poller.leave()
                else:
                    self._association.at_end.append(self._leave)
                self._poller = poller
                return poller
        return None

    def _leave(self) -> None:
        poller, self._poller = self._poller, None
        assert poller
        poller.leave()
