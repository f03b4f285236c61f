"""What the backend needs of torch and has no public name. The tests cover each supported torch."""

from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame

T = TypeVar("T")
_UNPROFILED = nullcontext()

HAS_PYTHON_BACKENDS: bool = torch.__version__ >= (2, 14)
"""Before that, torch's `Backend` has no constructor for a Python class to call."""

BackendOptions = c10d.Backend.Options


class _BackendInName:
    """All that torch 2.13 gets for a backend. Only its Python code ever sees it."""

    def __init__(self, rank: int, size: int) -> None:
        pass

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # `_set_pg_timeout` passes over any CPU backend but gloo. Nothing else asks.
        return dist.ProcessGroupGloo


Backend: Any = c10d.Backend if HAS_PYTHON_BACKENDS else _BackendInName


def attach(backend: Any, group: Any) -> None:
    """Make `backend` the group's for CPU tensors, as far as this torch can."""
    custom = dist.ProcessGroup.BackendType.CUSTOM
    group._register_backend(torch.device("cpu"), custom, backend if HAS_PYTHON_BACKENDS else None)
    if HAS_PYTHON_BACKENDS:
        group._set_default_backend(custom)


def is_mixed(options: Any) -> bool:
    """Whether the group that torch is making has another backend, for another device."""
    return HAS_PYTHON_BACKENDS and bool(options.process_group._get_backend_name() != "custom")


def untraced(cls: type[T]) -> type[T]:
    """Keep `torch.compile` out of a class's methods, and out of all that they call.

    `torch.compiler.disable` would load Dynamo, which takes as long as loading torch itself.
    """
    skip = eval_frame._FrameAction.SKIP
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(method.__code__, strategy)
    return cls


def profiled(call: str) -> AbstractContextManager[object]:
    """An event for torch's profiler, if that is on, named by the first word of `call`.

    It ends on the caller's thread: one that ends after the profiler has stopped corrupts memory.
    """
    if not torch.autograd._profiler_enabled():
        return _UNPROFILED
    return torch.profiler.record_function(f"rdmacm:{call.partition(' ')[0]}")  # type: ignore[no-any-return]
