"""Endpoints and event channels for asyncio, awaited where they wait, and asyncio's streams."""

from rdmacm_core.agent.handle import Handle
from rdmacm_core.aio.agent import Agent
from rdmacm_core.aio.channel import EventChannel
from rdmacm_core.aio.connection import Connection, Transfer
from rdmacm_core.aio.endpoints import Listener, Request, connect, listen
from rdmacm_core.aio.streams import (
    Server,
    create_connection,
    create_server,
    open_connection,
    start_server,
)
from rdmacm_core.config import EndpointConfig, load_config
from rdmacm_core.endpoint.memory import Domain, Region, RemoteRegion

__all__ = [
    "Agent",
    "Connection",
    "Domain",
    "EndpointConfig",
    "EventChannel",
    "Handle",
    "Listener",
    "Region",
    "RemoteRegion",
    "Request",
    "Server",
    "Transfer",
    "connect",
    "create_connection",
    "create_server",
    "listen",
    "load_config",
    "open_connection",
    "start_server",
]
