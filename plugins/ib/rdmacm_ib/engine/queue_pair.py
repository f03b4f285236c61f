"""RC, UC and UD queue pairs, driven by `modify` as a real adapter's are."""

import errno
import os
from collections.abc import Callable, Sized
from enum import IntEnum
from typing import Any, Protocol

from rdmacm_core.errors import InvalidArgument, InvalidState, RdmaOSError, Unsupported
from rdmacm_core.soft import SoftDomain, SoftQueuePair
from rdmacm_core.transport import Notification, service
from rdmacm_core.verbs import AhAttr, AsyncEventType, QpAttr, QpAttrMask, QpInit, QpState, QpType
from rdmacm_ib.engine._native import ffi, lib
from rdmacm_ib.engine.paths import NO_PATH, pack_path, unpack_path
from rdmacm_ib.engine.qp_numbers import QpNumbers

MULTICAST_QPN = 0xFFFFFF
"""The QP number to which a datagram for a group is sent."""


class MigrationState(IntEnum):
    """The values of `QpAttr.path_mig_state`."""

    MIGRATED = 0
    """There is no alternate path to fall back on."""
    REARM = 1
    """One is loaded, and no packet has yet shown that the peer has one too."""
    ARMED = 2


_M = QpAttrMask
_STATE, _AV, _ALT_PATH = int(_M.STATE), int(_M.AV), int(_M.ALT_PATH)
_INIT = _M.PKEY_INDEX | _M.PORT
_RTR = _M.AV | _M.PATH_MTU | _M.DEST_QPN | _M.RQ_PSN
_RESPONDER = _M.MAX_DEST_RD_ATOMIC | _M.MIN_RNR_TIMER
_REQUESTER = _M.MAX_QP_RD_ATOMIC | _M.RETRY_CNT | _M.RNR_RETRY | _M.TIMEOUT
_TYPES = QpType.RC, QpType.UC, QpType.UD
# The attributes that each legal transition needs on each type, as in ibv_modify_qp(3).
_REQUIRED: dict[tuple[QpType, QpState, QpState], int] = {
    (kind, before, after): int(mask)
    for (before, after), masks in {
        (QpState.RESET, QpState.RESET): (0, 0, 0),
        (QpState.ERR, QpState.RESET): (0, 0, 0),
        (QpState.RESET, QpState.INIT): (*[_INIT | _M.ACCESS_FLAGS] * 2, _INIT | _M.QKEY),
        (QpState.INIT, QpState.INIT): (0, 0, 0),
        (QpState.INIT, QpState.RTR): (_RTR | _RESPONDER, _RTR, 0),
        (QpState.RTR, QpState.RTS): (_M.SQ_PSN | _REQUESTER, _M.SQ_PSN, _M.SQ_PSN),
        (QpState.RTS, QpState.RTS): (0, 0, 0),
    }.items()
    for kind, mask in zip(_TYPES, masks, strict=True)
}


class Host(Protocol):
    """What a queue pair needs of its `Adapter`."""

    name: str
    native: Any
    generation: int
    qp_numbers: QpNumbers

    @property
    def ports(self) -> Sized: ...
    def hold(self) -> None: ...
    def release(self) -> None: ...
    def join(self, gid: bytes) -> None: ...
    def leave(self, gid: bytes) -> None: ...


