"""What the suite is told about the transport under test."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True, slots=True)
class Target:
    """Where to run the checks, and how hard. Both ends of each connection are on this host."""

    url: str
    """Where to listen, with port 0. Each `{}` is replaced by a new word for each listener."""
    _: KW_ONLY
    ipv6_url: str | None = None
    """The same over IPv6. Without it the IPv6 checks are skipped."""
    second_url: str | None = None
    """Another address of the transport, for a second rail. A `url` with `{}` or on IPv4 loopback
    needs none. Otherwise the checks on two rails are skipped without it."""
    multicast_group: str = "239.255.74.71"
    """The group that the multicast checks join."""
    patience: float = 10.0
    """Seconds to wait for what must happen. Every other wait is a fraction or multiple of it."""
    large: int = 4 << 20
    """Bytes in the largest transfer."""
    many: int = 200
    """How many messages or requests make a crowd."""
    overflow_backlog: bool | None = None
    """Whether a listener may be flooded. By default only on soft backends: it can crash siw."""
