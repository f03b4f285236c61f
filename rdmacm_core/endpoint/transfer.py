"""Transfers: READs and WRITEs of many spans, which go on while their caller does something else."""

import errno
import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from rdmacm_core.endpoint.memory import Claim, Region, Registration, RemoteRegion, locate
from rdmacm_core.endpoint.rail import Rail
from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Timeout, Unsupported
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import OUTCOME_PENDING, Failure
from rdmacm_core.runtime.waiting import deadline_after
from rdmacm_core.verbs import BufferLike, as_bytes

Regions = Region | Sequence[Region]
RemoteRegions = RemoteRegion | Sequence[RemoteRegion]
Spans = Iterable[Sequence[int]] | BufferLike
"""N x (local offset, remote offset, length), or with the pair's index first: a list or an array."""

MAX_SPANS = 1 << 24

_PAIR = struct.Struct("=4Q2I")  # struct pair
_SHAPE = "spans are N x (local offset, remote offset, length), or N x 4, in integers"
_NATIVE_ORDER = "@=" + ("<" if sys.byteorder == "little" else ">!")


class BaseTransfer:
    """All of a transfer that never waits."""

    def __init__(self, rail: Rail, claim: Claim, call: str) -> None:
        self._rail = rail
        self._claim = claim
        self._operation = claim.operation
        self._call = call

    def done(self) -> bool:
        """Return whether the transfer has ended: finished, failed or been cancelled.

        From then on it touches no memory at either end. `wait` tells how it ended.
        """
        try:
            outcome = self._operation.outcome
        except Failure as failure:
            raise self._rail.error(failure, self._call, None) from None
        if outcome == OUTCOME_PENDING:
            return False
        if outcome == _native.OUTCOME_ENDED:
            self._rail.refresh()
        self._operation.unlist()
        return True

    @property
    def cancelled(self) -> bool:
        """Whether `cancel` stopped the transfer before it had finished."""
        outcome = OUTCOME_PENDING if self._rail.inherited else self._operation.outcome
        return outcome == _native.OUTCOME_CANCELLED and not self._claim.revoked

    def __repr__(self) -> str:
        return f"<Transfer: a {self._call} on {self._rail}>"

    def __del__(self) -> None:
        if not self._rail.inherited:
            self._operation.unlist()

    def _conclude(self, timeout: float | None) -> None:
        """After a wait: raise unless the transfer has finished."""
        if not self.done():
            raise Timeout(f"{self._call} on {self._rail} is still under way after {timeout:g} s")
        if self.cancelled:
            raise RdmaOSError(f"the {self._call} was cancelled", errno.ECANCELED)
        conclude(self._rail, self._claim, self._call, timeout)

    def _conclude_cancel(self, drained: bool, timeout: float | None) -> None:
        self.done()
        if not drained:
            raise Timeout(
                f"the peer did not confirm within {timeout:g} s that the {self._call} had stopped, "
                f"so {self._rail} was ended"
            )


