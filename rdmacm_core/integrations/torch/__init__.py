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


def _create_group(group: Any, backend_options: object) -> Any:
    from rdmacm_core.integrations.torch.group import RdmaGroup

    world = group.global_ranks_in_group or range(group.group_size)
    return RdmaGroup(group.store, group.group_rank, world, group.timeout)
