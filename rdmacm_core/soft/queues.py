"""Queue pairs of the soft backends: checks, then packing for C."""

import functools
import struct
from typing import Any

from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Unsupported
from rdmacm_core.runtime.service import service
from rdmacm_core.soft._native import ffi, lib
from rdmacm_core.soft.completion import SoftCompletionQueue
from rdmacm_core.soft.device import SoftDomain
from rdmacm_core.soft.event_relay import events
from rdmacm_core.soft.handles import failure
from rdmacm_core.soft.receive_queue import SoftSharedReceiveQueue
from rdmacm_core.soft.requests import REQUEST, check_range, pack_receives, pack_scatter
from rdmacm_core.soft.trace import tracing
from rdmacm_core.verbs import (
    Access,
    AddressHandle,
    AhAttr,
    AsyncEvent,
    AsyncEventType,
    MemoryRegion,
    MemoryWindow,
    Opcode,
    QpInit,
    QpState,
    QpType,
    QueuePair,
    RecvRequest,
    SendRequest,
    Sge,
)
from rdmacm_core.verbs.opcodes import allowed_opcodes, refusal

MAX_SGE = 16
"""The most pieces in the scatter list of one request."""
MAX_INLINE = 1 << 16

_FENCE, _SIGNALED, _SOLICITED = 1, 2, 4
_BIND_MW = 8
_ATOMICS = Opcode.COMPARE_AND_SWAP, Opcode.FETCH_AND_ADD
_send_inline = lib.soft_qp_send_inline


class SoftAddressHandle(AddressHandle):
    """`packed` reaches the engine as `soft_wr.destination`: up to 32 bytes of its own layout."""

    def __init__(self, attr: AhAttr, packed: bytes) -> None:
        self.attr = attr
        self.packed = packed
        self.closed = False
        """Whether `close` has been called."""

    def close(self) -> None:
        self.closed = True


