"""What both framings share: receive slots, the inbox, transfers and the end.

A protocol owns no thread, clock or descriptor. It is handed completions, posts to its queue pair,
and never waits. Its caller holds the connection's lock.
"""

import errno
import mmap
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rdmacm_core.endpoint.wire import Violation
from rdmacm_core.endpoint.workqueue import FIRST_SEND_ID, Flush, Operation, Transfer, WorkQueue
from rdmacm_core.errors import ConnectionClosed, InvalidArgument, RdmaError, RdmaOSError
from rdmacm_core.verbs import Access, QueuePair, Sge, WcStatus
from rdmacm_core.verbs.interfaces import Outcome

MESSAGE_OVERHEAD = 64
"""What a queued message counts for beyond its bytes, so that empty ones are bounded too."""
_LARGEST_HEAP_ARENA = 256 * 1024

_CAUSES = {
    WcStatus.LOC_LEN_ERR: "the peer sent a message larger than recv_size",
    WcStatus.LOC_PROT_ERR: "a local region was closed while in use",
    WcStatus.REM_ACCESS_ERR: "the peer refused a key, range or permission",
    WcStatus.REM_INV_REQ_ERR: "the peer found a request invalid, or a message too large",
    WcStatus.REM_OP_ERR: "the peer could not carry out a request",
    WcStatus.RETRY_EXC_ERR: "the peer stopped answering",
    WcStatus.RNR_RETRY_EXC_ERR: "the peer had no receive posted",
}


class Layout(NamedTuple):
    """How one side of a connection is sized."""

    slot_size: int
    slots: int
    inline_size: int
    send_depth: int
    window: int
    """The most that is registered at a time for a large message."""
    max_message_size: int


class _MappedArena(mmap.mmap):
    """Only what is used becomes resident. Its slices are bytearrays, like a small arena's."""

    def __getitem__(self, index: slice) -> bytearray:  # type: ignore[override]
        return bytearray(memoryview(self)[index])


