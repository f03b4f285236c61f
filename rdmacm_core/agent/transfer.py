"""An agent's transfers, as a program holds them."""

from rdmacm_core.agent.job import Job
from rdmacm_core.agent.news import News
from rdmacm_core.errors import Timeout
from rdmacm_core.runtime.waiting import deadline_after


class BaseTransfer:
    """All of it that never waits."""

    def __init__(self, job: Job, news: News) -> None:
        self._job, self._news = job, news

    def done(self) -> bool:
        """As `rdmacm_core.Transfer.done`."""
        with self._job.guard:
            if ended := self._job.refresh():
                self._news.unlist(self)
            return ended

    @property
    def cancelled(self) -> bool:
        """As `rdmacm_core.Transfer.cancelled`."""
        return self._job.refresh() and self._job.cancelled

    @property
    def peer(self) -> str:
        """The `id` of the agent whose memory it reads or writes."""
        return self._job.contact.id

    def stop(self) -> None:
        """As `rdmacm_core.Transfer.stop`."""
        self._job.stop()

    def __repr__(self) -> str:
        return f"<Transfer: {self._job}>"

    def _conclude(self, timeout: float | None) -> None:
        """After a wait: raise unless the transfer has finished."""
        if not self.done():
            raise Timeout(f"{self._job} is still under way after {timeout:g} s")
        self._job.conclude()

    def _conclude_cancel(self, drained: bool, timeout: float | None) -> None:
        self.done()
        if not drained:
            raise Timeout(
                f"the peer did not confirm within {timeout:g} s that {self._job} had stopped, so "
                "the connection was ended"
            )


class Transfer(BaseTransfer):
    """As `rdmacm_core.Transfer`, but it may have to wait for its connection first."""

    def wait(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.Transfer.wait`. It also raises what `connect` does."""
        self._job.wait(deadline_after(timeout))
        self._conclude(timeout)

    def cancel(self, timeout: float | None = None) -> None:
        """As `rdmacm_core.Transfer.cancel`."""
        self._conclude_cancel(self._job.cancel(deadline_after(timeout)), timeout)
