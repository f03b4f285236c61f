"""The event channel for asyncio."""

from rdmacm_core.cm.channel import BaseChannel
from rdmacm_core.cm.events import Event


class EventChannel(BaseChannel):
    """Give it to `CmId`, whose calls then return at once. A cancelled `get` loses no event."""

    async def get(self, timeout: float | None = None) -> Event:
        """Return the next event, or raise `Timeout`. A call that is cancelled loses no event."""
        return await self._get_async(timeout)

    async def __aenter__(self) -> "EventChannel":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()
