"""InfiniBand without an HCA: a subnet between one user's processes on one machine."""

from rdmacm_ib.soft.transport import SoftIb

__all__ = ["SoftIb"]
