"""Counted references to verbs objects, which must be destroyed in order and never while in use."""

import errno
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from rdmacm_core.errors import DeviceRemoved, InvalidState, RdmaOSError
from rdmacm_core.kernel.context import Context
from rdmacm_core.runtime.service import service

log = logging.getLogger("rdmacm.kernel")


class Handle:
    """One verbs object. Its owner, each object built on it and each call under way hold it.

    `with handle as pointer:` holds it for a call. The context knows every handle, so all can
    be closed when the device is removed, whoever still has the Python objects.
    """

    def __init__(
        self,
        context: Context,
        kind: str,
        pointer: Any,
        destroy: Callable[[Any], int],
        parents: Sequence["Handle"],
    ) -> None:
        self.context = context
        self.kind = kind
        self.pointer = pointer
        self.closed = False
        self.keep: object = None
        """Memory that the device may touch until the object is destroyed."""
        self.on_close: Callable[[], object] | None = None
        self._destroy = destroy
        self._parents = parents
        self._holders = 1
        with context.lock:
            for parent in parents:
                parent._holders += 1
            context.handles[self] = None
            too_late = context.removed
        if too_late:
            self.close()
            raise self.unusable()

    def hold(self) -> Any:
        if not self.context.inherited:
            with self.context.lock:
                if not self.closed:
                    self._holders += 1
                    return self.pointer
        raise self.unusable()

    def release(self, *exc_info: object) -> None:
        context = self.context
        with context.lock:
            self._holders -= 1
            if self._holders:
                return
        if (code := self._destroy(self.pointer)) and not context.removed:
            log.warning("%s kept a %s: %s", context.name, self.kind, os.strerror(abs(code)))
        else:
            self.keep = None
        for parent in self._parents:
            parent.release()
        context.forget(self)

    def adopt(self, other: "Handle") -> None:
        """Take over from another handle's owner: it now lives exactly as long as this one."""
        with self, self.context.lock:
            other.hold()
            self._parents = [*self._parents, other]
        other.close()

    __enter__ = hold
    __exit__ = release

    def close(self) -> None:
        if self.context.inherited:
            return
        with self.context.lock:
            if self.closed:
                return
            self.closed = True
            if self.on_close:
                self.on_close()
        self.release()

    def unusable(self) -> RdmaOSError:
        if self.context.inherited:
            return InvalidState(f"the {self.kind} was inherited through fork; make a new one")
        if self.context.removed:
            return DeviceRemoved(f"device {self.context.name} was removed")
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
        if not self._closed and hasattr(self, "handle") and not self.handle.context.inherited:
            service.call_soon(self.close)