class SoftQueuePair(QueuePair):
    """A QP on an engine. It starts in RESET; the plugin attaches `native` to its engine."""

    pd: SoftDomain
    native: Any = ffi.NULL

    def __init__(self, pd: SoftDomain, init: QpInit, engine: Any, qp_num: int) -> None:
        send_cq, recv_cq, srq = init.send_cq, init.recv_cq, init.srq
        if not (
            isinstance(send_cq, SoftCompletionQueue) and isinstance(recv_cq, SoftCompletionQueue)
        ):
            raise InvalidArgument(f"the completion queues are not from device {pd.device.name}")
        if srq is not None and not (isinstance(srq, SoftSharedReceiveQueue) and srq.pd is pd):
            raise InvalidArgument("the shared receive queue is from another protection domain")
        self._capabilities = capabilities = pd.device.capabilities
        sizes = [init.max_send_wr, init.max_recv_wr, init.max_send_sge, init.max_recv_sge]
        limits = [capabilities.max_queue_depth] * 2 + [min(capabilities.max_sge, MAX_SGE)] * 2
        for name, size, limit in zip(QpInit._fields[3:7], sizes, limits, strict=True):
            check_range(name, size, 0, limit)
        check_range("max_inline_data", init.max_inline_data, 0, MAX_INLINE)
        tracing()
        self.pd, self.init, self.qp_num = pd, init, qp_num
        self._max_inline = init.max_inline_data if init.qp_type is not QpType.UD else -1
        self._generation = service.generation
        shared = srq.native if srq else ffi.NULL
        with service.lock:
            self._serial = events.subscribe(self)
            self.native = lib.soft_qp_create(
                engine,
                pd.native,
                send_cq.native,
                recv_cq.native,
                shared,
                sizes,
                qp_num,
                self._serial,
            )
            if not self.native:
                events.unsubscribe(self._serial)
                raise InvalidState(
                    "cannot make a queue pair: out of memory, or its domain or queues were "
                    "inherited through fork"
                )

    @functools.cached_property
    def _opcodes(self) -> frozenset[Opcode]:
        return allowed_opcodes(self._capabilities, self.init.qp_type)

    def on_event(self, code: int, detail: int) -> None:
        """Receive what the engine raised with `qp_event`, as a service callback."""

    def _on_async_event(self, kind: AsyncEventType) -> None:
        """For a subclass: report an event about this QP to the device's listeners."""
        self.pd.device.report_event(AsyncEvent(kind, self))

    @property
    def state(self) -> QpState:
        return QpState(self._checked(lib.soft_qp_state(self.native)))

    def set_state(self, state: QpState) -> None:
        """For plugins whose engine does not set the state itself. ERR is final."""
        self._checked(lib.soft_qp_set_state(self.native, state))

    def set_error(self) -> None:
        self.set_state(QpState.ERR)

    def give_to_messenger(self) -> tuple[int, int, int, int, int]:
        handles = ffi.new("uintptr_t[4]")
        self._checked(lib.soft_qp_give_to_messenger(self.native, handles))
        table, qp, cq, pd = handles
        return table, qp, cq, pd, self._max_inline

    def post_send(self, *requests: SendRequest) -> None:
        try:
            packed = b"".join([self._pack(request) for request in requests])
        except struct.error as error:
            raise InvalidArgument(f"a field of a send request is out of range: {error}") from None
        if result := lib.soft_qp_post_send(self.native, packed, len(requests)):
            raise failure(result, "send queue")

    def _pack(self, request: SendRequest) -> bytes:
        (
            opcode,
            sges,
            wr_id,
            signaled,
            address,
            rkey,
            imm,
            compare_add,
            swap,
            to,
            fence,
            solicited,
        ) = request
        if opcode not in self._opcodes:
            raise self._refusal(opcode)
        length, scatter = pack_scatter(sges)
        if length > self._capabilities.max_transfer_size:
            raise InvalidArgument(
                f"a request of {length} bytes is above this device's limit of "
                f"{self._capabilities.max_transfer_size}"
            )
        if opcode in _ATOMICS and length != 8:
            raise InvalidArgument(f"an atomic request takes 8 local bytes, not {length}")
        qp_num, qkey, way = 0, 0, b""
        if self._max_inline < 0:
            if to is None or not isinstance(to.ah, SoftAddressHandle) or to.ah.closed:
                raise InvalidArgument("a datagram needs a destination with an open address handle")
            qp_num, qkey, way = to.qp_num, to.qkey, to.ah.packed
        flags = (_SIGNALED if signaled else 0) | (_FENCE if fence else 0)
        if solicited:
            self._capabilities.require("solicited_events", self.pd.device.name)
            flags |= _SOLICITED
        fields = opcode, flags, rkey, imm, qp_num, qkey, length, len(sges), way
        return REQUEST.pack(wr_id, address, compare_add, swap, *fields) + scatter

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
        if Opcode.LOCAL_INV not in self._opcodes:
            raise Unsupported("a datagram queue pair cannot bind a window")
        if not self.pd.holds(region):
            raise InvalidArgument("the region is closed, or from another protection domain")
        rkey = window.next_rkey()
        fields = _BIND_MW, _SIGNALED if signaled else 0, rkey, region.lkey, 0, 0, 0, 0, b""
        try:
            packed = REQUEST.pack(wr_id, address, length, access, *fields)
        except struct.error as error:
            raise InvalidArgument(f"wr_id is out of range: {error}") from None
        self._checked(lib.soft_qp_post_send(self.native, packed, 1), "send queue")
        window.rkey = rkey

    def _refusal(self, opcode: Opcode) -> RdmaOSError:
        return refusal(opcode, self._capabilities, self.init.qp_type, self.pd.device.name)

    def send_inline(self, data: bytes, wr_id: int = 0, signaled: bool = False) -> None:
        size = len(data)
        if size > self._max_inline:
            raise InvalidArgument(
                f"{size} bytes are above this QP's max_inline_data of {self._max_inline}"
                if self._max_inline >= 0
                else "a datagram needs a destination: use post_send"
            )
        if result := _send_inline(self.native, data, size, wr_id, signaled):
            raise failure(result, "send queue")

    def post_spans(
        self, opcode: Opcode, local: Sge, address: int, rkey: int, spans: memoryview, wr_id: int
    ) -> None:
        if opcode not in (Opcode.READ, Opcode.WRITE):
            raise InvalidArgument(f"spans are for READ and WRITE, not {opcode!r}")
        if opcode not in self._opcodes:
            raise self._refusal(opcode)
        ends = local.address, local.lkey, address, rkey
        with ffi.from_buffer(spans) as table:
            result = lib.soft_qp_post_spans(
                self.native, opcode, *ends, table, spans.nbytes // 24, wr_id
            )
        self._checked(result, "send queue")

    def post_recv(self, *requests: RecvRequest) -> None:
        packed = pack_receives(requests)
        self._checked(lib.soft_qp_post_recv(self.native, packed, len(requests)), "receive queue")

    def post_recv_slots(self, first: Sge, count: int, wr_id: int) -> None:
        if result := lib.soft_qp_post_slots(self.native, *first, count, wr_id):
            raise failure(result, "receive queue")

    @staticmethod
    def _checked(result: int, what: str = "queue pair") -> int:
        if result < 0:
            raise failure(result, what)
        return result

    def close(self) -> None:
        if self._serial and self._generation == service.generation:
            with service.lock:
                lib.soft_qp_close(self.native)
                events.unsubscribe(self._serial)
                self._serial = 0

    def _dispose(self, put: Any = lib.soft_qp_put, null: Any = ffi.NULL) -> None:
        if self._serial:
            self.close()
        native, self.native = self.native, null
        put(native)

    def __del__(self, service: Any = service) -> None:
        if self.native and self._generation == service.generation:
            if self._serial:
                service.call_soon(self._dispose)
            else:
                self._dispose()
