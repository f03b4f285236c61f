"""An id's QP, and the protection domain and the queues that go with it."""

from contextlib import nullcontext

from rdmacm_core.cm.states import Lifecycle
from rdmacm_core.errors import InvalidArgument, InvalidState
from rdmacm_core.runtime.service import service
from rdmacm_core.transport.contract import TransportId
from rdmacm_core.verbs import (
    CompletionQueue,
    Device,
    ProtectionDomain,
    QpInit,
    QpType,
    QueuePair,
    SharedReceiveQueue,
)
from rdmacm_core.verbs.queues import Closeable, close_newest_first

_FEWEST_RECEIVE_COMPLETIONS = 256


class Queues:
    """It makes whatever the user leaves out, and closes only what it made."""

    def __init__(self, life: Lifecycle) -> None:
        self.qp: QueuePair | None = None
        self.send_cq: CompletionQueue | None = None
        self.recv_cq: CompletionQueue | None = None
        self.pd: ProtectionDomain | None = None
        self._srq: SharedReceiveQueue | None = None
        self._creating_qp = False
        self._life = life
        self._owned: list[Closeable] = []

    def own_pd(self, device: Device) -> ProtectionDomain:
        self.pd = device.alloc_pd()
        self._owned.append(self.pd)
        return self.pd

    def create_srq(
        self, device: Device, pd: ProtectionDomain | None, max_wr: int, max_sge: int
    ) -> SharedReceiveQueue:
        _check_device(pd, device)
        pd = pd or self.pd or self.own_pd(device)
        self._srq = pd.create_srq(max_wr, max_sge)
        self._owned.append(self._srq)
        self.pd = self.pd or pd
        return self._srq

    def create_qp(
        self,
        transport_id: TransportId,
        pd: ProtectionDomain | None,
        send_cq: CompletionQueue | None,
        recv_cq: CompletionQueue | None,
        srq: SharedReceiveQueue | None,
        qp_type: QpType,
        sizes: tuple[int, int, int, int, int],
    ) -> QueuePair:
        """`sizes` are in `QpInit`'s order. Call it with signals deferred.

        A transport that sleeps is called without the lock, so the id may be closed meanwhile. What
        is made therefore becomes the id's only at the end, and until then is this call's to close.
        """
        device = transport_id.device
        assert device is not None
        with nullcontext() if transport_id.sleeps_in_create_qp else service.lock:
            with service.lock:
                self._life.check("create_qp")
                if self.qp is not None or self._creating_qp:
                    raise InvalidState("create_qp: the id already has a QP")
                self._creating_qp = True
            made: list[Closeable] = []
            try:
                _check_device(pd, device)
                if not (pd := pd or self.pd):
                    made.append(pd := device.alloc_pd())
                if not send_cq:
                    made.append(send_cq := device.create_cq(max(sizes[0], 1)))
                if not recv_cq:
                    depth = max(sizes[1], _FEWEST_RECEIVE_COMPLETIONS)
                    made.append(recv_cq := device.create_cq(depth))
                init = QpInit(send_cq, recv_cq, qp_type, *sizes, srq or self._srq)
                made.append(qp := transport_id.create_qp(pd, init))
                with service.lock:
                    self._life.check("create_qp")
                    self.qp, self.send_cq, self.recv_cq, self.pd = qp, send_cq, recv_cq, pd
                    self._owned += made
                    made.clear()
                return qp
            finally:
                self._creating_qp = False
                close_newest_first(made)

    def close(self) -> None:
        close_newest_first(self._owned)


def _check_device(pd: ProtectionDomain | None, device: Device) -> None:
    if pd is not None and pd.device is not device:
        raise InvalidArgument(f"the domain is on device {pd.device.name}, not {device.name}")
