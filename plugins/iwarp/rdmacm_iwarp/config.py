"""The `iwarp` table of an endpoint."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from rdmacm_core.transport import Duration, TransportSettings


class IwarpConfig(TransportSettings):
    """Settings for iWARP."""

    tos: int | None = Field(None, ge=0, le=255)
    """The IP type-of-service byte."""
    crc: bool = True
    """Ask for CRC32C on every frame. It is used if either side asks."""
    mpa_revision: Literal[1, 2] = 2
    """The MPA revision of our requests. Revision 1 cannot negotiate read depths."""
    ready_to_receive: tuple[Literal["write", "read", "send"], ...] = ("write", "read")
    """The first messages offered and accepted for peer-to-peer start-up; none turns it off."""
    mpa_timeout: Duration = Field(10.0, gt=0)
    """How long a listener waits for the MPA request of a peer that has connected."""
    reply_timeout: Duration = Field(60.0, gt=0)
    """How long a request waits for the peer's application to accept or reject it."""
    speak_first_after: Duration | None = None
    """How long a server holds its sends for a client that says nothing. By default, for ever."""
    port_mapper: bool = True
    """Answer and ask port mappers on UDP 3935, as a peer with an iWARP adapter needs."""

    backend_only: ClassVar[Mapping[str, str]] = dict.fromkeys(
        (
            "crc",
            "mpa_revision",
            "ready_to_receive",
            "mpa_timeout",
            "reply_timeout",
            "speak_first_after",
            "port_mapper",
        ),
        "soft",
    )
