"""Keeps a torch tensor's memory in place while we use it, on the CPU or a GPU.

Holding a tensor does not hold its memory, which `resize_()`, `share_memory_()` and `t.data = x` all
free. So we hold the storage, and borrow its allocation. The storage gets a substitute with the same
address, which owns nothing and cannot be resized. Growing it is then refused, and moving it leaves
the old memory with us.

`t.numpy()` forbids resizing by the same flag, so one that was called during the loan leaves no
trace but for one more tensor on the storage. If such a tensor may exist, the loan just goes on.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from rdmacm_core.errors import InvalidState

_lock = threading.RLock()  # A finalizer may run on a thread that holds it.
_loans: "weakref.WeakKeyDictionary[Any, _Loan]" = weakref.WeakKeyDictionary()


class _Loan:
    def __init__(self) -> None:
        self._borrowers = 0
        self._allocation: Any = None
        self._known = weakref.WeakValueDictionary[int, Any]()
        self.harmless_strangers = 0
        """How many tensors that we do not know may share the storage when the loan ends."""

    def begin(self, storage: Any, tensor: Any, *aliases: Any) -> None:
        self._borrowers += 1
        known = tensor, tensor._base, *aliases
        self._known.update({id(each): each for each in known if each is not None})
        if self._allocation is None:
            other = sys.modules["torch"]._C._construct_storage_from_data_pointer(
                storage.data_ptr(), storage.device, storage.nbytes()
            )
            self.harmless_strangers = self._strangers(storage)
            storage._swap_data_ptr_(other)
            self._allocation = other

    def end(self, storage: Any) -> None:
        with _lock:
            self._borrowers -= 1
            if self._borrowers:
                return
            if self._allocation.data_ptr() != storage.data_ptr():
                self._allocation = None
            elif self._strangers(storage) <= self.harmless_strangers:
                allocation, self._allocation = self._allocation, None
                storage._swap_data_ptr_(allocation)

    def _strangers(self, storage: Any) -> int:
        if storage.device.type != "cpu":  # numpy can view no other.
            return 0
        known = sum(tensor.untyped_storage() is storage for tensor in self._known.values())
        return int(sys.modules["torch"]._C._storage_Use_Count(storage._cdata)) - known - 1


def is_tensor(thing: object) -> bool:
    """Whether it is torch's. This never imports torch."""
    return isinstance(thing, getattr(sys.modules.get("torch"), "Tensor", ()))


def hold_memory(tensor: Any, holder: object, *aliases: Any) -> None:
    """If `tensor` is torch's, keep its memory allocated until `holder` is collected.

    `aliases` are tensors that the caller has made on the same storage.
    """
    if not is_tensor(tensor):
        return
    storage = tensor.untyped_storage()
    # Shared memory neither grows nor moves, and old versions of torch cannot lend.
    shared = storage.device.type == "cpu" and storage.is_shared()
    if shared or not hasattr(storage, "_swap_data_ptr_"):
        weakref.finalize(holder, lambda _: None, storage).atexit = False
        return
    with _lock:
        loan = _loans.setdefault(storage, _Loan())
        loan.begin(storage, tensor, *aliases)
    weakref.finalize(holder, loan.end, storage).atexit = False


def placement_check(tensor: Any) -> Callable[[], None] | None:
    """For a region of a torch tensor, return a call that raises once the tensor has left it."""
    if not is_tensor(tensor) or not tensor.numel():
        return None
    storage = tensor.untyped_storage()
    if loan := _loans.get(storage):
        # A region lasts long enough for a numpy view to take the place of a tensor that has gone.
        loan.harmless_strangers = 0
    tensor_ref, address = weakref.ref(tensor), tensor.data_ptr()
    storage_ref, start = weakref.ref(storage), storage.data_ptr()

    def check() -> None:
        tensor, storage = tensor_ref(), storage_ref()
        if (storage is not None and storage.data_ptr() != start) or (
            tensor is not None and tensor.data_ptr() != address
        ):
            raise InvalidState(
                "the tensor has moved to other memory since it was registered, as after "
                "share_memory_() or tensor.data = ...; close the region and register it again"
            )

    return check
