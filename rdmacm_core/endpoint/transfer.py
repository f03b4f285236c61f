"""Transfers: READs and WRITEs of many spans, which go on while their caller does something else."""

import errno

from rdmacm_core.endpoint.association import Association
from rdmacm_core.endpoint.greeting import SERVES_READS
from rdmacm_core.endpoint.memory import Region, RemoteRegion, locate
from rdmacm_core.endpoint.pins import Pins
from rdmacm_core.endpoint.registrations import Claim, Registration
from rdmacm_core.endpoint.spans import (
    Regions,
    RemoteRegions,
    Spans,
    as_table,
    cut_pairs,
    fault_of,
    pair_up,
)
from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Timeout, Unsupported
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import OUTCOME_PENDING, Failure, Keys
from rdmacm_core.runtime.service import service
from rdmacm_core.runtime.waiting import deadline_after
from rdmacm_core.verbs import BufferLike, as_bytes

_NO_SPANS = memoryview(b""), 0
_LOAN_LOOK = 0.005
"""Seconds between looks at a transfer that has keys of its own, in case nobody waits for it."""

_Pair = tuple[Keys, int, int, int, int, int]


class BaseTransfer:
    """All of a transfer that never waits."""

    def __init__(self, association: Association, claim: Claim, call: str) -> None:
        self._association = association
        self._claim = claim
        self._operation = claim.operation
        self._call = call
        self._owes_outcome = True

    def done(self) -> bool:
        """Return whether the transfer has ended: finished, failed or been cancelled.

        From then on it touches no memory at either end. `wait` tells how it ended.
        """
        try:
            outcome = self._operation.outcome
        except Failure as failure:
            raise self._association.error(failure, self._call, None) from None
        if outcome == OUTCOME_PENDING:
            return False
        if outcome == _native.OUTCOME_ENDED:
            self._association.refresh()
        self._claim.end_loans()
        self._operation.unlist()
        return True

    def stop(self) -> None:
        """Post no more of the transfer, and return at once. The connection lives.

        `done` then tells when its memory is safe, and `cancelled` whether it was cut short.
        """
        self._owes_outcome = False
        try:
            self._operation.cancel()
        except Failure as failure:
            raise self._association.error(failure, self._call, None) from None

    @property
    def cancelled(self) -> bool:
        """Whether `stop` or `cancel` has ended the transfer before it had finished."""
        outcome = OUTCOME_PENDING if self._association.inherited else self._operation.outcome
        return outcome == _native.OUTCOME_CANCELLED and not self._claim.lost_region

    def __repr__(self) -> str:
        return f"<Transfer: a {self._call} on {self._association}>"

    def __del__(self) -> None:
        if not self._association.inherited:
            self._operation.unlist()
            if self._owes_outcome:
                self._association.orphans.adopt(self._operation, self._call, self._association)

    def _conclude(self, timeout: float | None) -> None:
        """After a wait: raise unless the transfer has finished."""
        if not self.done():
            raise Timeout(
                f"{self._call} on {self._association} is still under way after {timeout:g} s"
            )
        self._owes_outcome = False
        if self.cancelled:
            raise RdmaOSError(f"the {self._call} was cancelled", errno.ECANCELED)
        conclude(self._association, self._claim, self._call, timeout)

    def _conclude_cancel(self, drained: bool, timeout: float | None) -> None:
        self._owes_outcome = False
        self.done()
        if not drained:
            raise Timeout(
                f"the peer did not confirm within {timeout:g} s that the {self._call} had stopped, "
                f"so {self._association} was ended"
            )


