"""What the kernel backends of InfiniBand and RoCE share: Linux runs the IB CM for both."""

import errno
import os
from typing import Any

from rdmacm_core import InvalidArgument
from rdmacm_core.kernel import KernelId
from rdmacm_core.transport import Capabilities, ConnParam, EventType, Option
from rdmacm_core.verbs import QpType
from rdmacm_ib.path import PathRecord

CAPABILITIES = Capabilities(
    read=True,
    write=True,
    immediate_data=True,
    atomics=True,
    shared_receive_queues=True,
    datagrams=True,
    multicast=True,
    external_qp=True,
    ipv6=True,
    ack_timeout=True,
    exact_private_data=False,
    rnr_retry=True,
    acknowledged=True,
    two_step_disconnect=True,
    autonomous=True,
    pins_memory=True,
    ece=True,
    send_with_invalidate=True,
    memory_windows=True,
    solicited_events=True,
    async_events=True,
    unreliable_connections=True,
    max_connect_data=56,
    max_accept_data=196,
    max_reject_data=148,
    max_datagram_connect_data=180,
    max_datagram_reply_data=136,
    max_read_depth=254,
    max_sge=32,
    max_read_sge=32,
)


class KernelCmId(KernelId):
    def explain_silence(self) -> str:
        return "check that its RDMA device is up"

    def explain(self, type: EventType, status: int, param: ConnParam) -> tuple[str, bool]:
        from rdmacm_ib.cm.codes import RejectReason, SidrStatus, describe

        if status == -errno.ETIMEDOUT:
            return f"the peer did not answer; {self.explain_silence()}", False
        if status < 0:
            return os.strerror(-status), False
        if self.owner.qp_type is QpType.UD:
            refused = status == SidrStatus.UNSUPPORTED_SERVICE
            words = f"SIDR status {status}, {describe(SidrStatus, status)}"
        else:
            refused = status == RejectReason.INVALID_SERVICE_ID
            words = f"REJ reason {status}, {describe(RejectReason, status)}"
        return (f"nobody listens there ({words})" if refused else words), refused

    def set_option(self, option: Option, value: Any) -> None:
        if option is not Option.IB_PATH:
            super().set_option(option, value)
        elif isinstance(value, PathRecord):
            self.raw.set_path(value.to_bytes())
        else:
            raise InvalidArgument("on the kernel backend IB_PATH takes one rdmacm_ib.PathRecord")
