"""The InfiniBand transport."""

from rdmacm_ib.addresses import gid_address, gid_of
from rdmacm_ib.config import CmSettings, IbConfig
from rdmacm_ib.failover import list_paths, set_port_active
from rdmacm_ib.path import ConnectionPaths, PathRecord
from rdmacm_ib.subnet import Partition, Subnet, SubnetAdapter

__all__ = [
    "CmSettings",
    "ConnectionPaths",
    "IbConfig",
    "Partition",
    "PathRecord",
    "Subnet",
    "SubnetAdapter",
    "gid_address",
    "gid_of",
    "list_paths",
    "set_port_active",
]
