"""One end of a connection at the level of CmId and verbs, with waits that fail by themselves."""

import random
import time
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from rdmacm_core import Address, CmId, Event, EventChannel, EventType, Timeout
from rdmacm_core.verbs import (
    Access,
    Capabilities,
    Completion,
    CompletionQueue,
    MemoryRegion,
    Opcode,
    ProtectionDomain,
    QueuePair,
    RecvRequest,
    SendRequest,
    Sge,
    WcStatus,
)

READ_WRITE = Access.LOCAL_WRITE | Access.REMOTE_READ | Access.REMOTE_WRITE


def pattern(size: int, seed: int = 0) -> bytes:
    """Bytes in which a shift or a repeat shows. None is zero, so padding shows too."""
    block = random.Random(seed).randbytes(min(size, 65521)).replace(b"\0", b"\1")
    return (block * (size // 65521 + 1))[:size]


def same(actual: Any, expected: Any) -> bool:
    """Compare buffers without having pytest print and diff megabytes."""
    actual, expected = bytes(actual), bytes(expected)
    if actual != expected:
        pairs = enumerate(zip(actual, expected, strict=False))
        at = next((at for at, (got, due) in pairs if got != due), min(len(actual), len(expected)))
        raise AssertionError(
            f"{len(actual)} bytes differ from the {len(expected)} expected at offset {at}: "
            f"{actual[at : at + 16]!r} is not {expected[at : at + 16]!r}"
        )
    return True


def rdma(
    opcode: Opcode, local: Sequence[Sge], remote: MemoryRegion, offset: int = 0, **fields: Any
) -> SendRequest:
    return SendRequest(
        opcode, local, remote_address=remote.address + offset, rkey=remote.rkey, **fields
    )


class Inbox:
    """Sorts a channel's events by id. A connection request counts as its listener's."""

    def __init__(self, channel: EventChannel) -> None:
        self.channel = channel
        self._held: list[Event] = []

    def take(self, id: CmId, timeout: float) -> Event | None:
        deadline = time.monotonic() + timeout
        while True:
            for index, event in enumerate(self._held):
                request = event.type is EventType.CONNECT_REQUEST
                if (event.listen_id if request else event.id) is id:
                    return self._held.pop(index)
            try:
                event = self.channel.get(max(deadline - time.monotonic(), 0))
            except Timeout:
                return None
            if event.type is not EventType.TIMEWAIT_EXIT:
                self._held.append(event)


class Closeable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closeable)


class Owner(Protocol):
    """What a side needs of its `Rig`."""

    patience: float
    quiet: float
    capabilities: Capabilities

    def own(self, thing: C) -> C: ...


class Side:
    pd: ProtectionDomain
    cq: CompletionQueue
    qp: QueuePair

    def __init__(self, rig: Owner, id: CmId, inbox: Inbox) -> None:
        self._rig = rig
        self.id = rig.own(id)
        self.inbox = inbox

    @property
    def address(self) -> Address:
        assert self.id.local_address is not None, "a bound id has no local_address"
        return self.id.local_address

    def next_event(self, timeout: float) -> Event | None:
        return self.inbox.take(self.id, timeout)

    def expect(self, *types: EventType) -> Event:
        wanted = " or ".join(type.name for type in types)
        event = self.next_event(self._rig.patience)
        assert event is not None, f"no {wanted} event came"
        assert event.type in types, f"{event.type.name} ({event.detail}) came instead of {wanted}"
        return event

    def expect_no_event(self) -> None:
        event = self.next_event(self._rig.quiet)
        assert event is None, f"an unexpected {event.type.name} event came"

    def take_request(self) -> tuple["Side", Event]:
        event = self.expect(EventType.CONNECT_REQUEST)
        return Side(self._rig, event.id, self.inbox), event

    def resolve(self, destination: Address) -> "Side":
        self.id.resolve_addr(destination, timeout=self._rig.patience)
        self.expect(EventType.ADDR_RESOLVED)
        self.id.resolve_route(timeout=self._rig.patience)
        self.expect(EventType.ROUTE_RESOLVED)
        return self

    def allocate(self) -> None:
        """Get a domain and a completion queue that no other side shares."""
        assert self.id.device is not None, "a resolved id or a child has no device"
        self.pd = self._rig.own(self.id.device.alloc_pd())
        self.cq = self._rig.own(self.id.device.create_cq(512))

    def create_qp(self, **options: Any) -> "Side":
        if not hasattr(self, "pd"):
            self.allocate()
        pieces = min(self._rig.capabilities.max_sge, 4)
        defaults: dict[str, Any] = {"send_cq": self.cq, "recv_cq": self.cq, "max_inline_data": 256}
        defaults |= {"max_send_wr": 64, "max_recv_wr": 64}
        defaults |= {"max_send_sge": pieces, "max_recv_sge": pieces}
        self.id.create_qp(self.pd, **defaults | options)
        assert self.id.qp is not None
        self.qp = self.id.qp
        return self

    def region(self, content: int | bytes, access: Access = Access.LOCAL_WRITE) -> MemoryRegion:
        """Register a copy of the bytes, or that many zeros."""
        return self._rig.own(self.pd.register(bytearray(content), access))

    def receive(self, size: int = 256, wr_id: int = 0) -> MemoryRegion:
        region = self.region(size)
        self.qp.post_recv(RecvRequest([region[:]], wr_id))
        return region

    def send(self, data: bytes, **fields: Any) -> None:
        self.qp.post_send(SendRequest(Opcode.SEND, [self.region(data)[:]], **fields))

    def completions(self, count: int = 1, cq: CompletionQueue | None = None) -> list[Completion]:
        taken: list[Completion] = []
        deadline = time.monotonic() + self._rig.patience
        while len(taken) < count and (left := deadline - time.monotonic()) > 0:
            taken += (cq or self.cq).poll(count - len(taken), left)
        assert len(taken) == count, f"{len(taken)} completions came instead of {count}: {taken[:8]}"
        return taken

    def successes(self, count: int = 1, cq: CompletionQueue | None = None) -> list[Completion]:
        taken = self.completions(count, cq)
        failed = [each for each in taken if each.status != WcStatus.SUCCESS]
        assert not failed, f"a request failed: {failed[0]} {self.qp.failure}"
        return taken

    def expect_no_completion(self) -> None:
        assert self.cq.poll(1, self._rig.quiet) == []

    def deliver(self, receiver: "Side", data: bytes = b"still works") -> None:
        """Send one message and see it arrive, after everything that was posted before it."""
        landing = receiver.receive(len(data))
        self.send(data)
        assert receiver.successes()[0].byte_len == len(data)
        assert same(landing.view, data)
        self.successes()
