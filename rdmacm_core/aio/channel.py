"""The event channel for asyncio."""

from rdmacm_core.cm.channel import BaseChannel, arrived
from rdmacm_core.cm.id import Event
from rdmacm_core.runtime.waiting import deadline_after


class EventChannel(BaseChannel):
    """Give it to `CmId`, whose calls then return at once. A cancelled `get` loses no event."""

    async def get(self, timeout: float | None = None) -> Event:
        """Return the next event, or raise `Timeout`. A call that is cancelled loses no event."""
        return arrived(await self._sink.get_async(deadline_after(timeout)), timeout)

    async def __aenter__(self) -> "EventChannel":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()
