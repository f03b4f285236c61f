"""Queue pairs and shared receive queues of a kernel device. native/post.c does the posting."""

import errno
import functools
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Unsupported
from rdmacm_core.events import Ece
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.attributes import new_qp_attr
from rdmacm_core.kernel.completions import KernelCompletionQueue
from rdmacm_core.kernel.context import Context
from rdmacm_core.kernel.handles import Handle, Owner
from rdmacm_core.kernel.library import check_range, failure, pinning_failure
from rdmacm_core.kernel.pages import own_pages
from rdmacm_core.kernel.pinning import pin
from rdmacm_core.kernel.regions import KernelWindow
from rdmacm_core.verbs import (
    Access,
    AhAttr,
    Destination,
    MemoryRegion,
    MemoryWindow,
    Opcode,
    ProtectionDomain,
    QpAttr,
    QpAttrMask,
    QpInit,
    QpState,
    QpType,
    QueuePair,
    RecvRequest,
    SendRequest,
    Sge,
    SharedReceiveQueue,
    WcStatus,
)
from rdmacm_core.verbs.buffers import address_of, as_bytes
from rdmacm_core.verbs.opcodes import allowed_opcodes
from rdmacm_core.verbs.queues import ReceiveQueue

_LONGEST_INLINE = 64 * 1024
_SMALLER_INLINE_SIZES = (96, 48, 0)
_MODIFY_ATTEMPTS = 5
"""On RoCE the step to RTR looks the neighbour up again, and gives it only a second to answer."""
_SIGNALED, _FENCE, _SOLICITED = lib.IBV_SEND_SIGNALED, lib.IBV_SEND_FENCE, lib.IBV_SEND_SOLICITED
_STATE, _MAX_READS = int(QpAttrMask.STATE), int(QpAttrMask.MAX_QP_RD_ATOMIC)
_READ_LIKE = 1 << Opcode.READ | 1 << Opcode.COMPARE_AND_SWAP | 1 << Opcode.FETCH_AND_ADD
_ONLY_RELIABLE = int(
    QpAttrMask.MAX_QP_RD_ATOMIC | QpAttrMask.MAX_DEST_RD_ATOMIC | QpAttrMask.MIN_RNR_TIMER
    | QpAttrMask.TIMEOUT | QpAttrMask.RETRY_CNT | QpAttrMask.RNR_RETRY
)  # fmt: skip
_OUT_OF_RANGE = "a work request holds a number that is out of range"


class _Receiver(Owner, ReceiveQueue):
    _native: Any

    def _attach(self, handle: Handle, native: Any) -> None:
        self._native = native
        lib.kernel_attach(ffi.addressof(native, "guard"))
        handle.on_close = functools.partial(lib.kernel_queue_detach, native)
        self.handle = handle
        handle.context.name_queue(handle.pointer, self)

    def post_recv(self, *requests: RecvRequest) -> None:
        words: list[int] = []
        for sges, wr_id in requests:
            words += wr_id, len(sges)
            for address, length, lkey in sges:
                words += address, length, lkey
        try:
            result = lib.kernel_post_recv(self._native, words, len(requests))
        except OverflowError:
            raise InvalidArgument(_OUT_OF_RANGE) from None
        if result:
            raise self._refusal(result, "receive")

    def post_recv_slots(self, first: Sge, count: int, wr_id: int) -> None:
        try:
            result = lib.kernel_post_slots(self._native, *first, count, wr_id)
        except OverflowError:
            raise InvalidArgument(_OUT_OF_RANGE) from None
        if result:
            raise self._refusal(result, "receive")

    def _refusal(self, result: int, queue: str) -> RdmaOSError:
        name = self.handle.context.name
        match -result:
            case errno.EBADF | errno.ECHILD:
                return self.handle.unusable()
            case errno.ENOMEM:
                return RdmaOSError(
                    f"the {queue} queue is full; poll completions first", errno.ENOMEM
                )
            case errno.ENOTCONN:
                return InvalidState("cannot send before the queue pair is connected")
            case errno.EOPNOTSUPP:
                return Unsupported(
                    f"this queue pair of {name} lacks the opcode: see the device's capabilities, "
                    "and READ and atomics need an initiator_depth above 0"
                )
            case errno.E2BIG:
                return InvalidArgument(f"a scatter list is longer than the {queue} queue allows")
            case errno.ERANGE:
                return InvalidArgument(_OUT_OF_RANGE)
            case errno.EMSGSIZE:
                return InvalidArgument(f"send_inline takes at most {self._native.slot_size} bytes")
            case errno.EDESTADDRREQ:
                return InvalidArgument("a datagram needs a destination, so use post_send")
        return failure(f"post to a {queue} queue of {name}", result)


