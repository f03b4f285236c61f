"""Domains, regions, queue pairs and completions, the same on every backend."""

from rdmacm_core.verbs.async_events import AsyncEvent, AsyncEventQueue, AsyncEventType
from rdmacm_core.verbs.buffers import BufferLike, as_bytes
from rdmacm_core.verbs.capabilities import Capabilities
from rdmacm_core.verbs.interfaces import (
    Device,
    MemoryRegion,
    MemoryWindow,
    ProtectionDomain,
    QueuePair,
)
from rdmacm_core.verbs.queues import AddressHandle, CompletionQueue, SharedReceiveQueue
from rdmacm_core.verbs.requests import Destination, QpInit, SendRequest
from rdmacm_core.verbs.values import (
    GRH_SIZE,
    Access,
    AhAttr,
    Completion,
    Opcode,
    QpAttr,
    QpAttrMask,
    QpState,
    QpType,
    RecvRequest,
    Sge,
    WcOpcode,
    WcStatus,
)

__all__ = [
    "GRH_SIZE",
    "Access",
    "AddressHandle",
    "AhAttr",
    "AsyncEvent",
    "AsyncEventQueue",
    "AsyncEventType",
    "BufferLike",
    "Capabilities",
    "Completion",
    "CompletionQueue",
    "Destination",
    "Device",
    "MemoryRegion",
    "MemoryWindow",
    "Opcode",
    "ProtectionDomain",
    "QpAttr",
    "QpAttrMask",
    "QpInit",
    "QpState",
    "QpType",
    "QueuePair",
    "RecvRequest",
    "SendRequest",
    "Sge",
    "SharedReceiveQueue",
    "WcOpcode",
    "WcStatus",
    "as_bytes",
]
