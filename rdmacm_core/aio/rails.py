"""The connection and the transfer for asyncio, when both ends have agreed on rails."""

import asyncio
import time
from typing import Any

from rdmacm_core.aio.connection import Connection, Transfer
from rdmacm_core.aio.poller import FAIR_SHARE
from rdmacm_core.endpoint.memory import Buffers
from rdmacm_core.endpoint.rails.connection import BundledBase, BundledTransferBase
from rdmacm_core.endpoint.rails.mailbox import Message, Order
from rdmacm_core.endpoint.rails.waiting import run_async
from rdmacm_core.endpoint.transfer import Regions, RemoteRegions, Spans


class BundledTransfer(BundledTransferBase, Transfer):
    async def wait(self, timeout: float | None = None) -> None:
        await run_async(self._waiting(timeout))

    async def cancel(self, timeout: float | None = None) -> None:
        await run_async(self._cancelling(timeout))


class BundledConnection(BundledBase[Transfer], Connection):
    _yield_at = 0.0

    async def send(self, data: Buffers, timeout: float | None = None) -> None:
        await run_async(self._sending(data, timeout))

    async def recv(self, timeout: float | None = None) -> bytearray:
        return await self._receive(None, timeout)  # type: ignore[no-any-return]

    async def recv_into(self, buffers: Buffers, timeout: float | None = None) -> int:
        return int(await self._receive(buffers, timeout))

    async def poll(self, timeout: float | None = 0) -> bool:
        return await run_async(self._polling(timeout))

    async def ping(self, timeout: float | None = None) -> float:
        return await run_async(self._pinging(timeout))

    async def flush(self, timeout: float | None = None) -> None:
        await run_async(self._flushing(timeout))

    async def _receive(self, buffers: Buffers | None, timeout: float | None) -> Any:
        await self._take_turns()
        taken: list[Message] = []
        try:
            return await run_async(self._receiving(buffers, timeout, taken))
        except BaseException:
            self._give_back(taken)
            raise

    async def _close(self, timeout: float | None, abruptly: bool) -> None:
        await run_async(self._closing(timeout, abruptly))

    def _hold(self, order: Order) -> Transfer:
        return BundledTransfer(self._bundle, order)

    async def _transfer(
        self,
        call: str,
        local: Regions,
        remote: RemoteRegions,
        spans: Spans | None,
        timeout: float | None,
    ) -> None:
        await run_async(self._transferring(call, local, remote, spans, timeout))

    async def _take_turns(self) -> None:
        """A task that always finds a message would otherwise keep the loop to itself."""
        if time.monotonic() > self._yield_at:
            await asyncio.sleep(0)
            self._yield_at = time.monotonic() + FAIR_SHARE
