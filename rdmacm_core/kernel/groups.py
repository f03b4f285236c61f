"""The multicast groups of one kernel id."""

import errno
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from rdmacm_core.address import Address
from rdmacm_core.errors import InvalidArgument, RdmaError, RdmaOSError
from rdmacm_core.events import EventType
from rdmacm_core.kernel.channel import CmEvent, RawId
from rdmacm_core.kernel.queues import KernelQueuePair
from rdmacm_core.transport.contract import IdOwner
from rdmacm_core.verbs import AhAttr

_join_numbers = itertools.count(1)


@dataclass(slots=True)
class _Join:
    group: Address
    send_only: bool
    attached: tuple[KernelQueuePair, AhAttr] | None = None


class Groups:
    """librdmacm does not know the id's QP, so attaching it to a group is our job."""

    def __init__(self, owner: IdOwner, to_sockaddr: Callable[[Address], bytes]) -> None:
        self._owner = owner
        self._to_sockaddr = to_sockaddr
        self._joins: dict[int, _Join] = {}

    def join(self, raw: RawId, group: Address, send_only: bool) -> None:
        if not group.opaque and not (group.packed and _is_multicast(group.packed)):
            raise InvalidArgument(f"{group.host} is not a multicast address")
        if any(group == join.group for join in self._joins.values()):
            raise RdmaOSError(f"the id has already joined {group.host}", errno.EADDRINUSE)
        number = next(_join_numbers)
        raw.join(self._to_sockaddr(group), send_only, number)
        self._joins[number] = _Join(group, send_only)

    def leave(self, raw: RawId, group: Address) -> None:
        number = next((key for key, join in self._joins.items() if join.group == group), 0)
        if not number:
            raise RdmaOSError(f"the id has not joined {group.host}", errno.EADDRNOTAVAIL)
        if attached := self._joins.pop(number).attached:
            with suppress(RdmaError):
                attached[0].detach(attached[1])
        raw.leave(self._to_sockaddr(group))

    def on_event(self, raw: RawId, qp: KernelQueuePair | None, event: CmEvent) -> None:
        if (join := self._joins.get(event.group)) is None:
            return
        group = join.group
        type, status, attr = event.type, event.status, event.param.ah_attr
        detail = f"cannot join {group.host}: {os.strerror(abs(status))}" if status else ""
        if not status and attr and qp and not join.send_only:
            try:
                qp.attach(attr)
                join.attached = qp, attr
            except RdmaOSError as error:
                type, status, detail = EventType.MULTICAST_ERROR, -(error.errno or 0), str(error)
        if status:
            with suppress(RdmaError):
                self.leave(raw, group)
        self._owner.report(type, status, event.param, detail=detail, group=group)


def _is_multicast(packed: bytes) -> bool:
    return packed[0] >> 4 == 0xE if len(packed) == 4 else packed[0] == 0xFF
