"""Flags, receives, completions and attributes. Enum values are those of libibverbs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import NamedTuple

GRH_SIZE = 40
"""Every datagram receive starts with this many bytes of routing header."""


class Access(IntFlag):
    """What may be done to a region. Local reading is always allowed."""

    NONE = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8
    MW_BIND = 16
    """Memory windows may be bound to it."""
    RELAXED_ORDERING = 1 << 20
    """The adapter may place bytes in any order, which is faster on current servers.

    A completion still means that all earlier bytes are in place, but polling a last byte does not.
    A device without the capability `relaxed_ordering` ignores it.
    """


class Opcode(IntEnum):
    """What a `SendRequest` does. All but SEND need a capability of the device."""

    WRITE = 0
    WRITE_WITH_IMM = 1
    SEND = 2
    SEND_WITH_IMM = 3
    READ = 4
    COMPARE_AND_SWAP = 5
    FETCH_AND_ADD = 6
    LOCAL_INV = 7
    """Invalidate `rkey`, the key of one of our own memory windows. Nothing is sent."""
    SEND_WITH_INV = 9
    """A SEND that invalidates the peer's `rkey` before its receive completes."""


class WcOpcode(IntEnum):
    """The kind of request that a `Completion` ends."""

    SEND = 0
    WRITE = 1
    READ = 2
    COMPARE_AND_SWAP = 3
    FETCH_AND_ADD = 4
    BIND_MW = 5
    LOCAL_INV = 6
    RECV = 128
    RECV_WRITE_WITH_IMM = 129


class WcStatus(IntEnum):
    """How a request ended, as `ibv_wc_status`."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_EEC_OP_ERR = 3
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    LOC_RDD_VIOL_ERR = 14
    REM_INV_RD_REQ_ERR = 15
    REM_ABORT_ERR = 16
    INV_EECN_ERR = 17
    INV_EEC_STATE_ERR = 18
    FATAL_ERR = 19
    RESP_TIMEOUT_ERR = 20
    GENERAL_ERR = 21


class QpType(IntEnum):
    """A queue pair's service: reliable or unreliable, connected or datagram."""

    RC = 2
    UC = 3
    UD = 4
    XRC_SEND = 9
    XRC_RECV = 10


class QpState(IntEnum):
    """A queue pair's state. It receives from RTR on, and sends in RTS."""

    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQD = 4
    SQE = 5
    ERR = 6


class QpAttrMask(IntFlag):
    """The fields of a `QpAttr` that count, as `ibv_qp_attr_mask`."""

    STATE = 1 << 0
    ACCESS_FLAGS = 1 << 3
    PKEY_INDEX = 1 << 4
    PORT = 1 << 5
    QKEY = 1 << 6
    AV = 1 << 7
    PATH_MTU = 1 << 8
    TIMEOUT = 1 << 9
    RETRY_CNT = 1 << 10
    RNR_RETRY = 1 << 11
    RQ_PSN = 1 << 12
    MAX_QP_RD_ATOMIC = 1 << 13
    ALT_PATH = 1 << 14
    MIN_RNR_TIMER = 1 << 15
    SQ_PSN = 1 << 16
    MAX_DEST_RD_ATOMIC = 1 << 17
    PATH_MIG_STATE = 1 << 18
    DEST_QPN = 1 << 20


class Sge(NamedTuple):
    """One piece of a scatter list. Slice a region to get one: `region[:4096]`.

    It is `length` bytes at `address`, in the region that has the key `lkey`.
    """

    address: int
    length: int
    lkey: int


@dataclass(frozen=True, slots=True)
class AhAttr:
    """The way to a peer, as `ibv_ah_attr` with its GRH fields inline.

    Within an IB subnet, `dlid`, `sl`, `src_path_bits` and `static_rate` give the peer's LID, the
    service level, our LID's low bits and the rate. If `is_global` is set, as it always is on RoCE,
    packets have a routing header with `dgid`, our GID at `sgid_index`, `flow_label`, `hop_limit`
    and `traffic_class`. They leave by port `port_num`.
    """

    dgid: bytes = bytes(16)
    is_global: bool = False
    sgid_index: int = 0
    flow_label: int = 0
    hop_limit: int = 0
    traffic_class: int = 0
    dlid: int = 0
    sl: int = 0
    src_path_bits: int = 0
    static_rate: int = 0
    port_num: int = 1


@dataclass(frozen=True, slots=True)
class QpAttr:
    """As `ibv_qp_attr`, with its mask. Only the fields that `mask` names count.

    `qp_state` is the state to go to. INIT takes `qp_access_flags`, `pkey_index`, `port_num`, and
    for datagrams `qkey`. RTR takes `ah_attr`, `dest_qp_num`, `rq_psn`, `max_dest_rd_atomic` and
    `min_rnr_timer`. RTS takes `sq_psn`, `max_rd_atomic`, `timeout`, `retry_cnt` and `rnr_retry`. An
    alternate path is `alt_ah_attr`, `alt_pkey_index`, `alt_port_num` and `alt_timeout`.
    ibv_modify_qp(3) describes each.
    """

    mask: QpAttrMask
    qp_state: QpState = QpState.RESET
    qp_access_flags: int = 0
    pkey_index: int = 0
    port_num: int = 0
    qkey: int = 0
    ah_attr: AhAttr | None = None
    path_mtu: int = 0
    """1 to 5 for 256 to 4096 bytes."""
    dest_qp_num: int = 0
    rq_psn: int = 0
    sq_psn: int = 0
    max_rd_atomic: int = 0
    max_dest_rd_atomic: int = 0
    min_rnr_timer: int = 0
    timeout: int = 0
    retry_cnt: int = 0
    rnr_retry: int = 0
    alt_ah_attr: AhAttr | None = None
    alt_pkey_index: int = 0
    alt_port_num: int = 0
    alt_timeout: int = 0
    path_mig_state: int = 0
    """0 migrated, 1 re-arm, 2 armed."""


class RecvRequest(NamedTuple):
    """Room for one incoming message. Its completion carries `wr_id`."""

    sges: Sequence[Sge]
    """The pieces of memory to fill, in order."""
    wr_id: int = 0


class Completion(NamedTuple):
    """The end of a request. On failure only `wr_id`, `status` and `qp_num` mean anything."""

    wr_id: int
    status: WcStatus
    opcode: WcOpcode
    """The kind of request."""
    byte_len: int = 0
    """The bytes that a receive took in."""
    qp_num: int = 0
    imm_data: int | None = None
    """The immediate data that came with a receive, or None."""
    src_qp: int = 0
    """Datagram receives only, like the four fields after it."""
    slid: int = 0
    """The sender's LID."""
    sl: int = 0
    """The service level that it came on."""
    pkey_index: int = 0
    """The entry of our P_Key table that it matched."""
    has_grh: bool = False
    """Whether the first `GRH_SIZE` bytes of the receive hold a routing header."""
    invalidated_rkey: int | None = None
    """The key that a received SEND_WITH_INV has invalidated, or None."""
