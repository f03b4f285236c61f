"""Checks of a user's arguments against Linux's rules and a device's limits."""

import errno
from typing import Any

from rdmacm_core.cm.states import State
from rdmacm_core.errors import InvalidArgument, InvalidState, Unsupported
from rdmacm_core.events import Option
from rdmacm_core.verbs import Capabilities, QpType

_NUMERIC_OPTIONS = {Option.TOS: 255, Option.ACK_TIMEOUT: 31}


def private_data_limit(capabilities: Capabilities, qp_type: QpType, call: str) -> int:
    if qp_type is QpType.UD:
        if call == "connect":
            return capabilities.max_datagram_connect_data
        return capabilities.max_datagram_reply_data
    limit: int = getattr(capabilities, f"max_{call}_data")
    return limit


def checked_depth(name: str, depth: int | None, default: int, limit: int) -> int:
    """None, or 0xFF as in librdmacm, asks for the default."""
    if depth is None or depth == 0xFF:
        return min(default, limit)
    if not 0 <= depth <= limit:
        raise InvalidArgument(f"{name} must be from 0 to {limit} on this device, not {depth}")
    return depth


def checked_retries(name: str, count: int) -> int:
    if count < 0:
        raise InvalidArgument(f"{name} must be from 0 to 7, not {count}")
    return min(count, 7)


def checked_option(option: Option, value: Any, state: State, qp_type: QpType) -> Any:
    if not isinstance(option, Option):
        known = ", ".join(f"Option.{known.name}" for known in Option)
        raise Unsupported(f"{option!r} is not an option; there are {known}", errno.ENOSYS)
    if option in _NUMERIC_OPTIONS:
        most = _NUMERIC_OPTIONS[option]
        if not isinstance(value, int) or not 0 <= value <= most:
            raise InvalidArgument(f"{option.name} must be from 0 to {most}, not {value!r}")
    elif option is not Option.IB_PATH:
        if not isinstance(value, int):
            raise InvalidArgument(f"{option.name} must be True or False, not {value!r}")
        value = bool(value)
    if option is Option.ACK_TIMEOUT and qp_type is not QpType.RC:
        raise InvalidArgument("ACK_TIMEOUT is only for connected ids")
    fits = {
        Option.REUSEADDR: state is not State.LISTEN if value else state is State.IDLE,
        Option.AFONLY: state in (State.IDLE, State.ADDR_BOUND),
        Option.IB_PATH: state is State.ADDR_RESOLVED,
    }
    if not fits.get(option, True):
        raise InvalidState(f"{option.name} cannot be changed in state {state.name}")
    return value
