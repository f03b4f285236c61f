"""Shared receive queues of the soft backends."""

import functools
from typing import Any

from rdmacm_core.runtime.service import service
from rdmacm_core.soft._native import ffi, lib
from rdmacm_core.soft.event_relay import events
from rdmacm_core.soft.handles import created, failure
from rdmacm_core.soft.requests import check_range, pack_receives
from rdmacm_core.verbs import (
    ProtectionDomain,
    RecvRequest,
    SharedReceiveQueue,
)


class SoftSharedReceiveQueue(SharedReceiveQueue):
    native: Any = ffi.NULL
    _serial = 0
    """Its number among the listeners to events, from the first `arm_limit` on."""

    def __init__(self, pd: ProtectionDomain, max_wr: int, max_sge: int) -> None:
        capabilities = pd.device.capabilities
        check_range("max_wr", max_wr, 1, capabilities.max_queue_depth)
        check_range("max_sge", max_sge, 1, capabilities.max_sge)
        self.pd, self._max_wr = pd, max_wr
        self._generation = service.generation
        self.native = created(lib.soft_srq_create(max_wr, max_sge), "shared receive queue")

    def post_recv(self, *requests: RecvRequest) -> None:
        if result := lib.soft_srq_post(self.native, pack_receives(requests), len(requests)):
            raise failure(result, "shared receive queue")

    def arm_limit(self, limit: int) -> None:
        self.pd.device.capabilities.require("async_events", self.pd.device.name)
        check_range("limit", limit, 0, self._max_wr)
        with service.lock:
            self._serial = self._serial or events.subscribe(self)
            if result := lib.soft_srq_arm_limit(self.native, limit, self._serial):
                events.unsubscribe(self._serial)
                raise failure(result, "shared receive queue")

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
