"""The errors for what the Messenger makes of a call."""

import errno

from rdmacm_core.errors import (
    BufferTooSmall,
    InvalidArgument,
    InvalidState,
    RdmaOSError,
    Timeout,
    Unsupported,
)
from rdmacm_core.messaging import _native
from rdmacm_core.messaging._native import Failure
from rdmacm_core.runtime.waiting import deadline_after


def call_error(
    failure: Failure, subject: object, call: str, timeout: float | None, framed: bool
) -> RdmaOSError:
    """For any failure but the connection's end."""
    outcome, size = failure.args
    match outcome:
        case _native.OUTCOME_TOO_LARGE:
            whose = "the peer's max_message_size" if framed else "the device's"
            return InvalidArgument(f"the message is above {whose} limit of {size}", errno.EMSGSIZE)
        case _native.OUTCOME_BUFFER_TOO_SMALL:
            return BufferTooSmall(f"the next message has {size} bytes, and does not fit", size=size)
        case _native.OUTCOME_WOULD_BLOCK:
            return Timeout(f"{call} on {subject} would have to wait for the peer", errno.EAGAIN)
        case _native.OUTCOME_NO_MEMORY:
            return RdmaOSError(f"there is no memory, or none to lock, for {call}", errno.ENOMEM)
        case _native.OUTCOME_TOO_MANY:
            limit = _native.MOST_OPEN_TRANSFERS
            message = f"{subject} has {limit} open transfers, which is the limit"
            return RdmaOSError(message, errno.ENOBUFS)
        case _native.OUTCOME_STALE:
            return InvalidArgument(
                f"the peer has no export for the token of pair {size}: it was revoked, its region "
                "was closed, or it is another connection's",
                errno.EACCES,
            )
        case _native.OUTCOME_FORBIDDEN:
            return InvalidArgument(
                f"the token of pair {size} does not allow a {call}", errno.EACCES
            )
        case _native.OUTCOME_OUTSIDE:
            return InvalidArgument(
                f"the token of pair {size} reaches beyond what was exported", errno.EACCES
            )
        case _native.OUTCOME_UNREACHABLE:
            return Unsupported(
                f"no rail of {subject} can reach the memory of pair {size} at both ends, as a soft "
                "backend cannot reach a GPU's"
            )
        case _native.FAILURE_OTHER_LOOP:
            return InvalidState("the connection is in use on another event loop")
    deadline_after(timeout)  # This raises if it was the timeout that was at fault.
    return timed_out(subject, call, timeout)


def timed_out(subject: object, call: str, timeout: float | None) -> Timeout:
    return Timeout(f"{call} on {subject} timed out after {timeout or 0:g} s")