class KernelSharedQueue(_Receiver, SharedReceiveQueue):
    def __init__(self, domain: Handle, max_wr: int, max_sge: int) -> None:
        context = domain.context
        most_sges = min(context.attr.max_srq_sge, lib.KERNEL_MAX_SGE)
        check_range("max_wr", max_wr, 1, context.attr.max_srq_wr, context.name)
        check_range("max_sge", max_sge, 1, most_sges, context.name)
        self._size = max_wr
        attr = ffi.new("struct ibv_srq_init_attr *", {"attr": [max_wr, max_sge]})
        with domain as pd:
            if not (srq := context.verbs.ibv_create_srq(pd, attr)):
                raise pinning_failure(f"create a shared receive queue on {context.name}")
            destroy = context.verbs.ibv_destroy_srq
            fields = {"context": context.pointer, "srq": srq, "max_recv_sge": max_sge}
            self._attach(
                Handle(context, "shared receive queue", srq, destroy, (domain,)),
                ffi.new("struct kernel_queue *", fields),
            )

    def arm_limit(self, limit: int) -> None:
        context = self.handle.context
        check_range("the limit", limit, 0, self._size, context.name)
        attr = ffi.new("struct ibv_srq_attr *", {"srq_limit": limit})
        with self.handle as srq:
            if code := context.verbs.ibv_modify_srq(srq, attr, lib.IBV_SRQ_LIMIT):
                raise failure("set the limit of a shared receive queue", code)


