"""The values that pass between a CmId, its user and its transport. Numbers are librdmacm's."""

from enum import Enum, IntEnum
from typing import NamedTuple

from rdmacm_core.errors import InvalidArgument
from rdmacm_core.verbs import AhAttr, BufferLike, as_bytes


class EventType(IntEnum):
    """What an `Event` reports: `rdma_cm_event_type`."""

    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    MULTICAST_JOIN = 12
    MULTICAST_ERROR = 13
    ADDR_CHANGE = 14
    TIMEWAIT_EXIT = 15
    USER = 18
    """Written by `CmId.write_event`."""


class PortSpace(IntEnum):
    """Which set of ports an id uses. TCP and IB are for connections, UDP and IPOIB datagrams."""

    IPOIB = 0x0002
    TCP = 0x0106
    UDP = 0x0111
    IB = 0x013F


class Option(Enum):
    """What `CmId.set_option` sets."""

    TOS = "tos"
    """Type of service, 0 to 255."""
    REUSEADDR = "reuseaddr"
    AFONLY = "afonly"
    """An IPv6 wildcard listener takes no IPv4 peers."""
    ACK_TIMEOUT = "ack_timeout"
    """The QP waits 4.096 us x 2**n for an ACK, n from 0 to 31."""
    IB_PATH = "ib_path"
    """A path record of the IB plugin, in place of `resolve_route`."""


class Notification(IntEnum):
    """The QP events that `CmId.notify` passes on."""

    COMM_EST = 4
    PATH_MIG = 6


class Ece(NamedTuple):
    """Enhanced connection establishment: options that two adapters of one vendor agree on.

    The handshake carries both numbers as they are. They come from `ibv_query_ece` on one side's
    QP, and go to `ibv_set_ece` on the other's.
    """

    vendor_id: int
    """The vendor's IEEE OUI, of 24 bits."""
    options: int = 0
    """32 bits whose meaning is the vendor's."""


class ConnParam(NamedTuple):
    """What one side says in a handshake. In an event, depths are from the receiver's viewpoint."""

    private_data: bytes = b""
    """The application's own bytes."""
    responder_resources: int = 0
    """How many of the peer's READs and atomics this side serves at once."""
    initiator_depth: int = 0
    """How many READs and atomics this side has under way at once."""
    retry_count: int = 0
    """How often a packet is sent again after a timeout, from 0 to 7."""
    rnr_retry_count: int = 0
    """How often a SEND that found no receive is sent again. 7 means for ever."""
    flow_control: bool = False
    """Whether the sender has end-to-end flow control."""
    srq: bool = False
    """Whether the sender's QP uses a shared receive queue."""
    qp_num: int = 0
    """The number of the sender's QP."""
    qkey: int = 0
    """Datagram events only, like `ah_attr`."""
    ah_attr: AhAttr | None = None
    """The way to a datagram service or a multicast group."""
    ece: Ece | None = None
    """The sender's vendor options, if it gave any."""


def checked_private_data(data: BufferLike, limit: int, call: str, fabric: object) -> bytes:
    """A copy of `data`, or `InvalidArgument` if `call` on `fabric` cannot carry it all."""
    checked = data if type(data) is bytes else bytes(as_bytes(data))
    if len(checked) > limit:
        raise InvalidArgument(
            f"{len(checked)} bytes of private data are too many: {call} on {fabric} carries "
            f"at most {limit}"
        )
    return checked
