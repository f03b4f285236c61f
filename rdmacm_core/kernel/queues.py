"""Queue pairs and shared receive queues of a kernel device. native/post.c does the posting."""

import errno
import functools
import mmap
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Unsupported
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.attributes import new_qp_attr
from rdmacm_core.kernel.completions import KernelCompletionQueue
from rdmacm_core.kernel.handles import Handle, Owner
from rdmacm_core.kernel.library import check_range, failure, pinning_failure
from rdmacm_core.verbs import (
    AhAttr,
    Capabilities,
    Destination,
    Opcode,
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
from rdmacm_core.verbs.buffers import address_of
from rdmacm_core.verbs.interfaces import ReceiveQueue

if TYPE_CHECKING:
    from rdmacm_core.kernel.device import KernelDevice
    from rdmacm_core.kernel.memory import KernelDomain

_LONGEST_INLINE = 64 * 1024
_INLINE_SIZES = (220, 96, 64, 32, 0)  # Beyond the first, wide queue entries cost more than a copy.
_SIGNALED, _FENCE = lib.IBV_SEND_SIGNALED, lib.IBV_SEND_FENCE
_STATE, _MAX_READS = int(QpAttrMask.STATE), int(QpAttrMask.MAX_QP_RD_ATOMIC)
_READ_LIKE = 1 << Opcode.READ | 1 << Opcode.COMPARE_AND_SWAP | 1 << Opcode.FETCH_AND_ADD
_OUT_OF_RANGE = "a work request holds a number that is out of range"


class _Receiver(Owner, ReceiveQueue):
    _native: Any

    def _attach(self, handle: Handle, native: Any) -> None:
        self._native = native
        lib.kernel_attach(ffi.addressof(native, "guard"))
        handle.on_close = functools.partial(lib.kernel_queue_detach, native)
        self.handle = handle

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
            self._not_plainly_posted(result, (request.wr_id for request in requests), False)

    def post_recv_slots(self, first: Sge, count: int, wr_id: int) -> None:
        try:
            result = lib.kernel_post_slots(self._native, *first, count, wr_id)
        except OverflowError:
            raise InvalidArgument(_OUT_OF_RANGE) from None
        if result:
            self._not_plainly_posted(result, range(wr_id, wr_id + count), False)

    def _not_plainly_posted(self, result: int, wr_ids: Iterable[int], sending: bool) -> None:
        name, queue = self.handle.device.name, "send" if sending else "receive"
        match -result:
            case errno.EBADF | errno.ECHILD:
                raise self.handle.unusable()
            case errno.ENOMEM:
                raise RdmaOSError(
                    f"the {queue} queue is full; poll completions first", errno.ENOMEM
                )
            case errno.ENOTCONN:
                raise InvalidState("cannot send before the queue pair is connected")
            case errno.EOPNOTSUPP:
                raise Unsupported(
                    f"this queue pair of {name} lacks the opcode: see the device's capabilities, "
                    "and READ and atomics need an initiator_depth above 0"
                )
            case errno.E2BIG:
                raise InvalidArgument(f"a scatter list is longer than the {queue} queue allows")
            case errno.ERANGE:
                raise InvalidArgument(_OUT_OF_RANGE)
            case errno.EMSGSIZE:
                raise InvalidArgument(f"send_inline takes at most {self._native.slot_size} bytes")
            case errno.EDESTADDRREQ:
                raise InvalidArgument("a datagram needs a destination, so use post_send")
        raise failure(f"post to a {queue} queue of {name}", result)


class KernelSharedQueue(_Receiver, SharedReceiveQueue):
    def __init__(self, pd: "KernelDomain", max_wr: int, max_sge: int) -> None:
        device = pd.device
        most_sges = min(device.attr.max_srq_sge, lib.KERNEL_MAX_SGE)
        check_range("max_wr", max_wr, 1, device.attr.max_srq_wr, device.name)
        check_range("max_sge", max_sge, 1, most_sges, device.name)
        attr = ffi.new("struct ibv_srq_init_attr *", {"attr": [max_wr, max_sge]})
        with pd.handle as domain:
            if not (srq := device.verbs.ibv_create_srq(domain, attr)):
                raise pinning_failure(f"create a shared receive queue on {device.name}")
            destroy = device.verbs.ibv_destroy_srq
            fields = {"context": device.context, "srq": srq, "max_recv_sge": max_sge}
            self._attach(
                Handle(device, "shared receive queue", srq, destroy, (pd.handle,)),
                ffi.new("struct kernel_queue *", fields),
            )


class KernelQueuePair(_Receiver, QueuePair):
    """librdmacm never sees it: the id takes it through its states, as it would a foreign QP."""

    def __init__(self, pd: "KernelDomain", init: QpInit) -> None:
        device = pd.device
        _check(device, init)
        self.pd, self.init = pd, init
        self.port_num = 1
        self._failure = ""
        self._groups: set[AhAttr] = set()
        self._datagrams = init.qp_type == QpType.UD
        queues = [_ours(device, queue) for queue in (init.send_cq, init.recv_cq, init.srq) if queue]
        native = ffi.new("struct kernel_queue *")
        with ExitStack() as stack:
            pointers = [stack.enter_context(handle) for handle in (pd.handle, *queues)]
            native.qp, capacity = _create_qp(device, init, *pointers)
            self.qp_num = native.qp.qp_num
            destroy = functools.partial(_destroy_qp, device.verbs, self._groups)
            parents = [pd.handle, *queues]
            self._attach(Handle(device, "queue pair", native.qp, destroy, parents), native)
        native.context = device.context
        native.datagrams = self._datagrams
        native.loses_late_posts = device.siw
        native.opcodes = self._opcodes = _opcodes(device.capabilities, self._datagrams)
        native.max_send_sge, native.max_recv_sge = init.max_send_sge, init.max_recv_sge
        native.max_read_sge = min(init.max_send_sge, device.capabilities.max_read_sge)
        native.device_inline = min(capacity.max_inline_data, device.inline_size or 0)
        native.slot_size = init.max_inline_data
        device.queue_pairs[self.qp_num] = self
        if init.max_inline_data > native.device_inline and not self._datagrams:
            try:
                self._add_ring(pd, capacity.max_send_wr)
            except BaseException:
                self.close()
                raise

    def _add_ring(self, pd: "KernelDomain", depth: int) -> None:
        # Providers round the depth up, not all say so, and siw frees an entry before it is sent.
        slots = max(depth, 1 << self.init.max_send_wr.bit_length()) + 2
        ring = memoryview(mmap.mmap(-1, slots * self.init.max_inline_data, mmap.MAP_PRIVATE))
        region, self._native.ring_lkey, _ = pd.pin(ring, 0)
        self._native.ring, self._native.slots = ffi.cast("char *", address_of(ring)), slots
        self.handle.adopt(region)

    @property
    def state(self) -> QpState:
        attr, init = ffi.new("struct ibv_qp_attr *"), ffi.new("struct ibv_qp_init_attr *")
        with self.handle as qp:
            if self._native.phase == lib.KERNEL_FAILED:
                return QpState.ERR
            if code := self.handle.device.verbs.ibv_query_qp(qp, attr, _STATE, init):
                raise failure("query the queue pair", code)
        return QpState(attr.qp_state)

    @property
    def failure(self) -> str:
        return self._failure

    def post_send(self, *requests: SendRequest) -> None:
        words: list[int] = []
        for opcode, sges, wr_id, signaled, target, key, imm, operand, swap, to, fence in requests:
            if self._datagrams:
                target, key, operand = self._destination(to)
            flags = (_SIGNALED if signaled else 0) | (_FENCE if fence else 0)
            words += opcode, flags, wr_id, imm, target, key, operand, swap, len(sges)
            for address, length, lkey in sges:
                words += address, length, lkey
        try:
            result = lib.kernel_post_send(self._native, words, len(requests))
        except OverflowError:
            raise InvalidArgument(_OUT_OF_RANGE) from None
        if result:
            self._not_plainly_posted(result, (request.wr_id for request in requests), True)

    def _destination(self, destination: Destination | None) -> tuple[int, int, int]:
        if destination is None:
            raise InvalidArgument("a datagram needs a destination")
        ah = _ours(self.handle.device, destination.ah)
        if ah.closed:
            raise ah.unusable()
        return int(ffi.cast("uintptr_t", ah.pointer)), destination.qp_num, destination.qkey

    def send_inline(self, data: bytes, wr_id: int = 0, signaled: bool = False) -> None:
        if type(data) is not bytes:
            data = bytes(memoryview(data))
        if result := lib.kernel_send_inline(self._native, data, len(data), wr_id, signaled):
            self._not_plainly_posted(result, (wr_id,), True)

    def post_spans(
        self, opcode: Opcode, local: Sge, address: int, rkey: int, spans: memoryview, wr_id: int
    ) -> None:
        count = len(spans) // 3
        with ffi.from_buffer("int64_t[]", spans) as numbers:
            result = lib.kernel_post_spans(
                self._native,
                opcode,
                local.address,
                local.lkey,
                address,
                rkey,
                numbers,
                count,
                wr_id,
            )
        if result:
            self._not_plainly_posted(result, [wr_id] * count, True)

    def _not_plainly_posted(self, result: int, wr_ids: Iterable[int], sending: bool) -> None:
        if result == lib.KERNEL_POSTED_LATE:
            self.set_error()  # rxe flushes receives only on this transition.
        elif result == -errno.ESHUTDOWN:
            cq = self.init.send_cq if sending else self.init.recv_cq
            assert isinstance(cq, KernelCompletionQueue)
            cq.flush(wr_ids, self.qp_num)
        else:
            super()._not_plainly_posted(result, wr_ids, sending)

    def post_recv(self, *requests: RecvRequest) -> None:
        if self.init.srq:
            raise InvalidArgument("this queue pair receives through its shared receive queue")
        super().post_recv(*requests)

    def modify(self, attr: QpAttr) -> None:
        self.apply(new_qp_attr(attr), int(attr.mask))

    def apply(self, attr: Any, mask: int) -> None:
        """Modify the QP with a `struct ibv_qp_attr`."""
        state, native = attr.qp_state, self._native
        with self.handle as qp:
            if code := self.handle.device.verbs.ibv_modify_qp(qp, attr, mask):
                raise failure(f"move the queue pair to {QpState(state).name}", code)
        if state == QpState.INIT and attr.port_num:
            self.port_num = attr.port_num
        elif state == QpState.RTS:
            self.start_sending(reads=not mask & _MAX_READS or attr.max_rd_atomic > 0)
        elif mask & _STATE and state in (QpState.RESET, QpState.ERR):
            native.phase = lib.KERNEL_FAILED if state else lib.KERNEL_UNCONNECTED

    def start_sending(self, reads: bool) -> None:
        if self._native.phase == lib.KERNEL_UNCONNECTED:
            # With no read depth, the device would take a READ and never complete it.
            self._native.opcodes = self._opcodes if reads else self._opcodes & ~_READ_LIKE
            self._native.phase = lib.KERNEL_READY

    def set_error(self) -> None:
        self.apply(ffi.new("struct ibv_qp_attr *", [QpState.ERR]), _STATE)

    def note_failure(self, status: WcStatus) -> None:
        if status is not WcStatus.WR_FLUSH_ERR and not self._failure:
            self._failure = f"a request completed with {status.name}"
        if not self._datagrams and self._native.phase != lib.KERNEL_FAILED:
            self._native.phase = lib.KERNEL_FAILED
            if self.handle.device.siw:  # It can fail a request and leave the other queue unflushed.
                self.set_error()

    def close(self) -> None:
        for cq in self.init.send_cq, self.init.recv_cq:
            assert isinstance(cq, KernelCompletionQueue)
            cq.outlived_a_qp = True
        super().close()

    def attach(self, group: AhAttr) -> None:
        with self.handle as qp:
            if code := self.handle.device.verbs.ibv_attach_mcast(qp, *_multicast(group)):
                raise failure("attach the queue pair to the group", code)
            self._groups.add(group)

    def detach(self, group: AhAttr) -> None:
        with self.handle as qp:
            if group in self._groups:
                self._groups.remove(group)
                self.handle.device.verbs.ibv_detach_mcast(qp, *_multicast(group))


def _multicast(group: AhAttr) -> tuple[Any, int]:
    return ffi.new("union ibv_gid *", [list(group.dgid)]), group.dlid


def _destroy_qp(verbs: Any, groups: Iterable[AhAttr], qp: Any) -> int:
    for group in groups:
        verbs.ibv_detach_mcast(qp, *_multicast(group))
    return int(verbs.ibv_destroy_qp(qp))


def _ours(device: "KernelDevice", thing: object) -> Handle:
    if not isinstance(thing, Owner) or thing.handle.device is not device:
        raise InvalidArgument(f"the {type(thing).__name__} does not belong to device {device.name}")
    return thing.handle


def _check(device: "KernelDevice", init: QpInit) -> None:
    limits, name = device.capabilities, device.name
    if init.qp_type == QpType.UD:
        limits.require("datagrams", name)
    elif init.qp_type != QpType.RC:
        raise Unsupported(f"the kernel backend has RC and UD queue pairs, not {init.qp_type!r}")
    check_range("max_send_wr", init.max_send_wr, 0, limits.max_queue_depth, name)
    check_range("max_recv_wr", init.max_recv_wr, 0, limits.max_queue_depth, name)
    check_range("max_send_sge", init.max_send_sge, 0, limits.max_sge, name)
    check_range("max_recv_sge", init.max_recv_sge, 0, limits.max_sge, name)
    check_range("max_inline_data", init.max_inline_data, 0, _LONGEST_INLINE, name)


def _create_qp(
    device: "KernelDevice", init: QpInit, pd: Any, send_cq: Any, recv_cq: Any, srq: Any = ffi.NULL
) -> tuple[Any, Any]:
    """The QP and its real capacities, with as much inline room as the device will give."""
    known = device.inline_size
    depths = [max(number, 1) for number in init[3:7]]
    for inline in _INLINE_SIZES if known is None else (known,):
        fields = [ffi.NULL, send_cq, recv_cq, srq, [*depths, inline], init.qp_type]
        attr = ffi.new("struct ibv_qp_init_attr *", fields)
        if qp := device.verbs.ibv_create_qp(pd, attr):
            device.inline_size = inline
            return qp, ffi.new("struct ibv_qp_cap *", attr.cap)
    raise pinning_failure(f"create a queue pair of depth {init.max_send_wr} on {device.name}")


def _opcodes(capabilities: Capabilities, datagrams: bool) -> int:
    immediate = capabilities.immediate_data
    allowed = {Opcode.SEND: True, Opcode.SEND_WITH_IMM: immediate}
    if not datagrams:
        allowed |= {
            Opcode.WRITE: capabilities.write,
            Opcode.WRITE_WITH_IMM: immediate,
            Opcode.READ: capabilities.read,
            Opcode.COMPARE_AND_SWAP: capabilities.atomics,
            Opcode.FETCH_AND_ADD: capabilities.atomics,
        }
    return sum(1 << opcode for opcode, present in allowed.items() if present)
