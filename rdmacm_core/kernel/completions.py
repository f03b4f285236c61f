"""The completion queue of a kernel device. native/poll.c does the polling and the waiting."""

import errno
import functools
import os
import select
import struct
import time
from socket import ntohl
from typing import Any

from rdmacm_core.errors import InvalidArgument, RdmaOSError
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.context import Context
from rdmacm_core.kernel.handles import Handle, Owner
from rdmacm_core.kernel.library import check_range, failure, pinning_failure
from rdmacm_core.verbs import Completion, CompletionQueue, WcOpcode, WcStatus

WC = struct.Struct("=QII4x5IHHB3x")  # struct ibv_wc
_BATCH = lib.KERNEL_BATCH
_STATUSES = {status.value: status for status in WcStatus}
_OPCODES = {opcode.value: opcode for opcode in WcOpcode}
_GRH, _WITH_IMM = lib.IBV_WC_GRH, lib.IBV_WC_WITH_IMM
# A signal that lands on another thread does not end our sleep, so look up now and then.
_LONGEST_SLEEP = 0.5

_new = tuple.__new__
_poll = lib.kernel_cq_poll
_spare_batches: list[tuple[Any, Any]] = []


class KernelCompletionQueue(Owner, CompletionQueue):
    """One `poll` returns at most 64 completions."""

    _bell = -1

    def __init__(self, context: Context, depth: int) -> None:
        check_range("a completion queue's depth", depth, 1, context.attr.max_cqe, context.name)
        verbs = context.verbs
        self._invalidated = lib.IBV_WC_WITH_INV | context.provider.invalidated_flag
        self._epoll: select.epoll | None = None
        self._native = native = ffi.new(
            "struct kernel_cq *", {"verbs": verbs, "gpus": context.gpus}
        )
        if not (channel := verbs.ibv_create_comp_channel(context.pointer)):
            raise failure(f"create a completion channel on {context.name}")
        native.channel = channel
        events = Handle(context, "completion channel", channel, verbs.ibv_destroy_comp_channel, ())
        try:
            os.set_blocking(channel.fd, False)
            # A device may count interrupts that it cannot get when they are first used.
            for vector in dict.fromkeys((context.next_vector(), 0)):
                native.cq = verbs.ibv_create_cq(context.pointer, depth, ffi.NULL, channel, vector)
                if native.cq:
                    break
            else:
                raise pinning_failure(f"create a completion queue of {depth} on {context.name}")
            self.handle = Handle(
                context, "completion queue", native.cq, verbs.ibv_destroy_cq, (events,)
            )
        finally:
            events.close()
        # The bell outlives a removed device, so that `fileno` stays valid until `close`.
        self._bell = native.bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        lib.kernel_attach(ffi.addressof(native, "guard"))
        self.handle.on_close = functools.partial(lib.kernel_cq_detach, native)
        context.name_queue(native.cq, self)

    def poll(self, max_entries: int = 64, timeout: float | None = 0) -> list[Completion]:
        most, spin = max_entries, timeout is None or timeout > 0
        if not 0 < most <= _BATCH:
            if most <= 0:
                raise InvalidArgument(f"max_entries must be at least 1, not {most}")
            most = _BATCH
        try:
            out, view = batch = _spare_batches.pop()
        except IndexError:
            out = ffi.new("struct ibv_wc[]", _BATCH)
            out, view = batch = out, memoryview(ffi.buffer(out))
        count = _poll(self._native, out, most, spin)
        if count < 0:
            raise self._failure(count)
        if not count and spin:
            count = self._sleep(out, most, timeout)
        found = []
        for wr_id, status, opcode, size, imm, qp_num, src, flags, pkey, slid, sl in WC.iter_unpack(
            view[: count * 48]
        ):
            if status:
                known = _STATUSES.get(status, WcStatus.GENERAL_ERR)
                found.append(Completion(wr_id, known, WcOpcode.SEND, 0, qp_num))
                continue
            # fmt: off
            found.append(_new(Completion, (
                wr_id, _STATUSES[0], _OPCODES[opcode], size, qp_num,
                ntohl(imm) if flags & _WITH_IMM else None, src, slid, sl, pkey, flags & _GRH != 0,
                imm if flags & self._invalidated else None,
            )))
            # fmt: on
        _spare_batches.append(batch)
        return found

    def _sleep(self, out: Any, most: int, timeout: float | None) -> int:
        remaining = _LONGEST_SLEEP if timeout is None else timeout
        deadline = time.monotonic() + remaining
        while remaining > 0:
            count = lib.kernel_cq_sleep(self._native, out, most, min(remaining, _LONGEST_SLEEP))
            if count > 0:
                return count
            if count == -errno.EINTR or (count and self._closed):
                break
            if count:
                raise self._failure(count)
            if timeout is not None:
                remaining = deadline - time.monotonic()
        return 0

    def wake(self) -> None:
        lib.kernel_cq_wake(self._native)

    def fileno(self) -> int:
        context = self.handle.context
        if self._closed or context.inherited:
            raise self.handle.unusable()
        with context.lock:
            if self._epoll is None:
                self._epoll = select.epoll()
                self._epoll.register(self._bell, select.EPOLLIN)
                if not self.handle.closed:
                    self._epoll.register(self._native.channel.fd, select.EPOLLIN)
                self._native.doorbell = self._epoll.fileno()
            return self._epoll.fileno()

    def arm(self) -> None:
        if result := lib.kernel_cq_arm(self._native):
            raise self._failure(result)

    def arm_solicited(self) -> None:
        context = self.handle.context
        context.capabilities.require("solicited_events", context.name)
        if result := lib.kernel_cq_arm_solicited(self._native):
            raise self._failure(result)

    def _failure(self, result: int) -> RdmaOSError:
        if -result in (errno.EBADF, errno.ECHILD):
            return self.handle.unusable()
        return failure(f"poll a completion queue of {self.handle.context.name}", result)

    def close(self) -> None:
        super().close()
        if (bell := self.__dict__.pop("_bell", None)) is not None:  # Atomic, so it closes once.
            os.close(bell)
        if self._epoll:
            self._epoll.close()
