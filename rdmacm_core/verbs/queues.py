"""Queues and address handles: what a queue pair or a request is built from.

The rules at the head of interfaces.py hold for these too.
"""

from abc import ABC, abstractmethod
from typing import Self

from rdmacm_core.errors import Unsupported
from rdmacm_core.verbs.values import AhAttr, Completion, RecvRequest, Sge


class Closeable(ABC):
    @abstractmethod
    def close(self) -> None:
        """Free the object. A second call does nothing, and objects may be closed in any order."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def close_newest_first(resources: list[Closeable]) -> None:
    """Empty the list. One that raises does not keep the older ones open."""
    try:
        while resources:
            resources.pop().close()
    finally:
        if resources:
            close_newest_first(resources)


class AddressHandle(Closeable):
    """The way to a datagram's receiver, from `create_ah` or `create_reply_ah`."""

    attr: AhAttr
    """The way that it stands for."""


class CompletionQueue(Closeable):
    """Where requests report their end. Several queue pairs may share one."""

    @abstractmethod
    def poll(self, max_entries: int = 64, timeout: float | None = 0) -> list[Completion]:
        """Take completions, waiting up to `timeout` for the first (None: no limit).

        The list is empty after the timeout, or if `wake` or `close` ended the wait.
        """

    @abstractmethod
    def wake(self) -> None:
        """End the waiting `poll`, or else the next one that would wait."""

    @abstractmethod
    def fileno(self) -> int:
        """One descriptor for the queue's whole life. See `arm`."""

    @abstractmethod
    def arm(self) -> None:
        """Clear the descriptor and have it turn readable once there is something to poll.

        That is at once if completions are already there. It may also turn readable for nothing.
        """

    def arm_solicited(self) -> None:
        """Like `arm`, but wait for a failure or for the receive of a `solicited` request.

        Completions that are already there need not count, so poll once after arming. Raises
        `Unsupported` without the capability `solicited_events`.
        """
        raise Unsupported("this device lacks the capability 'solicited_events'")


class ReceiveQueue(Closeable):
    @abstractmethod
    def post_recv(self, *requests: RecvRequest) -> None:
        """Post in order. A full queue raises `RdmaOSError` with ENOMEM."""

    def post_recv_slots(self, first: Sge, count: int, wr_id: int) -> None:
        """Post `count` receives the size of `first` that lie back to back, with rising ids."""
        address, size, lkey = first
        slots = (Sge(address + index * size, size, lkey) for index in range(count))
        self.post_recv(*(RecvRequest((slot,), wr_id + i) for i, slot in enumerate(slots)))


class SharedReceiveQueue(ReceiveQueue):
    """Receives that any of several queue pairs may consume."""

    def arm_limit(self, limit: int) -> None:
        """Ask for one SRQ_LIMIT_REACHED event when a message leaves fewer than `limit` receives.

        A limit of 0 withdraws the request. Raises `InvalidArgument` for one above the queue's
        size, and `Unsupported` without the capability `async_events`.
        """
        raise Unsupported("this device lacks the capability 'async_events'")
