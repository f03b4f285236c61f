"""Errors for a process that has run out of descriptors or memory while making a connection."""

import errno

from rdmacm_core.errors import RdmaError, RdmaOSError

_SHORTAGES = {
    errno.EMFILE: "this process has no descriptor left; raise `ulimit -n`",
    errno.ENFILE: "this host has no descriptor left; raise fs.file-max",
    errno.ENOSPC: "this user may watch no more descriptors; raise fs.epoll.max_user_watches",
    errno.ENOBUFS: "there is no buffer space left",
    errno.ENOMEM: "there is no memory left",
}


def as_rdma_error(error: BaseException) -> RdmaError | None:
    """An error of ours for one that is ours already or is a shortage, with the remedy.

    None stands for anything else, such as what a signal handler raised, which must pass unchanged.
    """
    code = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if isinstance(error, RdmaError):
        lacks_remedy = code == errno.EMFILE and "ulimit" not in str(error)
        return RdmaOSError(f"{error}; raise `ulimit -n`", code) if lacks_remedy else error
    return RdmaOSError(_SHORTAGES[code], code) if code in _SHORTAGES else None
