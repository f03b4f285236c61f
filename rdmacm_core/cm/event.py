"""An event as its user gets it, and the words and the exception for one that is a failure."""

import errno
import os
from typing import Generic, NamedTuple, Protocol, TypeVar

from rdmacm_core.address import Address
from rdmacm_core.cm.states import State
from rdmacm_core.errors import (
    ConnectionClosed,
    DeviceRemoved,
    RdmaOSError,
    Refused,
    Rejected,
    Timeout,
    Unreachable,
)
from rdmacm_core.events import ConnParam, EventType, PortSpace


class AnyId(Protocol):
    """What events and their sinks know of a `CmId`."""

    @property
    def state(self) -> State: ...

    @property
    def port_space(self) -> PortSpace: ...

    def close(self) -> None: ...


Id = TypeVar("Id", bound=AnyId)


class EventOf(NamedTuple, Generic[Id]):
    """An event of some kind of id. `Event`, which is `EventOf[CmId]`, is the public name."""

    type: EventType
    """What happened."""
    id: Id
    """For CONNECT_REQUEST, the new child."""
    status: int = 0
    """As on Linux: a negative errno, or a positive REJ reason or SIDR status."""
    param: ConnParam = ConnParam()
    """What the peer said, for the events of a handshake."""
    detail: str = ""
    """The status in words, with a remedy where there is one."""
    refused: bool = False
    """The request reached no application: nobody listens there."""
    listen_id: Id | None = None
    """The listener, for a CONNECT_REQUEST."""
    group: Address | None = None
    """The multicast group that the event is about."""
    arg: int = 0
    """What `CmId.write_event` was given, in a USER event."""

    @property
    def private_data(self) -> bytes:
        """What the peer sent with its request, reply or rejection."""
        return self.param.private_data

    @property
    def cause(self) -> str:
        """Why the attempt or the connection ended, in words, also where `detail` is empty."""
        if self.detail:
            return self.detail
        if self.type is EventType.DEVICE_REMOVAL:
            return "the device was removed"
        if self.refused:
            return "nobody listens there"
        if self.type is EventType.REJECTED:
            return "the peer rejected the request"
        if self.status < 0:
            return os.strerror(-self.status)
        if self.type is EventType.DISCONNECTED:
            return "the peer disconnected"
        return f"{self.type.name} with status {self.status}"

    def to_error(self, step: str) -> RdmaOSError:
        """The exception for a failure. Its message is `step`, a colon and the cause."""
        message = f"{step}: {self.cause}"
        code = -self.status if self.status < 0 else None
        datagram = self.id.port_space in (PortSpace.UDP, PortSpace.IPOIB)
        if self.refused:
            return Refused(message, status=self.status)
        if self.type is EventType.REJECTED or (datagram and self.status > 0):
            return Rejected(message, status=self.status, private_data=self.private_data)
        if self.type is EventType.DEVICE_REMOVAL:
            return DeviceRemoved(message)
        if self.type is EventType.DISCONNECTED:
            return ConnectionClosed(message)
        if code == errno.ETIMEDOUT:
            return Timeout(message)
        return Unreachable(message, code)
