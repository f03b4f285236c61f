"""Sizes a connection from its settings, its device and the limit on locked memory."""

from typing import NamedTuple

from rdmacm_core.config import EndpointConfig
from rdmacm_core.errors import ConfigError
from rdmacm_core.messaging import _native
from rdmacm_core.runtime.memlock import memlock_limit
from rdmacm_core.verbs import Device

KIB = 1024
MIB = KIB * KIB

_SLOT_SIZE = 4 * KIB + 64  # A 4 KiB message fits with its header.
_CREDITS, _PINNED_CREDITS = 64, 32
_THRIFTY_SLOT_SIZE, _THRIFTY_CREDITS = KIB + 64, 12
_AMPLE_LIMIT = 64 * MIB
_LARGEST_FRAME = 64 * KIB
_LARGEST_POOL = 2 * MIB
_SHORT_FRAME = 32  # The send ring starts with one slot of this size for each place in the queue.
_PINNED_INLINE = 60  # One byte more doubles the send queue of a ConnectX.
_READ_DEPTH = 128
_SOFT_DEPTH = 128
_SHALLOWEST, _DEEPEST, _ADAPTERS_SPARES = 64, 1024, 4
_BLOCK, _ROUND_TRIP = 4 * KIB, 10e-6
_PLACES_PER_BLOCK = 3  # Transfers get 3/4 of the queue, and refill it only as they hear of room.
_LIMIT_PER_PLACE = 128 * KIB  # A place pins about 400 bytes, so 100 queues take a third of a limit.


class Layout(NamedTuple):
    """How one side of a connection is sized. `struct layout` in messenger.h explains most."""

    slot_size: int
    slot_count: int
    credits: int
    send_depth: int
    max_frame: int
    max_request: int
    transfer_budget: int
    max_inline: int
    """What the queue pair is asked for."""
    ring_size: int
    pool_size: int

    @property
    def for_messenger(self) -> tuple[int, ...]:
        """The fields down to `transfer_budget`."""
        return self[:7]

    @property
    def slots_size(self) -> int:
        return self.slot_size * self.slot_count


def may_rejoin(config: EndpointConfig) -> bool:
    """Whether this side lets further rails join a connection."""
    return config.rails > 1 or config.reconnect


def layout_for(config: EndpointConfig, device: Device) -> Layout:
    """Raises `ConfigError` for settings that the device cannot honour."""
    capabilities = device.capabilities
    pinned = capabilities.pins_memory
    limit = memlock_limit() if pinned else None
    thrifty = limit is not None and limit < _AMPLE_LIMIT
    if config.framing == "raw":
        slot_size, max_frame = config.recv_size or 64 * KIB, _SLOT_SIZE
        credits = slot_count = config.recv_depth or (32 if pinned else 128)
    else:
        slot_size = config.recv_size or (_THRIFTY_SLOT_SIZE if thrifty else _SLOT_SIZE)
        max_frame = min(slot_size, _LARGEST_FRAME)
        usual = _THRIFTY_CREDITS if thrifty else _PINNED_CREDITS if pinned else _CREDITS
        credits = config.recv_depth or usual
        slot_count = credits + _native.SPARE_SLOTS
        slot_count += _native.SPARE_SLOTS_TO_REJOIN * may_rejoin(config)
    if slot_count > capabilities.max_queue_depth:
        raise ConfigError(f"recv_depth is above what device {device.name} can post")
    depth = _adapter_send_depth(device, limit) if pinned else _SOFT_DEPTH
    # With less than three frames, a full ring might hold no signalled request to free it.
    ring_size = depth * _SHORT_FRAME + max(3 * max_frame, 8 * KIB if thrifty else 64 * KIB)
    return Layout(
        slot_size=slot_size,
        slot_count=slot_count,
        credits=credits,
        send_depth=depth,
        max_frame=max_frame,
        max_request=min(4 * MIB, capabilities.max_transfer_size),
        transfer_budget=4 * MIB if pinned else 2 * MIB,
        max_inline=_PINNED_INLINE if pinned else max_frame,
        ring_size=ring_size if pinned else 0,
        pool_size=_LARGEST_POOL if limit is None else min(limit // 32, _LARGEST_POOL),
    )


def _adapter_send_depth(device: Device, limit: int | None) -> int:
    """Enough to keep the link busy with small blocks, if 100 such queues can be locked."""
    room = min(_DEEPEST, device.capabilities.max_queue_depth)
    if limit is not None:
        room = min(room, limit // _LIMIT_PER_PLACE)
    wanted = device.link_rate / 8 * _ROUND_TRIP / _BLOCK * _PLACES_PER_BLOCK
    places = _SHALLOWEST
    while places < wanted and 2 * places <= room:
        places *= 2
    return places - _ADAPTERS_SPARES  # They add those, and round up to a power of two.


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
