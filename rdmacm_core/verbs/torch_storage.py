"""Keeps a torch tensor's memory in place while a view of it lives.

A DLPack capsule holds a tensor but not its memory, which `resize_()` and `share_memory_()` free.
So for as long as there are views, the storage lends us its allocation, and holds a stand-in with
the same address that owns nothing and cannot be resized. Growing it is then refused, and moving it
leaves the old memory with us.
"""

import sys
import threading
import weakref
from typing import Any

_lock = threading.RLock()  # A finalizer may run on a thread that holds it.
_loans: "weakref.WeakKeyDictionary[Any, _Loan]" = weakref.WeakKeyDictionary()


class _Loan:
    def __init__(self) -> None:
        self._borrowers = 0
        self._allocation: Any = None

    def begin(self, torch: Any, storage: Any) -> None:
        self._borrowers += 1
        if self._allocation is None:
            other = torch._C._construct_storage_from_data_pointer(
                storage.data_ptr(), storage.device, storage.nbytes()
            )
            storage._swap_data_ptr_(other)
            self._allocation = other

    def end(self, storage: Any) -> None:
        with _lock:
            self._borrowers -= 1
            if not self._borrowers:
                allocation, self._allocation = self._allocation, None
                if allocation.data_ptr() == storage.data_ptr():
                    storage._swap_data_ptr_(allocation)


def hold_memory(tensor: object, holder: object) -> None:
    """If `tensor` is torch's, keep its memory allocated until `holder` is collected."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return
    storage = tensor.untyped_storage()
    # Shared memory neither grows nor moves, and old versions of torch cannot lend.
    if storage.is_shared() or not hasattr(storage, "_swap_data_ptr_"):
        return
    with _lock:
        loan = _loans.setdefault(storage, _Loan())
        loan.begin(torch, storage)
    weakref.finalize(holder, loan.end, storage).atexit = False
