"""RDMA connections over InfiniBand, RoCE and iWARP, with or without a device."""

import importlib
from typing import TYPE_CHECKING

from rdmacm_core.errors import (
    BufferTooSmall,
    ConfigError,
    ConnectionClosed,
    DeviceRemoved,
    InvalidArgument,
    InvalidState,
    PeerClosed,
    RdmaError,
    RdmaOSError,
    Refused,
    Rejected,
    Timeout,
    Unauthorized,
    Unreachable,
    Unsupported,
)

if TYPE_CHECKING:
    from rdmacm_core.address import Address
    from rdmacm_core.agent.agent import Agent, AgentStats
    from rdmacm_core.agent.handle import Handle
    from rdmacm_core.agent.news import Notice
    from rdmacm_core.cm.addrinfo import AddrInfo, create_ep, getaddrinfo
    from rdmacm_core.cm.channel import DirectChannel, EventChannel
    from rdmacm_core.cm.id import CmId, Event
    from rdmacm_core.cm.resources import Resource, get_devices, resources
    from rdmacm_core.cm.states import State
    from rdmacm_core.config import EndpointConfig, load_config
    from rdmacm_core.endpoint.connecting.connector import connect
    from rdmacm_core.endpoint.connection import Connection
    from rdmacm_core.endpoint.listening.listener import Listener, ListenerStats, Request, listen
    from rdmacm_core.endpoint.memory import Domain, Region, RemoteRegion
    from rdmacm_core.endpoint.stats import RailInfo, Stats
    from rdmacm_core.endpoint.transfer import Transfer
    from rdmacm_core.events import ConnParam, Ece, EventType, Notification, Option, PortSpace

# Loaded on first use, so that importing the package costs next to nothing.
_HOMES = {
    "address": ("Address",),
    "agent.agent": ("Agent", "AgentStats"),
    "agent.handle": ("Handle",),
    "agent.news": ("Notice",),
    "cm.addrinfo": ("AddrInfo", "create_ep", "getaddrinfo"),
    "cm.channel": ("DirectChannel", "EventChannel"),
    "cm.id": ("CmId", "Event"),
    "cm.resources": ("Resource", "get_devices", "resources"),
    "cm.states": ("State",),
    "config": ("EndpointConfig", "load_config"),
    "endpoint.connection": ("Connection",),
    "endpoint.connecting.connector": ("connect",),
    "endpoint.listening.listener": ("Listener", "ListenerStats", "Request", "listen"),
    "endpoint.memory": ("Domain", "Region", "RemoteRegion"),
    "endpoint.stats": ("RailInfo", "Stats"),
    "endpoint.transfer": ("Transfer",),
    "events": ("ConnParam", "Ece", "EventType", "Notification", "Option", "PortSpace"),
}

__all__ = [
    "AddrInfo",
    "Address",
    "Agent",
    "AgentStats",
    "BufferTooSmall",
    "CmId",
    "ConfigError",
    "ConnParam",
    "Connection",
    "ConnectionClosed",
    "DeviceRemoved",
    "DirectChannel",
    "Domain",
    "Ece",
    "EndpointConfig",
    "Event",
    "EventChannel",
    "EventType",
    "Handle",
    "InvalidArgument",
    "InvalidState",
    "Listener",
    "ListenerStats",
    "Notice",
    "Notification",
    "Option",
    "PeerClosed",
    "PortSpace",
    "RailInfo",
    "RdmaError",
    "RdmaOSError",
    "Refused",
    "Region",
    "Rejected",
    "RemoteRegion",
    "Request",
    "Resource",
    "State",
    "Stats",
    "Timeout",
    "Transfer",
    "Unauthorized",
    "Unreachable",
    "Unsupported",
    "connect",
    "create_ep",
    "get_devices",
    "getaddrinfo",
    "listen",
    "load_config",
    "resources",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
