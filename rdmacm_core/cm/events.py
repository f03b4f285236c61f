"""`Event` is defined beside `CmId`."""

from rdmacm_core.cm.id import Event

__all__ = ["Event"]
