"""Calls for testing failover on a soft subnet. The backend is imported only when they are made."""

from rdmacm_core.transport import service
from rdmacm_ib.path import ConnectionPaths
from rdmacm_ib.subnet import Subnet


def set_port_active(
    port: int, active: bool, *, adapter: str | None = None, subnet: str | Subnet = "default"
) -> None:
    """Take a port down or bring it up. Ports count from 1.

    With no `adapter` it is this process's unnamed one. A named adapter may be in any process, and
    one in another follows as soon as that process's service thread runs.
    """
    from rdmacm_ib.soft import node

    service.run_patiently(lambda: node.set_port_active(subnet, adapter, port, active))


def list_paths() -> list[ConnectionPaths]:
    """The paths of each established soft IB connection that this process has an end of."""
    from rdmacm_ib.soft import node

    with service.lock:
        return [paths for each in node.all_nodes() for paths in each.connection_paths()]
