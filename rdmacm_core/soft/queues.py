"""Queue pairs and shared receive queues of the soft backends: checks, then packing for C."""

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Unsupported
from rdmacm_core.runtime.service import service
from rdmacm_core.soft._native import ffi, lib
from rdmacm_core.soft.completion import SoftCompletionQueue
from rdmacm_core.soft.events import events
from rdmacm_core.soft.handles import created, failure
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
    SharedReceiveQueue,
    SolicitedRequest,
)
from rdmacm_core.verbs.opcodes import allowed_opcodes, refusal

if TYPE_CHECKING:
    from rdmacm_core.soft.device import SoftDomain

MAX_SGE = 16
"""The most pieces in the scatter list of one request."""
MAX_INLINE = 1 << 16

_WR = struct.Struct(f"=4Q8I32s{lib.soft_request_size() - 96}x")  # struct soft_wr
_SGE = struct.Struct("=QII")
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


class SoftSharedReceiveQueue(SharedReceiveQueue):
    native: Any = ffi.NULL
    _serial = 0
    """Its number among the listeners to events, from the first `arm_limit` on."""

    def __init__(self, pd: "SoftDomain", max_wr: int, max_sge: int) -> None:
        capabilities = pd.device.capabilities
        _check_range("max_wr", max_wr, 1, capabilities.max_queue_depth)
        _check_range("max_sge", max_sge, 1, capabilities.max_sge)
        self.pd, self._max_wr = pd, max_wr
        self._generation = service.generation
        self.native = created(lib.soft_srq_create(max_wr, max_sge), "shared receive queue")

    def post_recv(self, *requests: RecvRequest) -> None:
        if result := lib.soft_srq_post(self.native, _pack_receives(requests), len(requests)):
            raise failure(result, "shared receive queue")

    def arm_limit(self, limit: int) -> None:
        self.pd.device.capabilities.require("async_events", self.pd.device.name)
        _check_range("limit", limit, 0, self._max_wr)
        with service.lock:
            self._serial = self._serial or events.subscribe(self)
            if result := lib.soft_srq_arm_limit(self.native, limit, self._serial):
                events.unsubscribe(self._serial)
                raise failure(result, "shared receive queue")

    def _on_async_event(self, kind: AsyncEventType) -> None:
        self.pd.device.report_event(AsyncEvent(kind, self))

    def close(self) -> None:
        lib.soft_srq_close(self.native)
        if self._serial and self._generation == service.generation:
            with service.lock:
                events.unsubscribe(self._serial)
                self._serial = 0

    def __del__(self, put: Any = lib.soft_srq_put, null: Any = ffi.NULL) -> None:
        if self._serial and self._generation == service.generation:
            service.call_soon(functools.partial(events.unsubscribe, self._serial))
        native, self.native = self.native, null
        put(native)


class SoftQueuePair(QueuePair):
    """A QP on an engine. It starts in RESET; the plugin attaches `native` to its engine."""

    pd: "SoftDomain"
    native: Any = ffi.NULL

    def __init__(self, pd: "SoftDomain", init: QpInit, engine: Any, qp_num: int) -> None:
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
            _check_range(name, size, 0, limit)
        _check_range("max_inline_data", init.max_inline_data, 0, MAX_INLINE)
        tracing()
        self.pd, self.init, self.qp_num = pd, init, qp_num
        self._domain = pd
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
        self.pd.device.report_event(AsyncEvent(kind, self))

    @property
    def state(self) -> QpState:
        return QpState(self._checked(lib.soft_qp_state(self.native)))

    def set_state(self, state: QpState) -> None:
        """For plugins whose engine does not set the state itself. ERR is final."""
        self._checked(lib.soft_qp_set_state(self.native, state))

    def set_error(self) -> None:
        self.set_state(QpState.ERR)

    def _give_to_messenger(self) -> tuple[int, int, int, int, int]:
        assert isinstance(self.init.send_cq, SoftCompletionQueue)
        lib.soft_qp_cork(self.native, True)
        pointers = lib.soft_verbs_table(), self.native, self.init.send_cq.native, self.pd.native
        table, qp, cq, pd = (int(ffi.cast("uintptr_t", pointer)) for pointer in pointers)
        return table, qp, cq, pd, self._max_inline

    def post_send(self, *requests: SendRequest) -> None:
        try:
            packed = b"".join([self._pack(request) for request in requests])
        except struct.error as error:
            raise InvalidArgument(f"a field of a send request is out of range: {error}") from None
        if result := lib.soft_qp_post_send(self.native, packed, len(requests)):
            raise failure(result, "send queue")

    def _pack(self, request: SendRequest) -> bytes:
        opcode, sges, wr_id, signaled, address, rkey, imm, compare_add, swap, to, fence = request
        if opcode not in self._opcodes:
            raise self._refusal(opcode)
        length, scatter = _pack_scatter(sges)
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
        if isinstance(request, SolicitedRequest):
            self._capabilities.require("solicited_events", self.pd.device.name)
            flags |= _SOLICITED
        fields = opcode, flags, rkey, imm, qp_num, qkey, length, len(sges), way
        return _WR.pack(wr_id, address, compare_add, swap, *fields) + scatter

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
        if region not in self._domain._regions:
            raise InvalidArgument("the region is closed, or from another protection domain")
        rkey = window._next_rkey()
        fields = _BIND_MW, _SIGNALED if signaled else 0, rkey, region.lkey, 0, 0, 0, 0, b""
        try:
            packed = _WR.pack(wr_id, address, length, access, *fields)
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
        packed = _pack_receives(requests)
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
        if self._generation == service.generation:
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


def _check_range(name: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise InvalidArgument(f"{name} must be from {least} to {most} on this device, not {value}")


def _pack_scatter(sges: Sequence[Sge]) -> tuple[int, bytes]:
    if len(sges) == 1:
        return sges[0][1], _SGE.pack(*sges[0])
    return sum(sge[1] for sge in sges), b"".join([_SGE.pack(*sge) for sge in sges])


def _pack_receives(requests: Sequence[RecvRequest]) -> bytes:
    parts: list[bytes] = []
    try:
        for sges, wr_id in requests:
            length, scatter = _pack_scatter(sges)
            parts += _WR.pack(wr_id, 0, 0, 0, 0, 0, 0, 0, 0, 0, length, len(sges), b""), scatter
    except struct.error as error:
        raise InvalidArgument(f"a field of a receive request is out of range: {error}") from None
    return b"".join(parts)
