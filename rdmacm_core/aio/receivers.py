"""Has a connection's tasks receive one at a time, so that only a call that returns takes a message.

A task learns that it is cancelled only when it next runs, and its receive may have a message by
then. If a later receive went ahead meanwhile, that message would come back out of order, or be
overwritten in a buffer that the two share.
"""

import asyncio
from collections import deque

from rdmacm_core.messaging._native import OUTCOME_DONE, OUTCOME_PENDING, PATIENCE_POLL, Operation
from rdmacm_core.runtime.waiting import resolve, until


class Receiver:
    operation: Operation | None = None
    displaced = False
    """Its message has gone to a call that could not wait, so it is to receive again."""
    _turn: asyncio.Future[None] | None = None

    async def await_turn(self, deadline: float) -> None:
        self._turn = asyncio.get_running_loop().create_future()
        await until(self._turn, deadline)

    def wake(self) -> None:
        if self._turn and not self._turn.get_loop().is_closed():
            resolve(self._turn)


class Receivers(deque[Receiver]):
    """In the order in which they came. Only the first has an operation."""

    def leave(self, receiver: Receiver) -> None:
        was_first = self[0] is receiver
        self.remove(receiver)
        if self and was_first:
            self[0].wake()

    def make_way(self) -> bool:
        """For a call that cannot wait: take the first one's message back. False if it has none."""
        first = self[0]
        if (operation := first.operation) is None:
            return True
        if operation.outcome == OUTCOME_PENDING and not operation.advance(PATIENCE_POLL):
            return False
        if operation.outcome == OUTCOME_DONE:
            first.displaced = True
            operation.give_back()
        return True