class Transfer(BaseTransfer):
    """A READ or WRITE that `Connection.start_read` or `start_write` has started.

    It goes on whether or not anyone waits for it, holds it or has the GIL.
    """

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the bytes are in place.

        Raises `Timeout`, which leaves the transfer running; `ConnectionClosed`; `InvalidState` if
        one of its regions was closed; `InvalidArgument` for a token that is stale or lacks the
        access; or `RdmaOSError` with ECANCELED if it was cancelled.
        """
        try:
            self._operation.wait(timeout)
        except Failure as failure:
            raise self._association.error(failure, self._call, timeout) from None
        self._conclude(timeout)

    def cancel(self, timeout: float | None = None) -> None:
        """Stop the transfer. On return it touches no more memory at either end.

        The connection lives, and a transfer that had finished stays finished: see `cancelled`.
        If the peer does not answer within `timeout`, the connection ends and this raises `Timeout`.
        """
        deadline_after(timeout)
        drained = self.done() or self._association.recall(self._operation, timeout)
        self._conclude_cancel(drained, timeout)


def conclude(association: Association, claim: Claim, call: str, timeout: float | None) -> None:
    """Raise the error of a transfer that has ended, if it has one."""
    try:
        claim.operation.result()
    except Failure as failure:
        if claim.lost_region:
            raise InvalidState(f"a region was closed while the {call} was using it") from None
        raise association.error(failure, call, timeout) from None


def start_transfer(
    association: Association,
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
    association.check_open()
    _check_able(association, call)
    pairs = pair_up(call, local, remote, whole=spans is None)
    located, registrations = _locate_pairs(association, pairs, reads)
    table, columns = _NO_SPANS if spans is None else as_table(spans)
    if timeout == 0 and (len(table) if columns else any(len(region) for region, _ in pairs)):
        raise Timeout(f"{call} always has to wait, so nothing was posted for timeout=0")
    notice = None if notify is None else bytes(as_bytes(notify))
    loans: list[Pins] = []
    try:
        if reads and association.lends and _guard_sinks(association, registrations):
            pairs = list(cut_pairs(pairs, table, columns)) if columns else pairs
            located, (table, columns) = _lend_pairs(association, pairs, loans), _NO_SPANS
        operation = association.native.start_transfer(reads, located, table, columns, notice, held)
        if operation.outcome in (_native.OUTCOME_TOO_LARGE, _native.OUTCOME_TOO_MANY):
            operation.result()
    except BaseException as error:
        for pins in loans:
            pins.close()
        if not isinstance(error, Failure):
            raise
        if error.args[0] != _native.FAILURE_BAD_SPAN:
            raise association.error(error, call, timeout) from None
        row = error.args[1]
        numbers = table[row * columns : (row + 1) * columns].tolist()
        raise InvalidArgument(f"span {row} {fault_of(numbers, pairs)}") from None
    claim = Claim(operation, association, loans=loans)
    for registration in registrations:
        registration.note(claim)
    if loans:
        service.call_soon(lambda: _end_loans_when_done(claim))
    return claim


def _check_able(association: Association, call: str) -> None:
    first = association.first
    first.device.capabilities.require(call, first.device.name)
    allowed = first.peer.features & SERVES_READS and association.config.initiator_depth != 0
    if call == "read" and not allowed:
        raise Unsupported(
            f"{association} allows no READ: our initiator_depth or the peer's responder_resources "
            "is 0"
        )


def _locate_pairs(
    association: Association, pairs: list[tuple[Region, RemoteRegion]], reads: bool
) -> tuple[list[_Pair], set[Registration]]:
    reach, located, registrations = association.reach, list[_Pair](), set[Registration]()
    for local, remote in pairs:
        try:
            registration, part = locate(local, reach.owners, sink=reads)
            reach.pin(registration, sink=reads)
        except (InvalidArgument, InvalidState) as error:
            where = f"pair {len(located)}: " * (len(pairs) > 1)
            raise type(error)(f"{where}{error}", error.errno) from None
        registrations.add(registration)
        ours = registration.pins.keys, part.start, part.stop - part.start
        located.append((*ours, remote.address, remote.rkey, remote.length))
    return located, registrations


def _guard_sinks(association: Association, registrations: set[Registration]) -> bool:
    """Prepare for a READ on an iWARP adapter, whose peer can write wherever it may land.

    Unless the peer may write there anyway, it lands in a pool and is copied. Returns whether some
    of it is device memory, which we cannot copy.
    """
    guarded = [it for it in registrations if "w" not in it.access]
    if not guarded or not any(pd.exposes_sinks for pd in association.reach.pds):
        return False
    with service.lock:  # Now, or the transfer would need the GIL later.
        for rail in association.rails:
            if rail.pd.exposes_sinks:
                rail.queues.pools.prepare_staging()
    return not all(isinstance(it.memory, memoryview) for it in guarded)


def _lend_pairs(
    association: Association, pairs: list[tuple[Region, RemoteRegion]], loans: list[Pins]
) -> list[_Pair]:
    """Give each pair keys that cover its bytes alone, and add them to `loans`."""
    located = []
    for local, remote in pairs:
        registration, part = locate(local, association.reach.owners)
        if len(local):
            loans.append(pins := registration.lend(part, association.reach.pds))
            located.append((pins.keys, 0, len(local), remote.address, remote.rkey, remote.length))
    return located


def _end_loans_when_done(claim: Claim) -> None:
    if claim.operation.outcome == OUTCOME_PENDING:
        service.call_later(_LOAN_LOOK, lambda: _end_loans_when_done(claim))
    else:
        claim.end_loans()
