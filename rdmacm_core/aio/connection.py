"""The connection and its transfers for asyncio."""

import asyncio
import math
import time
from collections.abc import Generator
from typing import Any, Self

from rdmacm_core.aio.poller import Waiter
from rdmacm_core.aio.receivers import Receiver, Receivers
from rdmacm_core.endpoint.association import GRACE, Association
from rdmacm_core.endpoint.connection import BaseConnection
from rdmacm_core.endpoint.failures import timed_out
from rdmacm_core.endpoint.memory import Buffers
from rdmacm_core.endpoint.registrations import Claim
from rdmacm_core.endpoint.spans import Regions, RemoteRegions, Spans
from rdmacm_core.endpoint.transfer import (
    BaseTransfer,
    conclude,
    start_transfer,
)
from rdmacm_core.errors import Timeout
from rdmacm_core.messaging._native import (
    OPERATION_FLUSH,
    OPERATION_PEEK,
    OPERATION_PROBE,
    OPERATION_RECEIVE,
    OPERATION_SEND,
    OUTCOME_DONE,
    OUTCOME_PENDING,
    Failure,
    Operation,
)
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.waiting import deadline_after

_SMALL = 4096
_now = time.monotonic


async def _recall(
    association: Association, waiter: Waiter, operation: Operation, patience: float | None
) -> bool:
    """As `Association.recall`. A cancellation meanwhile is held back, for `linger` at most."""
    deadline, cancellation = deadline_after(patience), None
    try:
        while True:
            try:
                drained = operation.cancel() or await waiter.wait(operation, deadline)
                break
            except asyncio.CancelledError as error:
                deadline, cancellation = min(deadline, _now() + association.config.linger), error
    finally:
        association.abandon(operation)
    if cancellation:
        raise cancellation
    return drained


