"""Registered memory and `fork`.

Before Linux 5.12 a fork may move a pinned page from under the adapter, unless the page is kept from
the child. `RDMAV_FORK_SAFE` does that to every page that a region touches, neighbours included, so
the child crashes if the heap was among them.
"""

import functools
import logging
import mmap
from typing import Any

from rdmacm_core.kernel._native import lib
from rdmacm_core.verbs.buffers import address_of


def own_pages(size: int) -> memoryview:
    """Memory with no neighbours. It is a shared mapping, whose pages no fork ever moves."""
    pages = mmap.mmap(-1, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE, mmap.MAP_SHARED)
    return memoryview(pages)


def warn_if_children_would_crash(verbs: Any, view: memoryview) -> None:
    if (
        _hides_pages(verbs)
        and not isinstance(view.obj, mmap.mmap)
        and (address_of(view) | len(view)) % mmap.PAGESIZE
    ):
        _warn()


@functools.cache
def _hides_pages(verbs: Any) -> bool:
    """libibverbs asks the kernel by netlink each time. The first registration settles it."""
    status = verbs.ibv_is_fork_initialized
    return bool(status and status() == lib.IBV_FORK_ENABLED)


@functools.cache
def _warn() -> None:
    logging.getLogger("rdmacm.kernel").warning(
        "RDMAV_FORK_SAFE takes each page that a region touches away from forked children, and a "
        "buffer that was just registered shares its pages with other objects, so a child that does "
        "not exec may crash; register memory from mmap.mmap(-1, size) instead (this is logged once)"
    )
