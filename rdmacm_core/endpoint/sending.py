"""Message framing, outward: whole, in fragments, or written into windows that the peer grants."""

import functools
from collections import deque
from typing import TYPE_CHECKING

from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.gather import Cursor, gather
from rdmacm_core.endpoint.workqueue import Flush, Operation
from rdmacm_core.errors import RdmaError
from rdmacm_core.verbs import Access, MemoryRegion, Opcode, Sge

if TYPE_CHECKING:
    from rdmacm_core.endpoint.framed import Framed

LARGEST_FRAGMENTED = 32 * 1024
"""Above this, one round trip for a window costs less than copying fragments."""


class Outgoing(Operation):
    """A message that may have the user's buffers registered."""

    def __init__(self) -> None:
        self.posted = False
        """Its last request is posted, so it will arrive."""
        self._regions: deque[MemoryRegion] = deque()

    def _region_done(self) -> None:
        self._regions.popleft().close()
        self.done |= not self._regions and (self.posted or self.error is not None)

    @property
    def holds_regions(self) -> bool:
        return bool(self._regions)

    def _let_go_of_buffers(self) -> None:
        """Where regions can move, requests under way carry on from a copy."""
        for region in self._regions:
            try:
                region.move(memoryview(bytearray(len(region))))
            except RdmaError:
                return
        self.done = True

    def settle(self, error: RdmaError) -> None:
        while self._regions:
            self._regions.pop().close()
        super().settle(error)


class Send(Outgoing):
    cancelled = False

    def __init__(self, framed: "Framed", parts: list[memoryview], size: int) -> None:
        super().__init__()
        self._framed = framed
        self._size = size
        self._cursor = Cursor(parts, size)
        self._began = False
        self._starved = False
        self.offer_number = 0
        self.grants: deque[tuple[int, int, int]] = deque()
        self._filled = 0
        self.flushes: list[Flush] = []
        """Those that must wait until this is posted."""

    def post(self) -> bool:
        """Post what may go now, and say whether nothing is left to post."""
        if may_post := self._may_post():
            qp = self._framed.work.qp
            try:
                qp._cork(True)
                while may_post:
                    (self._write if self.offer_number else self._send_next)()
                    may_post = self._may_post()
            finally:
                qp._cork(False)
        return self.posted or self.error is not None

    def _may_post(self) -> bool:
        framed = self._framed
        if self.posted or self.error or framed.work.room <= 0:
            return False
        if self.offer_number:
            return bool(self.grants)
        framed.credit_waits += not (framed.credits or self._starved)
        self._starved = not framed.credits
        return not self._starved

    def _send_next(self) -> None:
        framed, size = self._framed, self._size
        first = wire.DATA if size <= framed.payload_size else wire.BEGIN
        kind, self._began = wire.MORE if self._began else first, True
        if kind == wire.BEGIN and size > LARGEST_FRAGMENTED and framed.writes:
            self.offer_number = framed.offers_sent = wire.next_offer(framed.offers_sent)
            if framed.granted_ahead:
                self.grants.append(framed.granted_ahead)
                framed.granted_ahead = None
            return framed.send_credited(wire.OFFER, b"", framed.layout.window, size)
        payload = b"".join(self._cursor.take(framed.payload_size))
        framed.send_credited(kind, payload, 0, size if kind == wire.BEGIN else 0)
        if not self._cursor.remaining:
            self._finish_posting()
            self.done = True

    def _write(self) -> None:
        framed = self._framed
        address, rkey, length = self.grants[0]
        if not 0 < length <= framed.layout.window or (address + length) >> 64:
            raise wire.Violation("the peer granted a window that is empty, too large or wraps")
        pieces = self._cursor.take_window(length - self._filled)
        source, run = pieces[0], None
        if len(pieces) > 1:
            gather(pieces, run := framed.staging.take())
            source = run[: sum(map(len, pieces))]
        self._regions.append(region := framed.pd.register_view(source, Access.NONE))
        framed.work.post(
            Opcode.WRITE,
            Sge(region.address, region.length, region.lkey),
            functools.partial(self._written, run),
            address + self._filled,
            rkey,
        )
        self._filled += len(source)
        if self._filled == length or not self._cursor.remaining:
            self.grants.popleft()
            framed.send_control(wire.WRITTEN, word=self._filled)
            self._filled = 0
            if not self._cursor.remaining:
                self._finish_posting()

    def _written(self, run: memoryview | None) -> None:
        self._region_done()
        self._framed.staging.give_back(run)

    def _finish_posting(self) -> None:
        self.posted = True
        self._framed.messages_sent += 1
        self._framed.bytes_sent += self._size
        self._decline_grants()

    def _decline_grants(self) -> None:
        while self.grants:
            self.grants.pop()
            self._framed.send_control(wire.WRITTEN)

    def cancel(self, error: RdmaError) -> None:
        if not self.posted and not self.error:
            self.error, self.cancelled = error, True
            self._cursor = Cursor((), 0)
            self._decline_grants()
            self._framed.owes_abort |= self._began
        self._let_go_of_buffers()

    def settle(self, error: RdmaError) -> None:
        self._cursor = Cursor((), 0)
        super().settle(error)