class Transfer(BaseTransfer):
    """As `rdmacm_core.Transfer`. Awaiting it is awaiting its `wait`."""

    _waiter: Waiter

    async def wait(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.Transfer.wait`. Cancelling the task leaves the transfer running."""
        deadline = deadline_after(timeout)
        if not self.done():
            try:
                await self._waiter.wait(self._operation, deadline)
            except Failure as failure:
                raise self._association.error(failure, self._call, timeout) from None
        self._conclude(timeout)

    async def cancel(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.Transfer.cancel`. A cancelled task still waits, for `linger`."""
        deadline_after(timeout)
        drained = self.done() or await _recall(
            self._association, self._waiter, self._operation, timeout
        )
        self._conclude_cancel(drained, timeout)

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()


class Connection(BaseConnection[Transfer]):
    """As `rdmacm_core.Connection`, for any number of tasks on one loop.

    A cancelled `recv` takes no message, and a cancelled `send` delivers all of its message or none.
    A cancelled `read` or `write` has stopped by the time that it raises, and the connection lives
    if the peer lets it stop within `linger`, however often the task is cancelled.
    """

    def __init__(self, association: Association) -> None:
        super().__init__(association)
        self._waiter = Waiter(association)
        self._receivers = Receivers()

    async def send(self, data: Buffers, timeout: float | None = None) -> None:
        """As `rdmacm_core.Connection.send`. Sends keep the order in which they began to run."""
        deadline = math.inf if timeout is None else deadline_after(timeout)
        if type(data) is bytes or type(data) is bytearray:
            small = len(data) <= _SMALL
        else:
            data, small = self._parts(data, timeout, writable=False)[0], False
        if timeout == 0:
            try:
                self._native.call(OPERATION_SEND, data, 0)
            except Failure as failure:
                raise self._association.error(failure, "send", 0) from None
            return
        operation = self._start(OPERATION_SEND, data, "send")
        if not small or operation.outcome != OUTCOME_DONE:
            await self._finish(operation, "send", timeout, deadline)
            if _now() > self._waiter.yield_at:
                await self._waiter.take_turns()

    async def recv(self, timeout: float | None = None) -> bytearray:
        """As `rdmacm_core.Connection.recv`."""
        return await self._receive(None, "recv", timeout)  # type: ignore[no-any-return]

    async def recv_into(self, buffers: Buffers, timeout: float | None = None) -> int:
        """As `rdmacm_core.Connection.recv_into`."""
        if type(buffers) is not bytearray:
            buffers = self._parts(buffers, timeout, writable=True)[0]
        return await self._receive(buffers, "recv_into", timeout)  # type: ignore[no-any-return]

    async def poll(self, timeout: float | None = 0) -> bool:
        """As `rdmacm_core.Connection.poll`."""
        operation = self._start(OPERATION_PEEK, None, "poll")
        try:
            await self._wait(operation, timeout, deadline_after(timeout))
            return operation.outcome == OUTCOME_DONE or self.closed
        except Failure as failure:
            raise self._association.error(failure, "poll", timeout) from None
        finally:
            operation.close()

    async def ping(self, timeout: float | None = None) -> float:
        """As `rdmacm_core.Connection.ping`."""
        self._check_can_ping()
        deadline, began = deadline_after(timeout), time.perf_counter()
        await self._finish(self._start(OPERATION_PROBE, None, "ping"), "ping", timeout, deadline)
        return time.perf_counter() - began

    async def read(
        self, local: Regions, remote: RemoteRegions, timeout: float | None = None
    ) -> None:
        """As `rdmacm_core.Connection.read`."""
        await self._transfer("read", local, remote, None, timeout)

    async def write(
        self, local: Regions, remote: RemoteRegions, timeout: float | None = None
    ) -> None:
        """As `rdmacm_core.Connection.write`."""
        await self._transfer("write", local, remote, None, timeout)

    async def read_many(
        self, local: Regions, remote: RemoteRegions, spans: Spans, timeout: float | None = None
    ) -> None:
        """As `rdmacm_core.Connection.read_many`."""
        await self._transfer("read", local, remote, spans, timeout)

    async def write_many(
        self, local: Regions, remote: RemoteRegions, spans: Spans, timeout: float | None = None
    ) -> None:
        """As `rdmacm_core.Connection.write_many`."""
        await self._transfer("write", local, remote, spans, timeout)

    async def flush(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.Connection.flush`."""
        deadline = deadline_after(timeout)
        await self._finish(self._start(OPERATION_FLUSH, None, "flush"), "flush", timeout, deadline)

    async def close(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.Connection.close`. If it is cancelled, it goes on in the background."""
        await self._close(timeout, abruptly=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        if kind is None:
            await self.close()
        else:
            await self._close(0, abruptly=kind is not GeneratorExit)

    async def _close(self, timeout: float | None, abruptly: bool) -> None:
        with signals.deferred:
            closing = self._begin_close(timeout, abruptly)
        if closing:
            with closing:
                await self._wait(closing.farewell, closing.linger, deadline_after(closing.linger))

    def _new_transfer(self, claim: Claim, call: str) -> Transfer:
        transfer = Transfer(self._association, claim, call)
        transfer._waiter = self._waiter
        return transfer

    async def _receive(self, buffers: Any, call: str, timeout: float | None) -> Any:
        """Other tasks get their turn first, so that cancelling it then can lose nothing."""
        deadline = math.inf if timeout is None else deadline_after(timeout)
        if _now() > self._waiter.yield_at:
            await self._waiter.take_turns()
        receivers = self._receivers
        if receivers and timeout == 0:
            if not receivers.make_way():
                raise timed_out(self._association, call, timeout)
            return await self._finish(self._start(OPERATION_RECEIVE, buffers, call), call, 0, 0)
        receivers.append(receiver := Receiver())
        try:
            if receivers[0] is not receiver:
                await self._await_turn(receiver, call, timeout, deadline)
            while True:
                receiver.operation = operation = self._start(OPERATION_RECEIVE, buffers, call)
                try:
                    return await self._finish(operation, call, timeout, deadline)
                except Timeout:
                    if not receiver.displaced:
                        raise
                    receiver.displaced = False
        finally:
            receivers.leave(receiver)

    async def _await_turn(
        self, receiver: Receiver, call: str, timeout: float | None, deadline: float
    ) -> None:
        try:
            self._waiter.check_loop()
        except Failure as failure:
            raise self._association.error(failure, call, timeout) from None
        await receiver.await_turn(deadline)
        if self._receivers[0] is not receiver:
            raise timed_out(self._association, call, timeout)

    async def _wait(self, operation: Operation, timeout: float | None, deadline: float) -> bool:
        waiter = self._waiter
        return (
            operation.outcome != OUTCOME_PENDING
            or waiter.try_briefly(operation, timeout != 0)
            or (timeout != 0 and await waiter.wait(operation, deadline))
        )

    async def _wait_or_recall(
        self, operation: Operation, timeout: float | None, deadline: float
    ) -> bool:
        """False if it timed out, and the connection had to end to stop it."""
        association = self._association
        try:
            if await self._wait(operation, timeout, deadline):
                return True
        except asyncio.CancelledError:
            await _recall(association, self._waiter, operation, association.config.linger)
            raise
        except BaseException:
            association.recall(operation)
            raise
        return await _recall(association, self._waiter, operation, GRACE)

    async def _finish(
        self, operation: Operation, call: str, timeout: float | None, deadline: float
    ) -> Any:
        try:
            if operation.outcome == OUTCOME_PENDING:
                await self._wait_or_recall(operation, timeout, deadline)
            return operation.result()
        except Failure as failure:
            raise self._association.error(failure, call, timeout) from None
        finally:
            operation.close()

    async def _transfer(
        self,
        call: str,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None,
        timeout: float | None,
    ) -> None:
        deadline = deadline_after(timeout)
        claim = start_transfer(self._association, call, local, remote, spans, timeout=timeout)
        try:
            in_time = await self._wait_or_recall(claim.operation, timeout, deadline)
        except Failure as failure:
            raise self._association.error(failure, call, timeout) from None
        finally:
            claim.end_loans()
        if not in_time:
            raise timed_out(self._association, call, timeout)
        conclude(self._association, claim, call, timeout)
        if _now() > self._waiter.yield_at:
            await self._waiter.take_turns()
