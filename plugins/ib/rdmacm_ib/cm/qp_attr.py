"""The attributes that take a QP to INIT, RTR and RTS, with the masks and values of Linux 6."""

import functools

from rdmacm_core import InvalidArgument, InvalidState
from rdmacm_core.verbs import Access, QpAttr, QpAttrMask, QpState, QpType
from rdmacm_ib.cm.connection import Connection
from rdmacm_ib.cm.routes import Hop
from rdmacm_ib.cm.states import CONNECTED, State

_M = QpAttrMask
_INIT = _M.STATE | _M.ACCESS_FLAGS | _M.PKEY_INDEX | _M.PORT
_INIT_UD = _M.STATE | _M.PKEY_INDEX | _M.PORT | _M.QKEY
_RTR = _M.STATE | _M.AV | _M.PATH_MTU | _M.DEST_QPN | _M.RQ_PSN
_RTR_RESPONDER = _RTR | _M.MAX_DEST_RD_ATOMIC | _M.MIN_RNR_TIMER
_RTS = _M.STATE | _M.SQ_PSN
_RTS_REQUESTER = _RTS | _M.TIMEOUT | _M.RETRY_CNT | _M.RNR_RETRY | _M.MAX_QP_RD_ATOMIC
_MASKS = {
    QpType.RC: (_RTR_RESPONDER, _RTS_REQUESTER),
    QpType.UC: (_RTR, _RTS),
    QpType.XRC_SEND: (_RTR, _RTS_REQUESTER),
    QpType.XRC_RECV: (_RTR_RESPONDER, _RTS | _M.TIMEOUT),
}
_WRITE = int(Access.REMOTE_WRITE)
_ALL_ACCESS = int(Access.REMOTE_WRITE | Access.REMOTE_READ | Access.REMOTE_ATOMIC)
_REARM = 1

_PEER_KNOWN = CONNECTED | {
    State.REQ_RCVD,
    State.MRA_REQ_SENT,
    State.REP_RCVD,
    State.MRA_REP_SENT,
    State.REP_SENT,
    State.MRA_REP_RCVD,
}
_PEER_ASKED = _PEER_KNOWN | {State.REQ_SENT, State.MRA_REQ_RCVD}


def unconnected_attr(state: QpState, hop: Hop, qkey: int | None = None) -> QpAttr:
    """For a UD QP, which has a `qkey`, or any other before its REQ. All states get INIT's."""
    return _init_attr(state, 0, hop.pkey_index, hop.ah_attr.port_num, qkey)


@functools.lru_cache(maxsize=256)  # Nearly every connection asks for the same few.
def _init_attr(state: QpState, access: int, pkey_index: int, port: int, qkey: int | None) -> QpAttr:
    return QpAttr(_INIT if qkey is None else _INIT_UD, state, access, pkey_index, port, qkey or 0)


def connected_attr(
    connection: Connection, state: QpState, min_rnr_timer: int = 0, timeout: int | None = None
) -> QpAttr:
    """`timeout`, if given, replaces the ACK timeout that follows from the path."""
    if state not in (QpState.INIT, QpState.RTR, QpState.RTS):
        raise InvalidArgument(f"there are attributes for INIT, RTR and RTS, not {state.name}")
    if connection.state not in (_PEER_ASKED if state == QpState.INIT else _PEER_KNOWN):
        raise InvalidState(
            f"a CM connection in state {connection.state.name} has no attributes for {state.name}"
        )
    path, (ah_attr, pkey_index) = connection.route
    if state == QpState.INIT:
        access = _ALL_ACCESS if connection.responder_resources else _WRITE
        return _init_attr(state, access, pkey_index, ah_attr.port_num, None)
    mask = _MASKS[connection.qp_type][state == QpState.RTS]
    alternate = connection.alternate.hop if connection.alternate else None
    if state == QpState.RTS and connection.reloaded:
        if alternate is None:
            raise InvalidState("the path has migrated, and no new alternate is loaded")
        mask = _M.ALT_PATH | _M.PATH_MIG_STATE
    elif alternate:
        mask |= _M.ALT_PATH if state == QpState.RTR else _M.PATH_MIG_STATE
    return QpAttr(
        mask,
        state,
        ah_attr=ah_attr,
        path_mtu=path.mtu,
        dest_qp_num=connection.remote_qpn,
        rq_psn=connection.rq_psn,
        sq_psn=connection.sq_psn,
        max_rd_atomic=connection.initiator_depth,
        max_dest_rd_atomic=connection.responder_resources,
        min_rnr_timer=min_rnr_timer,
        timeout=connection.path_timeout if timeout is None else timeout,
        retry_cnt=connection.retry_count,
        rnr_retry=connection.rnr_retry_count,
        alt_ah_attr=alternate.ah_attr if alternate else None,
        alt_pkey_index=alternate.pkey_index if alternate else 0,
        alt_port_num=alternate.ah_attr.port_num if alternate else 0,
        alt_timeout=(timeout or connection.alternate_timeout) if alternate else 0,
        path_mig_state=_REARM if alternate else 0,
    )
