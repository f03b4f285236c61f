"""Counted references to verbs objects, which must be destroyed in order and never while in use."""

import errno
import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rdmacm_core.errors import DeviceRemoved, InvalidState, RdmaOSError
from rdmacm_core.runtime.service import service

if TYPE_CHECKING:
    from rdmacm_core.kernel.device import KernelDevice

log = logging.getLogger("rdmacm.kernel")


class Handle:
    """One verbs object. Its owner, each object built on it and each call under way hold it.

    `with handle as pointer:` holds it for a call. The device knows every handle, so it can close
    them all when it is removed, whoever still has the Python objects.
    """

    def __init__(
        self,
        device: "KernelDevice",
        kind: str,
        pointer: Any,
        destroy: Callable[[Any], int],
        parents: Sequence["Handle"],
    ) -> None:
        self.device = device
        self.kind = kind
        self.pointer = pointer
        self.closed = False
        self.keep: object = None
        """Memory that the device may touch until the object is destroyed."""
        self.on_close: Callable[[], object] | None = None
        self._destroy = destroy
        self._parents = parents
        self._holders = 1
        with device.lock:
            for parent in parents:
                parent._holders += 1
            device.handles[self] = None
            too_late = device.removed
        if too_late:
            self.close()
            raise self.unusable()

    def hold(self) -> Any:
        if not self.device.inherited:
            with self.device.lock:
                if not self.closed:
                    self._holders += 1
                    return self.pointer
        raise self.unusable()

    def release(self, *exc_info: object) -> None:
        device = self.device
        with device.lock:
            self._holders -= 1
            if self._holders:
                return
        if (code := self._destroy(self.pointer)) and not device.removed:
            log.warning("%s kept a %s: %s", device.name, self.kind, os.strerror(abs(code)))
        else:
            self.keep = None
        for parent in self._parents:
            parent.release()
        device.forget(self)

    def adopt(self, other: "Handle") -> None:
        """Take over from another handle's owner: it now lives exactly as long as this one."""
        with self, self.device.lock:
            other.hold()
            self._parents = [*self._parents, other]
        other.close()

    __enter__ = hold
    __exit__ = release

    def close(self) -> None:
        if self.device.inherited:
            return
        with self.device.lock:
            if self.closed:
                return
            self.closed = True
            if self.on_close:
                self.on_close()
        self.release()

    def unusable(self) -> RdmaOSError:
        if self.device.inherited:
            return InvalidState(f"the {self.kind} was inherited through fork; make a new one")
        if self.device.removed:
            return DeviceRemoved(f"device {self.device.name} was removed")
        return InvalidState(f"the {self.kind} is closed", errno.EBADF)


class Owner:
    """The Python object of a handle. Dropping it closes it."""

    handle: Handle
    _closed = False

    def close(self) -> None:
        self._closed = True
        self.handle.close()

    def __del__(self) -> None:
        # The collector can run under any lock, so the work is left to the service.
        if not self._closed and hasattr(self, "handle") and not self.handle.device.inherited:
            service.call_soon(self.close)