class KernelQueuePair(_Receiver, QueuePair):
    """librdmacm never sees it: the id takes it through its states, as it would a foreign QP."""

    def __init__(self, pd: ProtectionDomain, domain: Handle, init: QpInit) -> None:
        context = domain.context
        _check(context, init)
        self.pd, self.init = pd, init
        self.port_num = 1
        self.connecting: threading.Event | None = None
        """While another thread is making the QP ready, the end of that. Senders wait for it."""
        self._failure = ""
        self._groups: set[AhAttr] = set()
        self._datagrams = init.qp_type == QpType.UD
        self._opcodes = sum(1 << it for it in allowed_opcodes(context.capabilities, init.qp_type))
        queues = [
            _ours(context, queue) for queue in (init.send_cq, init.recv_cq, init.srq) if queue
        ]
        native = ffi.new("struct kernel_queue *")
        with ExitStack() as stack:
            pointers = [stack.enter_context(handle) for handle in (domain, *queues)]
            native.qp, capacity = _create_qp(context, init, *pointers)
            self.qp_num = native.qp.qp_num
            destroy = functools.partial(_destroy_qp, context.verbs, self._groups)
            parents = [domain, *queues]
            self._attach(Handle(context, "queue pair", native.qp, destroy, parents), native)
        try:
            self._describe(capacity)
            self._open_ledgers(capacity)
            if init.max_inline_data > native.device_inline and not self._datagrams:
                self._add_ring(domain, self._most_held(init.max_send_wr, capacity.max_send_wr) + 1)
        except BaseException:
            self.close()
            raise
        context.queue_pairs[self.qp_num] = self

    def _describe(self, capacity: Any) -> None:
        context, native, init = self.handle.context, self._native, self.init
        native.verbs, native.context = context.verbs, context.pointer
        native.datagrams, native.iwarp = self._datagrams, context.iwarp
        native.flushes_itself = context.provider.flushes_itself
        native.frees_early = context.provider.emulated
        native.lends_unsignaled = context.provider.lends_unsignaled
        native.opcodes = self._opcodes
        native.max_send_sge, native.max_recv_sge = init.max_send_sge, init.max_recv_sge
        native.max_read_sge = min(init.max_send_sge, context.capabilities.max_read_sge)
        native.device_inline = min(capacity.max_inline_data, context.provider.max_inline)
        native.slot_size = init.max_inline_data

    def _most_held(self, asked: int, reported: int) -> int:
        """How many requests can be in a work queue. On an adapter the ledger sees to that."""
        if not self._native.frees_early:
            return max(asked, 1)
        # rxe and siw round the depth up, and siw frees an entry before it is sent.
        return max(reported, 1 << asked.bit_length()) + 1

    def _open_ledgers(self, capacity: Any) -> None:
        native, init = self._native, self.init
        for ledger, cq, held in (
            (native.sends, init.send_cq, self._most_held(init.max_send_wr, capacity.max_send_wr)),
            (
                native.receives,
                init.recv_cq,
                self._most_held(init.max_recv_wr, capacity.max_recv_wr),
            ),
        ):
            assert isinstance(cq, KernelCompletionQueue)
            ledger.cq = cq._native
            # Where the provider says when a queue is full, the ledger must not say so first.
            ledger.limit = 2 * (held + lib.KERNEL_BATCH) if native.frees_early else held
        if init.srq:
            native.receives.cq.serves_srq = True
            native.receives.cq = ffi.NULL
        if result := lib.kernel_queue_open_ledgers(native):
            raise failure("create a queue pair", result)

    def _add_ring(self, domain: Handle, slots: int) -> None:
        ring = own_pages(slots * self.init.max_inline_data)
        region, self._native.ring_lkey, _ = pin(domain, ring, 0)
        self._native.ring, self._native.slots = ffi.cast("char *", address_of(ring)), slots
        self.handle.adopt(region)

    @property
    def state(self) -> QpState:
        attr, init = ffi.new("struct ibv_qp_attr *"), ffi.new("struct ibv_qp_init_attr *")
        with self.handle as qp:
            if self.connecting:
                self.connecting.wait()
            if self._native.phase == lib.KERNEL_FAILED:
                return QpState.ERR
            if code := self.handle.context.verbs.ibv_query_qp(qp, attr, _STATE, init):
                raise failure("query the queue pair", code)
        return QpState(attr.qp_state)

    @property
    def failure(self) -> str:
        if not (code := self._native.first_status):
            return self._failure
        status = WcStatus(code) if code <= max(WcStatus) else WcStatus.GENERAL_ERR
        return f"a request completed with {status.name}"

    def post_send(self, *requests: SendRequest) -> None:
        words: list[int] = []
        for request in requests:
            opcode, sges, wr_id, signaled, target, key, imm, operand, swap, to, fence, wakes = (
                request
            )
            if self._datagrams:
                target, key, operand = self._destination(to)
            flags = (_SIGNALED if signaled else 0) | (_FENCE if fence else 0)
            if wakes:
                flags |= _SOLICITED
            words += opcode, flags, wr_id, imm, target, key, operand, swap, len(sges)
            for address, length, lkey in sges:
                words += address, length, lkey
        try:
            while result := lib.kernel_post_send(self._native, words, len(requests)):
                self._wait_or_raise(result)
        except OverflowError:
            raise InvalidArgument(_OUT_OF_RANGE) from None

    def _wait_or_raise(self, result: int) -> None:
        if result == -errno.ENOTCONN and self.connecting:
            self.connecting.wait()
            if self._native.phase != lib.KERNEL_UNCONNECTED:
                return
        raise self._refusal(result, "send")

    def _destination(self, destination: Destination | None) -> tuple[int, int, int]:
        if destination is None:
            raise InvalidArgument("a datagram needs a destination")
        ah = _ours(self.handle.context, destination.ah)
        if ah.closed:
            raise ah.unusable()
        return int(ffi.cast("uintptr_t", ah.pointer)), destination.qp_num, destination.qkey

    def send_inline(self, data: bytes, wr_id: int = 0, signaled: bool = False) -> None:
        if type(data) is not bytes:
            data = bytes(as_bytes(data))
        while result := lib.kernel_send_inline(self._native, data, len(data), wr_id, signaled):
            self._wait_or_raise(result)

    def post_spans(
        self, opcode: Opcode, local: Sge, address: int, rkey: int, spans: memoryview, wr_id: int
    ) -> None:
        ends = local.address, local.lkey, address, rkey
        with ffi.from_buffer("int64_t[]", spans) as numbers:
            while result := lib.kernel_post_spans(
                self._native, opcode, *ends, numbers, len(spans) // 3, wr_id
            ):
                self._wait_or_raise(result)

    def give_to_messenger(self) -> tuple[int, int, int, int, int]:
        self.init.send_cq.fileno()
        pointers = lib.kernel_verbs_table(), self._native, self._native.sends.cq
        table, qp, cq = (int(ffi.cast("uintptr_t", pointer)) for pointer in pointers)
        return table, qp, cq, 0, self.init.max_inline_data

    def _post_bind(
        self,
        window: MemoryWindow,
        region: MemoryRegion,
        address: int,
        length: int,
        access: Access,
        wr_id: int,
        signaled: bool,
    ) -> None:
        assert isinstance(window, KernelWindow)
        with window.binding(region) as (mw, rkey, mr):
            while result := lib.kernel_post_bind(
                self._native, mw, rkey, mr, address, length, access, wr_id, signaled
            ):
                self._wait_or_raise(result)

    def post_recv(self, *requests: RecvRequest) -> None:
        if self.init.srq:
            raise InvalidArgument("this queue pair receives through its shared receive queue")
        super().post_recv(*requests)

    def modify(self, attr: QpAttr) -> None:
        self.apply(new_qp_attr(attr), int(attr.mask))

    def apply(self, attr: Any, mask: int) -> None:
        """Modify the QP with a `struct ibv_qp_attr`."""
        state = attr.qp_state
        if mask & _STATE and state == QpState.ERR:
            self.set_error()
            return
        if self.init.qp_type == QpType.UC:
            mask &= ~_ONLY_RELIABLE
        with self.handle as qp:
            for _ in range(_MODIFY_ATTEMPTS):
                code = self.handle.context.verbs.ibv_modify_qp(qp, attr, mask)
                if code != errno.ETIMEDOUT:
                    break
        if code:
            raise failure(f"move the queue pair to {QpState(state).name}", code)
        if state == QpState.INIT and attr.port_num:
            self.port_num = attr.port_num
        elif state == QpState.RTS:
            if self._native.phase == lib.KERNEL_UNCONNECTED:
                self.allow_reads(not mask & _MAX_READS or attr.max_rd_atomic > 0)
            self.start_sending()
        elif mask & _STATE and state == QpState.RESET:
            lib.kernel_queue_reset(self._native)
            self._failure = ""

    def allow_reads(self, reads: bool) -> None:
        """With no read depth, the device would take a READ and never complete it."""
        self._native.opcodes = self._opcodes if reads else self._opcodes & ~_READ_LIKE

    def start_sending(self) -> None:
        lib.kernel_queue_start(self._native)

    def set_error(self) -> None:
        if (result := lib.kernel_queue_fail(self._native)) in (-errno.EBADF, -errno.ECHILD):
            raise self.handle.unusable()
        if result:
            raise failure("move the queue pair to ERR", result)

    def fail(self, why: str, *, completions_lost: bool = False) -> None:
        """The device has failed the QP. Flush it, whether the provider would or not."""
        self._failure = self._failure or why
        if completions_lost:
            self._native.flushes_itself = False
        lib.kernel_queue_fail(self._native)

    def query_ece(self) -> Ece | None:
        """The options that the QP offers, or has agreed to. Most devices have none."""
        verbs, native = self.handle.context.verbs, ffi.new("struct ibv_ece *")
        with self.handle as qp:
            if not verbs.ibv_query_ece or verbs.ibv_query_ece(qp, native) or not native.vendor_id:
                return None
        return Ece(native.vendor_id, native.options)

    def agree_to_ece(self, theirs: Ece | None) -> None:
        """Keep the options that the peer has too. One of another make, or with no ECE, has none."""
        if ours := self.query_ece():
            options = theirs.options if theirs and theirs.vendor_id == ours.vendor_id else 0
            native = ffi.new("struct ibv_ece *", [ours.vendor_id, options])
            with self.handle as qp:
                code = self.handle.context.verbs.ibv_set_ece(qp, native)
            # mlx5 answers the query even if its firmware lacks ECE.
            if code and code != errno.EOPNOTSUPP:
                raise failure("set the queue pair's ECE options", code)

    def attach(self, group: AhAttr) -> None:
        with self.handle as qp:
            if code := self.handle.context.verbs.ibv_attach_mcast(qp, *_multicast(group)):
                raise failure("attach the queue pair to the group", code)
            self._groups.add(group)

    def detach(self, group: AhAttr) -> None:
        with self.handle as qp:
            if group in self._groups:
                self._groups.remove(group)
                self.handle.context.verbs.ibv_detach_mcast(qp, *_multicast(group))


