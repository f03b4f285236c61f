"""What every check is given: connections to this host, sizes to try, and a second thread."""

import os
import resource
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import rdmacm_core as rdma
from rdmacm_core.cli.measure import WrongData
from rdmacm_core.cli.output import format_size
from rdmacm_core.config import EndpointConfig

T = TypeVar("T")

# Each side of the limits at which a device or the protocol changes its way: inline data, an MTU, a
# posted receive, a window.
_EDGES = (64, 256, 1 << 10, 4 << 10, 32 << 10, 64 << 10, 1 << 20)


class Check(NamedTuple):
    name: str
    run: "Callable[[Rig], str]"
    """Returns what it did, or raises."""
    needs: tuple[str, ...] = ()
    """Capabilities, without which it is skipped."""
    is_raw: bool = False


class Rig(ExitStack):
    """One check's resources. Every wait ends within `patience` seconds."""

    def __init__(self, config: EndpointConfig, largest: int, patience: float) -> None:
        super().__init__()
        self.config = config
        self.largest = largest
        self.patience = patience

    def listen(self, **settings: Any) -> rdma.Listener:
        return self.enter_context(rdma.listen(self.config, **settings))

    def connect(self, listener: rdma.Listener, **settings: Any) -> rdma.Connection:
        address = listener.addresses[0]
        return self._own(
            rdma.connect(address, config=self.config, timeout=self.patience, **settings)
        )

    def pair(
        self, listener: rdma.Listener | None = None, **settings: Any
    ) -> tuple[rdma.Connection, rdma.Connection]:
        """A client and its server."""
        door = listener or self.listen(**settings)
        accepted = self.aside(lambda: door.accept(self.patience))
        return self.connect(door, **settings), self._own(accepted())

    def _own(self, conn: rdma.Connection) -> rdma.Connection:
        self.callback(conn.abort)
        return conn

    def aside(self, work: Callable[[], T]) -> Callable[[], T]:
        """Start work on a thread, and return the function that waits for its result."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        # A daemon, since an executor would keep Ctrl-C waiting for a device that hangs.
        threading.Thread(target=run, daemon=True).start()
        return lambda: future.result(2 * self.patience)

    def sizes(self, most: int | None = None) -> list[int]:
        most = min(most or self.largest, self.largest)
        edges = {edge + step for edge in _EDGES for step in (-1, 0, 1)}
        return sorted(size for size in {0, 1, most, *edges} if size <= most)

    def most_to_register(self, conn: rdma.Connection) -> int:
        """Two such buffers fit the locked-memory limit beside the connections."""
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if conn.capabilities.pins_memory and os.geteuid() and limit != resource.RLIM_INFINITY:
            return min(self.largest, limit // 8)
        return self.largest


def span_of(sizes: list[int]) -> str:
    return f"{len(sizes)} sizes, {format_size(sizes[0])} to {format_size(sizes[-1])}"


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise WrongData(complaint)


def require_same(what: str, actual: bytes | bytearray, expected: bytes | bytearray) -> None:
    if actual != expected:
        pairs = enumerate(zip(actual, expected, strict=False))
        at = next((at for at, (got, due) in pairs if got != due), min(len(actual), len(expected)))
        raise WrongData(
            f"{what}: {len(actual)} bytes differ from the {len(expected)} due at offset {at}"
        )


def failure_of(call: Callable[[], object], what: str) -> rdma.RdmaError:
    """The error of a call that must fail, and not by running out of time."""
    try:
        call()
    except rdma.Timeout:
        raise
    except rdma.RdmaError as error:
        return error
    raise WrongData(f"{what} succeeded")
