"""iWARP over an ordinary TCP socket: MPA start-up in Python, and all that follows it in C."""

from rdmacm_iwarp.soft.transport import SoftIwarp

__all__ = ["SoftIwarp"]
