"""The plugin contract: all that a transport plugin needs, beside `rdmacm_core.verbs`."""

from rdmacm_core.address import Address
from rdmacm_core.events import ConnParam, Ece, EventType, Notification, Option, PortSpace
from rdmacm_core.runtime.service import Timer, service
from rdmacm_core.runtime.throttle import ThrottledLog
from rdmacm_core.transport.contract import (
    CONTRACT_VERSION,
    BackendSpec,
    IdOwner,
    NotMine,
    Plugin,
    Transport,
    TransportId,
)
from rdmacm_core.transport.hooks import hookimpl
from rdmacm_core.transport.interfaces import interface_addresses, route_source
from rdmacm_core.transport.ports import PortLease, PortTable
from rdmacm_core.transport.registry import register_plugin, unregister_plugin
from rdmacm_core.transport.reports import DeviceInfo, Finding, GidInfo, PortInfo
from rdmacm_core.transport.settings import TransportSettings
from rdmacm_core.transport.units import Duration, Size
from rdmacm_core.verbs import Capabilities

__all__ = [
    "CONTRACT_VERSION",
    "Address",
    "BackendSpec",
    "Capabilities",
    "ConnParam",
    "DeviceInfo",
    "Duration",
    "Ece",
    "EventType",
    "Finding",
    "GidInfo",
    "IdOwner",
    "NotMine",
    "Notification",
    "Option",
    "Plugin",
    "PortInfo",
    "PortLease",
    "PortSpace",
    "PortTable",
    "Size",
    "ThrottledLog",
    "Timer",
    "Transport",
    "TransportId",
    "TransportSettings",
    "hookimpl",
    "interface_addresses",
    "register_plugin",
    "route_source",
    "service",
    "unregister_plugin",
]
