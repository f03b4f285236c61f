"""Endpoints and event channels for asyncio: the same names, awaited where they wait."""

from rdmacm_core.aio.channel import EventChannel
from rdmacm_core.aio.connection import Connection
from rdmacm_core.aio.endpoints import Listener, Request, connect, listen
from rdmacm_core.config import EndpointConfig, load_config
from rdmacm_core.endpoint.memory import Domain, Region, RemoteRegion

__all__ = [
    "Connection",
    "Domain",
    "EndpointConfig",
    "EventChannel",
    "Listener",
    "Region",
    "RemoteRegion",
    "Request",
    "connect",
    "listen",
    "load_config",
]
