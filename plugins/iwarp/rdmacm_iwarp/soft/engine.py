"""The one door to the C engine: a queue pair that can be started on a socket."""

import errno
import os
import struct
import weakref
from collections.abc import Callable
from typing import Any

from rdmacm_core import InvalidArgument, InvalidState, RdmaOSError
from rdmacm_core.soft import SocketQueuePair, SoftDevice, SoftDomain, api, tracing
from rdmacm_core.transport import Address, Capabilities
from rdmacm_core.verbs import QpAttr, QpInit, QpState
from rdmacm_iwarp.soft._native import ffi, lib
from rdmacm_iwarp.soft.startup import Terms

if not lib.iwarp_init(api()):
    raise ImportError("the iWARP engine was built for another version of rdmacm_core.soft")

_READY = {
    None: lib.READY_NONE,
    "write": lib.READY_WRITE,
    "read": lib.READY_READ,
    "send": lib.READY_SEND,
}
# By layer, error type and code, as in enum fault.
_FAULTS = {
    0x0000: "a local error, such as a bad local key or a READ with a depth of 0",
    0x0100: "a READ with an invalid key",
    0x0101: "a READ outside its region",
    0x0102: "an access that the region does not permit",
    0x0205: "a wrong RDMAP version",
    0x0206: "an unexpected opcode",
    0x0207: "a READ response that ends too soon",
    0x0209: "a key that cannot be invalidated",
    0x1100: "a WRITE with an invalid key",
    0x1101: "a WRITE outside its region",
    0x1104: "a wrong DDP version",
    0x1201: "a wrong queue number",
    0x1202: "a SEND with no receive posted, or more READs than the agreed depth",
    0x1203: "a message out of sequence",
    0x1204: "a wrong message offset",
    0x1205: "a message that is too long for its receive",
    0x1206: "a wrong DDP version",
    0x2002: "a bad CRC",
    0x2003: "a bad frame length",
    0x2006: "a read depth that is too large",
    0x2007: "no ready-to-receive message in common",
}


def start_up_terminate(code: int) -> bytes:
    """The FPDU of a Terminate for an MPA error, when the engine has not been started."""
    frame = struct.pack("!HBB4xIIIBB2x", 22, 0x41, 0x47, 2, 1, 0, 0x20, code)
    return frame + lib.crc32c_by(0, frame, len(frame)).to_bytes(4, "little")


class Flow:
    """Shows a connection in RDMACM_TRACE. `start` hands it on to the engine."""

    def __init__(self, local: Address, peer: Address, initiator: bool) -> None:
        addresses = [list(local.packed), list(peer.packed)]
        self.native = ffi.new(
            "struct iwarp_flow *", (addresses, len(local.packed), (0, 0), (local.port, peer.port))
        )
        caller = int(not initiator)
        for side, flags in ((caller, 0x02), (1 - caller, 0x12), (caller, 0x10)):  # SYN to ACK
            lib.iwarp_trace_segment(self.native, side, flags, b"", 0)

    @classmethod
    def if_tracing(cls, local: Address, peer: Address, initiator: bool) -> "Flow | None":
        return cls(local, peer, initiator) if tracing() else None

    def record(self, data: bytes, *, received: bool) -> None:
        lib.iwarp_trace_segment(self.native, received, 0x18, data, len(data))


class IwarpQueuePair(SocketQueuePair):
    def __init__(self, pd: SoftDomain, init: QpInit, on_end: Callable[[], None] | None) -> None:
        engine = lib.iwarp_create()
        if not engine:
            raise RdmaOSError("cannot allocate a queue pair", errno.ENOMEM)
        try:
            super().__init__(pd, init, engine, on_end)
        finally:
            lib.iwarp_put(engine)

    def start(self, fd: int, terms: Terms, flow: Flow | None) -> None:
        fields: Any = ffi.new("struct iwarp_terms *", (*terms[:4], _READY[terms.ready]))
        if code := lib.iwarp_start(self.native, fd, fields, flow.native if flow else ffi.NULL):
            why = "it is closed or in error" if code == errno.EINVAL else os.strerror(code)
            raise RdmaOSError(f"cannot start the queue pair: {why}", code)

    def modify(self, attr: QpAttr) -> None:
        """As on Linux, the handshake takes the QP to RTS, so only a move to ERR does anything."""
        if attr.qp_state is QpState.ERR:
            self.set_error()
        elif attr.qp_state not in (QpState.INIT, QpState.RTR, QpState.RTS):
            raise InvalidArgument(f"an iWARP queue pair cannot be moved to {attr.qp_state.name}")
        elif self.state is QpState.ERR:
            raise InvalidState("the queue pair is in error, which is final")

    def nudge(self) -> bool:
        return lib.iwarp_nudge(self.native)

    def speak_first(self) -> None:
        lib.iwarp_speak_first(self.native)

    @property
    def failure(self) -> str:
        ending, detail = divmod(lib.iwarp_ending(self.native), 1 << 32)
        match ending:
            case lib.ENDED_BY_PEER:
                return "the peer disconnected"
            case lib.ENDED_IN_MESSAGE:
                return "the peer disconnected in the middle of a frame"
            case lib.ENDED_SOCKET_ERROR:
                return f"the TCP connection failed: {os.strerror(detail)}"
            case lib.ENDED_TERMINATE_SENT:
                return f"we terminated the connection over {_FAULTS[detail]}"
            case lib.ENDED_TERMINATE_RECEIVED:
                # siw swaps the first two nibbles on little-endian hosts, so show the code too.
                fault = _FAULTS.get(detail, "an error")
                return f"the peer terminated the connection over {fault} (code {detail:#06x})"
        return ""


class IwarpDomain(SoftDomain):
    device: "IwarpDevice"

    def create_qp(self, init: QpInit) -> IwarpQueuePair:
        qp = IwarpQueuePair(self, init, None)
        self.device.unclaimed[qp.qp_num] = qp
        return qp


class IwarpDevice(SoftDevice):
    pd_class = IwarpDomain

    def __init__(self, name: str, capabilities: Capabilities) -> None:
        super().__init__(name, capabilities)
        self.unclaimed = weakref.WeakValueDictionary[int, IwarpQueuePair]()
        """The QPs that users have made for themselves, until an id connects them."""

    def claim(self, qp_num: int, on_end: Callable[[], None]) -> IwarpQueuePair:
        """Hand a user's own QP to the one id that it will serve."""
        if (qp := self.unclaimed.pop(qp_num, None)) is None:
            raise InvalidArgument(
                f"device {self.name} has no unused QP {qp_num}: it connects only those that one "
                "of its own domains has made, and each only once"
            )
        qp.on_end = on_end
        return qp
