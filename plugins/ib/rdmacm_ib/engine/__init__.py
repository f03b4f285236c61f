"""A software channel adapter: RC, UC and UD queue pairs in C, over a link that is given to it."""

from rdmacm_ib.engine.adapter import CAPABILITIES, MAD_SIZE, Adapter, Mad
from rdmacm_ib.engine.link import Link, LocalLink, Port, engine_api
from rdmacm_ib.engine.queue_pair import MULTICAST_QPN, AdapterQueuePair, MigrationState

__all__ = [
    "CAPABILITIES",
    "MAD_SIZE",
    "MULTICAST_QPN",
    "Adapter",
    "AdapterQueuePair",
    "Link",
    "LocalLink",
    "Mad",
    "MigrationState",
    "Port",
    "engine_api",
]
