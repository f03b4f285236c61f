"""RoCEv2 from user space: the IB plugin's CM and engine, over UDP port 4791."""

from rdmacm_roce.soft.transport import SoftRoce

__all__ = ["SoftRoce"]
