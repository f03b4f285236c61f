"""The bookkeeping of a connected queue pair: posting, limits, completing and flushing."""

import errno
import itertools
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence

from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Unsupported
from rdmacm_core.pure.completion import PureCompletionQueue
from rdmacm_core.pure.device import PureDomain
from rdmacm_core.pure.lifetime import Lifetime
from rdmacm_core.verbs import (
    Access,
    Completion,
    Opcode,
    ProtectionDomain,
    QpInit,
    QpState,
    QpType,
    QueuePair,
    RecvRequest,
    SendRequest,
    Sge,
    WcOpcode,
    WcStatus,
)
from rdmacm_core.verbs.opcodes import allowed_opcodes, refusal

_COMPLETES_AS = {
    Opcode.SEND: WcOpcode.SEND,
    Opcode.WRITE: WcOpcode.WRITE,
    Opcode.READ: WcOpcode.READ,
    Opcode.SEND_WITH_IMM: WcOpcode.SEND,
    Opcode.WRITE_WITH_IMM: WcOpcode.WRITE,
    Opcode.COMPARE_AND_SWAP: WcOpcode.COMPARE_AND_SWAP,
    Opcode.FETCH_AND_ADD: WcOpcode.FETCH_AND_ADD,
    Opcode.SEND_WITH_INV: WcOpcode.SEND,
}

_numbers = itertools.count()


