"""The toolkit for backends whose engine is C: queues, regions, tracing and the progress thread.

`native/soft.h`, which is installed beside this file, is the engine's side of it.
"""

from rdmacm_core.soft.acceptor import Acceptor, BadHandshake
from rdmacm_core.soft.completion import SoftCompletionQueue
from rdmacm_core.soft.device import SoftDevice, SoftDomain
from rdmacm_core.soft.handles import api
from rdmacm_core.soft.queues import MAX_SGE, SoftAddressHandle, SoftQueuePair
from rdmacm_core.soft.socket_qp import SocketQueuePair
from rdmacm_core.soft.trace import trace_packet, tracing

__all__ = [
    "MAX_SGE",
    "Acceptor",
    "BadHandshake",
    "SocketQueuePair",
    "SoftAddressHandle",
    "SoftCompletionQueue",
    "SoftDevice",
    "SoftDomain",
    "SoftQueuePair",
    "api",
    "trace_packet",
    "tracing",
]
