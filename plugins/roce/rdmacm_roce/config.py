"""The `roce` table of an endpoint."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from rdmacm_ib import CmSettings


class RoceConfig(CmSettings):
    """Settings for RoCE."""

    backend_only: ClassVar[Mapping[str, str]] = {**CmSettings.backend_only, "gso": "soft"}

    gid_type: Literal["v1", "v2"] | None = None
    """The RoCE version to demand. By default v2 where the port has it."""
    gid_index: int | None = Field(None, ge=0)
    """The GID table entry to demand. By default, the source address's."""
    tos: int | None = Field(None, ge=0, le=255)
    """The IP type-of-service byte."""
    mtu: Literal[256, 512, 1024, 2048, 4096] | None = None
    """The largest path MTU to use. By default, the largest that the route carries."""
    ack_timeout: int | None = Field(None, ge=1, le=31)
    """Wait 4.096 us x 2**n for an ACK. By default it follows from the path."""
    min_rnr_timer: int = Field(12, ge=0, le=31)
    """The IBTA code for a peer's pause when no receive is posted: 12 is 0.64 ms, 0 is 655 ms."""
    gso: bool = True
    """Let the kernel cut runs of packets apart. False applies to all that share the address."""
