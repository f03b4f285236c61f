"""Checks and packs work requests, for queue pairs and shared receive queues alike."""

import struct
from collections.abc import Sequence

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.soft._native import lib
from rdmacm_core.verbs import RecvRequest, Sge

REQUEST = struct.Struct(f"=4Q8I32s{lib.soft_request_size() - 96}x")  # struct soft_wr
_SGE = struct.Struct("=QII")


def check_range(name: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise InvalidArgument(f"{name} must be from {least} to {most} on this device, not {value}")


def pack_scatter(sges: Sequence[Sge]) -> tuple[int, bytes]:
    if len(sges) == 1:
        return sges[0][1], _SGE.pack(*sges[0])
    return sum(sge[1] for sge in sges), b"".join([_SGE.pack(*sge) for sge in sges])


def pack_receives(requests: Sequence[RecvRequest]) -> bytes:
    parts: list[bytes] = []
    try:
        for sges, wr_id in requests:
            length, scatter = pack_scatter(sges)
            parts += REQUEST.pack(wr_id, 0, 0, 0, 0, 0, 0, 0, 0, 0, length, len(sges), b""), scatter
    except struct.error as error:
        raise InvalidArgument(f"a field of a receive request is out of range: {error}") from None
    return b"".join(parts)
