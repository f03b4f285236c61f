"""The connection for asyncio."""

import asyncio
import math
import time
from typing import Self

from rdmacm_core.aio.driver import Driver
from rdmacm_core.endpoint import closing
from rdmacm_core.endpoint.connection import BaseConnection
from rdmacm_core.endpoint.gather import Buffers, parts_of
from rdmacm_core.endpoint.link import Link
from rdmacm_core.endpoint.memory import Region, RemoteRegion
from rdmacm_core.endpoint.spans import Spans
from rdmacm_core.endpoint.workqueue import Operation
from rdmacm_core.errors import ConnectionClosed, RdmaOSError
from rdmacm_core.runtime.waiting import deadline_after
from rdmacm_core.verbs import Opcode

_now = time.monotonic


class Connection(BaseConnection):
    """As `rdmacm_core.Connection`, for any number of tasks on one loop.

    A cancelled `recv` loses no message. A cancelled `send` delivers all of its message or none.
    """

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._driver = Driver(link)

    async def send(self, data: Buffers, timeout: float | None = None) -> None:
        deadline = math.inf if timeout is None else deadline_after(timeout)
        # The message is queued before anything is awaited, so tasks' sends keep their order.
        if (type(data) is bytes or type(data) is bytearray) and self._send_at_once(data):
            return
        if operation := self._start_send(data, timeout):
            await self._finish(operation, "send", timeout, deadline)

    async def recv(self, timeout: float | None = None) -> bytearray:
        deadline = math.inf if timeout is None else deadline_after(timeout)
        if self._protocol.inbox and _now() > self._driver.yield_at:
            await self._driver.take_turns()
        while (message := self._take()) is None:
            if not await self._driver.wait(self._arrival, deadline):
                raise self._timed_out("recv", timeout)
        return message

    async def recv_into(self, buffers: Buffers, timeout: float | None = None) -> int:
        deadline = deadline_after(timeout)
        parts = parts_of(buffers, writable=True)
        capacity = sum(map(len, parts))
        if self._protocol.inbox and _now() > self._driver.yield_at:
            await self._driver.take_turns()
        while (size := self._take_into(parts, capacity)) is None:
            arrival = self._arrival if timeout == 0 else self._expect(parts, True)
            try:
                arrived = await self._driver.wait(arrival, deadline)
            except BaseException:
                self._withdraw(arrival)
                raise
            if (size := self._landed(arrival)) is not None:
                break
            if not arrived and not self._arrival.done:
                raise self._timed_out("recv_into", timeout)
        return size

    async def read(self, local: Region, remote: RemoteRegion, timeout: float | None = None) -> None:
        await self._transfer(Opcode.READ, local, remote, None, timeout)

    async def write(
        self, local: Region, remote: RemoteRegion, timeout: float | None = None
    ) -> None:
        await self._transfer(Opcode.WRITE, local, remote, None, timeout)

    async def read_many(
        self, local: Region, remote: RemoteRegion, spans: Spans, timeout: float | None = None
    ) -> None:
        await self._transfer(Opcode.READ, local, remote, spans, timeout)

    async def write_many(
        self, local: Region, remote: RemoteRegion, spans: Spans, timeout: float | None = None
    ) -> None:
        await self._transfer(Opcode.WRITE, local, remote, spans, timeout)

    async def flush(self, timeout: float | None = None) -> None:
        deadline = deadline_after(timeout)
        await self._finish(self._start_flush(), "flush", timeout, deadline)

    async def close(self, timeout: float | None = None) -> None:
        """If it is cancelled, the wait for the peer goes on in the background."""
        deadline_after(timeout)
        self._release_descriptor()
        if not (lingering := closing.begin_close(self._link, timeout)):
            return
        if timeout == 0:
            return lingering.continue_in_background()
        try:
            await self._driver.wait(lingering.farewell, lingering.deadline)
        except BaseException:
            lingering.continue_in_background()
            raise
        if error := lingering.finish():
            raise error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        await self.close(None if kind is None else 0)

    async def _transfer(
        self,
        opcode: Opcode,
        local: Region,
        remote: RemoteRegion,
        spans: Spans | None,
        timeout: float | None,
    ) -> None:
        deadline = deadline_after(timeout)
        transfer = self._start_transfer(opcode, local, remote, spans, timeout)
        await self._finish(transfer, opcode.name.lower(), timeout, deadline)

    async def _finish(
        self, operation: Operation, call: str, timeout: float | None, deadline: float
    ) -> None:
        try:
            if not await self._driver.wait(operation, deadline):
                await self._give_up(operation, self._timed_out(call, timeout))
        except asyncio.CancelledError:
            await self._give_up(operation, ConnectionClosed(f"{call} was cancelled"))
            raise
        except BaseException:
            why = ConnectionClosed(f"{call} was interrupted")
            self._cancel(operation, why)
            self._abandon(operation, why)
            raise
        finally:
            self._collect(operation)
        if operation.error:
            raise self._link.worded(operation.error)

    async def _give_up(self, operation: Operation, why: RdmaOSError) -> None:
        try:
            if grace := self._cancel(operation, why):
                await self._driver.wait(operation, deadline_after(grace))
        finally:
            self._abandon(operation, why)