def _multicast(group: AhAttr) -> tuple[Any, int]:
    return ffi.new("union ibv_gid *", [list(group.dgid)]), group.dlid


def _destroy_qp(verbs: Any, groups: Iterable[AhAttr], qp: Any) -> int:
    for group in groups:
        verbs.ibv_detach_mcast(qp, *_multicast(group))
    return int(verbs.ibv_destroy_qp(qp))


def _ours(context: Context, thing: object) -> Handle:
    if not isinstance(thing, Owner) or thing.handle.context is not context:
        raise InvalidArgument(
            f"the {type(thing).__name__} does not belong to device {context.name}"
        )
    return thing.handle


def _check(context: Context, init: QpInit) -> None:
    limits, name = context.capabilities, context.name
    if init.qp_type == QpType.UD:
        limits.require("datagrams", name)
    elif init.qp_type == QpType.UC:
        limits.require("unreliable_connections", name)
    elif init.qp_type != QpType.RC:
        raise Unsupported(f"the kernel backend has RC, UC and UD queue pairs, not {init.qp_type!r}")
    check_range("max_send_wr", init.max_send_wr, 0, limits.max_queue_depth, name)
    check_range("max_recv_wr", init.max_recv_wr, 0, limits.max_queue_depth, name)
    check_range("max_send_sge", init.max_send_sge, 0, limits.max_sge, name)
    check_range("max_recv_sge", init.max_recv_sge, 0, limits.max_sge, name)
    check_range("max_inline_data", init.max_inline_data, 0, _LONGEST_INLINE, name)


def _create_qp(
    context: Context, init: QpInit, pd: Any, send_cq: Any, recv_cq: Any, srq: Any = ffi.NULL
) -> tuple[Any, Any]:
    """The QP and its real capacities. Inline room widens each entry, so a deep queue gets less."""
    wanted = min(init.max_inline_data, context.provider.max_inline)
    depths = [max(number, 1) for number in init[3:7]]
    for inline in wanted, *(size for size in _SMALLER_INLINE_SIZES if size < wanted):
        fields = [ffi.NULL, send_cq, recv_cq, srq, [*depths, inline], init.qp_type]
        attr = ffi.new("struct ibv_qp_init_attr *", fields)
        if qp := context.verbs.ibv_create_qp(pd, attr):
            return qp, ffi.new("struct ibv_qp_cap *", attr.cap)
    raise pinning_failure(f"create a queue pair of depth {init.max_send_wr} on {context.name}")
