"""Paths as the CM holds them, and as it writes them into a REQ or LAP."""

from typing import NamedTuple

from rdmacm_core.verbs import AhAttr
from rdmacm_ib.cm.codes import RejectReason, ack_timeout
from rdmacm_ib.cm.messages import WirePath
from rdmacm_ib.path import PathRecord

PERMISSIVE_LID = 0xFFFF


class Hop(NamedTuple):
    """How the local adapter addresses a packet: where a MAD goes, or the way back from one."""

    ah_attr: AhAttr
    """The address vector."""
    pkey_index: int = 0
    """The entry of the port's P_Key table to send with."""


class Route(NamedTuple):
    """A path that the local adapter has found usable."""

    path: PathRecord
    """The path, with the LIDs that the local port uses."""
    hop: Hop
    """How to address a packet along it."""

    def leads_along(self, other: AhAttr) -> bool:
        """Whether `other` joins the same two ports."""
        ours = self.hop.ah_attr
        same_peer = ours.dlid == other.dlid if ours.dlid else ours.dgid == other.dgid
        return same_peer and ours.port_num == other.port_num


class Refusal(Exception):
    """Turns down a request or a path before any application has seen it.

    `reason` and `info` go into the REJ, and `why` is the message of the exception.
    """

    def __init__(self, reason: RejectReason, why: str, info: bytes = b"") -> None:
        super().__init__(why)
        self.reason = reason
        self.info = info


def propose_path(path: PathRecord, ack_delay: int) -> WirePath:
    local = path.hop_limit <= 1
    return WirePath(
        path.slid if local else PERMISSIVE_LID,
        path.dlid if local else PERMISSIVE_LID,
        path.sgid,
        path.dgid,
        path.flow_label,
        path.rate,
        path.traffic_class,
        path.hop_limit,
        path.sl,
        local,
        ack_timeout(ack_delay, path.packet_life),
    )


def reverse_path(wire: WirePath, pkey: int, mtu: int) -> PathRecord:
    """The path that a peer proposes, seen from our end."""
    lid, our_lid, gid, our_gid, flow_label, rate, traffic_class, hop_limit, sl, _, timeout = wire
    life = max(timeout - 1, 0)
    return PathRecord(
        gid, our_gid, lid, our_lid, pkey, mtu, rate, sl, life, flow_label, hop_limit, traffic_class
    )
