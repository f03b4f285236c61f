"""The completion queue of the soft backends."""

import errno
import struct
import time
from typing import Any

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.soft._native import ffi, lib
from rdmacm_core.soft.handles import created, failure
from rdmacm_core.verbs import Completion, CompletionQueue, WcOpcode, WcStatus

_WC = struct.Struct("=Q7IHBB")  # struct soft_wc
_BATCH = 64
_WITH_INV = 8
_STATUSES = list(WcStatus)
_OPCODES = {opcode.value: opcode for opcode in WcOpcode}
# A signal that lands on another thread does not end our sleep, so look up now and then.
_LONGEST_SLEEP = 0.5

_OFFSETS = [tuple(range(0, count * _WC.size, _WC.size)) for count in range(_BATCH + 1)]

_new = tuple.__new__
_unpack = _WC.unpack_from
_poll = lib.soft_cq_poll
_spare_batches: list[tuple[Any, bytearray]] = []


def _new_batch() -> tuple[Any, bytearray]:
    view = bytearray(_BATCH * _WC.size + 8)  # struct soft_batch
    return ffi.from_buffer(view), view


class SoftCompletionQueue(CompletionQueue):
    """It grows as needed, so it cannot overflow. One `poll` returns at most 64 completions."""

    native: Any = ffi.NULL
    """The queue's handle in C, for an engine."""

    def __init__(self, solicited_events: bool = False) -> None:
        self._solicited_events = solicited_events
        self.native = created(lib.soft_cq_create(), "completion queue")

    def poll(self, max_entries: int = 64, timeout: float | None = 0) -> list[Completion]:
        if max_entries <= 0:
            raise InvalidArgument(f"max_entries must be at least 1, not {max_entries}")
        most = max_entries if max_entries < _BATCH else _BATCH
        try:
            out, view = batch = _spare_batches.pop()
        except IndexError:
            out, view = batch = _new_batch()
        found = []
        try:
            count = _poll(self.native, out, most, timeout != 0)
            if count <= 0:
                count = self._after_nothing(count, out, most, timeout)
            for offset in _OFFSETS[count]:
                wr_id, status, opcode, size, qp_num, flags, imm, src, slid, sl, pkey = _unpack(
                    view, offset
                )
                # fmt: off
                found.append(_new(Completion, (
                    wr_id, _STATUSES[status], _OPCODES[opcode], size, qp_num,
                    imm if flags & 2 else None, src, slid, sl, pkey, flags & 1 == 1,
                    imm if flags & _WITH_INV else None,
                )))
                # fmt: on
        except BaseException:
            lib.soft_cq_give_back(self.native, out)  # Ctrl-C must lose no completion.
            raise
        view[-8] = 0
        # Not append: Python runs signal handlers after a call, and none may run from here on.
        _spare_batches[:0] = (batch,)
        return found

    def _after_nothing(self, result: int, out: Any, most: int, timeout: float | None) -> int:
        """A poll has found nothing: raise its error, or sleep for as long as `timeout` allows."""
        if result:
            raise failure(result, "completion queue")
        if timeout is not None and timeout <= 0:
            return 0
        remaining = _LONGEST_SLEEP if timeout is None else timeout
        deadline = time.monotonic() + remaining
        while remaining > 0:
            count = lib.soft_cq_sleep(self.native, out, most, min(remaining, _LONGEST_SLEEP))
            if count > 0:
                return count
            if -count in (errno.EINTR, errno.EBADF):
                break
            if count:
                raise failure(count, "completion queue")
            if timeout is not None:
                remaining = deadline - time.monotonic()
        return 0

    def wake(self) -> None:
        lib.soft_cq_wake(self.native)

    def fileno(self) -> int:
        if (result := lib.soft_cq_descriptor(self.native)) < 0:
            raise failure(result, "completion queue")
        return result

    def arm(self) -> None:
        if result := lib.soft_cq_arm(self.native):
            raise failure(result, "completion queue")

    def arm_solicited(self) -> None:
        if not self._solicited_events:
            super().arm_solicited()
        elif result := lib.soft_cq_arm_solicited(self.native):
            raise failure(result, "completion queue")

    def close(self) -> None:
        lib.soft_cq_close(self.native)

    def __del__(self, put: Any = lib.soft_cq_put, null: Any = ffi.NULL) -> None:
        native, self.native = self.native, null
        put(native)
