"""A device's asynchronous events. They must be read even if no user wants them.

bnxt_re, mana and cxgb4 start the flush of a QP that the adapter has failed only when its event is
read, and nothing else reports a completion queue that has overflowed.
"""

import errno
import logging
import os
from collections.abc import Callable
from typing import Any

from rdmacm_core.kernel._native import ffi
from rdmacm_core.kernel.context import Context
from rdmacm_core.runtime.service import service
from rdmacm_core.verbs import AsyncEvent
from rdmacm_core.verbs import AsyncEventType as Type

log = logging.getLogger("rdmacm.kernel")

_EVENTS_PER_TURN = 32
_TYPES = {type.value: type for type in Type}
_OF_A_PORT = (
    *(Type.PORT_ACTIVE, Type.PORT_ERR, Type.LID_CHANGE, Type.PKEY_CHANGE, Type.GID_CHANGE),
    *(Type.SM_CHANGE, Type.CLIENT_REREGISTER),
)
_QP_FAILURES = {
    Type.QP_FATAL: "the device failed the queue pair",
    Type.QP_REQ_ERR: "the peer sent an invalid request",
    Type.QP_ACCESS_ERR: "the peer reached outside the memory that it may use",
}


class DeviceEvents:
    """Reads them on the service thread while the device is in use."""

    def __init__(self, context: Context, report: Callable[[AsyncEvent], None]) -> None:
        self._context, self._report = context, report
        self._reading = False

    def start(self) -> None:
        os.set_blocking(self._context.pointer.async_fd, False)
        service.add_reader(self._context.pointer.async_fd, self._drain)
        self._reading = True

    def stop(self) -> None:
        if self._reading:
            self._reading = False
            service.remove_reader(self._context.pointer.async_fd)

    def _drain(self) -> None:
        context, native = self._context, ffi.new("struct ibv_async_event *")
        for _ in range(_EVENTS_PER_TURN):
            if context.verbs.ibv_get_async_event(context.pointer, native):
                if ffi.errno not in (errno.EAGAIN, errno.EINTR):
                    self.stop()  # The device is gone, and its descriptor stays readable.
                return
            try:
                event = self._copy(native)
            finally:
                context.verbs.ibv_ack_async_event(native)  # Destroying its object waits for this.
            if event:
                self._act_on(event)
                self._report(event)

    def _copy(self, native: Any) -> AsyncEvent | None:
        if (type := _TYPES.get(native.event_type)) is None:
            return None
        if type is Type.DEVICE_FATAL:
            return AsyncEvent(type)
        if type in _OF_A_PORT:
            return AsyncEvent(type, port=native.element.port_num)
        source = self._context.queue_at(native.element.qp)
        return AsyncEvent(type, source) if source and not source.handle.closed else None

    def _act_on(self, event: AsyncEvent) -> None:
        context, (type, source, port) = self._context, event
        if type is Type.PORT_ERR:
            log.warning("%s port %d has gone down", context.name, port)
        elif type in _QP_FAILURES:
            if qp := context.queue_pairs.get(getattr(source, "qp_num", -1)):
                qp.fail(_QP_FAILURES[type])
        elif type in (Type.CQ_ERR, Type.SRQ_ERR, Type.DEVICE_FATAL):
            why = {
                Type.CQ_ERR: "its completion queue overflowed; make that deeper",
                Type.SRQ_ERR: "its shared receive queue failed",
            }.get(type, f"device {context.name} had a fatal error")
            for qp in list(context.queue_pairs.values()):
                if source is None or source in (qp.init.send_cq, qp.init.recv_cq, qp.init.srq):
                    qp.fail(why, completions_lost=True)
