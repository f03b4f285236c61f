"""A subscriber's view of its publishers: their boards, their snapshots and its claims on them."""

import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest

from rdmacm_core.agent.agent import GRACE, Agent
from rdmacm_core.agent.handle import Handle
from rdmacm_core.agent.job import time_left
from rdmacm_core.agent.transfer import Transfer
from rdmacm_core.endpoint.memory import Region
from rdmacm_core.endpoint.spans import Spans
from rdmacm_core.errors import InvalidArgument, RdmaOSError, Timeout
from rdmacm_core.runtime import signals
from rdmacm_core.tensors import formats
from rdmacm_core.tensors.formats import CLAIM, Board, Listing, Manifest
from rdmacm_core.tensors.plan import Batch

BATCHES_AHEAD = 4
CLAIM_INTERVAL = 0.25


class _Reads:
    """READs that are all over, one way or another, by the end of `with`."""

    def __init__(self, agent: Agent, deadline: float) -> None:
        self._agent, self._deadline = agent, deadline
        self._open: deque[Transfer] = deque()

    def start(self, regions: list[Region], handle: Handle, spans: Spans | None = None) -> None:
        with signals.deferred:
            handles = [handle] * len(regions)
            self._open.append(self._agent.start_read(regions, handles, spans, listed=False))

    def wait(self, but_for: int = 0) -> None:
        while len(self._open) > but_for:
            self._open[0].wait(time_left(self._deadline))
            self._open.popleft()

    def __enter__(self) -> "_Reads":
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._open:
            with signals.deferred:
                for transfer in self._open:
                    transfer.stop()
                deadline = time.monotonic() + GRACE
                for transfer in self._open:
                    with suppress(Timeout):
                        transfer.cancel(time_left(deadline))


class Sources:
    def __init__(self, agent: Agent, handles: Sequence[Handle]) -> None:
        if not all(0 < len(handle) <= formats.MAX_BOARD for handle in handles):
            raise formats.not_a_publisher()
        self._agent, self._handles = agent, handles
        self._buffers = [bytearray(len(handle)) for handle in handles]
        self._regions = [agent.register(buffer) for buffer in self._buffers]
        self._manifests: dict[str, Manifest] = {}
        self._claim = bytearray(CLAIM.size)
        self._claim_region = agent.register(self._claim)
        self._cells: list[Handle] = []
        self._claimed_at = 0.0

    def read_boards(self, deadline: float) -> list[Board]:
        boards: dict[int, Board] = {}
        while unread := [index for index in range(len(self._handles)) if index not in boards]:
            if time.monotonic() >= deadline:
                raise Timeout("there was no time left to ask the publishers for their versions")
            try:
                with _Reads(self._agent, deadline) as reads:
                    for index in unread:
                        reads.start([self._regions[index]], self._handles[index])
                    reads.wait()
            except InvalidArgument as error:
                raise InvalidArgument(f"a publisher has closed: {error}", error.errno) from None
            for index in unread:
                if board := formats.decode_board(bytes(self._buffers[index])):
                    boards[index] = board
        return [board for _, board in sorted(boards.items())]

    def read_manifests(self, listings: Sequence[Listing], deadline: float) -> list[Manifest]:
        for listing in listings:
            if listing.manifest_digest not in self._manifests:
                buffer = bytearray(listing.manifest_size)
                with self._agent.register(buffer) as region, _Reads(self._agent, deadline) as reads:
                    reads.start([region], _parse(listing.handle)[-len(buffer) :])
                    reads.wait()
                self._manifests[listing.manifest_digest] = formats.decode_manifest(bytes(buffer))
        digests = [listing.manifest_digest for listing in listings]
        self._manifests = {digest: self._manifests[digest] for digest in digests}
        return [self._manifests[digest] for digest in digests]

    def read_snapshots(
        self, listings: Sequence[Listing], batches: Sequence[list[Batch]], deadline: float
    ) -> None:
        handles = [_parse(listing.handle) for listing in listings]
        with _Reads(self._agent, deadline) as reads:
            for turn in zip_longest(*batches):
                started = [pair for pair in zip(handles, turn, strict=True) if pair[1]]
                for handle, batch in started:
                    reads.start(batch.regions, handle, batch.spans)
                reads.wait(but_for=BATCHES_AHEAD * len(started))
                if time.monotonic() > self._claimed_at + CLAIM_INTERVAL:
                    self._send_claim(*CLAIM.unpack(self._claim)[:2])
            reads.wait()

    def claim(self, boards: Sequence[Board], reading: int, reserved: int) -> None:
        """Ask the publishers to keep these versions. 0 stands for none."""
        if not self._cells:  # Two readers that draw one cell only weaken each other's claim.
            start = CLAIM.size * secrets.randbelow(formats.CLAIM_CELLS)
            self._cells = [_parse(board.claims)[start : start + CLAIM.size] for board in boards]
        self._send_claim(reading, reserved)

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """Withdraws the claims that are made inside it, unless a publisher may not answer."""
        try:
            yield
        except (TimeoutError, ConnectionError):
            self._cells = []
            raise
        finally:
            deadline = time.monotonic() + CLAIM_INTERVAL
            with suppress(RdmaOSError):
                for transfer in self._send_claim(0, 0):
                    transfer.wait(time_left(deadline))
            self._cells = []

    def close(self) -> None:
        for region in *self._regions, self._claim_region:
            region.close()

    def _send_claim(self, reading: int, reserved: int) -> list[Transfer]:
        self._claimed_at = time.monotonic()
        progress = time.monotonic_ns() if reading or reserved else 0
        CLAIM.pack_into(self._claim, 0, reading, reserved, progress)
        region = self._claim_region
        return [self._agent.start_write(region, cell, listed=False) for cell in self._cells]


def _parse(handle_in_hex: str) -> Handle:
    return Handle.from_bytes(bytes.fromhex(handle_in_hex))
