"""Publish versions of a model through an Agent, and pull them whole."""

from rdmacm_core.tensors.parts import Shard
from rdmacm_core.tensors.publisher import Publisher
from rdmacm_core.tensors.subscriber import Subscriber

__all__ = ["Publisher", "Shard", "Subscriber"]
