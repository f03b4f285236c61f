"""All of a listener and a request that never waits. The two drivers add the waiting."""

import copy
import functools
from typing import Any

from rdmacm_core.address import Address
from rdmacm_core.endpoint.approach import Approach
from rdmacm_core.endpoint.binding import addresses_of
from rdmacm_core.endpoint.closing import abort
from rdmacm_core.endpoint.link import Link
from rdmacm_core.endpoint.memory import Domain
from rdmacm_core.endpoint.reception import Reception
from rdmacm_core.errors import InvalidArgument, Timeout
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import inherited
from rdmacm_core.verbs import BufferLike


class BaseListener:
    def __init__(self, reception: Reception) -> None:
        self._reception = reception
        self._addresses = tuple(addresses_of(reception.roots))

    @property
    def addresses(self) -> tuple[Address, ...]:
        """The real addresses, one for each transport that opened."""
        return self._addresses

    @property
    def port(self) -> int:
        return next((address.port for address in self._addresses if address.port), 0)

    @property
    def closed(self) -> bool:
        return self._reception.closed

    def fileno(self) -> int:
        """Readable when `accept` or `get_request` with `timeout=0` may get further."""
        with service.lock:
            self._reception.check_open()
            return self._reception.bell.fileno()

    def close(self) -> None:
        """Stop listening, and refuse the clients that wait. Accepted connections live on."""
        self._reception.close()

    def __repr__(self) -> str:
        return f"<Listener {' '.join(map(str, self._addresses))}{' closed' * self.closed}>"

    def __del__(self, service: Any = service) -> None:
        if not self._reception.closed:
            service.call_soon(self._reception.close)

    def _timed_out(self, timeout: float | None) -> Timeout:
        return Timeout(f"no client came to {self._addresses[0]} within {timeout or 0:g} s")


class BaseRequest:
    def __init__(self, reception: Reception, approach: Approach) -> None:
        self._reception = reception
        self._approach = approach
        self._generation = service.generation

    @property
    def peer_address(self) -> Address:
        return self._approach.peer_address

    @property
    def local_address(self) -> Address:
        return self._approach.local_address

    @property
    def private_data(self) -> bytes:
        return self._approach.private_data

    @property
    def transport(self) -> str:
        """That of the client's first attempt. If it races fabrics, another may win."""
        return self._approach.transport

    def private_data_limit(self, call: str) -> int:
        """The most bytes that "accept" or "reject" can carry."""
        if call not in self._approach.limits:
            raise InvalidArgument(f"{call!r} is not 'accept' or 'reject'")
        return self._approach.limits[call]

    def reject(self, private_data: BufferLike = b"") -> None:
        """The client's `connect` raises `Rejected` with this data, and tries no other fabric."""
        self._check_process()
        with service.lock:
            self._approach.reject(private_data)

    def __repr__(self) -> str:
        return f"<Request from {self.peer_address}>"

    def __del__(self, service: Any = service, partial: Any = functools.partial) -> None:
        if not self._approach.answered and self._generation == service.generation:
            service.call_soon(partial(self._approach.refuse, "the request was dropped unanswered"))

    def _check_process(self) -> None:
        if self._generation != service.generation:
            raise inherited("request")

    def _start_accept(self, private_data: BufferLike | None, domain: Domain | None) -> None:
        self._check_process()
        reception = self._reception
        data = reception.data if private_data is None else private_data
        with service.lock:
            reception.accept(self._approach, data, domain or reception.domain)

    def _is_settled(self) -> bool:
        return self._approach.settled

    def _finish_accept(self, timeout: float | None) -> Link:
        approach = self._approach
        with service.lock:
            if approach.winner:
                approach.winner.hand_over()
                return approach.winner
            late = Timeout(f"{self.peer_address} did not finish connecting in {timeout or 0:g} s")
            approach.refuse("it timed out", late)
        raise copy.copy(approach.error or late)

    def _give_up(self) -> None:
        with service.lock:
            self._approach.refuse("the server gave up")
            if self._approach.winner:
                abort(self._approach.winner)
