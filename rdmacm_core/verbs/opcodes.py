"""Which opcodes `post_send` takes, by the device's capabilities and the type of queue pair."""

import functools

from rdmacm_core.errors import InvalidArgument, RdmaOSError, Unsupported
from rdmacm_core.verbs.capabilities import Capabilities
from rdmacm_core.verbs.values import Opcode, QpType

_RC, _UC, _UD = QpType.RC, QpType.UC, QpType.UD

_NEEDS = {
    Opcode.SEND: ((), (_RC, _UC, _UD)),
    Opcode.SEND_WITH_IMM: (("immediate_data",), (_RC, _UC, _UD)),
    Opcode.WRITE: (("write",), (_RC, _UC)),
    Opcode.WRITE_WITH_IMM: (("write", "immediate_data"), (_RC, _UC)),
    Opcode.LOCAL_INV: (("memory_windows",), (_RC, _UC)),
    Opcode.READ: (("read",), (_RC,)),
    Opcode.COMPARE_AND_SWAP: (("atomics",), (_RC,)),
    Opcode.FETCH_AND_ADD: (("atomics",), (_RC,)),
    Opcode.SEND_WITH_INV: (("send_with_invalidate",), (_RC,)),
}


@functools.lru_cache(maxsize=32)
def allowed_opcodes(capabilities: Capabilities, qp_type: QpType) -> frozenset[Opcode]:
    return frozenset(
        opcode
        for opcode, (flags, qp_types) in _NEEDS.items()
        if qp_type in qp_types and all(getattr(capabilities, flag) for flag in flags)
    )


def refusal(
    opcode: Opcode, capabilities: Capabilities, qp_type: QpType, device: str
) -> RdmaOSError:
    """The error for an opcode that is not among `allowed_opcodes`."""
    if opcode not in _NEEDS:
        return InvalidArgument(f"{opcode!r} is not an opcode")
    for flag in _NEEDS[opcode][0]:
        if not getattr(capabilities, flag):
            return Unsupported(f"device {device} lacks the capability {flag!r}")
    kind = "datagram" if qp_type == _UD else QpType(qp_type).name
    return Unsupported(f"a {kind} queue pair cannot {Opcode(opcode).name}")
