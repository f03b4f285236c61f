"""Turns an event that reports a failure into the exception for it."""

import errno
import os

from rdmacm_core.cm.events import Event, EventType, PortSpace
from rdmacm_core.errors import (
    ConnectionClosed,
    DeviceRemoved,
    RdmaOSError,
    Refused,
    Rejected,
    Timeout,
    Unreachable,
)


def cause_of(event: Event) -> str:
    if event.detail:
        return event.detail
    if event.type is EventType.DEVICE_REMOVAL:
        return "the device was removed"
    if event.refused:
        return "nobody listens there"
    if event.type is EventType.REJECTED:
        return "the peer rejected the request"
    if event.status < 0:
        return os.strerror(-event.status)
    if event.type is EventType.DISCONNECTED:
        return "the peer disconnected"
    return f"{event.type.name} with status {event.status}"


def error_for(event: Event, step: str) -> RdmaOSError:
    """`step` says what was being done, to whom and on which fabric."""
    message = f"{step}: {cause_of(event)}"
    code = -event.status if event.status < 0 else None
    declined_datagram = event.status > 0 and event.id.port_space in (PortSpace.UDP, PortSpace.IPOIB)
    if event.refused:
        return Refused(message, status=event.status)
    if event.type is EventType.REJECTED or declined_datagram:
        return Rejected(message, status=event.status, private_data=event.private_data)
    if event.type is EventType.DEVICE_REMOVAL:
        return DeviceRemoved(message)
    if event.type is EventType.DISCONNECTED:
        return ConnectionClosed(message)
    if code == errno.ETIMEDOUT:
        return Timeout(message)
    return Unreachable(message, code)
