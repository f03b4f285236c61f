"""The transport over shared memory, for processes of one host."""

from rdmacm_shm.config import ShmConfig

__all__ = ["ShmConfig"]
