"""The parts that every transport written in plain Python needs.

Verbs calls must never wait for `service.lock`, so the data path has locks of its own. They are
taken in this order, after the service's: a domain's, then a completion queue's or a stream's.
"""

from rdmacm_core.pure.device import PureDevice, PureDomain
from rdmacm_core.pure.queue_pair import PureQueuePair
from rdmacm_core.pure.stream import FrameStream

__all__ = ["FrameStream", "PureDevice", "PureDomain", "PureQueuePair"]
