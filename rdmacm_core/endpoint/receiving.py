"""Message framing, inward: a large message, which the peer writes into windows that we grant."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.gather import (
    Cursor,
    Staging,
    clear,
    gather,
    scatter,
    uninitialised,
    untouched,
)
from rdmacm_core.endpoint.workqueue import Operation
from rdmacm_core.errors import RdmaError
from rdmacm_core.verbs import Access, MemoryRegion, ProtectionDomain

if TYPE_CHECKING:
    from rdmacm_core.endpoint.framed import Framed

_WRITABLE = Access.LOCAL_WRITE | Access.REMOTE_WRITE
_LARGEST_CLEARED_AT_ONCE = 4 << 20
_SPARE_SIZE = 2 << 20


class Landing(Operation):
    """The buffers of a waiting `recv_into`, for a large message to be written straight into."""

    size: int | None = None
    """The message's, once it is all there."""

    def __init__(self, framed: "Framed", parts: list[memoryview]) -> None:
        self._framed = framed
        self.parts = parts
        self.capacity = sum(map(len, parts))

    def cancel(self, error: RdmaError) -> None:
        self._framed.withdraw(self)


@dataclass(slots=True)
class Window:
    message: "Offered | None"
    """None before the message is offered, and once it is discarded."""
    region: MemoryRegion
    offset: int
    length: int
    pieces: list[memoryview]
    """Where a run of small parts goes from the region. Empty if the region is the destination."""
    run: memoryview | None = None
    """Staging memory, to give back when the region is closed."""


class Offered:
    """The message that the peer has on offer."""

    def __init__(self, number: int, size: int, window_size: int) -> None:
        self.number = number
        self.size = size
        self.received = 0
        self.landing: Landing | None = None
        self.buffer: bytearray | None = None
        self._window_size = window_size
        self.head: tuple[Window, memoryview] | None = None
        """The window that was granted ahead, and its memory, until the message is wanted."""
        self._cursor: Cursor | None = None

    def adopt(self, window: Window) -> None:
        window.message, window.length = self, min(window.length, self.size)
        self.head = window, window.region.view

    def place_head(self) -> None:
        """The destination is known, so the first window can leave the spare memory."""
        assert self.head and self._cursor
        (window, spare), self.head = self.head, None
        pieces = self._cursor.take(window.length)
        if self.received:
            scatter(spare[: window.length], pieces)
        elif len(pieces) == 1:
            window.region.move(self._cleared(pieces[0]), written_only=True)
            window.region._prefault()
        else:
            window.pieces = pieces

    @property
    def wanted(self) -> bool:
        return self._cursor is not None

    @property
    def needs_window(self) -> bool:
        return self._cursor is not None and self._cursor.remaining > 0

    def land_in(self, landing: Landing) -> None:
        self.landing = landing
        self._cursor = Cursor(landing.parts, self.size)

    def land_in_own_buffer(self) -> memoryview:
        small = self.size <= _LARGEST_CLEARED_AT_ONCE
        self.buffer = bytearray(self.size) if small else uninitialised(self.size)
        granted = self.size - self._cursor.remaining if self._cursor else 0
        view = memoryview(self.buffer)
        self._cursor = Cursor([view[granted:]], self.size - granted)
        return view

    def next_window(self, pd: ProtectionDomain, staging: Staging) -> Window:
        assert self._cursor
        offset = self.size - self._cursor.remaining
        pieces = self._cursor.take_window(self._window_size)
        run = staging.take() if len(pieces) > 1 else None
        view = pieces.pop() if run is None else run[: sum(map(len, pieces))]
        region = pd.register_view(self._cleared(view), _WRITABLE)
        return Window(self, region, offset, len(view), pieces, run)

    def _cleared(self, view: memoryview) -> memoryview:
        if self.buffer is not None and self.size > _LARGEST_CLEARED_AT_ONCE:
            clear(view)  # Or a peer that writes nothing would have us deliver old heap contents.
        return view

    def leave_landing(self, windows: deque[Window]) -> None:
        """Carry on in a buffer of our own, with what has come so far."""
        assert self.landing
        parts, self.landing = self.landing.parts, None
        view = self.land_in_own_buffer()
        gather(Cursor(parts, self.received).take(self.received), view)
        for window in windows:
            if window.message is self:
                window.region.move(view[window.offset : window.offset + window.length])
                window.pieces = []


