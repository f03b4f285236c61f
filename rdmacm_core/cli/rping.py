"""The exchange of Linux's rping, on CmId and verbs.

In each round the client advertises a source, which the server READs, and then a sink, into which
the server WRITEs the same bytes. The server answers each advertisement with a SEND of the same
size. rping posts a single receive, so neither side ever has two SENDs unanswered.
"""

import itertools
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from rdmacm_core import (
    Address,
    CmId,
    ConnectionClosed,
    Event,
    EventChannel,
    EventType,
    RdmaError,
    RdmaOSError,
    Timeout,
)
from rdmacm_core.cli.options import id_for, only_address
from rdmacm_core.config import EndpointConfig
from rdmacm_core.verbs import Access, MemoryRegion, Opcode, RecvRequest, SendRequest, WcStatus

MIN_SIZE = 26
MAX_SIZE = 65535

_ADVERT = struct.Struct(">QII")
"""Address, rkey, length."""
_LETTERS = bytes(range(ord("A"), ord("z") + 1))
_SEND, _RECEIVE, _TRANSFER = range(3)
_EVENT_INTERVAL = 0.05

Observer = Callable[[Event], None]


class WrongPayload(RdmaError):
    pass


def payload(number: int, size: int) -> bytes:
    """A round's label, then letters that start one later in each round, then a NUL."""
    letters = (_LETTERS * (size // len(_LETTERS) + 2))[number % len(_LETTERS) :]
    return (b"rdma-ping-%d: " % number + letters)[: size - 1] + b"\0"


def _verify(number: int, found: memoryview) -> None:
    expected = payload(number, len(found))
    if found != expected:
        at = next(index for index, byte in enumerate(expected) if found[index] != byte)
        raise WrongPayload(f"round {number}: the payload is wrong from byte {at} of {len(found)}")


class Link:
    """One end of a connection. It owns the id."""

    def __init__(self, id: CmId, channel: EventChannel, timeout: float, observer: Observer) -> None:
        self.id = id
        self._channel = channel
        self._timeout = timeout
        self._observer = observer
        self._resources = ExitStack()
        self._adverts: deque[tuple[int, int, int]] = deque()
        self._transferring = False
        self._connected = False
        self._disconnected = False

    def __str__(self) -> str:
        return f"{self.id.peer_address} over {self.id.backend} {self.id.transport}"

    def prepare(self) -> None:
        """Make the queue pair, and post the receive before the peer can send."""
        device = self.id.device
        assert device is not None
        self._pd = self._resources.enter_context(device.alloc_pd())
        self._cq = self._resources.enter_context(device.create_cq(32))
        self._qp = self.id.create_qp(
            self._pd,
            send_cq=self._cq,
            recv_cq=self._cq,
            max_send_wr=16,
            max_recv_wr=2,
            max_inline_data=_ADVERT.size,
        )
        self._inbox = self._register(_ADVERT.size, Access.LOCAL_WRITE)
        self._qp.post_recv(RecvRequest((self._inbox[:],), _RECEIVE))

    def _require_read_and_write(self) -> None:
        for capability in ("read", "write"):
            self._pd.device.capabilities.require(capability, self._pd.device.name)

    def _register(self, size: int, access: Access) -> MemoryRegion:
        return self._resources.enter_context(self._pd.register(bytearray(size), access))

    def expect(self, wanted: EventType, step: str, timeout: float) -> None:
        try:
            event = self._next_event(timeout)
        except Timeout:
            raise Timeout(f"{step}: no answer within {timeout:g} s") from None
        if event.type is not wanted:
            raise event.to_error(step)
        self._connected = wanted is EventType.ESTABLISHED

    def _next_event(self, timeout: float) -> Event:
        deadline = time.monotonic() + timeout
        while (event := self._channel.get(max(0, deadline - time.monotonic()))).id is not self.id:
            if event.type is EventType.CONNECT_REQUEST:
                event.id.close()
        self._observer(event)
        self._disconnected |= event.type in (EventType.DISCONNECTED, EventType.DEVICE_REMOVAL)
        return event

    def ping(self, count: int, size: int) -> Iterator[float]:
        """Be the client for `count` rounds, or for ever if 0. Yields each round's time."""
        self._require_read_and_write()
        source = self._register(size, Access.REMOTE_READ)
        sink = self._register(size, Access.REMOTE_WRITE)
        for number in range(count) if count else itertools.count():
            source.view[:] = payload(number, size)
            sink.view[:] = b"\xff" * size
            started = time.perf_counter()
            for region in (source, sink):
                self._qp.send_inline(_ADVERT.pack(region.address, region.rkey, size), _SEND, True)
                self._next_advert()
            elapsed = time.perf_counter() - started
            _verify(number, sink.view)
            yield elapsed

    def serve(self, max_size: int) -> Iterator[int]:
        """Be the server until the client leaves between two rounds. Yields each round's size."""
        self._require_read_and_write()
        # Some iWARP NICs want remote write access on a READ's destination.
        buffer = self._register(max_size, Access.REMOTE_WRITE)
        for number in itertools.count():
            try:
                address, rkey, size = self._next_advert()
            except ConnectionClosed:
                return
            if not MIN_SIZE <= size <= max_size:
                raise WrongPayload(f"{self} offers {size} bytes, not {MIN_SIZE} to {max_size}")
            buffer.view[:size] = b"\xff" * size
            self._transfer(Opcode.READ, buffer, size, address, rkey)
            _verify(number, buffer.view[:size])
            self._qp.send_inline(bytes(_ADVERT.size), _SEND, True)
            address, rkey, room = self._next_advert()
            if room < size:
                raise WrongPayload(f"{self} sent {size} bytes, and has room for {room}")
            self._transfer(Opcode.WRITE, buffer, size, address, rkey)
            self._qp.send_inline(bytes(_ADVERT.size), _SEND, True)
            yield size

    def _transfer(
        self, opcode: Opcode, local: MemoryRegion, size: int, address: int, rkey: int
    ) -> None:
        self._transferring = True
        self._qp.post_send(SendRequest(opcode, (local[:size],), _TRANSFER, True, address, rkey))
        self._wait(lambda: not self._transferring)

    def _next_advert(self) -> tuple[int, int, int]:
        self._wait(lambda: bool(self._adverts))
        return self._adverts.popleft()

    def _wait(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._timeout
        while not done():
            # One at a time, so that a flush does not hide the success just before it.
            if completions := self._cq.poll(1, 0 if self._disconnected else _EVENT_INTERVAL):
                self._complete(completions[0].wr_id, completions[0].status, completions[0].byte_len)
            elif self._disconnected:
                raise ConnectionClosed(f"{self} ended the connection")
            elif time.monotonic() > deadline:
                raise Timeout(f"{self} was silent for {self._timeout:g} s")
            else:
                # On IB and RoCE a disconnect flushes nothing: only the event tells of it.
                with suppress(Timeout):
                    self._next_event(0)

    def _complete(self, wr_id: int, status: WcStatus, length: int) -> None:
        cause = f": {self._qp.failure}" if status and self._qp.failure else ""
        if status is WcStatus.WR_FLUSH_ERR:
            raise ConnectionClosed(f"the connection to {self} ended{cause}")
        if status:
            raise RdmaOSError(f"a request to {self} failed with {status.name}{cause}")
        if wr_id == _TRANSFER:
            self._transferring = False
        elif wr_id == _RECEIVE:
            if length != _ADVERT.size or self._adverts:
                raise WrongPayload(f"{self} does not speak rping's protocol")
            self._adverts.append(_ADVERT.unpack(self._inbox.view))
            self._qp.post_recv(RecvRequest((self._inbox[:],), _RECEIVE))

    def await_disconnect(self, timeout: float) -> None:
        while not self._disconnected:
            self._next_event(timeout)

    def close(self) -> None:
        with self._resources, self.id, suppress(RdmaError):
            if self._connected:
                self.id.disconnect()
                self.await_disconnect(min(self._timeout, 2))


@contextmanager
def dial(
    config: EndpointConfig, timeout: float, observer: Observer, private_data: bytes = b""
) -> Iterator[Link]:
    """Connect to a server."""
    address = only_address(config, needs_port=True)
    patience = config.connect_timeout
    with EventChannel() as channel:
        link = Link(id_for(config, channel), channel, timeout, observer)
        try:
            link.id.resolve_addr(address, source=config.source_address, timeout=patience)
            link.expect(EventType.ADDR_RESOLVED, f"resolving {address}", patience + 1)
            link.id.resolve_route(timeout=patience)
            link.expect(EventType.ROUTE_RESOLVED, f"finding a route to {link}", patience + 1)
            link.prepare()
            depth = 1 if link.id.capabilities and link.id.capabilities.max_read_depth else 0
            link.id.connect(private_data, responder_resources=depth, initiator_depth=depth)
            link.expect(EventType.ESTABLISHED, f"connecting to {link}", patience)
            yield link
        finally:
            link.close()


@contextmanager
def answer(
    config: EndpointConfig, timeout: float, announce: Callable[[Address], None]
) -> Iterator[Link]:
    """Listen, announce the real address, and accept one client."""
    with EventChannel() as channel, id_for(config, channel) as listener:
        address = only_address(config)
        listener.bind_addr(address)
        listener.listen(1)
        assert listener.local_address is not None
        announce(listener.local_address.on(listener.transport or address.transport or "rdma"))
        while (event := channel.get(None)).type is not EventType.CONNECT_REQUEST:
            if event.type is EventType.DEVICE_REMOVAL:
                raise ConnectionClosed(f"the device under {address} was removed")
        link = Link(event.id, channel, timeout, lambda event: None)
        try:
            link.prepare()
            link.id.accept()
            link.expect(EventType.ESTABLISHED, f"accepting {link}", timeout)
            yield link
        finally:
            link.close()
