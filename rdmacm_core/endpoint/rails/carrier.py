"""The I/O of one rail of a bundle: frames out, frames in and pieces, none of which waits."""

import copy
import errno
from collections import deque
from collections.abc import Iterator, Mapping

from rdmacm_core.endpoint.memory import Claim
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.endpoint.rails.frames import Key, fragment_size
from rdmacm_core.endpoint.rails.ledger import Entry
from rdmacm_core.endpoint.rails.machine import Piece
from rdmacm_core.endpoint.rails.pieces import Plan
from rdmacm_core.endpoint.transfer import conclude, start_transfer
from rdmacm_core.errors import ConnectionClosed, RdmaOSError
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import OUTCOME_PENDING, PATIENCE_NONE, Failure, Operation, Poller

MAX_UNSENT = 4096
"""Frames that wait for a peer which does not take them, such as the answers to its probes."""
_BATCH = 128


class Carrier:
    """Only turns use it. `has_news` says that it should be looked at.

    The errors that it gives have no traceback, which would keep it and the poller alive.
    """

    def __init__(self, rail: Rail, number: int, poller: Poller) -> None:
        self.rail, self.number = rail, number
        self.has_news = True
        self.entry: Entry | None = None
        """Where its bytes are counted, once it is in use."""
        self.failure: RdmaOSError | None = None
        self._poller = poller
        self._descriptor = rail.messenger.descriptor_for_loop()
        self._receive: Operation | None = None
        self._sends: deque[Operation] = deque()
        self._pieces: dict[Piece, Claim] = {}
        self._refused: list[tuple[Piece, RdmaOSError | None]] = []

    def send(self, header: bytes, body: bytes | memoryview) -> None:
        """A failure ends the rail, which `frames` then finds."""
        sends = self._sends
        self._count(fragment_size(header, len(header) + len(body)), sent=True)
        while sends and sends[0].outcome != OUTCOME_PENDING:
            if sends.popleft().outcome not in (_native.OUTCOME_DONE, _native.OUTCOME_ENDED):
                self.rail.end(ConnectionClosed("a frame could not be sent", errno.ENOMEM))
        if len(sends) >= MAX_UNSENT:
            self.rail.end(ConnectionClosed("the peer takes no frames", errno.ENOBUFS))
        sends.append(self.rail.native.start(_native.OPERATION_SEND, [header, body], PATIENCE_NONE))

    def post(self, piece: Piece, plan: Plan, keys: Mapping[int, Key]) -> None:
        try:
            local, remote, spans = plan.cut(piece.start, piece.size, keys, piece.job.writes)
            claim = start_transfer(self.rail, piece.job.call, local, remote, spans, held=True)
        except RdmaOSError as error:
            self._refused.append((piece, copy.copy(error)))
            self.has_news = True
            return
        self._pieces[piece] = claim
        if len(self._pieces) == 1 and not self._watch(claim.operation):
            self.has_news = True

    def frames(self) -> Iterator[bytearray]:
        """Those that have arrived, up to a batch. After the last of all, it sets `failure`."""
        try:
            for _ in range(_BATCH):
                if self._receive is None:
                    self._receive = self.rail.native.start(
                        _native.OPERATION_RECEIVE, None, PATIENCE_NONE
                    )
                elif self._receive.outcome == OUTCOME_PENDING:
                    self._receive.advance(PATIENCE_NONE)
                if self._receive.outcome == OUTCOME_PENDING:
                    if self._watch(self._receive):
                        return
                else:
                    receive, self._receive = self._receive, None
                    frame = receive.result()
                    self._count(fragment_size(frame, len(frame)), sent=False)
                    yield frame
        except Failure as failure:
            self.failure = self.rail.refresh() or self.rail.error(failure, "recv", None)
        except MemoryError:
            self.failure = ConnectionClosed("there is no memory for a frame", errno.ENOMEM)
        self.has_news = True

    def ended_pieces(self) -> list[tuple[Piece, RdmaOSError | None]]:
        """Each with its error. Those that the end of the rail has cut short are left out."""
        ended, self._refused = self._refused, []
        if ended and self.rail.refresh():
            ended = []
        for piece, claim in list(self._pieces.items()):
            if claim.operation.outcome == OUTCOME_PENDING and self._watch(claim.operation):
                break  # The rail works in order, so its news comes first.
            if self._pieces.pop(piece).operation.outcome != _native.OUTCOME_ENDED:
                try:
                    conclude(self.rail, claim, piece.job.call, None)
                    self._count(piece.size, sent=piece.job.writes)
                    ended.append((piece, None))
                except RdmaOSError as error:
                    ended.append((piece, copy.copy(error)))
        return ended

    def _count(self, size: int, *, sent: bool) -> None:
        if self.entry and sent:
            self.entry.sent += size
        elif self.entry:
            self.entry.received += size

    def _watch(self, operation: Operation) -> bool:
        """False if it has news already. The poller's tokens are the rails' numbers, from 1."""
        return operation.watch(self._poller, self._descriptor, self.number + 1)