def _close_window(window: Window, written: int) -> None:
    """The peer has answered the window's grant."""
    staged = window.region.view
    window.region.close()
    if window.message and written:
        if written != window.length:
            raise wire.Violation("the peer reports a length that it was not granted")
        if window.pieces:
            scatter(staged[:written], window.pieces)
        window.message.received += written


class Intake:
    """Grants windows for the message on offer, and one ahead for the message after it.

    That one saves the sender a round trip. It starts in spare memory, and moves to the destination
    once that is known, which is mostly before much has been written.
    """

    _offers = 0
    _ahead: Window | None = None
    _spare: memoryview | None = None
    _spare_size = 0
    """Not zero while a grant ahead is due."""

    def __init__(self, framed: "Framed") -> None:
        self._framed = framed
        self.windows: deque[Window] = deque()
        self._staging = Staging()

    def on_offer(self, size: int, window_size: int) -> None:
        framed, self._offers = self._framed, wire.next_offer(self._offers)
        framed.offered, framed.has_offer = Offered(self._offers, size, window_size), True
        if self._ahead:
            framed.offered.adopt(self._ahead)
            self._ahead = None
        if framed.pd.device.capabilities.movable_regions:
            self._spare_size = min(window_size, _SPARE_SIZE)

    def pull(self, *, must: bool = False) -> None:
        """Find the message a destination: a waiting `recv_into`, or else the inbox."""
        framed, offered = self._framed, self._framed.offered
        if offered is None or offered.wanted:
            return
        landing, inbox = framed.landing, framed.inbox
        if landing and not inbox and offered.size <= landing.capacity:
            offered.land_in(landing)
        elif landing and inbox and not must:
            return  # That `recv_into` takes an earlier message, and the next may want this one.
        elif must or framed.inbox_size < framed.receive_limit:
            offered.land_in_own_buffer()
        else:
            framed.offer_declined = True
            return
        framed.has_offer = False
        if offered.head:
            offered.place_head()
        self._grant()

    def on_written(self, length: int) -> None:
        window = self.windows.popleft()
        _close_window(window, length)
        self._staging.give_back(window.run)
        if window is self._ahead:
            self._ahead = None
        elif (message := window.message) and not length:
            self.discard()
        elif message and message.received == message.size:
            self.pull(must=True)  # If it all came ahead, since others may follow it at once.
            self._framed.on_whole(message)
        self._grant()

    def _grant(self) -> None:
        framed, offered, windows = self._framed, self._framed.offered, self.windows
        while offered and offered.needs_window and len(windows) < wire.MAX_WINDOWS:
            self._send_grant(offered.next_window(framed.pd, self._staging), offered.number)
        for_inbox = offered.size if offered and not offered.landing else 0
        if (
            self._spare_size
            and len(windows) < wire.MAX_WINDOWS
            and (not offered or offered.wanted)
            and not (windows and windows[0].region.view is self._spare)
            and framed.inbox_size + for_inbox < framed.receive_limit
        ):
            size, self._spare_size = self._spare_size, 0
            if self._spare is None or len(self._spare) != size:
                self._spare = untouched(size)
            self._ahead = Window(None, framed.pd.register_view(self._spare, _WRITABLE), 0, size, [])
            self._send_grant(self._ahead, wire.next_offer(self._offers))

    def _send_grant(self, window: Window, number: int) -> None:
        self.windows.append(window)
        body = wire.WINDOW.pack(window.region.address, window.region.rkey, window.length)
        self._framed.send_control(wire.GRANT, body, number)

    def rest(self) -> None:
        """Give back the pages of the spare and staging memory."""
        self._staging.clear()
        if self._spare is not None and self._ahead:
            self._ahead.region.move(untouched(self._ahead.length), written_only=True)
        self._spare = None

    def discard(self) -> None:
        if offered := self._framed.offered:
            offered.head = None
        self._framed.offered, self._framed.has_offer = None, False
        for window in self.windows:
            if window.message:
                window.region.close()
                window.message, window.pieces = None, []

    def release(self) -> None:
        self.discard()
        while self.windows:
            self.windows.pop().region.close()
