"""Listeners and their requests. The two bases hold all that blocking and asyncio code share."""

import copy
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from rdmacm_core.address import NAME_TIMEOUT, Address
from rdmacm_core.config import EndpointConfig, resolve
from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.connection import Connection
from rdmacm_core.endpoint.fabrics import Target
from rdmacm_core.endpoint.listening.accept_queue import AcceptQueue
from rdmacm_core.endpoint.listening.binding import local_addresses, needs_lookup
from rdmacm_core.endpoint.listening.handshake import Handshake, HandshakeState
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.errors import InvalidArgument, InvalidState, Timeout
from rdmacm_core.events import checked_private_data
from rdmacm_core.runtime import signals
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after, inherited, run_interruptibly
from rdmacm_core.verbs import BufferLike, as_bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class ListenerStats:
    """A snapshot of a listener's clients. All but `waiting` and `open` only grow."""

    accepted: int
    """Clients that completed their handshake."""
    refused: int
    """Requests that the listener or the application turned down."""
    failed: int
    """Clients that left or stalled on the way, or whose connection could not be set up."""
    waiting: int
    """Clients that have asked, and whose connection the application does not have yet."""
    open: int
    """The accepted connections that have not ended."""
    unauthorized: int = 0
    """Those of `refused` that did not prove the listener's secret, or had one when it has none."""


class ListenerBase:
    def __init__(self, queue: AcceptQueue) -> None:
        self._queue = queue

    @property
    def addresses(self) -> tuple[Address, ...]:
        """The real addresses, one for each transport that has opened so far."""
        return self._queue.roots.addresses

    @property
    def port(self) -> int:
        """The port that it listens on, or 0 if its addresses have none."""
        return next((address.port for address in self.addresses if address.port), 0)

    @property
    def closed(self) -> bool:
        """True after `close`, or once the last of its devices is gone."""
        return self._queue.closed

    @property
    def stats(self) -> ListenerStats:
        """How many clients have come, and what became of them. It still works after `close`."""
        with service.lock:
            outcomes = self._queue.outcomes
            return ListenerStats(
                accepted=outcomes[HandshakeState.ESTABLISHED],
                refused=outcomes[HandshakeState.REFUSED] + outcomes[HandshakeState.REJECTED],
                failed=outcomes[HandshakeState.FAILED],
                waiting=self._queue.waiting,
                open=len(self._queue.connections),
                unauthorized=self._queue.unauthorized,
            )

    def fileno(self) -> int:
        """A descriptor that is readable when `accept` or `get_request` may get further."""
        with service.lock:
            self._queue.check_open()
            return self._queue.bell.fileno()

    def close(self) -> None:
        """Stop listening, and refuse the clients that wait. Accepted connections live on.

        Those with `rails` or `reconnect` can still mend, so the port is kept until they have ended.
        A new `listen` in this process may take it before that.
        """
        self._queue.close()

    def __repr__(self) -> str:
        return f"<Listener {' '.join(map(str, self.addresses))}{' closed' * self.closed}>"

    def __del__(self, service: Any = service) -> None:
        if not self._queue.closed:
            service.call_soon(self._queue.close)

    def _check_time(self, deadline: float, timeout: float | None) -> None:
        if time.monotonic() >= deadline:
            raise Timeout(f"no client came to {self.addresses[0]} within {timeout or 0:g} s")


