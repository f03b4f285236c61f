"""What the wrappers of the core's C objects share."""

import errno
import os
from typing import Any

from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError
from rdmacm_core.soft._native import lib

_TABLE = lib.soft_api_table()


def api() -> Any:
    """The `const struct soft_api *` for an engine, as a cffi `void *`."""
    return _TABLE


def created(pointer: Any, what: str) -> Any:
    if not pointer:
        raise RdmaOSError(f"cannot allocate a {what}", errno.ENOMEM)
    return pointer


def failure(result: int, what: str) -> RdmaOSError:
    """The error for a negative result of a call on a `what`."""
    match -result:
        case errno.EBADF:
            return InvalidState(f"the {what} is closed, or was inherited through fork")
        case errno.EINVAL:
            return InvalidState(f"the {what} is not in a state to take this request")
        case errno.E2BIG:
            return InvalidArgument(f"more scatter entries than the {what} was made for")
        case errno.ENOMEM:
            return RdmaOSError(f"the {what} is full", errno.ENOMEM)
        case code:
            return RdmaOSError(f"the {what} failed: {os.strerror(code)}", code)
