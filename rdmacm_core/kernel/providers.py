"""What verbs cannot tell about a device, from the source of its provider and its driver.

A device that is not listed gets the defaults, which are the safe choices.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True, kw_only=True)
class Provider:
    """The habits of one make of device."""

    emulated: bool = False
    """It is rxe or siw: any READ may land without a remote key, and places are freed early."""
    max_inline: int = 0
    """The most inline bytes worth asking for. mana grants any number, and ignores the flag."""
    flushes_itself: bool = False
    """Every request that it has taken completes, also one that raced with the QP's failure."""
    datagrams: bool = True
    unreliable_connections: bool = False
    send_with_invalidate: bool = False
    memory_windows: bool = False
    invalidated_flag: int = 0
    """A second flag for IBV_WC_WITH_INV: rxe passes on the kernel's own, which differs."""
    solicited_events: bool = True
    ipv6: bool = True
    device_memory: bool = True
    """It may be able to register a dma-buf, or GPU memory through nvidia-peermem."""
    lends_unsignaled: bool = False
    """It may still read an unsignalled request's memory after a later one has completed."""
    spacer_depth: int = 0
    """The depth of a completion queue that must come before all others, and is never used."""
    # The rest is about iWARP's connection manager.
    resets_closed_port: bool = True
    """A closed TCP port gives ECONNRESET. Otherwise it gives ECONNREFUSED."""
    reports_read_depths: bool = True
    """Events hold the depths that the peer asked for."""
    names_depths_as_linux: bool = True
    """In ESTABLISHED, `initiator_depth` is our IRD and `responder_resources` our ORD."""


# Beyond 220 inline bytes, wide queue entries cost more than a copy.
_MLX = Provider(
    max_inline=220,
    flushes_itself=True,
    unreliable_connections=True,
    send_with_invalidate=True,
    memory_windows=True,
)
_IRDMA = Provider(
    max_inline=101, send_with_invalidate=True, memory_windows=True, reports_read_depths=False
)
_CXGB4 = Provider(
    max_inline=220, send_with_invalidate=True, device_memory=False, names_depths_as_linux=False
)
_ERDMA = Provider(
    max_inline=96,
    send_with_invalidate=True,
    ipv6=False,
    device_memory=False,
    reports_read_depths=False,
)
_SIW = Provider(
    emulated=True,
    max_inline=64,
    send_with_invalidate=True,
    device_memory=False,
    solicited_events=False,  # It sends the flag, and wakes nobody for one.
    lends_unsignaled=True,
    # Its provider takes a queue that is mapped at offset 0x90000 for none. This one covers that.
    spacer_depth=32768,
    resets_closed_port=False,
)

_BY_VENDOR = {
    0x0002C9: _MLX,
    0x0015B3: _MLX,
    0x008086: _IRDMA,
    0x001425: _CXGB4,
    0x001DED: _ERDMA,
    0x0014E4: Provider(max_inline=96),  # bnxt_re
    0x001077: Provider(max_inline=220),  # qedr
    0x0019E5: Provider(max_inline=220),  # hns
    0x001414: Provider(datagrams=False, solicited_events=False),  # mana
    0xFFFFFF: replace(_MLX, emulated=True, device_memory=False, invalidated_flag=4),  # rxe
    0x626D74: _SIW,
}


def provider_of(vendor_id: int) -> Provider:
    return _BY_VENDOR.get(vendor_id, Provider())