class RequestBase:
    def __init__(self, queue: AcceptQueue, handshake: Handshake) -> None:
        self._queue = queue
        self._handshake = handshake
        self._answered = False
        self._generation = service.generation

    @property
    def peer_address(self) -> Address:
        """Where the client is."""
        return self._handshake.peer_address

    @property
    def local_address(self) -> Address:
        """The address of ours that the client asked for."""
        return self._handshake.local_address

    @property
    def private_data(self) -> bytes:
        """What the client gave to `connect`."""
        return self._handshake.private_data

    @property
    def transport(self) -> str:
        """That of the client's first attempt. If it races fabrics, another may win."""
        return self._handshake.transport

    def private_data_limit(self, call: str) -> int:
        """The most bytes that "accept" or "reject" can carry."""
        if call not in ("accept", "reject"):
            raise InvalidArgument(f"{call!r} is not 'accept' or 'reject'")
        return self._handshake.private_data_limit(call)

    def reject(self, private_data: BufferLike = b"") -> None:
        """Have the client's `connect` raise `Rejected` with this data, and try no other fabric.

        Raises `InvalidArgument` for too much data, and `InvalidState` after another answer.
        """
        with service.lock:
            self._handshake.reject(self._answer("reject", private_data))

    def __repr__(self) -> str:
        return f"<Request from {self.peer_address}>"

    def __del__(self, service: Any = service, partial: Any = functools.partial) -> None:
        if not self._answered and self._generation == service.generation:
            service.call_soon(partial(self._handshake.refuse, "the request was dropped unanswered"))

    def _answer(self, call: str, private_data: BufferLike) -> bytes:
        """Check the one answer that a request may have, and return its bytes."""
        if self._generation != service.generation:
            raise inherited("request")
        if self._answered:
            raise InvalidState("the request has been answered already")
        limit, fabric = self.private_data_limit(call), f"{self._handshake.backend} {self.transport}"
        data = checked_private_data(private_data, limit, call, fabric)
        self._answered = True
        return data

    @contextmanager
    def _accepting(self, private_data: BufferLike | None, domain: Domain | None) -> Iterator[None]:
        """Accept, and drop the client if an exception leaves the block."""
        queue, handshake = self._queue, self._handshake
        with service.lock:
            data = queue.private_data if private_data is None else private_data
            queue.accept(handshake, self._answer("accept", data), domain or queue.domain)
        try:
            yield
        except BaseException:
            with service.lock:
                handshake.refuse("the server gave up")
                if handshake.winner:
                    handshake.winner.abort()
            raise

    def _is_finished(self) -> bool:
        return self._handshake.finished

    def _finish_accept(self, timeout: float | None) -> Association:
        handshake = self._handshake
        late = Timeout(f"{self.peer_address} did not finish connecting in {timeout or 0:g} s")
        with service.lock:
            handshake.time_out(late)
            if not handshake.winner:
                raise copy.copy(handshake.error or late)
            handshake.winner.hand_over()
            return handshake.winner


class Request(RequestBase):
    """A client that waits for an answer. Dropping it unanswered refuses the client."""

    @signals.deferring
    def accept(
        self,
        private_data: BufferLike | None = None,
        *,
        domain: Domain | None = None,
        timeout: float | None = None,
    ) -> Connection:
        """Accept, and return the connection once this client has finished its handshake.

        `private_data` and `domain` default to the listener's. Raises `Timeout` after `timeout` or
        the `handshake_timeout` setting, and `ConnectionClosed` if the client has left.
        """
        deadline = deadline_after(timeout)
        with self._accepting(private_data, domain):
            self._queue.bell.wait(self._is_finished, deadline)
            return Connection(self._finish_accept(timeout))


class Listener(ListenerBase):
    """Takes clients on one port, over any number of addresses and transports."""

    @signals.deferring
    def accept(self, timeout: float | None = None) -> Connection:
        """Return the next client that completes its handshake, passing over slow and failed ones.

        Raises `Timeout`, `InvalidState` once the listener is closed, or `DeviceRemoved`.
        """
        queue, deadline = self._queue, deadline_after(timeout)
        while (association := queue.next_connection()) is None:
            self._check_time(deadline, timeout)
            queue.bell.wait(queue.has_connection, deadline)
        return Connection(association)

    @signals.deferring
    def get_request(self, timeout: float | None = None) -> Request:
        """Return the next client, to look at before you answer it. It raises as `accept` does."""
        queue, deadline = self._queue, deadline_after(timeout)
        while (handshake := queue.next_request()) is None:
            self._check_time(deadline, timeout)
            queue.bell.wait(queue.has_request, deadline)
        return Request(queue, handshake)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


@signals.deferring
def listen(
    target: Target = None,
    *,
    config: EndpointConfig | None = None,
    private_data: BufferLike = b"",
    domain: Domain | None = None,
    **overrides: Any,
) -> Listener:
    """Listen at a URL or as a config says. Further keywords override settings.

    Each client that `accept` takes gets `private_data`, and its connection is in `domain`.
    Raises `ConfigError` for a bad setting, and `RdmaOSError` if an address cannot be had.
    """
    settings = resolve(target, config, overrides)
    find = functools.partial(local_addresses, settings)
    slow = needs_lookup(settings)
    addresses = run_interruptibly(find, NAME_TIMEOUT, "looking up a name") if slow else find()
    return Listener(AcceptQueue(settings, addresses, bytes(as_bytes(private_data)), domain))