class AdapterQueuePair(SoftQueuePair):
    """Made in RESET by `ProtectionDomain.create_qp` on an `Adapter`."""

    def __init__(self, pd: SoftDomain, init: QpInit, adapter: Host) -> None:
        if init.qp_type not in _TYPES:
            raise Unsupported(f"device {adapter.name} has only RC, UC and UD queue pairs")
        self.on_notification: Callable[[Notification], object] = lambda what: None
        """Hears COMM_EST (the first packet arrived in RTR) and PATH_MIG (the alternate path took
        over), with `service.lock` held."""
        self._adapter = adapter
        self._last_status = ffi.new("struct ib_qp_status *")
        self._groups: set[bytes] = set()
        adapter.hold()
        try:
            while lib.ib_qp_exists(adapter.native, number := next(adapter.qp_numbers)):
                pass
            super().__init__(pd, init, ffi.cast("void *", adapter.native), number)
        except BaseException:
            adapter.release()
            raise
        self._open = True
        if not lib.ib_qp_attach(self.native, init.qp_type):
            self.close()
            raise MemoryError

    def modify(self, attr: QpAttr) -> None:
        """As `ibv_modify_qp`. Without STATE in the mask, the QP stays in its state.

        ALT_PATH loads an alternate path and PATH_MIG_STATE re-arms, together or apart, in RTS
        too. MIGRATED forces a loaded alternate path to take over.
        """
        mask = int(attr.mask)
        before = self.state
        after = attr.qp_state if mask & _STATE else before
        if after == QpState.ERR and mask & _STATE:
            self.set_error()
            return
        required = _REQUIRED.get((self.init.qp_type, before, after))
        if required is None:
            raise InvalidState(f"a QP cannot go from {before.name} to {QpState(after).name}")
        if missing := required & ~mask:
            raise InvalidArgument(f"{before.name} to {after.name} needs {QpAttrMask(missing).name}")
        try:
            packed = ffi.new("struct ib_qp_attr *", self._fields(attr, mask, after))
        except OverflowError as error:
            raise InvalidArgument(f"a QP attribute is out of range: {error}") from None
        if problem := lib.ib_qp_modify(self.native, before, packed):
            raise InvalidArgument(f"cannot modify the QP: {ffi.string(problem).decode()}")

    def _fields(self, attr: QpAttr, mask: int, state: QpState) -> tuple[Any, ...]:
        """In the order of `struct ib_qp_attr`."""
        ports = len(self._adapter.ports)
        path = pack_path(attr.ah_attr, ports) if mask & _AV and attr.ah_attr else NO_PATH
        alternate = attr.alt_ah_attr if mask & _ALT_PATH else None
        return (
            *(mask, state, attr.qp_access_flags, attr.pkey_index, attr.port_num, attr.qkey),
            *(attr.path_mtu, attr.dest_qp_num, attr.rq_psn, attr.sq_psn, attr.max_rd_atomic),
            *(attr.max_dest_rd_atomic, attr.min_rnr_timer, attr.timeout, attr.retry_cnt),
            *(attr.rnr_retry, attr.alt_pkey_index, attr.alt_port_num, attr.alt_timeout),
            *(attr.path_mig_state, path, pack_path(alternate, ports) if alternate else NO_PATH),
        )

    def tolerate_pauses(self, seconds: float) -> None:
        """Let the peer be silent for this long before timeouts begin to use up the retries.

        A software peer stops answering while its process is paused. Retries still run out on
        schedule if the peer is known to be gone, or answers and takes nothing. Raises
        `InvalidArgument` for a time that is negative or not finite.
        """
        self._check()
        if not 0 <= seconds < 1e9:
            raise InvalidArgument(f"a pause lasts 0 seconds or more, and not for ever: {seconds}")
        lib.ib_qp_set_patience(self.native, int(seconds * 1e9))

    def attach_multicast(self, gid: bytes) -> None:
        """Receive a group's datagrams on this UD QP. Attaching twice is attaching once."""
        if self.init.qp_type != QpType.UD or len(gid) != 16:
            raise InvalidArgument("only a UD queue pair can join a group, whose GID has 16 bytes")
        with service.lock:
            self._check()
            if gid in self._groups:
                return
            self._adapter.join(gid)
            if code := lib.ib_qp_join(self.native, gid):
                self._adapter.leave(gid)
                raise RdmaOSError(f"cannot attach to a group: {os.strerror(code)}", code)
            self._groups.add(gid)

    def detach_multicast(self, gid: bytes) -> None:
        """Closing the QP detaches it too, and this then does nothing."""
        with service.lock:
            if not self._is_open():
                return
            if gid not in self._groups:
                raise RdmaOSError("the queue pair is not in that group", errno.EADDRNOTAVAIL)
            self._groups.remove(gid)
            lib.ib_qp_leave(self.native, gid)
            self._adapter.leave(gid)

    @property
    def path(self) -> AhAttr:
        """The path now in use."""
        self._check()
        status = self._status()
        return unpack_path(ffi.buffer(ffi.addressof(status, "path"))[:])

    @property
    def migration_state(self) -> MigrationState:
        """Whether an alternate path is loaded and armed."""
        return MigrationState(self._status().migration)

    @property
    def retransmits(self) -> int:
        return int(self._status().retransmits)

    @property
    def failure(self) -> str:
        failure = self._status().failure
        return ffi.string(failure).decode() if failure else ""

    def _status(self) -> Any:
        """What the engine says of the QP; once it is closed, the last that it said."""
        if self._is_open():
            lib.ib_qp_query(self.native, self._last_status)
        return self._last_status

    def on_event(self, code: int, detail: int) -> None:
        established = code == lib.IB_EVENT_COMM_EST
        self._on_async_event(AsyncEventType.COMM_EST if established else AsyncEventType.PATH_MIG)
        self.on_notification(Notification.COMM_EST if established else Notification.PATH_MIG)

    def _is_open(self) -> bool:
        return self._open and self._adapter.generation == service.generation

    def _check(self) -> None:
        if not self._is_open():
            raise InvalidState("the queue pair is closed, or was inherited through fork")

    def close(self) -> None:
        with service.lock:
            self._status()
            super().close()
            if self._is_open():
                self._open = False
                while self._groups:
                    self._adapter.leave(self._groups.pop())
                self._adapter.release()
