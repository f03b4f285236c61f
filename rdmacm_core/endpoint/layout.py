"""Sizes a connection from its settings and its device."""

import resource

from rdmacm_core.config import EndpointConfig
from rdmacm_core.endpoint import wire
from rdmacm_core.endpoint.protocol import Layout
from rdmacm_core.errors import ConfigError
from rdmacm_core.verbs import Device

KIB = 1024
MIB = KIB * KIB
_SLOT_SIZE = 4 * KIB + 64  # A 4 KiB message fits with its header.
_CREDITS = 32
_LARGEST_INLINE = 64 * KIB
_READ_DEPTH = 128


def layout_for(config: EndpointConfig, device: Device) -> Layout:
    capabilities = device.capabilities
    pinned = capabilities.pins_memory
    if config.framing == "raw":
        slot_size, inline_size = config.recv_size or 64 * KIB, _SLOT_SIZE
        slots = config.recv_depth or (32 if pinned else 128)
    else:
        slot_size = config.recv_size or _SLOT_SIZE
        inline_size = min(slot_size, _LARGEST_INLINE)
        slots = (config.recv_depth or _CREDITS) + wire.SPARE_SLOTS
    if slots > capabilities.max_queue_depth:
        raise ConfigError(f"recv_depth is above what device {device.name} can post")
    window = min(_pinned_window() if pinned else 4 * MIB, capabilities.max_transfer_size)
    depth = 60 if pinned else 128  # Adapters round up to a power of two, after some spares.
    return Layout(slot_size, slots, inline_size, depth, window, config.max_message_size)


def read_depths(config: EndpointConfig, device: Device) -> tuple[int, int]:
    """Responder resources and initiator depth, as the handshake carries them."""
    limit = device.capabilities.max_read_depth
    depths = []
    for name in ("responder_resources", "initiator_depth"):
        depth = getattr(config, name)
        if depth is None:
            depth = min(_READ_DEPTH, limit)
        elif depth > limit:
            raise ConfigError(f"{name} is {depth}, and device {device.name} allows {limit}")
        # Message framing confirms by a READ, even where the user's own are turned off.
        depths.append(max(depth, min(limit, config.framing == "message")))
    return depths[0], depths[1]


def _pinned_window() -> int:
    """A share of the locked-memory limit that leaves room for several busy connections."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return 4 * MIB if limit == resource.RLIM_INFINITY else min(max(limit // 32, 16 * KIB), 4 * MIB)
