"""The `torch.distributed` backend called "rdmacm". torch calls `register` through an entry point.

That happens in every program that imports torch, so the rest is loaded with the first group.
"""

from typing import Any

__all__ = ["register"]


def register() -> None:
    """Make "rdmacm" known to `init_process_group`. Calling it again does no harm.

    A program needs to call it only if `TORCH_DEVICE_BACKEND_AUTOLOAD=0` is set.
    """
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("rdmacm", _create_group, extended_api=True, devices=["cpu"])


def _create_group(options: Any, backend_options: object) -> Any:
    from rdmacm_core.integrations.torch.backend import RdmaBackend
    from rdmacm_core.integrations.torch.group import RdmaGroup
    from rdmacm_core.integrations.torch.internals import is_mixed

    store, rank, size = options.store, options.group_rank, options.group_size
    backend = RdmaBackend(
        store, rank, options.global_ranks_in_group or range(size), options.timeout
    )
    # Given a group, torch takes it in place of its own, and makes no other backend.
    return backend if is_mixed(options) else RdmaGroup(backend, store, rank, size)
