"""An `ibv_context`: what the objects on one adapter share, and the account of those that exist."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.kernel.providers import provider_of
from rdmacm_core.runtime.service import service
from rdmacm_core.verbs import Capabilities


class Context:
    """`lock` guards `handles` and their counts, and is taken after `service.lock`."""

    def __init__(
        self,
        name: str,
        verbs: Any,
        pointer: Any,
        attr: Any,
        capabilities: Capabilities,
        iwarp: bool,
        on_empty: Callable[[], object],
    ) -> None:
        self.name, self.verbs, self.pointer = name, verbs, pointer
        self.attr, self.capabilities, self.iwarp = attr, capabilities, iwarp
        self.provider = provider_of(attr.vendor_id)
        self.gpus = ffi.new("struct kernel_gpus *")
        lib.kernel_attach(ffi.addressof(self.gpus, "guard"))
        self.removed = False
        self.lock = threading.RLock()
        self.handles: dict[Any, None] = {}
        """Every `Handle`, oldest first."""
        self.queue_pairs = weakref.WeakValueDictionary[int, Any]()
        """Each `KernelQueuePair` by its number."""
        self._queues = weakref.WeakValueDictionary[Any, Any]()
        self._on_empty = on_empty
        self._generation = service.generation
        self._vectors = itertools.count(os.getpid())  # So that processes spread out too.

    @property
    def inherited(self) -> bool:
        return self._generation != service.generation

    def next_vector(self) -> int:
        """The interrupt for a new completion queue. They take turns, and so do their cores."""
        return next(self._vectors) % max(int(self.pointer.num_comp_vectors), 1)

    def name_queue(self, pointer: Any, queue: object) -> None:
        """Let events name a queue pair, a completion queue or a shared receive queue."""
        self._queues[_address(pointer)] = queue

    def queue_at(self, pointer: Any) -> Any:
        return self._queues.get(_address(pointer))

    def forget(self, handle: object) -> None:
        with self.lock:
            del self.handles[handle]
        if not self.handles:
            self._on_empty()

    def mark_removed(self) -> list[Any]:
        """Refuse new handles, and return those that there are, newest first."""
        with self.lock:
            self.removed = True
            return list(reversed(self.handles))


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))
