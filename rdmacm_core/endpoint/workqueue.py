"""The send queue's bookkeeping, and the READs and WRITEs that go through it."""

from array import array
from collections import deque
from collections.abc import Callable

from rdmacm_core.endpoint.wire import Violation
from rdmacm_core.errors import RdmaError
from rdmacm_core.verbs import Opcode, QueuePair, SendRequest, Sge

FIRST_SEND_ID = 1 << 24
"""A failed completion has no opcode, so ids tell sends from receives. Small ints are quicker."""
_CONTROL_ROOM = 8
_MAX_WAITING_CONTROLS = 32


class Operation:
    """Something that a caller waits for. Once it is done, it touches no buffer of theirs."""

    done = False
    error: RdmaError | None = None
    """Why it failed, or will have failed once it is done."""

    @property
    def holds_regions(self) -> bool:
        """Even when it is done, requests of its own may still be under way from a copy."""
        return False

    def finish(self) -> None:
        self.done = True

    def cancel(self, error: RdmaError) -> None:
        """Give up, at once if that is possible. It may yet succeed if it is too far along."""
        self.error = error
        self.done = True

    def settle(self, error: RdmaError) -> None:
        """The QP is gone."""
        if not self.done:
            self.error = self.error or error
            self.done = True


class WorkQueue:
    """Requests retire in order: a signalled completion accounts for all before it but READs.

    Linux's siw completes a SEND or WRITE as soon as it is out, ahead of any unanswered READ.
    """

    def __init__(self, qp: QueuePair, signal_every: int) -> None:
        self.qp = qp
        self.depth = qp.init.max_send_wr - _CONTROL_ROOM
        self.room = self.depth
        """Places for messages and transfers. Control messages may take it below zero."""
        self.signal_every = signal_every
        self._last_id = self._completed_id = self.retired_id = FIRST_SEND_ID
        self._unanswered_reads: deque[int] = deque()
        self.reads_answered = 0
        self._marks: deque[tuple[int, Callable[[], object]]] = deque()
        self._controls: deque[tuple[bytes, Callable[[], object] | None]] = deque()

    @property
    def idle(self) -> bool:
        return self.room == self.depth

    def send(self, data: bytes, then: Callable[[], object] | None = None) -> None:
        self._last_id = wr_id = self._last_id + 1
        self.qp.send_inline(data, wr_id, then is not None or not wr_id % self.signal_every)
        self.room -= 1
        if then:
            self._marks.append((wr_id, then))

    def send_control(self, data: bytes, then: Callable[[], object] | None = None) -> None:
        if self.room > -_CONTROL_ROOM:
            return self.send(data, then)
        if len(self._controls) >= _MAX_WAITING_CONTROLS:
            raise Violation("the peer keeps asking for answers that it does not read")
        self._controls.append((data, then))

    def post(
        self,
        opcode: Opcode,
        local: Sge,
        then: Callable[[], object],
        address: int = 0,
        rkey: int = 0,
    ) -> None:
        wr_id = self._mark(opcode, 1, then)
        self.qp.post_send(SendRequest(opcode, (local,), wr_id, True, address, rkey))

    def post_spans(
        self,
        opcode: Opcode,
        local: Sge,
        remote: tuple[int, int],
        spans: memoryview,
        then: Callable[[], object],
    ) -> None:
        self.qp.post_spans(opcode, local, *remote, spans, self._mark(opcode, len(spans) // 3, then))

    def retire(self, wr_id: int) -> None:
        if reads := self._unanswered_reads:
            if wr_id == reads[0]:
                reads.popleft()
                self.reads_answered += 1
            self._completed_id = max(wr_id, self._completed_id)
            wr_id = min(self._completed_id, reads[0] - 1) if reads else self._completed_id
        self.room += wr_id - self.retired_id
        self.retired_id = wr_id
        while self._controls and self.room > -_CONTROL_ROOM:
            self.send(*self._controls.popleft())
        while self._marks and self._marks[0][0] <= wr_id:
            self._marks.popleft()[1]()

    def forget(self) -> None:
        self._marks.clear()
        self._controls.clear()

    def _mark(self, opcode: Opcode, count: int, then: Callable[[], object]) -> int:
        self.room -= count
        self._last_id += count
        self._marks.append((self._last_id, then))
        if opcode is Opcode.READ:
            self._unanswered_reads.append(self._last_id)
        return self._last_id


class Transfer(Operation):
    """READs or WRITEs of some spans, posted in batches as the queue has room."""

    def __init__(
        self, opcode: Opcode, local: Sge, remote: tuple[int, int], spans: "array[int]"
    ) -> None:
        self.opcode = opcode
        self.size = sum(spans[2::3])
        self._local = local
        self._remote = remote
        self._unposted = memoryview(spans)
        self._batches_out = 0

    def post(self, work: WorkQueue) -> bool:
        """Post what fits, and say whether that was all."""
        wanted = len(self._unposted) // 3
        # Two batches in flight keep the wire busy while we hear of the first.
        while wanted and work.room >= (count := min(wanted, work.depth // 2)):
            batch, self._unposted = self._unposted[: 3 * count], self._unposted[3 * count :]
            self._batches_out += 1
            wanted -= count
            work.post_spans(self.opcode, self._local, self._remote, batch, self._batch_done)
        self.done = not wanted and not self._batches_out
        return not wanted

    def _batch_done(self) -> None:
        self._batches_out -= 1
        self.done = not self._unposted and not self._batches_out

    def cancel(self, error: RdmaError) -> None:
        if self._unposted:
            self.error, self._unposted = error, self._unposted[:0]
        self.done = not self._batches_out


class Flush(Operation):
    """Done when the peer has all that was posted before it."""

    def __init__(self, sink: Sge | None, remote: tuple[int, int] = (0, 0)) -> None:
        self._sink = sink
        """A byte or less of a region, or None where the connection cannot READ."""
        self._remote = remote

    def post(self, work: WorkQueue) -> bool:
        if self.done:
            return True
        if self._sink is None:
            self.done = work.idle  # There, every send is signalled.
            return self.done
        if work.room <= 0:
            return False
        work.post(Opcode.READ, self._sink, self.finish, *self._remote)
        return True
