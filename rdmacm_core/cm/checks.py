"""Checks of a user's arguments against Linux's rules and a device's limits."""

import errno
import socket
from typing import Any

from rdmacm_core.address import Address
from rdmacm_core.cm.dispatch import Binding
from rdmacm_core.cm.states import State
from rdmacm_core.errors import InvalidArgument, InvalidState, Unsupported
from rdmacm_core.events import ConnParam, Ece, Option, checked_private_data
from rdmacm_core.verbs import BufferLike, Capabilities, Device, QpType, QueuePair

_NUMERIC_OPTIONS = {Option.TOS: 255, Option.ACK_TIMEOUT: 31}


def private_data_limit(capabilities: Capabilities, datagrams: bool, call: str) -> int:
    if call == "connect":
        return (
            capabilities.max_datagram_connect_data if datagrams else capabilities.max_connect_data
        )
    if datagrams:
        return capabilities.max_datagram_reply_data
    return capabilities.max_accept_data if call == "accept" else capabilities.max_reject_data


def checked_param(
    call: str,
    binding: Binding,
    qp: QueuePair | None,
    request: ConnParam | None,
    *,
    private_data: BufferLike,
    responder_resources: int | None,
    initiator_depth: int | None,
    retry_count: int,
    rnr_retry_count: int,
    qp_num: int | None,
    ece: Ece | None,
) -> ConnParam:
    """What "connect" says to the peer, or "accept" in answer to its `request`."""
    device, datagrams = binding.transport_id.device, binding.owner.qp_type is QpType.UD
    assert device is not None
    capabilities = device.capabilities
    room = private_data_limit(capabilities, datagrams, call)
    private_data = checked_private_data(private_data, room, call, binding.fabric)
    if qp is not None:
        qp_num = qp.qp_num
    elif qp_num is None and (call == "accept" or not datagrams):
        raise InvalidState(f"{call} needs a QP: call create_qp, or pass qp_num")
    elif not datagrams:
        capabilities.require("external_qp", device.name)
    if ece is not None:
        _check_ece(ece, device, qp is None and not datagrams)
    limit = capabilities.max_read_depth
    served, started = limit, limit
    if request is not None:
        served, started = request.responder_resources, request.initiator_depth
    return ConnParam(
        private_data,
        _checked_depth("responder_resources", responder_resources, served, limit),
        _checked_depth("initiator_depth", initiator_depth, started, limit),
        _checked_retries("retry_count", retry_count),
        _checked_retries("rnr_retry_count", rnr_retry_count),
        srq=qp is not None and qp.init.srq is not None,
        qp_num=qp_num or 0,
        ece=ece,
    )


def _checked_depth(name: str, depth: int | None, default: int, limit: int) -> int:
    """None, or 0xFF as in librdmacm, asks for the default."""
    if depth is None or depth == 0xFF:
        return min(default, limit)
    if not 0 <= depth <= limit:
        raise InvalidArgument(f"{name} must be from 0 to {limit} on this device, not {depth}")
    return depth


def _checked_retries(name: str, count: int) -> int:
    if count < 0:
        raise InvalidArgument(f"{name} must be from 0 to 7, not {count}")
    return min(count, 7)


def _check_ece(ece: Ece, device: Device, has_external_qp: bool) -> None:
    if not (isinstance(ece, Ece) and 0 < ece.vendor_id < 1 << 24 and 0 <= ece.options < 1 << 32):
        raise InvalidArgument(
            f"ece must be an Ece with a vendor_id of 24 bits, not 0, and options of 32, not {ece!r}"
        )
    if not has_external_qp:
        raise InvalidArgument("ece is for a connected QP of your own, in place of create_qp")
    device.capabilities.require("ece", device.name)


def checked_qp_type(wanted: QpType | None, datagrams: bool, device: Device) -> QpType:
    if wanted is None:
        return QpType.UD if datagrams else QpType.RC
    if wanted not in ((QpType.UD,) if datagrams else (QpType.RC, QpType.UC)):
        fits = "UD" if datagrams else "RC or UC"
        raise InvalidArgument(f"an id in this port space takes a QP of type {fits}, not {wanted!r}")
    if wanted == QpType.UC:
        device.capabilities.require("unreliable_connections", device.name)
    return QpType(wanted)


def check_families(local: Address, peer: Address) -> None:
    if socket.AF_UNSPEC not in (local.family, peer.family) and local.family != peer.family:
        raise InvalidArgument(f"source {local.host} and destination {peer.host} differ in family")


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
