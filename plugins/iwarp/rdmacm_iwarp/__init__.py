"""The iWARP transport."""

from rdmacm_iwarp.config import IwarpConfig

__all__ = ["IwarpConfig"]
