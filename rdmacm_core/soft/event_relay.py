"""Hands the events that C raises to queue pairs and Messengers, on the service."""

import itertools
import os
import weakref
from typing import Protocol, cast

from rdmacm_core.runtime.service import service
from rdmacm_core.soft._native import ffi, lib
from rdmacm_core.verbs import AsyncEvent, AsyncEventType, ProtectionDomain


class Listener(Protocol):
    def on_event(self, code: int, detail: int) -> None: ...


class AsyncListener(Protocol):
    @property
    def pd(self) -> ProtectionDomain: ...


class _Events:
    """Holds the service's bell while it has listeners. Guarded by the service lock."""

    def __init__(self) -> None:
        self._serials = itertools.count(1)
        self._listeners: dict[int, weakref.ref[Listener | AsyncListener]] = {}
        self._event = ffi.new("uint64_t[4]")
        os.register_at_fork(after_in_child=self._listeners.clear)

    def subscribe(self, listener: Listener | AsyncListener) -> int:
        if not self._listeners:
            lib.soft_events_ring(service.open_native_bell(self.deliver))
        serial = next(self._serials)
        self._listeners[serial] = weakref.ref(listener)
        return serial

    def unsubscribe(self, serial: int) -> None:
        if self._listeners.pop(serial, None) and not self._listeners:
            lib.soft_events_ring(-1)
            service.close_native_bell()

    def deliver(self) -> None:
        while self._listeners and lib.soft_events_take(self._event):
            serial, code, detail, is_async = self._event
            if (reference := self._listeners.get(serial)) and (listener := reference()):
                if is_async:
                    source = cast(AsyncListener, listener)
                    source.pd.device.report_event(AsyncEvent(AsyncEventType(code), source))
                else:
                    cast(Listener, listener).on_event(code, detail)


events = _Events()
