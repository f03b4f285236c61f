"""The name under which version 0.1.0 pickled an `Address`, as it does in every config."""

from rdmacm_core.address import Address

__all__ = ["Address"]