class Protocol(ABC):
    # With more than 30 attributes and no slots, CPython looks each up in a dict.
    __slots__ = (
        "_arena", "_last_flush", "_slot_count", "_slot_size", "_slots", "_slots_posted",
        "_transfers", "bytes_received", "bytes_sent", "bytes_taken", "confirms_by_read",
        "credit_waits", "disconnected", "error", "flushed", "has_offer", "held_back", "inbox",
        "largest_at_once", "layout", "messages_received", "messages_sent", "offer_declined", "pd",
        "peer_ended", "pending", "probe_target", "ready", "receive_limit", "receives_seen",
        "unwaited", "work", "writes_started",
    )  # fmt: skip

    def __init__(self, qp: QueuePair, layout: Layout, confirms_by_read: bool) -> None:
        self.error: RdmaOSError | None = None
        """The first cause of the end."""
        self.flushed = False
        """The end came as a bare flush, so the cause has to be asked of the layers below."""
        self.peer_ended = self.disconnected = False
        self._last_flush: tuple[Flush, int] | None = None
        self.has_offer = False
        """The peer has a large message on offer that `pull` has not yet asked for."""
        self.offer_declined = False
        """`pull` found the inbox too full for it."""
        self.ready = False
        """The handshake is complete."""
        self.held_back = False
        """The inbox is full, so `on_inbox_room` is due when a message is taken."""
        self.writes_started = 0
        self.receive_limit = 0
        """Zero until the user has the connection."""
        self.messages_sent = self.messages_received = self.bytes_sent = self.bytes_received = (
            self.credit_waits
        ) = 0
        self.receives_seen = 0
        self.layout = layout
        self.largest_at_once = layout.inline_size
        self.pd = qp.pd
        self.work = WorkQueue(qp, layout.send_depth // 4 if confirms_by_read else 1)
        self.inbox: deque[bytearray] = deque()
        self.bytes_taken = 0
        self.confirms_by_read = confirms_by_read
        self.probe_target: tuple[int, int] | None = None
        self.pending: set[Operation] = set()
        """Every operation that the end of the connection would have to settle."""
        self.unwaited: list[Operation] = []
        """Those of them that no caller will come to collect. They outlast `begin_close`."""
        self._transfers: deque[Transfer | Flush] = deque()
        size = layout.slots * layout.slot_size + 1  # A probe reads into the last byte.
        small = size <= _LARGEST_HEAP_ARENA
        self._arena = bytearray(size) if small else _MappedArena(-1, size, mmap.MAP_PRIVATE)
        self._slots = self.pd.register_view(memoryview(self._arena), Access.LOCAL_WRITE)
        self._slot_size, self._slot_count = layout.slot_size, layout.slots
        self._slots_posted = 0
        try:
            self.repost()
        except BaseException:
            self._slots.close()
            raise

    @abstractmethod
    def send_at_once(self, data: bytes | bytearray) -> bool:
        """Send a message of up to `largest_at_once` bytes, if nothing stands in its way."""

    @abstractmethod
    def start_send(self, parts: list[memoryview]) -> Operation: ...

    @property
    @abstractmethod
    def can_start_send(self) -> bool: ...

    @abstractmethod
    def begin_close(self, error: RdmaOSError) -> Operation:
        """Cancel what callers wait for. The result is done when the peer has the rest."""

    @abstractmethod
    def on_message(self, start: int, length: int) -> None:
        """A SEND has come into these bytes of the arena."""

    @abstractmethod
    def on_inbox_room(self) -> None: ...

    def pull(self) -> None:  # noqa: B027 - only message framing has anything to ask for
        """Take a large message that the peer has on offer, if the inbox has room."""

    def rest(self) -> None:  # noqa: B027 - likewise
        """The connection has gone idle, so let go of what only speeds up traffic."""

    def advance(self) -> None:
        """Post whatever has been waiting for room."""
        transfers = self._transfers
        while transfers and transfers[0].post(self.work):
            transfers.popleft()
        if self.unwaited:
            over = {op for op in self.unwaited if op.done and not op.holds_regions}
            self.pending -= over
            self.unwaited = [op for op in self.unwaited if op not in over]

    def handle(self, outcomes: Sequence[Outcome]) -> None:
        try:
            for outcome in outcomes:
                if self.error:
                    return
                wr_id = outcome[0]
                if outcome[1]:
                    self._on_failure(WcStatus(outcome[1]))
                elif wr_id == self.receives_seen % self._slot_count:
                    self.receives_seen += 1
                    self.on_message(wr_id * self._slot_size, outcome[3])
                elif wr_id >= FIRST_SEND_ID:
                    self.work.retire(wr_id)
                else:
                    self.fail(ConnectionClosed("a completion was lost", errno.EIO))
            if self.pending and not self.error:
                self.advance()
        except Violation as violation:
            self.fail(ConnectionClosed(str(violation), errno.EPROTO))

    def deliver(self, message: bytearray) -> None:
        self.inbox.append(message)
        self.messages_received += 1
        self.bytes_received += len(message)

    @property
    def inbox_size(self) -> int:
        return self.bytes_received - self.bytes_taken + len(self.inbox) * MESSAGE_OVERHEAD

    def repost(self) -> None:
        """Post the spent slots again. They are used in a ring, so they lie in at most two runs."""
        size, slots = self._slot_size, self._slot_count
        while spent := self.receives_seen + slots - self._slots_posted:
            first = self._slots_posted % slots
            count = min(spent, slots - first)
            self._slots_posted += count
            piece = Sge(self._slots.address + first * size, size, self._slots.lkey)
            self.work.qp.post_recv_slots(piece, count, first)

    def start_transfer(self, transfer: Transfer | Flush) -> Operation:
        self._transfers.append(transfer)
        self.pending.add(transfer)
        self.advance()
        return transfer

    def give_up_reads(self) -> None:
        """The peer allows no READ, so only completions can confirm anything."""
        self.confirms_by_read = False
        self.work.signal_every = 1

    def new_flush(self) -> Flush:
        if not self.confirms_by_read:
            return Flush(None)
        last_byte = self._slots.address + self._slot_count * self._slot_size
        sink = Sge(last_byte, 1 if self.probe_target else 0, self._slots.lkey)
        return Flush(sink, self.probe_target or (0, 0))

    def start_flush(self, flush: Flush, *, advance: bool = True) -> Operation:
        if not flush.done:
            self._last_flush = flush, self.messages_sent + self.writes_started
            self._transfers.append(flush)
            self.pending.add(flush)
        if advance:
            self.advance()
        return flush

    @property
    def unflushed(self) -> bool:
        """Whether anything was sent or written after the last flush that succeeded."""
        flush, covers = self._last_flush or (None, 0)
        covered = covers if flush and flush.done and not flush.error else 0
        return self.messages_sent + self.writes_started > covered

    @property
    def may_have_lost_data(self) -> bool:
        """Asked when the farewell has failed. To a foreign peer, disconnecting is the goodbye."""
        return self.unflushed and not (self.peer_ended or self.flushed or self.disconnected)

    def announce_abort(self) -> None:  # noqa: B027 - raw framing has no way to say it
        """Tell the peer, if that needs no waiting, that it owes us nothing more."""

    def cancel_waited(self, error: RdmaOSError) -> None:
        for operation in list(self.pending):
            if not operation.done and operation not in self.unwaited:
                operation.cancel(error)

    def check_size(self, size: int, limit: int, whose: str) -> None:
        if size > limit:
            raise InvalidArgument(
                f"a message of {size} bytes is above {whose} limit of {limit}", errno.EMSGSIZE
            )

    def fail(self, error: RdmaOSError) -> None:
        self.error = self.error or error

    def release(self, error: RdmaError) -> None:
        """The QP is gone: settle every operation, and let go of all memory but the inbox."""
        self.work.forget()
        self._transfers.clear()
        self._slots.close()
        self._arena = bytearray()
        while self.pending:
            self.pending.pop().settle(error)

    def _on_failure(self, status: WcStatus) -> None:
        self.flushed = status is WcStatus.WR_FLUSH_ERR
        cause = _CAUSES.get(status, "a request failed")
        code = errno.ETIMEDOUT if status is WcStatus.RETRY_EXC_ERR else None
        self.fail(ConnectionClosed(f"{cause} ({status.name})", code))