class PureQueuePair(QueuePair):
    """A subclass supplies `transmit`, and reports what happens on its link with the methods after.

    Call those with `pd.lock` held, as it is in `transmit`. `start` and `fail` take it themselves.
    """

    pd: PureDomain

    def __init__(self, pd: ProtectionDomain, init: QpInit) -> None:
        send_cq, recv_cq = init.send_cq, init.recv_cq
        if not (
            isinstance(pd, PureDomain)
            and isinstance(send_cq, PureCompletionQueue)
            and isinstance(recv_cq, PureCompletionQueue)
        ):
            raise InvalidArgument("the domain or a completion queue belongs to another device")
        if init.qp_type is not QpType.RC or init.srq is not None:
            raise Unsupported(f"device {pd.device.name} has only RC QPs with their own receives")
        pd.check_open()
        self.pd, self.init = pd, init
        self.qp_num = 2 + next(_numbers) % 0xFFFF00
        self._send_cq, self._recv_cq = send_cq, recv_cq
        self._life = Lifetime("queue pair")
        self._state = QpState.INIT
        self._failure = ""
        self._sends: deque[tuple[SendRequest, bytes | None]] = deque()
        self._receives: deque[RecvRequest] = deque()

    @abstractmethod
    def transmit(self) -> None:
        """Requests were posted, and the QP is in RTS. Do not take `service.lock` in here."""

    def pending(self, index: int = 0) -> SendRequest | None:
        """A send request that has not completed. The oldest is 0."""
        return self._sends[index][0] if index < len(self._sends) else None

    def gather(self, index: int = 0) -> bytes | None:
        """What a pending SEND or WRITE carries, or None if a local key or range is bad."""
        request, inline = self._sends[index]
        if inline is not None:
            return inline
        pieces = self._resolve(request.sges, Access.NONE)
        return None if pieces is None else b"".join(pieces)

    def complete(self, status: WcStatus, response: bytes = b"") -> None:
        """Retire the oldest send request. A READ's `response` is placed. A failure flushes."""
        request, inline = self._sends.popleft()
        if response and status is WcStatus.SUCCESS:
            status = self._scatter(request.sges, response)
        if request.signaled or status is not WcStatus.SUCCESS:
            length = _length(request.sges) if inline is None else len(inline)
            opcode = _COMPLETES_AS[request.opcode]
            self._send_cq.push(Completion(request.wr_id, status, opcode, length, self.qp_num))
        if status is not WcStatus.SUCCESS:
            self.fail(f"a {request.opcode.name} failed with {status.name}")

    def deliver(self, message: bytes, imm_data: int | None = None) -> WcStatus:
        """Place the peer's SEND in the oldest receive, and give the status due to its sender."""
        if not self._receives:
            return WcStatus.RNR_RETRY_EXC_ERR
        request = self._receives.popleft()
        status = self._scatter(request.sges, message)
        self._recv_cq.push(
            Completion(request.wr_id, status, WcOpcode.RECV, len(message), self.qp_num, imm_data)
        )
        if status is WcStatus.SUCCESS:
            return status
        self.fail(f"a receive failed with {status.name}")
        return WcStatus.REM_INV_REQ_ERR if status is WcStatus.LOC_LEN_ERR else WcStatus.REM_OP_ERR

    def start(self) -> None:
        """Move to RTS, once the connection is made."""
        with self.pd.lock:
            if self._state is QpState.INIT:
                self._state = QpState.RTS

    def fail(self, reason: str) -> None:
        """Move to the error state and flush. The first reason becomes `failure`."""
        with self.pd.lock:
            self._state = QpState.ERR
            self._failure = self._failure or reason
            flushed = WcStatus.WR_FLUSH_ERR
            while self._sends:
                wr_id = self._sends.popleft()[0].wr_id
                self._send_cq.push(Completion(wr_id, flushed, WcOpcode.SEND, 0, self.qp_num))
            while self._receives:
                wr_id = self._receives.popleft().wr_id
                self._recv_cq.push(Completion(wr_id, flushed, WcOpcode.RECV, 0, self.qp_num))

    @property
    def state(self) -> QpState:
        return self._state

    @property
    def failure(self) -> str:
        return self._failure

    def post_send(self, *requests: SendRequest) -> None:
        device = self.pd.device
        for request in requests:
            if request.opcode not in allowed_opcodes(device.capabilities, QpType.RC):
                raise refusal(request.opcode, device.capabilities, QpType.RC, device.name)
            if request.solicited:
                device.capabilities.require("solicited_events", device.name)
            _check_list(request.sges, self.init.max_send_sge)
            if _length(request.sges) > (limit := device.capabilities.max_transfer_size):
                raise InvalidArgument(f"a request on {device.name} may move at most {limit} bytes")
        self._enqueue([(request, None) for request in requests])

    def send_inline(self, data: bytes, wr_id: int = 0, signaled: bool = False) -> None:
        if len(data) > self.init.max_inline_data:
            raise InvalidArgument(f"this QP takes at most {self.init.max_inline_data} bytes inline")
        self._enqueue([(SendRequest(Opcode.SEND, (), wr_id, signaled), bytes(data))])

    def post_recv(self, *requests: RecvRequest) -> None:
        for request in requests:
            _check_list(request.sges, self.init.max_recv_sge)
        with self._life.holding(self.pd.lock):
            if len(self._receives) + len(requests) > self.init.max_recv_wr:
                raise RdmaOSError("the receive queue is full", errno.ENOMEM)
            self._receives += requests
            if self._state is QpState.ERR:
                self.fail("")

    def set_error(self) -> None:
        with self._life.holding(self.pd.lock):
            self.fail("")

    def close(self) -> None:
        if self._life.end():
            with self.pd.lock:
                self._state = QpState.ERR
                self._sends.clear()
                self._receives.clear()

    def _enqueue(self, entries: list[tuple[SendRequest, bytes | None]]) -> None:
        with self._life.holding(self.pd.lock):
            if self._state is QpState.INIT:
                raise InvalidState("the queue pair is not connected yet")
            if len(self._sends) + len(entries) > self.init.max_send_wr:
                raise RdmaOSError("the send queue is full", errno.ENOMEM)
            self._sends += entries
            if self._state is QpState.ERR:
                self.fail("")
            else:
                self.transmit()

    def _resolve(self, sges: Sequence[Sge], access: Access) -> list[memoryview] | None:
        found = [self.pd.resolve(sge.lkey, sge.address, sge.length, access) for sge in sges]
        pieces = [piece for piece in found if piece is not None]
        return pieces if len(pieces) == len(found) else None

    def _scatter(self, sges: Sequence[Sge], data: bytes) -> WcStatus:
        if len(data) > _length(sges):
            return WcStatus.LOC_LEN_ERR
        if (pieces := self._resolve(sges, Access.LOCAL_WRITE)) is None:
            return WcStatus.LOC_PROT_ERR
        rest = memoryview(data)
        for piece in pieces:
            part, rest = rest[: len(piece)], rest[len(piece) :]
            piece[: len(part)] = part
        return WcStatus.SUCCESS


def _length(sges: Sequence[Sge]) -> int:
    return sum(sge.length for sge in sges)


def _check_list(sges: Sequence[Sge], limit: int) -> None:
    if len(sges) > limit:
        raise InvalidArgument(f"the list has {len(sges)} pieces, and this QP takes {limit}")
