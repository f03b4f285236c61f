"""The RoCE transport."""

from rdmacm_roce.config import RoceConfig

__all__ = ["RoceConfig"]
