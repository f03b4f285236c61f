"""The one door to the C engine: a queue pair that can be started on a socket and a peer's ring."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from rdmacm_core import InvalidState, RdmaOSError
from rdmacm_core.soft import SocketQueuePair, SoftDevice, SoftDomain, api
from rdmacm_core.transport import Timer, service
from rdmacm_core.verbs import QpInit
from rdmacm_shm._native import lib

if not lib.shm_init(api()):
    raise ImportError("the shm engine was built for another version of rdmacm_core.soft")

MAX_READ_DEPTH = 128
_TRIM_INTERVAL = 0.5
_FAULTS = {
    lib.FAULT_LOCAL: "a local error, such as a bad local key or a READ with a depth of 0",
    lib.FAULT_KEY: "a READ or WRITE with an invalid key",
    lib.FAULT_BOUNDS: "a READ or WRITE outside its region",
    lib.FAULT_ACCESS: "an access that the region does not permit",
    lib.FAULT_NO_RECEIVE: "a SEND with no receive posted",
    lib.FAULT_TOO_LONG: "a message that is too long for its receive",
    lib.FAULT_TOO_MANY_READS: "more READs than the agreed depth",
    lib.FAULT_CORRUPT: "a corrupt ring",
}
_START_ERRORS = {
    errno.EINVAL: "it is closed or in error",
    errno.EPROTO: "the peer's ring is not a sealed memfd of the right size",
}


class ShmQueuePair(SocketQueuePair):
    _trimming: Timer | None = None

    def __init__(self, pd: SoftDomain, init: QpInit, on_end: Callable[[], None] | None) -> None:
        if not (engine := lib.shm_create()):
            raise RdmaOSError("cannot allocate a queue pair", errno.ENOMEM)
        try:
            super().__init__(pd, init, engine, on_end)
        finally:
            lib.shm_put(engine)

    def open_ring(self) -> int:
        """Make our ring, and return a descriptor for the peer, which the caller closes."""
        if (result := lib.shm_open_ring(self.native)) < 0:
            raise _error("make a ring in shared memory", -result)
        return result

    def start(self, sock: int, peers_ring: int, ird: int, ord: int) -> None:
        if code := lib.shm_start(self.native, sock, peers_ring, ird, ord):
            raise _error("start the queue pair", code)

    @property
    def failure(self) -> str:
        ending = lib.shm_ending(self.native)
        if not ending.fault:
            return "the peer disconnected" if ending.by_peer else ""
        who = "the peer" if ending.by_peer else "we"
        return f"{who} terminated the connection over {_FAULTS.get(ending.fault, 'an error')}"

    def on_event(self, code: int, detail: int) -> None:
        if code == lib.EVENT_ENDED:
            super().on_event(code, detail)
        else:
            self._trim_when_idle()

    def stop(self) -> None:
        """Have the engine let go of the socket, and leave nothing on the service."""
        if self._trimming:
            self._trimming.cancel()
        with suppress(InvalidState):  # Its user has closed it.
            self.set_error()

    def _trim_when_idle(self) -> None:
        done = lib.shm_trim(self.native)
        self._trimming = None if done else service.call_later(_TRIM_INTERVAL, self._trim_when_idle)


def check_host(device: SoftDevice) -> None:
    """Raise the reason if no ring can be made here."""
    with (
        device.alloc_pd() as pd,
        device.create_cq() as cq,
        ShmQueuePair(pd, QpInit(cq, cq), None) as qp,
    ):
        os.close(qp.open_ring())


def _error(action: str, code: int) -> RdmaOSError:
    return RdmaOSError(f"cannot {action}: {_START_ERRORS.get(code) or os.strerror(code)}", code)