class Transfer(BaseTransfer):
    """A READ or WRITE that `Connection.start_read` or `start_write` has started.

    It goes on whether or not anyone waits for it, holds it or has the GIL.
    """

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the bytes are in place.

        Raises `Timeout`, which leaves the transfer running; `ConnectionClosed`; `InvalidState` if
        one of its regions was closed; or `RdmaOSError` with ECANCELED if it was cancelled.
        """
        try:
            self._operation.wait(timeout)
        except Failure as failure:
            raise self._rail.error(failure, self._call, timeout) from None
        self._conclude(timeout)

    def cancel(self, timeout: float | None = None) -> None:
        """Stop the transfer. On return it touches no more memory at either end.

        The connection lives, and a transfer that had finished stays finished: see `cancelled`.
        If the peer does not answer within `timeout`, the connection ends and this raises `Timeout`.
        """
        deadline_after(timeout)
        if not self.done():
            self._conclude_cancel(self._rail.recall(self._operation, timeout), timeout)


def conclude(rail: Rail, claim: Claim, call: str, timeout: float | None) -> None:
    """Raise the error of a transfer that has ended, if it has one."""
    try:
        claim.operation.result()
    except Failure as failure:
        if claim.revoked:
            raise InvalidState(f"a region was closed while the {call} was using it") from None
        raise rail.error(failure, call, timeout) from None


def start_transfer(
    rail: Rail,
    call: str,
    local: Regions,
    remote: RemoteRegions,
    spans: Spans | None,
    notify: BufferLike | None = None,
    *,
    held: bool = False,
    timeout: float | None = None,
) -> Claim:
    """Check everything, and only then start a "read" or a "write".

    One that is `held` is for a `Transfer`: it is done only when the peer has it.
    """
    reads = call == "read"
    rail.check_open()
    check_able(rail, call)
    pairs = pair_up(call, local, remote, whole=spans is None)
    packed, registrations = _locate_pairs(rail, pairs, reads)
    table, columns = (memoryview(b""), 0) if spans is None else as_table(spans)
    if timeout == 0 and (len(table) if columns else any(len(region) for region, _ in pairs)):
        raise Timeout(f"{call} always has to wait, so nothing was posted for timeout=0")
    notice = None if notify is None else bytes(as_bytes(notify))
    try:
        operation = rail.native.start_transfer(reads, packed, table, columns, notice, held)
        if operation.outcome in (_native.OUTCOME_TOO_LARGE, _native.OUTCOME_TOO_MANY):
            operation.result()
    except Failure as failure:
        if failure.args[0] != _native.FAILURE_BAD_SPAN:
            raise rail.error(failure, call, timeout) from None
        row = failure.args[1]
        numbers = table[row * columns : (row + 1) * columns].tolist()
        raise InvalidArgument(f"span {row} {fault_of(numbers, pairs)}") from None
    claim = Claim(operation, registrations, lambda: rail.recall(operation, rail.config.linger))
    for owner in rail.owners:
        owner.note(claim)
    return claim


def check_able(rail: Rail, call: str) -> None:
    rail.device.capabilities.require(call, rail.device.name)
    if call == "read" and not (rail.peer_serves_reads and rail.config.initiator_depth != 0):
        raise Unsupported(
            f"{rail} allows no READ: our initiator_depth or the peer's responder_resources is 0"
        )


def pair_up(
    call: str, local: Regions, remote: RemoteRegions, whole: bool
) -> list[tuple[Region, RemoteRegion]]:
    listed = isinstance(local, list | tuple)
    ours: Any = local if listed else [local]
    theirs: Any = remote if isinstance(remote, list | tuple) else [remote]
    if len(ours) != len(theirs):
        raise InvalidArgument(
            f"{call} pairs {len(ours)} local regions with {len(theirs)} remote ones, so pair "
            f"{min(len(ours), len(theirs))} lacks a side"
        )
    pairs = list(zip(ours, theirs, strict=True))
    for index, (one, other) in enumerate(pairs):
        where = f" in pair {index}" * listed
        if not isinstance(one, Region):
            raise TypeError(f"expected a Region from register{where}, not {type(one).__name__}")
        if not isinstance(other, RemoteRegion):
            raise TypeError(
                f"{call} takes a RemoteRegion second{where}, not {type(other).__name__}"
            )
        if whole and len(one) != other.length:
            raise InvalidArgument(
                f"{call} needs equal lengths, and{where} local has {len(one)} bytes while remote "
                f"has {other.length}: slice one of them"
            )
    return pairs


def _locate_pairs(
    rail: Rail, pairs: list[tuple[Region, RemoteRegion]], reads: bool
) -> tuple[bytes, set[Registration]]:
    packed = []
    for index, (local, remote) in enumerate(pairs):
        try:
            (address, length, lkey), _ = locate(local, rail.owners, rail.pd, sink=reads)
        except (InvalidArgument, InvalidState) as error:
            raise type(error)(f"pair {index}: {error}") if len(pairs) > 1 else error from None
        packed.append(_PAIR.pack(address, remote.address, length, remote.length, lkey, remote.rkey))
    return b"".join(packed), {local._registration for local, _ in pairs}


def fault_of(span: list[int], pairs: list[tuple[Region, RemoteRegion]]) -> str:
    *named, local_offset, remote_offset, length = span
    if named and not 0 <= named[0] < len(pairs):
        return f"names pair {named[0]}, and there are {len(pairs)}"
    for index in named or range(len(pairs)):
        local, remote = pairs[index]
        sides = ("local", local_offset, len(local)), ("remote", remote_offset, len(remote))
        for side, offset, size in sides:
            if min(offset, length) >= 0 and offset + length > size:
                where = f", in pair {index}" * (len(pairs) > 1)
                end = offset + length
                return f"ends at byte {end} of a {side} region of {size} bytes{where}"
    return "has a negative offset or length"


def as_table(spans: Spans) -> tuple[memoryview, int]:
    """The spans as flat 64-bit integers, and how many each has. An array of those is not copied."""
    try:
        table, columns = _flatten(spans)
    except (TypeError, OverflowError) as error:
        raise InvalidArgument(f"{_SHAPE}: {error}") from None
    if len(table) > MAX_SPANS * columns:
        raise InvalidArgument(f"a transfer takes at most {MAX_SPANS} spans")
    return table, columns


def _flatten(spans: Any) -> tuple[memoryview, int]:
    if hasattr(spans, "__dlpack__") and hasattr(spans, "numpy"):
        spans = spans.numpy()
    try:
        view = memoryview(spans)
    except TypeError:
        return _flatten_rows(list(spans))
    shape, code = view.shape or (), view.format.lstrip(_NATIVE_ORDER)
    if not view.nbytes:
        return memoryview(array("q")), 3
    if not (shape[1:] in ((3,), (4,)) or (len(shape) == 1 and shape[0] % 3 == 0)):
        raise TypeError(f"this array has shape {shape}")
    if len(code) != 1 or code not in "bBhHiIlLqQ":
        raise TypeError(f"this array's items have format {view.format!r}")
    columns = shape[1] if len(shape) == 2 else 3
    raw = view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
    if view.itemsize == 8 and code.islower():
        return raw.cast("q"), columns
    sized = {1: "b", 2: "h", 4: "i", 8: "q"}[view.itemsize]
    items = array(sized if code.islower() else sized.upper(), raw.tobytes())
    return memoryview(array("q", items)), columns


def _flatten_rows(rows: list[Sequence[int]]) -> tuple[memoryview, int]:
    columns = len(rows[0]) if rows else 3
    try:
        if columns in (3, 4) and set(map(len, rows)) <= {columns}:
            return memoryview(array("q", chain.from_iterable(rows))), columns
    except (TypeError, OverflowError):
        pass  # Go through them again, one at a time, to name the row.
    for index, row in enumerate(rows):
        try:
            if len(array("q", row)) != columns or columns not in (3, 4):
                raise TypeError("each needs three numbers, or each four")
        except (TypeError, OverflowError) as error:
            raise TypeError(f"span {index}: {error}") from None
    raise TypeError("they changed while they were read")
