"""Loads libibverbs and librdmacm at run time, and turns their failures into our errors."""

import errno
import functools
import os
from typing import Any

from rdmacm_core.errors import InvalidArgument, RdmaOSError, Unsupported
from rdmacm_core.kernel._native import ffi, lib
from rdmacm_core.runtime.memlock import memlock_limit

INSTALL = "install rdma-core (Debian and Ubuntu: apt install librdmacm1 ibverbs-providers)"
MEMLOCK_REMEDY = (
    "raise it with `ulimit -l`, memlock in /etc/security/limits.conf, LimitMEMLOCK= in a systemd "
    "unit, or docker's --ulimit memlock=-1"
)
_KERNEL_ENOTSUPP = 524  # The kernel's own code, which leaks out now and then.
_NEWER = (
    *("ibv_reg_mr_iova2", "ibv_reg_dmabuf_mr", "ibv_is_fork_initialized"),
    *("ibv_query_ece", "ibv_set_ece", "rdma_set_local_ece", "rdma_get_remote_ece"),
)
"""Functions that rdma-core gained from release 28 on, and that we can do without."""

_first_user: dict[str, int] = {}


class Libraries:
    """`verbs` and `cm` hold the functions of native/abi.h. Neither library is ever unloaded."""

    def __init__(self, verbs_file: str, cm_file: str) -> None:
        self.verbs = _load("struct kernel_verbs_calls *", verbs_file)
        self.cm = _load("struct kernel_cm_calls *", cm_file)
        if _first_user.setdefault(cm_file, os.getpid()) != os.getpid():
            self.cm = _load_copy(self.cm)


def libraries() -> Libraries:
    return _libraries(
        os.environ.get("RDMACM_LIBIBVERBS", "libibverbs.so.1"),
        os.environ.get("RDMACM_LIBRDMACM", "librdmacm.so.1"),
    )


_libraries = functools.cache(Libraries)
os.register_at_fork(after_in_child=_libraries.cache_clear)


def _load(table_type: str, file: str) -> Any:
    library = lib.kernel_open(os.fsencode(file))
    if not library:
        why = os.fsdecode(ffi.string(lib.dlerror()))
        raise RdmaOSError(f"cannot load {file} ({why})", errno.ELIBACC)
    table = ffi.new(table_type)
    for name, field in ffi.typeof(table_type).item.fields:
        function = lib.dlsym(library, name.encode())
        if not function and name not in _NEWER:
            raise RdmaOSError(f"{file} is too old: it lacks {name}", errno.ELIBACC)
        setattr(table, name, ffi.cast(field.type, function))
    return table


def _load_copy(inherited: Any) -> Any:
    """A second instance of librdmacm, for a forked child.

    The first keeps the parent's device contexts for ever, and only their opener may use them.
    """
    path = ffi.string(lib.kernel_file_of(inherited.rdma_create_id))
    if (memory_file := lib.kernel_memory_file(b"librdmacm")) < 0:
        raise failure("copy librdmacm for a forked process")
    with open(memory_file, "wb") as copy, open(path, "rb") as original:
        copy.write(original.read())
        copy.flush()
        return _load("struct kernel_cm_calls *", f"/proc/{os.getpid()}/fd/{copy.fileno()}")


def failure(step: str, code: int | None = None) -> RdmaOSError:
    """The error for a call that returned `code`, or that left its cause in errno."""
    code = (ffi.errno if code in (None, -1) else abs(code or 0)) or errno.EIO
    if code in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EPROTONOSUPPORT, _KERNEL_ENOTSUPP):
        return Unsupported(f"cannot {step}: the device or kernel does not support it")
    return RdmaOSError(f"cannot {step}: {os.strerror(code)}", code)


def pinning_failure(step: str) -> RdmaOSError:
    """As `failure`, for a call that pins memory."""
    code = ffi.errno
    if code in (errno.ENOMEM, errno.EPERM) and (limit := memlock_limit()) is not None:
        return RdmaOSError(
            f"cannot {step}: this process may lock {limit} bytes in all (RLIMIT_MEMLOCK); "
            f"{MEMLOCK_REMEDY}",
            errno.ENOMEM,
        )
    return failure(step, code)


def check_range(name: str, value: int, least: int, most: int, device: str) -> None:
    if not least <= value <= most:
        raise InvalidArgument(f"{name} must be from {least} to {most} on {device}, not {value}")
