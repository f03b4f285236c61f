"""What a queue pair is made with, and what is posted to its send queue."""

from collections.abc import Sequence
from typing import NamedTuple

from rdmacm_core.verbs.queues import AddressHandle, CompletionQueue, SharedReceiveQueue
from rdmacm_core.verbs.values import Opcode, QpType, Sge


class QpInit(NamedTuple):
    """What a queue pair is made with, as `ibv_qp_init_attr`.

    Sends complete on `send_cq` and receives on `recv_cq`, which may be one queue. `qp_type` is the
    service. The two queues hold `max_send_wr` and `max_recv_wr` requests, of up to `max_send_sge`
    and `max_recv_sge` pieces. With `srq`, receives come from that queue instead.
    """

    send_cq: CompletionQueue
    recv_cq: CompletionQueue
    qp_type: QpType = QpType.RC
    max_send_wr: int = 64
    max_recv_wr: int = 64
    max_send_sge: int = 1
    max_recv_sge: int = 1
    max_inline_data: int = 0
    """The most that `send_inline` will be given. Every backend honours up to 64 KiB."""
    srq: SharedReceiveQueue | None = None


class Destination(NamedTuple):
    """Where a datagram goes.

    `ah` is the way to the peer's port, `qp_num` its QP, and `qkey` the key which that demands.
    """

    ah: AddressHandle
    qp_num: int
    qkey: int


class SendRequest(NamedTuple):
    """One request for `QueuePair.post_send`. Its completion carries `wr_id`."""

    opcode: Opcode
    """What to do."""
    sges: Sequence[Sge] = ()
    """The local memory: what is sent or written, or where a READ or an atomic puts its result."""
    wr_id: int = 0
    signaled: bool = True
    """An unsignalled request completes silently unless it fails. It may hold its place in the
    send queue until the completion of a later request has been polled."""
    remote_address: int = 0
    """Where in the peer's memory a READ, a WRITE or an atomic acts."""
    rkey: int = 0
    """The peer's key for that memory, or the key to invalidate."""
    imm_data: int = 0
    """32 bits in host order, for the WITH_IMM opcodes."""
    compare_add: int = 0
    """The value that an atomic compares with, or adds."""
    swap: int = 0
    """The value that compare-and-swap stores."""
    destination: Destination | None = None
    """Where a datagram goes."""
    fence: bool = False
    """Start only when earlier READs and atomics have completed."""
    solicited: bool = False
    """A SEND, or a WRITE with immediate data, wakes a peer who called `arm_solicited`. It needs the
    capability `solicited_events`."""
