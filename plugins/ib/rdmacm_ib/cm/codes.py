"""The numbers that CM messages carry, and the arithmetic of its timers."""

from enum import IntEnum

LONGEST_TIMEOUT = 24
"""The largest exponent that we honour for one wait (66 s), whatever a peer asks for."""


class About(IntEnum):
    """Which message an MRA or a REJ answers."""

    REQ = 0
    REP = 1
    OTHER = 2


class RejectReason(IntEnum):
    """Why a REJ was sent, as the IBTA numbers it. It is the `status` of a REJECTED event."""

    NO_QP = 1
    NO_EEC = 2
    NO_RESOURCES = 3
    TIMEOUT = 4
    UNSUPPORTED = 5
    INVALID_COMM_ID = 6
    INVALID_COMM_INSTANCE = 7
    INVALID_SERVICE_ID = 8
    INVALID_TRANSPORT_TYPE = 9
    STALE_CONNECTION = 10
    NO_SUCH_RDC = 11
    INVALID_GID = 12
    INVALID_LID = 13
    INVALID_SL = 14
    INVALID_TRAFFIC_CLASS = 15
    INVALID_HOP_LIMIT = 16
    INVALID_RATE = 17
    INVALID_ALTERNATE_GID = 18
    INVALID_ALTERNATE_LID = 19
    INVALID_ALTERNATE_SL = 20
    INVALID_ALTERNATE_TRAFFIC_CLASS = 21
    INVALID_ALTERNATE_HOP_LIMIT = 22
    INVALID_ALTERNATE_RATE = 23
    PORT_AND_CM_REDIRECT = 24
    PORT_REDIRECT = 25
    INVALID_MTU = 26
    TOO_FEW_RESPONDER_RESOURCES = 27
    CONSUMER = 28
    INVALID_RNR_RETRY = 29
    DUPLICATE_COMM_ID = 30
    INVALID_CLASS_VERSION = 31
    INVALID_FLOW_LABEL = 32
    INVALID_ALTERNATE_FLOW_LABEL = 33
    VENDOR_OPTION_UNSUPPORTED = 35


class SidrStatus(IntEnum):
    SUCCESS = 0
    UNSUPPORTED_SERVICE = 1
    REJECTED = 2
    NO_QP = 3
    REDIRECT = 4
    UNSUPPORTED_VERSION = 5


class AprStatus(IntEnum):
    SUCCESS = 0
    INVALID_COMM_ID = 1
    UNSUPPORTED = 2
    REJECTED = 3
    REDIRECT = 4
    IS_CURRENT_PATH = 5
    INVALID_QPN = 6
    INVALID_LID = 7
    INVALID_GID = 8
    INVALID_FLOW_LABEL = 9
    INVALID_TRAFFIC_CLASS = 10
    INVALID_HOP_LIMIT = 11
    INVALID_RATE = 12
    INVALID_SL = 13


def describe(kind: type[IntEnum], code: int) -> str:
    """A code in words. A peer may send one that has no name."""
    try:
        return kind(code).name.lower().replace("_", " ")
    except ValueError:
        return "unknown"


def seconds(exponent: int) -> float:
    """4.096 us x 2**exponent, rounded to a power of two milliseconds as Linux rounds it."""
    return (1 << min(max(exponent, 8), LONGEST_TIMEOUT) - 8) / 1000


def ack_timeout(ack_delay: int, packet_life: int) -> int:
    """The exponent that covers a round trip and the responder's delay."""
    round_trip = packet_life + 1
    return min(max(ack_delay, round_trip) + (abs(ack_delay - round_trip) <= 1), 31)
